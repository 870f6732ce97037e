import contextlib
import re
import socket
import sys

import psutil
import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from elaunch.agent.reporting.server import MAX_CLIENTS
from tests.support.agents import ROOT, UNTIL_DONE
from tests.support.waiting import free_port, wait_until


def get(port, path):
    return urllib3.request("GET", f"http://127.0.0.1:{port}{path}", timeout=60, retries=False)


def scrape(port):
    families = text_string_to_metric_families(get(port, "/metrics").data.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.slow
def test_series_follow_the_job(lab):
    script = lab.script("""
        from elaunch.metrics import put_metric
        from elaunch.worker import heartbeat
        if ROUND == 0:
            sys.exit(1)
        heartbeat(40 + RANK)
        put_metric('a "b"\\n\\\\', 0.5, "train")
        tell("up"); wait_for("done")
    """)
    agent = lab.start("--nproc-per-node=2", "--max-restarts=3", "--metrics-port=0", script)
    port = int(agent.wait_said(r"metrics are at http://127.0.0.1:(\d+)/metrics")[1])
    agent.wait_told("up", 2)
    own = ("elaunch_worker_metric", "train", 'a "b"\\n\\', "1")
    series = wait_until(lambda: own in (found := scrape(port)) and found)
    expected = {
        ("elaunch_round",): 1,
        ("elaunch_nodes",): 1,
        ("elaunch_world_size",): 2,
        ("elaunch_workers_running",): 2,
        ("elaunch_restarts_total",): 1,
        ("elaunch_restarts_left",): 2,
        ("elaunch_phase", "running"): 1,
        ("elaunch_phase", "forming"): 0,
        ("elaunch_round_ends_total", "failure"): 1,
        ("elaunch_worker_step", "1"): 41,
    }
    assert {key: series.get(key) for key in expected} == expected and series[own] == 0.5
    assert series["elaunch_worker_resident_memory_bytes", "0"] > 10**6
    assert series["elaunch_last_restart_seconds", "start"] > 0
    only_with_checkpoints = {"elaunch_checkpoint_step", "elaunch_checkpoint_copies"}
    assert {key[0] for key in series} | only_with_checkpoints == set(
        re.findall(r"`(elaunch_(?!role_)\w+)", (ROOT / "docs/reference/metrics.md").read_text())
    )
    listening = [c.laddr for c in psutil.Process(agent.pid).net_connections() if c.laddr.port == port]
    assert {address.ip for address in listening} == {"127.0.0.1"}
    assert get(port, "/").status == 404
    with contextlib.ExitStack() as idle:
        for _ in range(MAX_CLIENTS + 5):
            idle.enter_context(socket.create_connection(("127.0.0.1", port), 60))
        wait_until(lambda: get(port, "/healthz").status == 200)
        lab.touch("done")
        assert agent.wait() == 0
    assert "Traceback" not in agent.stderr


def test_health_follows_the_agents_loop(lab):
    program = """
        import os, sys, time
        from elaunch import LaunchConfig, LocalElasticAgent
        from elaunch.agent.reporting import endpoint
        from elaunch.launcher.config import make_agent

        class Agent(LocalElasticAgent):
            def _monitor_workers(self, group):
                while os.path.exists("stuck"):
                    time.sleep(0.01)
                return super()._monitor_workers(group)

        endpoint.STUCK_AFTER_S = 0.3
        make_agent(Agent, LaunchConfig(1, 1, 1), sys.executable, ["script.py"]).run()
    """
    lab.script(UNTIL_DONE)
    port = free_port()
    environment = {"TORCHELASTIC_HEALTH_CHECK_PORT": f" {port} "}
    agent = lab.spawn(sys.executable, lab.script(program, "main.py", prelude=""), env=environment)
    agent.wait_told("up")
    wait_until(lambda: get(port, "/healthz").status == 200)
    lab.touch("stuck")
    wait_until(lambda: get(port, "/healthz").status == 503)
    assert scrape(port)["elaunch_workers_running",] == 1
    (lab.folder / "stuck").unlink()
    wait_until(lambda: get(port, "/healthz").status == 200)
    lab.touch("done")
    assert agent.wait() == 0


@pytest.mark.parametrize("value", ["busy", "http", "65536"])
def test_a_bad_port_stops_the_launch(lab, value):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [f"--metrics-port={taken.getsockname()[1]}"] * (value == "busy")
        agent = lab.run(
            *flags, lab.script("tell('up')"), env={"TORCHELASTIC_HEALTH_CHECK_PORT": value}, status=2
        )
    (message,) = agent.stderr.splitlines()
    assert ("in use). Give --metrics-port a free port" if flags else "CHECK_PORT is") in message
    assert not agent.told("up")
