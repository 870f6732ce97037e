"""A restart waits until the old workers are gone and the GPUs' memory is back. The GPUs are stand-ins."""

import ctypes
import os
import signal

import pytest

from tests.support.agents import UNTIL_DONE, etcd_flags
from tests.support.fake_gpus import FakeGpus

HOST_PID = 2**22 + 1  # of no process here, as a pid outside our container would be
PTRACE_SEIZE = 0x4206


@pytest.fixture
def gpus(lab):
    return FakeGpus(lab)


def start(lab, gpus, *flags, **env):
    """Gives the agent and the pid of its one worker."""
    agent = gpus.start("--max-restarts=1", "--warm=off", *flags, lab.script(UNTIL_DONE), env=env)
    return agent, agent.wait_told("up")[0]["pid"]


def finish(lab, *agents):
    for agent in agents:
        agent.wait_told("up", restarts=1)
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0] * len(agents)


@pytest.mark.parametrize("listed", [True, False], ids=["under the dead pid", "under no pid"])
def test_a_restart_waits_for_the_memory_of_a_killed_worker(lab, gpus, listed):
    agent, worker = start(lab, gpus, CUDA_VISIBLE_DEVICES="2,0")
    gpus.set_memory(2, {worker if listed else 0: 70 * 1024})
    os.kill(worker, signal.SIGKILL)
    agent.wait_said("waiting up to 60 s before the next round: GPU 2 still holds 70.0 GiB")
    assert not agent.told("up", round=1)
    gpus.set_memory(2, {})
    finish(lab, agent)
    assert "sits out" not in agent.stderr


def test_memory_of_other_jobs_holds_nothing_up(lab, gpus):
    gpus.set_memory(0, {HOST_PID: 1000, 0: 2000})
    agent, worker = start(lab, gpus, CUDA_VISIBLE_DEVICES="0,1")
    gpus.set_memory(0, {HOST_PID: 9000, 0: 2100, os.getpid(): 9000})
    gpus.set_memory(1, {0: 9000})  # visible, but there is no local rank 1
    gpus.lose(2)
    os.kill(worker, signal.SIGKILL)
    finish(lab, agent)
    assert "still holds" not in agent.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["still holds 9.0 GiB", "no longer answers", "NVML did not end within 3 s"])
def test_a_node_whose_gpu_never_recovers_sits_out_and_the_others_go_on(lab, gpus, etcd, fault):
    flags = ["--nnodes=1:2", "--rdzv-conf=cool_down=0,quiet_window=0", *etcd_flags(etcd)]
    bad, _ = start(lab, gpus, *flags, ELAUNCH_RELEASE_TIMEOUT="3")
    good = lab.start("--max-restarts=1", "--warm=off", *flags, "script.py")
    [worker] = good.wait_told("up", world=2)
    bad.wait_told("up", world=2)
    if "holds" in fault:
        gpus.set_memory(0, {0: 9 * 1024})
    elif "answers" in fault:
        gpus.lose(0)
    else:
        lab.touch("gpus-hang")
    os.kill(worker["pid"], signal.SIGKILL)
    bad.wait_said(f"this node sits out: .*{fault}")
    good.wait_told("up", world=1, restarts=1)
    assert not bad.told("up", restarts=1)
    if "holds" in fault:  # one case is enough for the way back, which takes 5 s
        gpus.set_memory(0, {})
        finish(lab, bad, good)
        assert "this node's problem has cleared" in bad.stderr and "health check passes" not in bad.stderr
    else:
        bad.signal(signal.SIGTERM)
        assert bad.wait() == 143
        finish(lab, good)


def test_the_wait_can_be_turned_off(lab, gpus):
    agent, worker = start(lab, gpus, ELAUNCH_RELEASE_TIMEOUT="0")
    gpus.set_memory(0, {worker: 9000})
    os.kill(worker, signal.SIGKILL)
    finish(lab, agent)


@pytest.mark.parametrize(("ending", "status"), [("done", 0), ("signal", 143), ("failure", 137)])
def test_the_end_of_a_job_does_not_wait(lab, gpus, ending, status):
    agent, worker = start(lab, gpus, ELAUNCH_RELEASE_TIMEOUT="3600")
    if ending == "failure":
        os.kill(worker, signal.SIGKILL)
        worker = agent.wait_told("up", round=1)[0]["pid"]
    gpus.set_memory(0, {worker: 9000})
    if ending == "done":
        lab.touch("done")
    else:
        os.kill(worker, signal.SIGKILL)
    if ending == "signal":
        agent.wait_said("still holds")
        agent.signal(signal.SIGTERM)
    assert agent.wait() == status


def test_a_job_that_goes_on_after_its_last_restart_still_waits(lab, gpus, etcd):
    """A worker fails, with no restart left. Then its peer's node turns out to be lost, which costs none."""
    flags = ["--nnodes=1:2", "--max-restarts=0", "--rdzv-conf=lease_ttl=3,quiet_window=0", *etcd_flags(etcd)]
    agent, _ = start(lab, gpus, *flags)
    doomed = lab.start("--warm=off", *flags, "script.py")
    doomed.wait_told("up", world=2)
    [worker] = agent.wait_told("up", world=2)
    gpus.set_memory(0, {0: 9 * 1024})
    doomed.signal_node(signal.SIGKILL)
    os.kill(worker["pid"], signal.SIGKILL)
    agent.wait_said("waiting up to 60 s before the next round: GPU 0 still holds")
    assert not agent.told("up", round=worker["round"] + 1)
    gpus.set_memory(0, {})
    agent.wait_told("up", round=worker["round"] + 1)
    lab.touch("done")
    assert agent.wait() == 0


@pytest.mark.slow
def test_a_restart_waits_for_a_process_that_outlasts_sigkill(lab):
    """A traced process cannot be reaped until its tracer has seen its end."""
    script = lab.script(
        f"import subprocess; tell('child', child=subprocess.Popen(['sleep', '999']).pid); {UNTIL_DONE}"
    )
    agent = lab.start("--max-restarts=1", "--warm=off", script)
    worker, child = agent.wait_told("up")[0]["pid"], agent.told("child")[0]["child"]
    assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, child, None, None) == 0
    os.kill(worker, signal.SIGKILL)
    try:
        agent.wait_said(
            f"waiting up to 60 s before the next round: pid {child} of the last round has not ended"
        )
        assert not agent.told("up", round=1)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    os.kill(agent.wait_told("child", round=1)[0]["child"], signal.SIGKILL)
    finish(lab, agent)


def test_gpus_are_counted_through_the_driver_and_a_broken_one_is_the_nodes_fault(lab, gpus):
    flags = [
        "--nproc-per-node=gpu",
        "--virtual-local-rank",
        lab.script("tell(os.environ['CUDA_VISIBLE_DEVICES'])"),
    ]
    agent = gpus.start(*flags, env={"CUDA_VISIBLE_DEVICES": "2,0"})
    assert agent.wait() == 0
    assert [[worker["rank"] for worker in agent.told(gpu)] for gpu in "012"] == [[1], [], [0]]
    lab.touch("driver-broken")
    agent = gpus.start(*flags)
    assert agent.wait() == 75
    [line] = agent.stderr.splitlines()
    assert "error 803" in line
