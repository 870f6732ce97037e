"""conda-forge's Pythons lack some of Linux's calls, and old kernels and sandboxes refuse others."""

import errno
import os
import signal
import sys

import pytest

from elaunch import locks
from tests.support.agents import ELAUNCH
from tests.support.main_job import run_main_job
from tests.support.old_kernel import command_prefix
from tests.support.pythons import OWN_VERSION, conda_python, conda_python_with_our_packages, restart_warm

USES_THE_LIBRARIES = """
    import numpy
    from elaunch import rpc
    from elaunch.collectives import Group
    group = Group.from_env()
    total = group.all_reduce(numpy.ones(2**20))
    rpc.init_rpc(f"worker{RANK}")
    tell("up", total=total.sum(), answer=rpc.rpc_sync(f"worker{1 - RANK}", abs, args=(-7,)))
    if ROUND == 0:
        wait_for("fail")
        if RANK == 1:
            os._exit(3)
        group.all_reduce(total)
    rpc.shutdown()
"""

EMBEDS = """
import os, sys, time
from elaunch import LaunchConfig, elastic_launch

def work(forever):
    if forever:
        print('TOLD {"what": "up", "round": 0, "rank": 0}')
        time.sleep(3600)
    assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    return int(os.environ["RANK"])

config = LaunchConfig(1, 1, 2, max_restarts=1, health_check="touch checked")
assert elastic_launch(config, work)(False) == {0: 0, 1: 1}
elastic_launch(config, work)(True)
"""

INTERRUPTS_A_LOCK = """
import runpy, signal, sys
Lock, left_held = runpy.run_path(sys.argv[1])["Lock"], 0
signal.signal(signal.SIGALRM, signal.default_int_handler)

def use(lock):
    signal.setitimer(signal.ITIMER_REAL, 0.00005)
    while True:
        with lock:
            assert lock.locked()

for _ in range(2000):
    try:
        use(lock := Lock())
    except KeyboardInterrupt:
        left_held += lock.locked()
print(left_held)
"""


@pytest.fixture(scope="module")
def conda(tmp_path_factory):
    return conda_python_with_our_packages(tmp_path_factory.mktemp("conda"))


@pytest.fixture(params=["conda", "ENOSYS", "EPERM"])
def python(request, conda):
    """The command that starts Python. conda's asks the kernel for less, so the filters get the usual one."""
    return [conda] if request.param == "conda" else [*command_prefix(request.param), sys.executable]


def test_the_stand_ins_lack_what_they_should(lab, conda):
    assert lab.spawn(conda, "-c", "import os; assert not hasattr(os, 'pidfd_open')").wait() == 0
    for name in ("ENOSYS", "EPERM"):
        code = "import os; from elaunch import linux; linux.pidfd_open(os.getpid())"
        refused = lab.spawn(*command_prefix(name), sys.executable, "-c", code)
        assert refused.wait() == 1 and f"[Errno {getattr(errno, name)}]" in refused.stderr


# The other tests cover both errors, without the cost of torch.
@pytest.mark.slow
@pytest.mark.parametrize(
    "python", ["conda", "ENOSYS", pytest.param("EPERM", marks=pytest.mark.optin)], indirect=True
)
def test_the_main_job(lab, etcd, python):
    run_main_job(lab, etcd, *python, "-m", "elaunch", workers=1, flags=["--preload=torch,torch._dynamo"])


@pytest.mark.slow
def test_health_checks_collectives_and_rpc(lab, python):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--health-check=echo >>checked"]
    agent = lab.spawn(*python, "-m", "elaunch", *flags, lab.script(USES_THE_LIBRARIES))
    agent.wait_told("up", 2)
    lab.touch("fail")
    assert agent.wait() == 0
    assert [(worker["total"], worker["answer"]) for worker in agent.told("up")] == [(2**21, 7)] * 4
    assert "round 0 ended: rank 1" in agent.stderr and (lab.folder / "checked").read_text() == "\n\n"


@pytest.mark.slow
def test_elastic_launch_restarts_and_ends_with_its_caller(lab, python):
    caller = lab.spawn(*python, lab.script(EMBEDS, prelude=""))
    caller.wait_told("up", 2)
    assert (lab.folder / "checked").exists()
    os.kill(caller.pid, signal.SIGKILL)
    caller.wait()
    lab.wait_empty()


@pytest.mark.parametrize("version", ["3.8", OWN_VERSION, "3.14"])
def test_workers_on_a_conda_python_without_elaunch(lab, version):
    restart_warm(lab, [ELAUNCH], conda_python(version))


@pytest.mark.parametrize("version", ["3.8", "3.14"])
def test_a_script_has_the_globals_that_its_python_gives_it(lab, version):
    script, python = lab.script("print(sorted(globals()))", prelude=""), conda_python(version)
    alone, launched = lab.spawn(python, script), lab.spawn(ELAUNCH, script, env={"PYTHON_EXEC": str(python)})
    assert (alone.wait(), launched.wait()) == (0, 0)
    assert "__name__" in alone.stdout and launched.stdout == alone.stdout


def test_ctrl_c_leaves_no_lock_held_on_python_3_14(lab):
    script = lab.spawn(conda_python("3.14"), "-c", INTERRUPTS_A_LOCK, locks.__file__)
    assert (script.wait(), script.stdout) == (0, "0\n")


def test_an_agent_on_conda_with_workers_on_another_python(lab, conda):
    restart_warm(lab, [conda, "-m", "elaunch"], os.path.realpath(sys.executable))
