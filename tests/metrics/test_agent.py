"""What a real agent and its workers publish, and what handlers can do to a job."""

import json
import os
import re
import sys

import pytest

from elaunch.metrics import agent_pipe
from tests.support.agents import ROOT

HANDLERS = """
import json, os, threading, time
from elaunch.metrics import MetricHandler
from elaunch.metrics.events import EventHandler

class ToFile(MetricHandler):
    def __init__(self, path):
        self.file = open(path, "w", buffering=1)
    def emit(self, data):
        _, group, name, value = data
        print(json.dumps([group, name, value, data.rank]), file=self.file)

class Gated(ToFile):
    def emit(self, data):
        while not os.path.exists("open"):
            time.sleep(0.01)
        super().emit(data)

class Stuck(MetricHandler):
    def emit(self, item):
        threading.Event().wait()

class Raising(MetricHandler):
    def emit(self, item):
        raise RuntimeError("no route")

class StuckEvents(EventHandler):
    emit = Stuck.emit

class RaisingEvents(EventHandler):
    def __init__(self):
        open("built-once", "x").close()
    emit = Raising.emit
"""
TO_FILE = ["--metrics-handler=hooks:ToFile", "--metrics-cfg=path=metrics.jsonl"]
PUBLISH = "from elaunch.metrics import *\n"


@pytest.fixture(autouse=True)
def hooks(lab):
    lab.script(HANDLERS, "hooks.py", prelude="")


def published(lab):
    return [json.loads(line) for line in (lab.folder / "metrics.jsonl").read_text().splitlines()]


def test_the_agents_names_are_those_of_the_manual(lab):
    script = lab.script("time.sleep(600) if (ROUND, RANK) == (0, 0) else sys.exit(3 * (ROUND == 0))")
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--role=trainer", "--event-log-handler=console"]
    agent = lab.run(*flags, *TO_FILE, script)
    assert {(group, rank) for group, _, _, rank in published(lab)} == {("torchelastic", None)}
    values = {name: value for _, name, value, _ in published(lab)}
    values.pop("workers.trainer.healthy", None)  # workers this brief may be gone at the first look
    simple = ["run", "_rendezvous", "_assign_worker_ranks", "_initialize_workers", "_restart_workers"]
    local = ["_start_workers", "_stop_workers", "_monitor_workers"]
    keys = [f"SimpleElasticAgent.{step}" for step in simple] + [f"LocalElasticAgent.{step}" for step in local]
    assert all(values.pop(f"{key}.success") == 1 and values.pop(f"{key}.duration.ms") >= 0 for key in keys)
    outcomes = {"run_success_with_retries": 1, "run_success_no_retries": 0, "run_failed_with_retries": 0}
    outcomes |= {"run_failed_no_retries": 0, "run_total": 1, "flakiness": 50, "remaining_restarts": 0}
    assert values == {
        f"workers.trainer.{k}": v for k, v in (outcomes | {"failed": 1, "succeeded": 1}).items()
    }

    events = [json.loads(line) for line in agent.stderr.splitlines() if line.startswith('{"name"')]
    start = [("RENDEZVOUS", None), ("ASSIGN_WORKER_RANKS", None), ("START", 0), ("START", 1)]
    states = [
        *start,
        ("TERMINATED", 0),
        ("FAILED", 1),
        *start,
        ("SUCCEEDED", 0),
        ("SUCCEEDED", 1),
        ("SUCCEEDED", None),
    ]
    assert [(event["name"], event["metadata"]["global_rank"], event["source"]) for event in events] == [
        (f"torchelastic.worker.status.{state}", rank, "AGENT" if rank is None else "WORKER")
        for state, rank in states
    ]
    assert "exited with code 3" in events[5]["metadata"]["raw_error"]
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    for word in {*simple, *local, *outcomes, *dict(states), *events[0]["metadata"]}:
        assert re.search(rf"[`.]{word}`", manual), word


def test_a_failed_job_on_the_console(lab):
    script = lab.script(f"{PUBLISH}put_metric('loss', 0.5, 'train'); sys.exit(4)")
    agent = lab.run("--metrics-handler=console", "--event-log-handler=console", script, status=4)
    for text in ("[train]: loss=0.5 (rank 0)\n", "flakiness=100\n", "run_failed_no_retries=1\n"):
        assert text in agent.stdout
    last = json.loads(re.findall(r'^\{"name".*', agent.stderr, re.MULTILINE)[-1])
    assert (last["metadata"]["state"], last["metadata"]["raw_error"]) == ("FAILED", "--max-restarts is 0")


