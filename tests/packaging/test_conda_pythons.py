"""Every Python that conda-forge builds and elaunch supports. Run bin/test-package install."""

import subprocess

import pytest

from tests.support.agents import ELAUNCH, ROOT
from tests.support.pythons import conda_python, restart_warm

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]


@pytest.mark.parametrize("version", ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"])
def test_workers(lab, version):
    restart_warm(lab, [ELAUNCH], conda_python(version))


@pytest.mark.parametrize("version", ["3.12", "3.13", "3.14"])
def test_the_agent_and_the_libraries(lab, version):
    programs = lab.folder / "venv/bin"
    subprocess.run([conda_python(version), "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "--quiet", "--editable", ROOT], check=True)
    restart_warm(lab, [programs / "elaunch"], programs / "python")
    for example in ("train_numpy.py", "parameter_server.py"):
        flags = ["--nproc-per-node=4", "--max-restarts=1", "--health-check=true"]
        assert lab.spawn(programs / "elaunch", *flags, ROOT / "examples" / example).wait() == 0
