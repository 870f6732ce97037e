"""conda-forge's Pythons, which bin/test fetches. They are built without many of Linux's newer calls."""

import os
import re
import signal
import subprocess
import sysconfig

from tests.support.agents import ROOT

OWN_VERSION = sysconfig.get_python_version()


def conda_python(version):
    """It has no packages."""
    python = ROOT / f".venv/conda-python-{version}/bin/python"
    assert python.exists(), f"{python} is missing; run the tests through bin/test or bin/test-package"
    return python


def conda_python_with_our_packages(folder):
    """conda-forge's build of this Python's version, which can load the same wheels."""
    subprocess.run([conda_python(OWN_VERSION), "-m", "venv", "--without-pip", folder], check=True, timeout=60)
    link = folder / f"lib/python{OWN_VERSION}/site-packages/test-packages.pth"
    link.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    return folder / "bin/python"


def restart_warm(lab, launcher, python):
    """A job whose workers run under `python`, which needs no package, is forked from a template after a kill."""
    body = """
        import decimal, json, os, sys, time
        facts = dict(what="up", rank=0, round=int(os.environ["ELAUNCH_ROUND"]), pid=os.getpid(), python=sys.executable)
        print("TOLD", json.dumps(facts))
        time.sleep(0 if facts["round"] else 3600)
    """
    script = lab.script(body, prelude="")
    agent = lab.spawn(*launcher, "--max-restarts=1", script, env={"PYTHON_EXEC": str(python)})
    agent.wait_said("warm starts are ready")
    os.kill(agent.wait_told("up")[0]["pid"], signal.SIGKILL)
    assert agent.wait() == 0
    assert [worker["python"] for worker in agent.told("up")] == [str(python)] * 2
    assert re.search(r"round 1 started: .*, warm", agent.stderr)
