"""What a job leaves behind: files in TMPDIR, and the output of its commands."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.agents import UNTIL_DONE
from tests.support.waiting import wait_until

SAVES = """
    from elaunch import checkpoint
    os.symlink(os.getcwd(), os.path.join(os.environ["ELAUNCH_WORKER_DIR"], "link"))
    checkpoint.save(1, {"rank": RANK})
    tell("up")
    wait_for("done")
"""


def test_the_keeper_empties_tmpdir_after_the_agent_is_killed(lab):
    agent = lab.start("--nproc-per-node=2", "--max-restarts=1", lab.script(SAVES))
    agent.wait_told("up", 2)
    agent.signal(signal.SIGKILL)
    lab.wait_empty()
    assert os.listdir(lab.env["TMPDIR"]) == [] and (lab.folder / "script.py").exists()


def test_so_it_does_after_the_caller_of_elastic_launch_is_killed(lab):
    program = f"""
        import sys
        from elaunch import LaunchConfig, elastic_launch
        elastic_launch(LaunchConfig(1, 1, 1), sys.executable)({lab.script(UNTIL_DONE)!r})
    """
    caller = lab.spawn(sys.executable, lab.script(program, "caller.py", prelude=""))
    caller.wait_told("up")
    os.killpg(caller.pid, signal.SIGKILL)
    lab.wait_empty()
    assert os.listdir(lab.env["TMPDIR"]) == []


def test_the_next_agent_removes_the_folder_of_a_node_that_was_killed_whole(lab):
    live = lab.start(lab.script(UNTIL_DONE))
    live.wait_told("up")
    in_use = os.listdir(lab.env["TMPDIR"])
    killed = lab.start("script.py")
    killed.wait_told("up")
    killed.signal_node(signal.SIGSTOP)
    killed.signal_node(signal.SIGKILL)
    killed.wait()
    assert len(os.listdir(lab.env["TMPDIR"])) == 2
    lab.run("--no-python", "true")
    assert os.listdir(lab.env["TMPDIR"]) == in_use
    lab.touch("done")
    assert live.wait() == 0


def memory_of(pid):
    """Return the process's resident bytes, and those of the files in memory that it holds open."""
    fds = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    return psutil.Process(pid).memory_info().rss + sum(
        os.path.getsize(fd) for fd in fds if os.path.isfile(fd)
    )


@pytest.mark.parametrize("flag", ["--on-event", "--health-check", "--preflight-command"])
def test_only_the_end_of_a_commands_output_is_kept(lab, flag):
    command = "flood() { head -c %d /dev/zero; touch flooded$1; until [ -e go$1 ]; do sleep 0.02; done; }; "
    command = command % 2**20 + "flood 1; head -c 16000000 /dev/zero; flood 2; echo its last words; exit 3"
    script = lab.script("ROUND or sys.exit(1); wait_for('done')")
    agent = lab.start("--max-restarts=1", "--warm=off", f"{flag}={command}", script)
    sizes = []
    for number in (1, 2):
        wait_until((lab.folder / f"flooded{number}").exists, lambda: agent)
        sizes.append(memory_of(agent.pid))
        lab.touch(f"go{number}")
    agent.wait_said("its last words")
    assert sizes[1] - sizes[0] < 8_000_000


def test_what_a_hook_leaves_in_the_background_may_go_on_printing(lab):
    hook = "(until [ -e go ]; do sleep 0.02; done; head -c 500000 /dev/zero && touch done) & exit 3"
    script = lab.script("ROUND or sys.exit(1); wait_for('done')")
    agent = lab.start("--max-restarts=1", f"--on-event={hook}", script)
    agent.wait_said("(?s)(?=.*the --on-event command exited)(?=.*round 1 started)")
    lab.touch("go")
    assert agent.wait() == 0