@pytest.mark.parametrize("handler", [pytest.param("Stuck", marks=pytest.mark.slow), "Raising"])
def test_a_bad_handler_harms_no_job(lab, handler):
    script = lab.script(f"{PUBLISH}put_metric('loss', 1); tell('up'); sys.exit(ROUND == 0)")
    flags = [
        f"--metrics-handler=hooks:{handler}",
        f"--event-log-handler=hooks:{handler}Events",
        "--max-restarts=1",
    ]
    agent = lab.run(*flags, script)
    assert len(agent.told("up")) == 2 and "Traceback" not in agent.stderr
    assert agent.stderr.count("raised RuntimeError('no route')") == 2 * (handler == "Raising")


def test_workers_values_arrive_with_their_rank_in_every_round(lab):
    script = lab.script("""
        import fractions
        from elaunch.metrics import prof, put_metric
        @prof(group="train")
        def step():
            put_metric("no number", "text", "train")
            put_metric("loss\\n\\udcff", fractions.Fraction(ROUND + 1, 4), "train")
        step()
        open(f"{ROUND}-{RANK}", "w").close()
        wait_for(f"{ROUND}-{1 - RANK}")
        sys.exit(ROUND == 0)
    """)
    agent = lab.run("--nproc-per-node=2", "--max-restarts=1", "--warm=always", *TO_FILE, script)
    for rank in (0, 1):
        values = [
            (name, value) for group, name, value, owner in published(lab) if (group, owner) == ("train", rank)
        ]
        assert [value for name, value in values if name == r"loss\n\udcff"] == [0.25, 0.5]
        assert values.count(("__main__.step.success", 1)) == 2
    assert agent.stderr.count("were dropped") == 1


def test_a_fork_finds_its_agent_although_its_template_had_none(lab):
    program = """
        import os
        from elaunch.metrics import agent_pipe
        from elaunch.metrics import put_metric
        os.mkfifo("metrics")
        pipe = os.open("metrics", os.O_RDWR | os.O_NONBLOCK)
        put_metric("at_import", 1)
        if os.fork() == 0:
            os.environ.update(ELAUNCH_WORKER_DIR=os.path.abspath("round/0"), RANK="5")
            put_metric("loss", 2)
            os._exit(0)
        os.wait()
        [(data, _)] = agent_pipe.take_values(bytearray(os.read(pipe, 4096)))
        print(data.name, data.value, data.rank)
    """
    template = lab.spawn(sys.executable, lab.script(program, prelude=""))
    assert (template.wait(), template.stdout) == (0, "loss 2 5\n")


def test_a_worker_waits_for_an_agents_handler_that_lags_and_loses_no_value(lab):
    script = lab.script(
        f"{PUBLISH}for step in range(30_000): put_metric('step', step, 'train')\ntell('done')"
    )
    agent = lab.start("--metrics-handler=hooks:Gated", TO_FILE[1], script)
    agent.wait_said("a metric handler cannot keep up")
    assert not agent.told("done")
    lab.touch("open")
    assert agent.wait() == 0
    assert [value for group, _, value, _ in published(lab) if group == "train"] == list(range(30_000))


def test_a_worker_does_not_wait_for_a_pipe_that_no_agent_reads(tmp_path):
    os.mkfifo(tmp_path / agent_pipe.PIPE_NAME)
    pipe = agent_pipe.AgentPipe(str(tmp_path / "round/0"), 0)
    for step in range(3000):
        pipe.send("train", "step", step)
    os.close(pipe.fd)
    assert pipe._dropped


def test_elastic_launch_relays_workers_values_to_the_caller(lab):
    script = lab.script(
        """
        import hooks
        from elaunch import LaunchConfig, elastic_launch, metrics
        metrics.configure(hooks.ToFile("metrics.jsonl"), "train")
        elastic_launch(LaunchConfig(1, 1, 1), lambda: metrics.put_metric("loss", 2, "train"))()
        """,
        prelude="",
    )
    assert lab.spawn(sys.executable, script).wait() == 0
    assert published(lab) == [["train", "loss", 2, 0]]


def test_a_default_run_loads_none_of_this(lab):
    agent = lab.run(lab.script(f"{PUBLISH}put_metric('loss', 1)"), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "elaunch.agent.reporting\n" in agent.stderr
    assert not re.findall(
        r"elaunch\.agent\.recording\.\w+|prometheus|opentelemetry|http\.server", agent.stderr
    )
