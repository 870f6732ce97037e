"""elaunchctl on a job's own host, without flags."""

import asyncio
import contextlib
import json
import os
import pty
import re
import signal
import socket
import sys
from types import SimpleNamespace

import pytest

from elaunch.agent.control import address, local_calls, messages, server
from elaunch.agent.scope import Scope
from elaunch.ctl import link
from elaunch.net.calls import Peers
from elaunch.net.tree import Tree
from tests.support.agents import ELAUNCH, UNTIL_DONE, embedded_flags
from tests.support.ctl import ELAUNCHCTL
from tests.support.waiting import freeze, wait_until


@pytest.mark.slow
def test_status_shows_workers_and_keeps_the_last_failure(lab, ctl):
    script = """
        from elaunch.worker import heartbeat, section
        if ROUND == 0:
            if RANK == 1:
                raise ValueError("[bold]bad[/bold] \\x1b[2Jbatch")
            time.sleep(1000)
        ballast = b"x" * 100 * 2**20 * RANK
        heartbeat(41 + RANK)
        with section("eval", timeout=600):
            tell("up")
            while RANK == 1 and not os.path.exists("calm"): pass
            wait_for("done")
    """
    agent = lab.start("--nproc-per-node=2", "--max-restarts=3", "--node-name=solo", lab.script(script))
    pids = [line["pid"] for line in agent.wait_told("up", 2)]

    status = ctl.status(until=lambda status: status["workers"][1]["cpu_percent"] > 15)
    lab.touch("calm")
    assert (status["version"], status["round"], status["world_size"], status["restarts_left"]) == (1, 1, 2, 2)
    workers = status["workers"]
    assert [(w["rank"], w["pid"], w["step"], w["section"]) for w in workers] == [
        (0, pids[0], 41, "eval"),
        (1, pids[1], 42, "eval"),
    ]
    assert workers[1]["memory_bytes"] - workers[0]["memory_bytes"] > 90 * 2**20
    assert 0 < workers[0]["progress_age_s"] < 90

    assert "no restart is spent" in ctl("restart").stdout
    agent.wait_told("up", 2, round=2, restarts=1)
    text = ctl("status").stdout
    assert "round 2 running, 2 workers on 1 node, 2 of 3 restarts left" in text
    assert re.search(r"\n +1 +solo +\d+ +running +\d+% +\d+ MiB +42 +\d[\w. ]+ ago, in eval\n", text)
    assert re.search(r"round 1 ended: \S+@\S+ asked for a restart with elaunchctl", text)
    assert re.search(r"last failure, in round 0 at .*: rank 1 on solo .*ValueError: \[bold\]bad", text)
    assert "\x1b" not in text

    assert "is stopping" in ctl("stop").stdout
    assert agent.wait() == 143
    assert re.search(r"was stopped: \S+ asked for a stop with elaunchctl", agent.stderr)


@pytest.mark.slow
def test_stacks_are_grouped_and_disturb_nobody(lab, ctl):
    script = """
        import threading
        def helper(): wait_for("done")
        def odd(): tell("up"); signal.sigwait([signal.SIGUSR1])
        def usual(): tell("up"); signal.sigwait([signal.SIGUSR1])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        threading.Thread(target=helper, daemon=True).start()
        odd() if RANK == 1 else usual()
    """
    agent = lab.start("--nproc-per-node=4", lab.script(script))
    pids = [line["pid"] for line in agent.wait_told("up", 4)]
    freeze(pids[3])
    ctl.status(until=lambda status: status["workers"][3]["state"] == "stopped")

    text = ctl("stacks").stdout
    assert re.search(
        r"rank 1 on .* in odd\n.*no stack: it is stopped.*ranks 0, 2 on .* in usual\n", text, re.S
    )
    assert "in helper" not in text
    text = ctl("stacks", "--rank=1", "--threads").stdout
    assert "in helper" in text and "in usual" not in text
    assert "Give --rank from 0 to 3" in ctl("stacks", "--rank=4", status=2).stderr

    os.kill(pids[3], signal.SIGCONT)
    for pid in pids:
        os.kill(pid, signal.SIGUSR1)
    assert agent.wait() == 0


@pytest.mark.slow
def test_logs_follow_a_rank_across_a_restart_to_its_last_line(lab, ctl):
    script = """
        os.write(1, b"out %d of %d \\xff\\n" % (ROUND, RANK)); os.write(2, b"err %d\\n" % ROUND)
        tell("up"); wait_for(f"go{ROUND}")
        if RANK == 1:
            print("".join(f"line {ROUND}.{number}\\n" for number in range(5000)), end="")
            sys.exit(1 - ROUND)
    """
    agent = lab.start("--nproc-per-node=2", "--max-restarts=1", lab.script(script))
    agent.wait_told("up", 2)
    once = ctl("logs", "--rank=1")
    assert once.stdout_path.read_bytes().startswith(b"out 0 of 1 \xff\n")
    assert once.stderr == "err 0\n"

    follower = ctl.start("logs", "--rank", 1, "-f")
    for round in (0, 1):
        follower.wait_said(f"err {round}")
        lab.touch(f"go{round}")
    assert (agent.wait(), follower.wait()) == (0, 0)
    assert re.findall(r"line (\S+)", follower.stdout) == [f"{r}.{n}" for r in (0, 1) for n in range(5000)]
    assert "of 0" not in follower.stdout


