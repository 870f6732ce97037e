"""`restart_from_here()`: what later rounds keep, and when they start from the top instead."""

import os
import signal
import sys
import textwrap

import psutil
import pytest

from tests.support.agents import embedded_flags
from tests.warm.rig import Job

OFFERED = "later rounds will start at restart_from_here"


def script(lab, set_up="", facts="", after=""):
    lines = [
        "from elaunch.worker import heartbeat, restart_from_here",
        "made_by = os.getpid()",
        textwrap.dedent(set_up),
        "restart_from_here()",
        "RANK, ROUND, WORLD = (int(os.environ[name]) for name in ('RANK', 'ELAUNCH_ROUND', 'WORLD_SIZE'))",
        textwrap.dedent(after),
        f"tell('up', kept=made_by != os.getpid(), {facts})",
        "wait_for('done')",
    ]
    return lab.script("\n".join(lines), prelude=WITHOUT_READS)


# The usual prelude reads the round's variables, which would send every round to the top.
WITHOUT_READS = """\
import json, os, signal, sys, time
def tell(what, **facts):
    facts |= dict(what=what, rank=RANK, round=ROUND, world=WORLD, pid=os.getpid())
    os.write(1, f"TOLD {json.dumps(facts)}\\n".encode())
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def started(lab, *arguments, **options):
    job = Job(lab, *arguments, **options)
    job.agent.wait_said(OFFERED)
    return job


def why_from_the_top(job, signum=signal.SIGKILL):
    assert not any(worker["kept"] for worker in job.restart(signum))
    return job.agent.wait_said(rf"round {job.round} starts from the top of the script: (.*)\n")[1]


@pytest.mark.slow
def test_later_rounds_keep_the_set_up_and_get_their_own_variables(lab):
    set_up = """
        import random, numpy, elaunch.checkpoint, elaunch.training
        print("set-up")
        steps, data = [], open("data")
        data.buffer.raw.read(2)
        random.seed(int(os.environ["LOCAL_RANK"]))
        own = random.Random()
    """
    facts = """steps=steps, read=data.read(), seeded=random.random(), port=os.environ["MASTER_PORT"],
        unseeded=[numpy.random.rand(), own.random()], count=os.environ["TORCHELASTIC_RESTART_COUNT"]"""
    (lab.folder / "data").write_text("abcd")
    job = started(lab, script(lab, set_up, facts, after="steps.append(ROUND); heartbeat()"))
    rounds = [job.up(), job.restart(), job.restart()]
    job.finish()
    assert job.agent.stdout.count("set-up") == 2
    for number, workers in enumerate(rounds):
        seen = [(w["kept"], w["steps"], w["read"], w["count"], round(w["seeded"], 3)) for w in workers]
        assert seen == [(number > 0, [number], "cd", str(number), draw) for draw in (0.844, 0.134)]
    assert len({draw for workers in rounds for worker in workers for draw in worker["unseeded"]}) == 12
    assert len({workers[0]["port"] for workers in rounds}) > 1


def test_restart_arguments_arrive(lab):
    job = started(lab, "--restart-args=--resume last.pt", script(lab, facts="argv=sys.argv[1:]"), "--lr=1")
    assert "arguments have changed" in why_from_the_top(job)
    rounds = [job.up(), job.restart()]
    assert [(w["kept"], w["argv"]) for w, _ in rounds] == [
        (kept, ["--lr=1", "--resume", "last.pt"]) for kept in (False, True)
    ]


@pytest.mark.parametrize("edited", ["script.py", "own.py"])
def test_an_edit_sends_the_round_to_the_top(lab, edited):
    (lab.folder / "own.py").touch()
    job = started(lab, script(lab, "import own"))
    with open(lab.folder / edited, "a") as file:
        file.write("# edited\n")
    assert edited in why_from_the_top(job)
    assert all(worker["kept"] for worker in job.restart())


def test_a_quick_failure_sends_the_round_to_the_top(lab):
    job = started(lab, script(lab))
    assert "round 0 failed" in why_from_the_top(job, signal.SIGSEGV)


@pytest.mark.parametrize(("set_up", "kept"), [("size = os.environ['WORLD_SIZE']", False), ("", True)])
def test_a_resize_matters_only_to_a_set_up_that_read_the_size(lab, set_up, kept):
    flags = ["--nnodes=1:2", *embedded_flags(), "--rdzv-conf=quiet_window=0.1", script(lab, set_up)]
    first = lab.start(*flags)
    first.wait_said(OFFERED)
    lab.start(*flags)
    assert first.wait_told("up", world=2)[0]["kept"] == kept
    assert ("the set-up read WORLD_SIZE, which has changed" in first.stderr) != kept


def test_a_killed_restart_point_costs_only_the_set_up(lab):
    job = started(lab, script(lab), workers=1)
    worker = psutil.Process(job.up()[0]["pid"])
    (point,) = [p for p in job.agent.tree() if p != worker and p.cmdline() == worker.cmdline()]
    point.kill()
    assert "has died" in why_from_the_top(job)


HAZARDS = {
    "the thread saver was running": "import threading as t; t.Thread(None, time.sleep, 'saver', [999]).start()",
    "it had a child process": "import subprocess; child = subprocess.Popen(['sleep', '999'])",
    "it had asked for a checkpoint": "from elaunch import checkpoint; checkpoint.latest()",
    "a socket was open": "import socket; pair = socket.socketpair()",
    "a process group was open": "import torch.distributed as d; d.init_process_group('gloo')",
    "OpenMP had run on several threads": "import torch; torch.ones(10**6).exp().sum()",
}


@pytest.mark.slow
@pytest.mark.parametrize("why", HAZARDS)
def test_a_process_that_cannot_be_forked_says_why_and_starts_from_the_top(lab, why):
    after = HAZARDS[why] if "OpenMP" in why else ""  # in a fork, this would hang
    job = Job(lab, script(lab, HAZARDS[why], after=after), workers=1, env={"OMP_NUM_THREADS": "2"})
    job.agent.wait_said(f"restart_from_here\\(\\) has no effect: .*{why}")
    assert why in why_from_the_top(job)


@pytest.mark.slow
def test_ddp_trains_on_from_a_model_that_was_built_before_the_line(lab):
    set_up = (
        "import torch; torch.manual_seed(0); model = torch.nn.Linear(4, 1); model(torch.ones(4)).backward()"
    )
    after = """
        torch.distributed.init_process_group("gloo")
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        parallel(torch.rand(4) + RANK).backward()
    """
    job = started(lab, script(lab, set_up, "gradient=model.weight.grad.tolist()", after))
    first, second = job.up(), job.restart()
    assert [(w["kept"], w["gradient"]) for w in second] == [(True, first[0]["gradient"])] * 2


def test_an_exception_after_the_line_is_reported_as_usual(lab):
    job = started(lab, "--max-restarts=1", script(lab, after="if ROUND: raise ValueError('bad batch')"))
    os.kill(job.up()[0]["pid"], signal.SIGKILL)
    assert job.agent.wait() == 1 and "exited with code 1: ValueError: bad batch" in job.agent.stderr


def test_it_does_nothing_outside_elaunch_or_with_warm_off(lab):
    job = Job(lab, "--warm=off", script(lab))
    assert not any(worker["kept"] for worker in job.restart())
    assert "restart_from_here" not in job.agent.stderr
    assert lab.spawn(sys.executable, "-c", "import elaunch.worker as w; w.restart_from_here()").wait() == 0
