"""Whatever stands still on one node, the job goes on."""

import contextlib
import ctypes
import fcntl
import os
import re
import shutil
import signal
import subprocess
import urllib.error
import urllib.request

import psutil
import pytest

from tests.support.agents import ELAUNCH, UNTIL_DONE, embedded_flags, etcd_flags
from tests.support.waiting import free_port, freeze, wait_until

FAIL_ON_CUE = """
    tell('up')
    if ROUND == 0:
        wait_for(os.environ.get('CUE', 'never'))
        sys.exit(3)
    wait_for('done')
"""
# Stands in for a dead file server: while the file `hang` exists, the agent's calls on paths in one folder block.
HANGING_FOLDER = """
    import os, sys, threading, time
    def block(event, arguments):
        if arguments and isinstance(arguments[0], str) and arguments[0].startswith(os.environ["HANGING"]):
            if os.path.exists("hang") and threading.current_thread() is threading.main_thread():
                os.write(2, f"BLOCKED THE LOOP: {event} {arguments[0]}\\n".encode())
            while os.path.exists("hang"):
                time.sleep(0.01)
    if "RANK" not in os.environ:
        sys.addaudithook(block)
"""
PTRACE_ATTACH = 16


def keeper_of(agent):
    return psutil.Process(agent.told("up")[0]["pid"]).parent()


def health_of(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz", timeout=30).read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def finish(lab, agents):
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0] * len(agents)


def start_pair(lab, *own_flags, env=None):
    """The second node's worker fails when the file `fail` appears."""
    flags = ["--nnodes=2", "--max-restarts=1", *embedded_flags(), lab.script(FAIL_ON_CUE)]
    agents = [lab.start(*own_flags, *flags, env=env), lab.start(*flags, env={"CUE": "fail"})]
    for agent in agents:
        agent.wait_told("up")
    return agents


@pytest.mark.slow
def test_a_stopped_keeper_is_continued(lab):
    agents = start_pair(lab)
    freeze(keeper_of(agents[0]).pid)
    lab.touch("fail")
    for agent in agents:
        agent.wait_told("up", round=1)
    assert "was stopped by a signal; continuing it" in agents[0].stderr
    finish(lab, agents)


@pytest.mark.slow
def test_a_keeper_that_cannot_be_continued_is_replaced(lab):
    agents = start_pair(lab, f"--metrics-port={(port := free_port())}")
    keeper = keeper_of(agents[0])
    assert health_of(port) == "ok\n"
    assert ctypes.CDLL(None).ptrace(PTRACE_ATTACH, keeper.pid, 0, 0) == 0
    os.waitpid(keeper.pid, 0)  # it has stopped
    lab.touch("fail")
    wait_until(lambda: health_of(port) == "the keeper process does not answer\n")
    assert os.WIFSIGNALED(os.waitpid(keeper.pid, 0)[1])
    for agent in agents:
        agent.wait_told("up", round=1)
    assert is_gone(agents[0].told("up", round=0)[0]["pid"]) and health_of(port) == "ok\n"
    finish(lab, agents)


def test_sigterm_ends_an_agent_whose_keeper_is_stopped(lab):
    agent = lab.start(lab.script(UNTIL_DONE))
    agent.wait_told("up")
    freeze(keeper_of(agent).pid)
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143


