"""A node's checkpoints outlive its holder and its keeper."""

import contextlib
import signal
import uuid
from pathlib import Path

import pytest

from tests.checkpoints.rig import (
    ON_REQUEST,
    STATES,
    buffers_of,
    holder_of,
    next_start,
    save,
    start_node,
    stored_steps,
    wait_safe,
)
from tests.support.agents import ELAUNCH
from tests.support.waiting import wait_until

MEMORY_CGROUP = Path("/sys/fs/cgroup/memory")


def start(lab, script=ON_REQUEST, place="memory", **options):
    agent = start_node(
        lab,
        "--nproc-per-node=2",
        "--max-restarts=9",
        "--checkpoint-dir=stored",
        lab.script(script),
        **options,
    )
    agent.wait_told("up", 2)
    save(lab, agent, 1, place="storage")
    save(lab, agent, 2, place=place)
    return agent


def in_holders(lab, code):
    lab.script(
        f"import os, sys\nif 'holder.main()' in ' '.join(sys.orig_argv):\n{code}", "sitecustomize.py", ""
    )
    return {"PYTHONPATH": str(lab.folder)}


@pytest.mark.parametrize(
    "victim", [holder_of, lambda agent: holder_of(agent).parent()], ids=["holder", "keeper"]
)
def test_a_kill_costs_a_restart_and_no_checkpoint(lab, victim):
    agent = start(lab)
    for step in (2, 3):
        assert next_start(agent, victim(agent).kill) == step
        save(lab, agent, step + 1)
    assert stored_steps(lab.folder / "stored") == [1]
    lab.touch("done")
    assert agent.wait() == 0 and stored_steps(lab.folder / "stored") == [1, 4]


@pytest.mark.slow
def test_an_exception_in_the_last_write_loses_nothing(lab):
    code = """
    from elaunch.agent.checkpoints.buffers import SharedBuffer
    def write(*arguments, real=SharedBuffer.write):
        if os.path.exists("raise"):
            os.remove("raise")
            raise ValueError("a bug")
        real(*arguments)
    SharedBuffer.write = write
"""
    agent = start(lab, env=in_holders(lab, code))
    lab.touch("raise")
    lab.touch("done")
    assert agent.wait() == 0 and "ValueError: a bug" in agent.stderr
    assert stored_steps(lab.folder / "stored") == [1, 2]


@pytest.mark.slow
def test_a_holder_that_keeps_dying_ends_the_node_and_its_checkpoint_is_written_out(lab):
    agent = start(lab, env=in_holders(lab, "    os.path.exists('die') and os._exit(1)"))
    lab.touch("die")
    holder_of(agent).kill()
    assert agent.wait() == 74 and "the checkpoint holder keeps dying" in agent.stderr
    lab.touch("done")
    resumed = lab.run("--nproc-per-node=2", "--checkpoint-dir=rescued-checkpoints", "script.py")
    assert resumed.told("up")[0]["step"] == 2


@pytest.mark.slow
def test_a_buffer_that_the_agent_cannot_open_is_not_used(lab):
    code = """
        import os
        def refuse(path, flags, *arguments, real=os.open, **options):
            if str(path).startswith("/proc/") and "/fd/" in str(path) and flags == os.O_RDWR:
                raise OSError(24, "Too many open files")
            return real(path, flags, *arguments, **options)
        os.open = refuse
    """
    lab.script(code, "sitecustomize.py", "")
    agent = start(lab, place="storage", env={"PYTHONPATH": str(lab.folder)})
    assert next_start(agent, holder_of(agent).kill) == 2 and "straight to" in agent.stderr


def test_the_holder_may_open_as_many_files_as_the_agent(lab):
    agent = lab.spawn("sh", "-c", f"ulimit -Sn 256; exec {ELAUNCH} --metrics-port=0 {lab.script(ON_REQUEST)}")
    agent.wait_told("up")
    soft, hard = holder_of(agent).rlimit(7)
    assert soft == hard > 256


@pytest.mark.optin  # it needs root, and version 1 of the memory cgroup
def test_under_a_cgroups_limit_checkpoints_give_way_and_the_job_ends(lab):
    own = next(line for line in Path("/proc/self/cgroup").read_text().split() if ":memory:" in line)
    (group := MEMORY_CGROUP / own.split(":")[2].lstrip("/") / f"elaunch-test-{uuid.uuid4().hex}").mkdir()
    script = f"""{STATES}
saved = checkpoint.latest()
weights = saved.load() if saved else np.zeros(80 * 2**17)
for step in range(saved.step + 1 if saved else 1, 13):
    weights += 1
    if step > 6:
        np.ones(290 * 2**17)  # a peak between two saves
    checkpoint.save(step, weights)
    time.sleep(0.2)
assert (weights == 12).all()
"""
    try:
        (group / "memory.limit_in_bytes").write_text(str(560 * 2**20))
        command = f"echo $$ > {group}/cgroup.procs; exec {ELAUNCH} --warm=off --max-restarts=5 --checkpoint-dir=stored"
        agent = lab.spawn("sh", "-c", f"{command} {lab.script(script)}")
        assert agent.wait(150) == 0 and "memory ran out while checkpoints took" in agent.stderr
        assert stored_steps(lab.folder / "stored")[-1] == 12
    finally:
        lab.close()
        lab.wait_empty()
        group.rmdir()


@pytest.mark.slow
def test_no_save_ends_before_the_agent_holds_its_buffer(lab):
    body = """
        import numpy as np
        from elaunch import checkpoint
        tell("up", step=(saved := checkpoint.latest()) and saved.step)
        if not saved:
            checkpoint.save(1, np.ones(9))
            wait_for("go")
            checkpoint.save(2, np.ones(2**20))
            open("saved", "w").close()
            time.sleep(600)
    """
    agent = start_node(lab, "--max-restarts=1", lab.script(body))
    wait_safe(agent, 1, "storage")
    agent.signal(signal.SIGSTOP)
    holder = holder_of(agent)
    lab.touch("go")
    wait_until(lambda: len(buffers_of(holder)) > 1, "a second buffer")
    with contextlib.suppress(AssertionError):
        wait_until((lab.folder / "saved").exists, timeout_s=1)
    has_ended = (lab.folder / "saved").exists()
    holder.kill()
    agent.signal(signal.SIGCONT)
    assert not has_ended and agent.wait() == 0