@pytest.mark.slow
def test_with_no_job_or_several_it_says_what_to_give(lab, ctl):
    assert "no job of this user runs on this host" in ctl("status", status=1).stderr
    script = lab.script(UNTIL_DONE)
    agents = {name: lab.start(f"--rdzv-id={name}", script) for name in ("one", "two")}
    for agent in agents.values():
        agent.wait_told("up")

    jobs = json.loads(ctl("jobs", "--json").stdout)["jobs"]
    assert [(job["job_id"], job["pids"]) for job in jobs] == [(name, [a.pid]) for name, a in agents.items()]
    assert re.search(rf"two +running +0 +1 +{agents['two'].pid} +script.py", ctl("jobs").stdout)
    assert "2 jobs run on this host (one, two). Choose one with --rdzv-id" in ctl("stop", status=2).stderr
    assert "only one, two" in ctl("stop", "--rdzv-id=three", status=1).stderr
    ctl("stop", "--rdzv_id=one")
    assert agents["one"].wait() == 143
    assert ctl.status()["job_id"] == "two"


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [(["--rdzv-id=one", "status"], "go after its name. See elaunchctl"), (["drain"], "See elaunchctl drain")],
)
def test_bad_usage_points_to_the_help_that_covers_it(ctl, arguments, ending):
    message = ctl(*arguments, status=2).stderr
    assert message.startswith("elaunchctl: ") and message.endswith(f"{ending} --help.\n")


def test_watch_redraws_a_terminal_until_the_job_ends(lab, ctl):
    agent = lab.start(lab.script(UNTIL_DONE))
    agent.wait_told("up")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen:
        watcher = ctl.start("status", "--watch", "--interval=0.1", stdout=theirs, env={"TERM": "xterm"})
        os.close(theirs)
        shown = b""
        while shown.count(b"round 0 running") < 2:
            shown += screen.read(4096)
        assert b"\x1b[2K" in shown
        lab.touch("done")
        with contextlib.suppress(OSError):  # a terminal that nobody reads would stall the watcher
            screen.read()
        assert (agent.wait(), watcher.wait()) == (0, 0)


@pytest.mark.slow
def test_a_job_that_waits_for_nodes_can_be_seen_and_stopped(lab, ctl):
    agent = lab.start("--nnodes=3", *embedded_flags(), lab.script(UNTIL_DONE))
    ctl.status(until=lambda status: status["spares"] and status["spares"][0]["address"])
    assert "forming a round, with 1 of 3 nodes" in ctl("status").stdout
    assert "1 waiting node(s) are leaving" in ctl("stop").stdout
    assert agent.wait() == 143


@pytest.mark.slow
def test_status_says_when_the_coordinator_cannot_be_reached(lab, ctl):
    lab.start("--nnodes=2", *embedded_flags(), "--rdzv-conf=is_host=false", lab.script(UNTIL_DONE))
    ctl.status()
    assert "cannot read the coordinator at 127.0.0.1" in ctl("status", status=1).stdout


def test_both_ends_of_the_local_socket_check_the_user(lab, monkeypatch):
    """Tests cannot count on a second user, so each end in turn is told of another uid than the kernel's."""
    monkeypatch.setenv("ELAUNCH_SCOPE", lab.mark)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert address.is_own_user(ours)
        other_uid = os.geteuid() + 1
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: other_uid)
            assert not address.is_own_user(ours)

    async def identify_as_stranger_to(module):
        peers = Peers(None, print)
        control = server.ControlServer(
            SimpleNamespace(say=print, peers=peers, _tree=Tree(peers), unit=None), Scope(print)
        )
        await control.open()
        try:
            with monkeypatch.context() as patch:
                patch.setattr(module, "is_own_user", lambda _: False)
                (name,) = wait_until(address.local_addresses)
                await link.call_local_agent(name, messages.Identify(), messages.Identity)
        finally:
            await control.close(None)

    with pytest.raises(link.NoAnswer, match="another user's"):
        asyncio.run(identify_as_stranger_to(server))
    with pytest.raises(ConnectionError, match="another user"):
        asyncio.run(identify_as_stranger_to(local_calls))


CARELESS_CLIENT = """
    import asyncio
    from elaunch.agent.control import address, local_calls, messages
    from elaunch.ctl import link

    local_calls.is_own_user = lambda _: True
    (name,) = address.local_addresses()
    asyncio.run(link.call_local_agent(name, messages.Identify(), messages.Identity))
"""


@(pytest.mark.optin if os.geteuid() else lambda test: test)  # pid namespaces need root
@pytest.mark.parametrize(("agent_inside", "caller_inside"), [(True, True), (True, False), (False, True)])
def test_containers_that_share_a_network_and_a_uid_cannot_steer_each_other(
    lab, ctl, agent_inside, caller_inside
):
    def spawn(inside, *command):
        container = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        return lab.spawn(*(container if inside else []), *command)

    agent = spawn(agent_inside, ELAUNCH, lab.script(UNTIL_DONE))
    agent.wait_told("up")
    stop = spawn(caller_inside, ELAUNCHCTL, "stop")
    assert stop.wait() == 1 and "no job of this user" in stop.stderr
    careless = spawn(caller_inside, sys.executable, lab.script(CARELESS_CLIENT, "client.py", prelude=""))
    assert careless.wait() == 1 and re.search("another container's|BrokenPipe", careless.stderr)
    lab.touch("done")
    assert agent.wait() == 0
