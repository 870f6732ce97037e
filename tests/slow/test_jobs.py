"""Real jobs: the message, the event, `elaunchctl profile` and `elaunchctl swap`."""

import json
import re

import pytest

from tests.support.agents import UNTIL_DONE, embedded_flags
from tests.support.waiting import wait_until

SCRIPT = """
    from elaunch.collectives import StoreCollectives
    from elaunch.worker import heartbeat

    def load_batch():
        time.sleep(0.1 if os.environ.get("NODE") == "sick" and os.path.exists("sick") else 0.005)

    ranks = StoreCollectives.from_env()
    for step in range(100_000):
        load_batch()
        time.sleep(0.02)
        if ranks.all_sum(f"step{step}", int(os.path.exists("done"))):
            break
        heartbeat(step)
        if step in (1, 600):
            tell("up" if step == 1 else "settled", node=os.environ.get("NODE"))
"""
LINE = r"script\.py:15 in load_batch \(time\.sleep\(0\.1 if"


@pytest.fixture
def start(lab):
    shared = [*embedded_flags(), "--nnodes=2", "--warm=off", "--log-dir=logs", "--on-event=cat >>events"]
    script = lab.script(SCRIPT)

    def start(name, *flags):
        return lab.start(*shared, f"--node-name={name}", *flags, script, env={"NODE": name})

    return start


def test_a_profile_names_the_rank_that_differs_and_writes_folded_stacks(lab, ctl, start):
    lab.touch("sick")
    agents = [start("well", "--node-rank=0", "--nproc-per-node=2"), start("sick", "--node-rank=1")]
    agents[1].wait_told("up")
    head, odd, others, finding = ctl("profile", "--seconds=1", "-o", "stacks.txt").stdout.splitlines()
    assert re.fullmatch(r"3 ranks, sampled for 1\.0 s; a step takes \d+ ms", head)
    assert re.match(r"rank 2: \d+% loading, ", odd) and re.match(
        r"the other ranks: \d+% waiting for others", others
    )
    assert re.match(
        rf"rank 2 on sick differs: it spends \d+% of its time loading, above all at {LINE}", finding
    )
    stacks = dict(line.rsplit(" ", 1) for line in (lab.folder / "stacks.txt").read_text().splitlines())
    heaviest = max(
        (each for each in stacks if each.startswith("rank 2;")), key=lambda each: int(stacks[each])
    )
    assert re.fullmatch(
        r"rank 2;<module> \(.*script.py:19\);load_batch \(.*script.py:15\);\[loading\]", heaviest
    )
    assert {each.partition(";")[0] for each in stacks} == {"rank 2", "other ranks"}
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0, 0]


@pytest.mark.slow
def test_a_profile_of_an_even_job_and_bad_requests(lab, ctl, start):
    agents = [start("well", "--node-rank=0"), start("fine", "--node-rank=1")]
    agents[1].wait_told("up")
    found = ctl("profile", "--seconds=1", "-o", "missing/stacks.txt", status=2)
    assert re.search(r"time: .*% computing.*\n +\d+% at script\.py:20 in <module>", found.stdout)
    assert found.stdout.endswith("no rank keeps the others waiting\n") and "cannot write" in found.stderr
    for seconds in ("0", "nan", "1e9", "soon"):
        assert "--seconds" in ctl("profile", f"--seconds={seconds}", status=2).stderr
    assert "has no spare that is ready, so nothing was changed" in ctl("swap", "fine", status=1).stderr
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0, 0] and not agents[0].told("up", round=1)


@pytest.mark.slow
def test_a_program_that_is_not_python_gives_no_samples_and_says_so(lab, ctl):
    agent = lab.start("--no-python", "sh", "-c", "echo up >&2; exec sleep 1000")
    agent.wait_said("up")
    assert "gave no samples: it is not an ordinary build of CPython" in ctl("profile", status=1).stderr


@pytest.mark.slow
def test_a_round_that_ends_while_it_is_sampled_restarts_as_usual(lab, ctl):
    agent = lab.start("--nproc-per-node=2", lab.script(UNTIL_DONE))
    agent.wait_told("up", 2)
    sampling = ctl.start("profile", "--seconds=600")
    sampling.wait_said("still sampling")
    ctl("restart")
    agent.wait_told("up", 2, round=1)
    assert sampling.wait() == 0 and re.match(r"2 ranks, sampled for \d+\.\d s\n", sampling.stdout)
    lab.touch("done")
    assert agent.wait() == 0 and "failed" not in agent.stderr


@pytest.mark.slow
def test_a_slowdown_is_said_once_and_sent_and_its_node_is_swapped_for_a_spare(lab, ctl, start):
    first, sick = start("well", "--node-rank=0"), start("sick", "--node-rank=1")
    sick.wait_told("up")
    spare = start("spare")
    first.wait_told("settled")
    lab.touch("sick")
    hint = r"\. The job has 1 spare, and `elaunchctl swap sick` puts one in its place"
    first.wait_said(rf"rank 1 on sick is steadily slower: the other ranks wait for it .* at {LINE}.*{hint}")
    first.wait_said(
        rf"the job has slowed down: .* 1\d\d ms, where it used to take \d\d ms; .*rank 1 on sick{hint}"
    )
    assert "runs no workers" in ctl("swap", "spare", status=2).stderr
    assert "and node spare takes its place" in ctl("swap", "sick").stdout
    [worker] = spare.wait_told("up")
    assert (worker["rank"], worker["world"], worker["restarts"], sick.wait()) == (1, 2, 0, 143)
    lab.touch("done")
    assert [first.wait(), spare.wait()] == [0, 0]
    said = "".join(agent.stderr for agent in (first, sick, spare))
    assert said.count("steadily slower") == said.count("has slowed down") == 1
    wait_until(lambda: "verdict" in (lab.folder / "events").read_text(), "the last event")
    events = [json.loads(line) for line in (lab.folder / "events").read_text().splitlines()]
    assert [each["event"] for each in events] == ["straggler", "slowdown", "restart", "verdict"]
    assert "elaunchctl swap sick" in events[1]["message"]
