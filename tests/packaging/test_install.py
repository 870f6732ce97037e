"""The package as users get it: installed into empty environments, and run from outside the checkout.

Run bin/test-package. The git URL installs what is committed, and the wheel is built from the working tree.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile

import pytest

import elaunch
from tests.support.agents import ROOT, etcd_flags
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.optin, pytest.mark.timeout(1200)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TORCH = next(name for name in PROJECT["optional-dependencies"]["test"] if name.startswith("torch"))
# Between them, these use every dependency.
FLOOR_TESTS = [
    f"tests/{name}"
    for name in (
        "launcher",
        "metrics",
        "report",
        "rpc",
        "collectives",
        "packaging",
        "clusters",
        "jobs/test_main_job.py",
    )
]


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def make_venv(folder, version, *requirements):
    path = os.pathsep.join(filter(None, [os.environ.get("ELAUNCH_TEST_PYTHON_PATH"), os.environ["PATH"]]))
    python = shutil.which(f"python{version}", path=path)
    assert python, f"python{version} is neither on PATH nor in ELAUNCH_TEST_PYTHON_PATH"
    run(python, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--quiet", *requirements, cwd=folder)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From a copy, so that no build folder is left in the checkout or found there."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "elaunch", source / "elaunch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", source / "dist", source)
    return next((source / "dist").iterdir())


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "elaunch").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert packed == {str(path.relative_to(ROOT)) for path in files}
    assert "elaunch/py.typed" in packed


def two_nodes(lab, etcd, programs, *command):
    flags = ["--nnodes", 2, "--nproc_per_node", 2, "--max_restarts", 3, *etcd_flags(etcd)]
    agents = [lab.spawn(programs / "elaunch", *flags, *command) for _ in range(2)]
    return agents, lambda: "".join(agent.stdout for agent in agents)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_a_fresh_install_survives_a_killed_worker(lab, etcd, wheel, version, source):
    programs = make_venv(lab.folder, version, wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    assert run(programs / "elaunch", "--version") == f"elaunch {elaunch.__version__}\n"
    for name in PROJECT["scripts"]:
        assert "Usage:" in run(programs / name, "--help")
    where = run(programs / "python", "-c", "import elaunch; print(elaunch.__file__)", cwd=lab.folder)
    assert where.startswith(f"{lab.folder}/venv/lib/python{version}/")

    script = lab.script("""
        import numpy
        from elaunch.collectives import Group
        group, step = Group.from_env(), int(open("saved").read()) if os.path.exists("saved") else 0
        step += int(group.all_reduce(numpy.array(1)))
        if RANK == 0:
            with open("saved", "w") as file:
                file.write(str(step))
        group.all_reduce(numpy.array(0))
        tell("up", step=step)
        wait_for("done")
        """)
    agents, _ = two_nodes(lab, etcd, programs, script)
    workers = [worker for agent in agents for worker in agent.wait_told("up", 2, step=4)]
    os.kill(workers[-1]["pid"], signal.SIGKILL)
    for agent in agents:
        agent.wait_told("up", 2, step=8, restarts=1)
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0, 0]

    run(programs / "pip", "install", "--quiet", TORCH)
    resume_ddp(lab, etcd, programs)
    shutil.rmtree(programs.parent)


def resume_ddp(lab, etcd, programs):
    shutil.copy(ROOT / "examples/train_ddp.py", lab.folder)
    agents, output = two_nodes(lab, etcd, programs, "train_ddp.py", "--steps", 400)
    wait_until((lab.folder / "checkpoint.pt").exists, lambda: f"a checkpoint from {agents}", 150)
    os.kill(int(re.search(r"rank 3 \(pid (\d+)\)", output())[1]), signal.SIGKILL)
    assert [agent.wait(150) for agent in agents] == [0, 0]
    assert len(re.findall(r"starts at step [1-9]", output())) == 4
    assert "step 400" in output()


def test_the_lowest_declared_versions_pass_the_tests(tmp_path, wheel):
    declared = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["otel"]]
    floors = [name.replace(">=", "==") for name in declared]
    assert all("==" in floor for floor in floors)
    # import-linter wants a newer click and rich than elaunch does.
    tools = [
        name
        for name in PROJECT["optional-dependencies"]["test"]
        if not name.startswith(("elaunch", "import"))
    ]
    programs = make_venv(tmp_path, "3.11", wheel, *floors, *tools)
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT, copy, ignore=lambda at, names: [n for n in names if _left_out(at, n)])
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    run(programs / "pytest", "-q", "--tb=short", *FLOOR_TESTS, cwd=copy, env=env)
    shutil.rmtree(programs.parent)


def _left_out(folder, name):
    return name.startswith(".") or (folder == str(ROOT) and name.startswith("elaunch"))
