import os
import re
import signal

from tests.support.agents import ROOT, etcd_flags
from tests.support.waiting import wait_until

# Round 0 stands still after its first checkpoint, so the job cannot finish before the kill.
HELD_EXAMPLE = f"""
    import runpy

    def replace_and_hold(source, target, replace=os.replace):
        replace(source, target)
        if target == "checkpoint.pt":
            wait_for("never")

    if ROUND == 0:
        os.replace = replace_and_hold
    runpy.run_path({str(ROOT / "examples/train_ddp.py")!r}, run_name="__main__")
"""


def test_two_nodes_on_etcd_resume_ddp_after_a_killed_worker(lab, etcd):
    flags = ["--nnodes", 2, "--nproc_per_node", 2, "--max_restarts", 3, *etcd_flags(etcd)]
    script = lab.script(HELD_EXAMPLE)
    agents = [lab.start(*flags, script, "--steps", 100) for _ in range(2)]

    def output():
        return "".join(agent.stdout for agent in agents)

    victim = wait_until(
        lambda: re.search(r"rank 3 \(pid (\d+)\)", output()), lambda: f"rank 3 in {agents}", 150
    )
    wait_until((lab.folder / "checkpoint.pt").exists, lambda: f"a checkpoint from {agents}", 150)
    os.kill(int(victim[1]), signal.SIGKILL)

    assert [agent.wait(150) for agent in agents] == [0, 0]
    starts = [
        (int(rank), int(step)) for rank, step in re.findall(r"rank (\d) .* starts at step (\d+)", output())
    ]
    assert sorted(rank for rank, step in starts if step == 0) == [0, 1, 2, 3]
    assert sorted(rank for rank, step in starts if step == 50) == [0, 1, 2, 3]
    assert "step 100" in output()
    for agent in agents:
        assert re.search(
            r"round 0 ended: rank 3 on \S+ was killed by SIGKILL; restarting \(2 of 3", agent.stderr
        )