@pytest.mark.slow
def test_a_node_whose_program_hangs_in_exec_sits_out_and_comes_back(lab):
    """Opening a file blocks while another process holds a lease on it."""
    program = shutil.copy("/bin/sh", lab.folder / "program")
    flags = [
        "--nnodes=1:2",
        "--rdzv-conf=last_call_timeout=0.1,cool_down=0.1",
        *embedded_flags(),
        "--no-python",
    ]
    script = ["-c", "echo size $WORLD_SIZE >&2; until [ -e done ]; do sleep 0.05; done"]
    sound = lab.start(*flags, "/bin/sh", *script)
    sound.wait_said("size 1")
    previous = signal.signal(signal.SIGIO, lambda *_: None)
    try:
        with open(program, "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            hanging = lab.start(*flags, program, *script)
            sound.wait_said("(?s)size 2.*size 1")
            assert re.search(r"program did not start within 15 s; regrouping \(no restart", sound.stderr)
            assert "this node sits out until" in hanging.stderr
    finally:
        signal.signal(signal.SIGIO, previous)
    hanging.wait_said("size 2")
    finish(lab, [sound, hanging])


@pytest.mark.slow
def test_the_keeper_kills_the_workers_of_a_frozen_agent_before_the_next_round(lab, etcd):
    flags = ["--nnodes=1:2", "--rdzv-conf=lease_ttl=4", *etcd_flags(etcd), lab.script(UNTIL_DONE)]
    frozen, other = agents = [lab.start(*flags) for _ in range(2)]
    stale = frozen.wait_told("up", world=2)[0]
    other.wait_told("up", world=2)
    freeze(frozen.pid)
    other.wait_told("up", world=1, round=stale["round"] + 1)
    assert is_gone(stale["pid"])
    frozen.signal(signal.SIGCONT)
    for agent in agents:
        assert agent.wait_told("up", 2, world=2)[1]["restarts"] == 0
    finish(lab, agents)


def test_a_frozen_agent_of_a_job_of_one_node_keeps_its_workers(lab, etcd):
    agent = lab.start("--rdzv-conf=lease_ttl=4", *etcd_flags(etcd), lab.script(UNTIL_DONE))
    pid = agent.wait_told("up")[0]["pid"]
    freeze(agent.pid)
    # Once a job that was frozen later has been fenced, any deadline of the first has passed.
    flags = ["--nnodes=1:2", "--rdzv-conf=lease_ttl=4", *etcd_flags(etcd), "script.py"]
    witness = lab.start(*flags)
    fenced = witness.wait_told("up")[0]["pid"]
    freeze(witness.pid)
    wait_until(lambda: is_gone(fenced), "the other job's fence")
    assert not is_gone(pid)
    witness.signal_node(signal.SIGKILL)
    agent.signal(signal.SIGCONT)
    finish(lab, [agent])


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "flag"), [(64, "--duplicate-stdout-filters=y"), (256, "--tee=1")])
def test_a_flood_of_output_costs_no_lease(lab, etcd, workers, flag):
    flags = ["--nnodes=2", "--rdzv-conf=lease_ttl=4", *etcd_flags(etcd), "--no-python"]
    # The limit on a file's size keeps the disk from filling. The agent still handles every line.
    flooded = lab.spawn(
        *("prlimit", "--fsize=1000000", ELAUNCH, f"--nproc-per-node={workers}", flag, *flags, "yes"),
        stdout=subprocess.DEVNULL,
    )
    quiet = lab.start(*flags, "sh", "-c", "sleep 7; echo two leases later >&2; sleep 100")
    quiet.wait_said("two leases later|ended")
    assert "ended" not in quiet.stderr + flooded.stderr and "cannot reach" not in flooded.stderr
    flooded.signal(signal.SIGTERM)
    assert flooded.wait() == 143


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["logs", "tmp"])
def test_a_folder_that_hangs_as_a_worker_fails_holds_up_no_round(lab, folder):
    for name in ("logs", "tmp", "site"):
        (lab.folder / name).mkdir()
    lab.script(HANGING_FOLDER, "site/sitecustomize.py", prelude="")
    env = {"PYTHONPATH": "site", "HANGING": str(lab.folder / folder), "TMPDIR": str(lab.folder / "tmp")}
    agents = start_pair(lab, "--log-dir=logs", "--metrics-port=0", env=env | {"CUE": "fail"})
    lab.touch("hang"), lab.touch("fail")
    for agent in agents:
        agent.wait_told("up", round=1)
    agents[0].wait_said("does not answer")
    (lab.folder / "hang").unlink()
    finish(lab, agents)
    assert "BLOCKED" not in agents[0].stderr


def test_a_worker_that_uses_up_the_users_threads_is_restarted(lab):
    script = """
        import threading
        threading.stack_size(2**16)
        for _ in range(1000 if ROUND == 0 else 0):
            try:
                threading.Thread(target=time.sleep, args=[100], daemon=True).start()
            except RuntimeError:
                tell("full"); wait_for("fail"); sys.exit(3)
        tell("up")
    """
    # The limit counts all of a user's threads, and does not bind root.
    own_user = ["unshare", "--user", "--map-current-user"]
    if os.geteuid() == 0:
        caps = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override", "--securebits=+no_setuid_fixup"]
        own_user = ["setpriv", f"--reuid={2**20 + os.getpid()}", *caps]
    flags = ["--max-restarts=1", "--log-dir=logs", "--tee=3", lab.script(script)]
    agent = lab.spawn(*own_user, "prlimit", "--nproc=60", ELAUNCH, *flags)
    agent.wait_told("full")
    lab.touch("fail")
    assert agent.wait() == 0 and agent.told("up", round=1) and "Traceback" not in agent.stderr


@pytest.mark.parametrize("victim", ["agent", "worker"])
def test_pythons_resource_tracker_gets_to_remove_shared_memory(lab, victim):
    script = """
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=4096)
        tell("up", name=memory.name); wait_for("never")
    """
    agent = lab.start(lab.script(script))
    worker = agent.wait_told("up")[0]
    assert os.path.exists(path := f"/dev/shm/{worker['name']}")
    os.kill(agent.pid if victim == "agent" else worker["pid"], signal.SIGKILL)
    agent.wait()
    lab.wait_empty()
    assert not os.path.exists(path)
