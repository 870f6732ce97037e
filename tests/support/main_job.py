"""The job that elaunch is for: DDP on two nodes that meet on etcd, a killed worker, and a warm restart."""

import os
import re
import signal

from tests.support.agents import ROOT, etcd_flags
from tests.support.waiting import wait_until

# Round 0 stands still after its first checkpoint, so the job cannot finish before the kill.
_HELD_EXAMPLE = f"""
    import runpy

    def replace_and_hold(source, target, replace=os.replace):
        replace(source, target)
        if target == "checkpoint.pt":
            wait_for("never")

    if ROUND == 0:
        os.replace = replace_and_hold
    runpy.run_path({str(ROOT / "examples/train_ddp.py")!r}, run_name="__main__")
"""


def run_main_job(lab, etcd, *launcher, workers=2, flags=()):
    """`launcher` is the command that starts elaunch, and `workers` counts those of one node."""
    flags = ["--nnodes", 2, "--nproc_per_node", workers, "--max_restarts", 3, "--warm=always", *flags]
    command = [*launcher, *flags, *etcd_flags(etcd), lab.script(_HELD_EXAMPLE), "--steps", 100]
    agents, ranks = [lab.spawn(*command) for _ in range(2)], list(range(2 * workers))

    def output():
        return "".join(agent.stdout for agent in agents)

    def wait_for(condition, what):
        wait_until(lambda: condition() or agents[0].process.poll(), lambda: f"{what} from {agents}", 150)
        assert condition(), agents
        return condition()

    victim = wait_for(lambda: re.search(rf"rank {ranks[-1]} \(pid (\d+)\)", output()), "the last rank")
    wait_for((lab.folder / "checkpoint.pt").exists, "a checkpoint")
    for agent in agents:
        agent.wait_said("warm starts are ready")
    os.kill(int(victim[1]), signal.SIGKILL)

    assert [agent.wait(150) for agent in agents] == [0, 0]
    starts = re.findall(r"rank (\d) \(pid \d+\) starts at step (\d+)", output())
    assert sorted((int(step), int(rank)) for rank, step in starts) == [(s, r) for s in (0, 50) for r in ranks]
    assert "step 100" in output()
    for agent in agents:
        ending = rf"round 0 ended: rank {ranks[-1]} on \S+ was killed by SIGKILL.*; restarting \(2 of 3"
        assert re.search(ending, agent.stderr)
        assert re.search(r"round 1 started: .*, warm", agent.stderr)
