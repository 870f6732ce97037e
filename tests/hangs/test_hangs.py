"""What counts as progress, and what happens at a silence, a hang and a failure."""

import asyncio
import re
import signal
import time
from pathlib import Path

import msgspec
import psutil
import pytest

from elaunch.agent.control.records import read_records
from elaunch.agent.hangs.survey import Look, SurveyResult
from elaunch.endpoints import Endpoint
from elaunch.net.calls import PeerError, Peers
from elaunch.rendezvous.coordinators.embedded import EmbeddedCoordinator
from elaunch.rendezvous.protocol.records import peer_endpoint
from elaunch.rendezvous.protocol.settings import Keys
from tests.support.agents import PRELUDE, UNTIL_DONE
from tests.support.waiting import free_port, wait_until

STARTED = (
    PRELUDE
    + """
from elaunch.worker import heartbeat, section
with section("start", timeout=600):
    from elaunch.collectives import StoreCollectives
    meet = StoreCollectives.from_env().barrier
    meet("ready")
"""
)


def test_a_healthy_slow_job_is_not_killed(lab, two_nodes):
    """Each phase outlasts the time-out, with one rank's one kind of progress as the only sign of life."""
    script = """
        def slowly(sign_of_life):
            for _ in range(20):
                sign_of_life()
                time.sleep(0.1)
        if RANK == 3:
            slowly(lambda: os.write(2, b"."))
        meet("output")
        if RANK == 0:
            slowly(heartbeat)
        meet("heartbeats")
        if RANK == 2:
            with section("checkpoint", timeout=600), section("inner"):
                time.sleep(2)
        meet("section")
        if RANK == 3:  # the first node has finished by now
            slowly(heartbeat)
    """
    agents = two_nodes(lab.script(script, prelude=STARTED), "--hang-timeout=1.5")
    assert [agent.wait() for agent in agents] == [0, 0]
    assert not any("stacks" in agent.stderr for agent in agents)


