"""Real jobs: the message, the event, `elaunchctl profile` and `elaunchctl swap`."""

import json
import os
import re
import signal

import pytest

from tests.support.agents import ELAUNCH, UNTIL_DONE, embedded_flags
from tests.support.roles import job_file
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
def test_ranks_that_spin_for_a_gpu_are_not_blamed_and_warm_workers_are_read(lab, ctl):
    """The GPU is synthetic: a file with its driver's name, and C code that spins at an innocent line."""
    script = lab.script("""
        import functools
        os.makedirs("dev", exist_ok=True)
        driver = os.open("dev/nvidia0", os.O_CREAT | os.O_RDONLY)
        loss = type("Tensor", (), {"__lt__": functools.partial(sum, range(10**6))})()
        tell("up")
        while not os.path.exists("done"):
            if RANK or not ROUND:
                time.sleep(0.05)
            elif loss < 0:
                pass
    """)
    agent = lab.start("--nproc-per-node=2", "--max-restarts=1", "--warm=always", script)
    agent.wait_said("warm starts are ready")
    os.kill(agent.wait_told("up", 2)[0]["pid"], signal.SIGKILL)
    agent.wait_told("up", 2, round=1)
    text = ctl("profile", "--seconds=1").stdout
    lab.touch("done")
    assert agent.wait() == 0 and re.search("round 1 started: .*, warm", agent.stderr)
    assert re.search(
        r"the other ranks: (9\d|100)% waiting for the GPU.*\nrank 1 on .* differs: .*time\.sleep", text
    )


@pytest.mark.slow
def test_where_memory_cannot_be_read_heartbeats_before_the_collective_name_the_rank(lab, ctl):
    script = lab.script("""
        import ctypes
        from elaunch.collectives import StoreCollectives
        from elaunch.worker import heartbeat
        ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        ranks = StoreCollectives.from_env()
        for step in range(100_000):
            time.sleep(0.1 if RANK == 2 else 0.005)
            heartbeat(step % 50)  # as when each epoch counts from 0
            if ranks.all_sum(f"step{step}", int(os.path.exists("done"))):
                break
    """)
    as_a_user = ["setpriv", "--bounding-set=-sys_ptrace"] * (os.geteuid() == 0)
    agent = lab.spawn(*as_a_user, ELAUNCH, "--nproc-per-node=3", script)
    agent.wait_said(r"rank 2 on .* is steadily slower: it reaches each step \d+ ms after the other ranks")
    assert "does not let the agent read its memory" in ctl("profile", status=1).stderr
    lab.touch("done")
    assert agent.wait() == 0 and agent.stderr.count("steadily slower") == 1


@pytest.mark.slow
def test_a_role_is_profiled_by_its_name(lab, ctl):
    agent = lab.start(job_file(lab, learner={"nproc_per_node": 2}, judge={}))
    agent.wait_told("up", 3)
    assert "--role" in ctl("profile", status=2).stderr
    assert ctl("profile", "--role=learner", "--seconds=0.5").stdout.startswith("2 ranks, sampled for 500 ms")
    lab.touch("done")
    assert agent.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("names", [("host", "HOST"), ("well", "rack 7; $HOME")])
def test_where_a_name_would_not_do_the_advice_to_swap_gives_an_id(lab, ctl, start, names):
    lab.touch("sick")
    first, sick = (
        start(name, f"--node-name={names[n]}", f"--node-rank={n}") for n, name in enumerate(("well", "sick"))
    )
    sick.wait_told("up")
    spare = start("spare", "--node-name=host")
    ctl("swap", first.wait_said("`elaunchctl swap ([0-9a-f]{12})`")[1])
    assert spare.wait_told("up")[0]["rank"] == 1 and sick.wait() == 143
    lab.touch("done")
    assert [first.wait(), spare.wait()] == [0, 0]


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


@pytest.mark.slow
def test_swapping_the_first_node_neither_loses_nor_repeats_a_step(lab, ctl):
    script = lab.script("""
        from elaunch.training import steps
        for step in steps(100_000, state={}):
            time.sleep(0.02)
            tell("step", step=step)
            if ROUND and step % 10 == 0:
                tell("again"); wait_for("never")
    """)
    flags = [*embedded_flags(), "--nnodes=2", "--warm=off", "--checkpoint-dir=saved"]
    first = lab.start(*flags, "--node-name=first", "--node-rank=0", script)
    second = lab.start(*flags, "--node-name=second", "--node-rank=1", script)
    wait_until(lambda: first.told("step") and second.told("step"), first)
    spare = lab.start(*flags, "--node-name=spare", script)
    wait_until(lambda: ctl.start("swap", "first").wait() == 0, "the spare to be ready")
    for agent in (second, spare):
        agent.wait_told("again")
    assert first.wait() == 143
    for agents in ([first, spare], [second]):
        made = [each["step"] for agent in agents for each in agent.told("step")]
        assert made == list(range(1, len(made) + 1))


@pytest.mark.slow
def test_without_heartbeats_a_rank_is_named_though_the_others_do_nothing_but_wait(lab):
    script = lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.zeros(1)
        while True:
            if RANK:
                time.sleep(0.5)
            dist.all_reduce(total)
    """)
    agent = lab.start("--nproc-per-node=2", "--warm=off", script)
    wait_until(lambda: re.search("rank 1 on .* is steadily slower", agent.stderr), agent, 150)
