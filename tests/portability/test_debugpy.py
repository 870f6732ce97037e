"""The real debugpy, started as editors start it."""

import sys

import pytest

from tests.portability.editor import DebugSession
from tests.support.waiting import free_port, wait_until

SCRIPT = """\
import os, sys
where = int(os.environ["RANK"]), int(os.environ["ELAUNCH_ROUND"]), sys.argv[1:]
if where[:2] == (0, 0) and os.environ["TORCHELASTIC_MAX_RESTARTS"] == "1":
    sys.exit(3)
"""
BREAK_AT = 3


@pytest.fixture
def attach(lab):
    sessions, endpoints = [], lab.folder / "endpoints"
    lab.env["DEBUGPY_ADAPTER_ENDPOINTS"] = str(endpoints)

    def attach(configuration):
        wait_until(endpoints.exists, "the adapter's start")  # its port opens before it is ready
        sessions.append(DebugSession(configuration, {lab.folder / "script.py": BREAK_AT}))
        return sessions[-1]

    lab.script(SCRIPT, prelude="")
    yield attach
    for session in sessions:
        session.close()


def at(port):
    return {"request": "attach", "connect": {"host": "127.0.0.1", "port": port}}


@pytest.mark.slow
def test_the_debugger_follows_the_agent_into_each_rounds_workers(lab, attach):
    port = free_port()
    debugpy = [sys.executable, "-m", "debugpy", "--listen", port, "--wait-for-client"]
    agent = lab.spawn(*debugpy, "-m", "elaunch", "--max-restarts=1", "--warm=always", "script.py", "-x")
    launcher = attach(at(port))
    for round in range(2):
        worker = attach(launcher.wait_for("debugpyAttach"))
        assert worker.evaluate_at_breakpoint("where") == (BREAK_AT, f"(0, {round}, ['-x'])")
    assert agent.wait() == 0
    assert "round 0 ended: rank 0" in agent.stderr and "exited with code 3" in agent.stderr


@pytest.mark.slow
def test_a_job_runs_while_no_editor_is_attached(lab):
    debugpy = [sys.executable, "-m", "debugpy", "--listen", free_port()]
    agent = lab.spawn(*debugpy, "-m", "elaunch", "--nproc-per-node=2", lab.script("tell('up')"))
    assert agent.wait() == 0 and len(agent.told("up")) == 2


def test_one_rank_is_debugged_as_the_manual_shows(lab, attach):
    port = free_port()
    listen = (
        f"if os.environ['RANK'] == '1': import debugpy; debugpy.listen({port}); debugpy.wait_for_client()"
    )
    lab.script(f"import os\n{listen}\nprint(os.environ['RANK'])", prelude="")
    agent = lab.start("--nproc-per-node=2", "script.py")
    assert attach(at(port)).evaluate_at_breakpoint("os.environ['RANK']") == (BREAK_AT, "'1'")
    assert agent.wait() == 0