def test_an_unchanged_script_is_restarted_after_a_hang(lab):
    script = lab.script(
        "tell('up')\nwhile ROUND == 0 and RANK == 1: time.sleep(1000)\nwhile ROUND == 0: signal.pause()"
    )
    agent = lab.run("--nproc-per-node=3", "--max-restarts=1", "--hang-timeout=2", "--log-dir=logs", script)

    assert re.search(
        r"round 0 ended: rank 1 on \S+ hangs at script.py:\d+ .* restarting \(0 of 1", agent.stderr
    )
    saved = Path(re.search(r"the stacks of all ranks are in (\S+)", agent.stderr)[1])
    assert saved.parent.name == "round_0"
    assert re.search(
        r"\nrank 1 on .*sleep\(1000\).*\nranks 0, 2 on .*signal.pause\(\)", saved.read_text(), re.S
    )
    assert any('"elaunch.hang"' in log.read_text() for log in lab.folder.glob("logs/**/*.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "hang",
    ["time.sleep(1000)", "x = 0\nwhile True:\n" + "    x = (x + 1) % 7\n" * 9],
    ids=["asleep", "in a loop"],
)
def test_it_says_so_when_no_rank_stands_out(lab, two_nodes, hang):
    for agent in two_nodes(lab.script(hang, prelude=STARTED), "--hang-timeout=1.5"):
        assert agent.wait() == 124
        assert re.search(r"root cause: .*no rank stands out.*; all are at script.py:\d+", agent.stderr)
        assert "ranks 0-3 on first, second" in agent.stderr


def test_a_warm_worker_gives_its_stack(lab):
    script = lab.script("time.sleep(1000) if RANK else meet('end')", prelude=STARTED)
    agent = lab.run("--nproc-per-node=2", "--warm=always", "--hang-timeout=1.5", script, status=124)
    assert "started warm" in agent.stderr
    assert re.search(r"root cause: rank 1 .* hangs at script.py:\d+", agent.stderr)
    assert "template" not in agent.stderr.partition("root cause")[2]


@pytest.mark.slow
def test_a_hang_is_found_after_the_first_node_has_finished(lab, two_nodes):
    for agent in two_nodes(
        lab.script("time.sleep(1000 * (RANK == 3))", prelude=STARTED), "--hang-timeout=1.5"
    ):
        assert agent.wait() == 124
        assert "root cause: rank 3 on second" in agent.stderr


def test_a_section_has_its_limit_without_the_flag_and_while_others_make_progress(lab):
    script = """
        with section("outer", timeout=0.3 if RANK == 1 else 600), section("inner", timeout=600):
            while True:
                heartbeat(); time.sleep(0.05)
    """
    agent = lab.run("--nproc-per-node=2", lab.script(script, prelude=STARTED), status=124)
    assert re.search(r"root cause: rank 1 .*section 'outer' passed its limit of 0.3 s", agent.stderr)


def test_a_program_without_the_handler_is_not_signalled(lab):
    script = "trap 'touch signalled' 41; while :; do sleep 0.05; done"
    agent = lab.run("--hang-timeout=0.5", "--no-python", "bash", "-c", script, status=124)
    assert "no stack: elaunch did not start it as a Python script" in agent.stderr
    assert not (lab.folder / "signalled").exists()


def test_without_the_flag_a_silence_gets_one_warning(lab, two_nodes):
    script = lab.script("if RANK == 2: wait_for('done')\nmeet('end')", prelude=STARTED)
    first, second = two_nodes(script, env={"ELAUNCH_SILENCE_WARNING": "0.2"})

    pattern = (
        r"no rank made progress for 0.\d s; rank 2 on second is at script.py:\d+ .* are in (\S+)\. The job"
    )
    assert (
        "ranks 0-1, 3 on first, second (waiting for others)" in Path(first.wait_said(pattern)[1]).read_text()
    )
    time.sleep(2.2)  # two more looks at the workers, which must bring no warning
    lab.touch("done")
    assert [first.wait(), second.wait()] == [0, 0]
    assert (first.stderr + second.stderr).count("rank 2 on second is at") == 1


def test_a_bad_silence_warning_is_refused(lab):
    agent = lab.run(lab.script(""), env={"ELAUNCH_SILENCE_WARNING": "soon"}, status=2)
    assert "ELAUNCH_SILENCE_WARNING is 'soon'. Give a number" in agent.stderr


def test_a_suspended_node_is_not_taken_for_hung(lab):
    script = """
        tell("up")
        while not os.path.exists("done"):
            heartbeat(); time.sleep(0.05)
    """
    agent = lab.start("--hang-timeout=2", "--rdzv-conf=lease_ttl=60", lab.script(script, prelude=STARTED))
    worker = psutil.Process(agent.wait_told("up")[0]["pid"])
    agent.signal_node(signal.SIGSTOP)
    time.sleep(2.6)
    for process in agent.tree():
        if process != worker:
            process.resume()
    time.sleep(0.4)  # the agent looks before the worker is back
    worker.resume()
    lab.touch("done")
    assert agent.wait() == 0


@pytest.mark.parametrize("flags", [["--log-dir=logs"], []], ids=["log folder", "cache"])
def test_the_survivors_stacks_are_saved(lab, two_nodes, flags):
    script = """
        def busy_here():
            open(f"there{RANK}", "w").close(); time.sleep(1000)
        if RANK == 1:
            for rank in (0, 2, 3):
                wait_for(f"there{rank}"); os.unlink(f"there{rank}")
            sys.exit(3)
        busy_here()
    """

    def saved():
        return "".join(path.read_text() for path in lab.folder.glob("**/*stacks_survivors*"))

    def attempt():
        """A restart does not wait long for a survivor, and a loaded machine may not run it in time."""
        agents = two_nodes(lab.script(script), *flags)
        assert [agent.wait() for agent in agents] == [3, 3]
        named = re.search(r"surviving workers are in (\S+)", agents[1].stderr)
        return "rank 0:" in saved() and "ranks 2-3:" in saved() and named

    assert Path(wait_until(attempt, saved)[1]).exists()
    assert saved().count("in busy_here") >= 2
    assert bool(list(lab.folder.glob("logs/*/round_0/stacks_survivors_from_rank_2.txt"))) == bool(flags)


def test_without_a_secret_only_members_get_stacks(lab, two_nodes):
    port = free_port()
    agents = two_nodes(lab.script(UNTIL_DONE), where=[f"--master-port={port}", "--rdzv-id=job"])
    agents[1].wait_told("up", 2)

    async def ask(query, depth):
        """As if from group rank 0."""
        coordinator, peers = (
            EmbeddedCoordinator(Endpoint("127.0.0.1", port), None, False, print),
            Peers(None, print),
        )
        try:
            job = (await read_records(coordinator, Keys("/elaunch", "job"), 30)).job
            call = (query, (job.run, 0), 0, b"made up", 30.0, Look(0, depth, 0))
            findings, *_ = await peers.call(peer_endpoint(job.listed[1]), "gather", call, list, 30)
            return msgspec.convert(findings, SurveyResult).views.unpack()
        finally:
            await peers.close()
            await coordinator.close()

    assert [view.rank for view in asyncio.run(ask("progress", "progress"))] in ([2], [3])
    for query in ("progress", "stacks"):
        with pytest.raises(PeerError, match="only a node of this round"):
            asyncio.run(ask(query, "stacks"))
