"""A number that makes no sense gets one short line that names its flag, and the largest that is taken works."""

import re
import sys

import pytest

from elaunch.launcher.cli import command
from elaunch.launcher.exits import run_command
from elaunch.parsing import MAX_SECONDS

ABSURD = ["-7", "nan", "inf", "1e400", "9" * 30, "9" * 5000, "²"]
NUMERIC = r"\b(N|K|SECONDS|DURATION|PORT|RANK|CODE|LOW|STREAMS)\b"
FLAGS = [param.opts[-1] for param in command.params if re.search(NUMERIC, param.metavar or "")]
TIMES = [param.opts[-1] for param in command.params if param.metavar in ("SECONDS", "DURATION")]
CONF_TIMES = ["join_timeout", "quiet_window", "last_call_timeout", "takeover_delay", "cool_down"]
CONF_KEYS = [*CONF_TIMES, "lease_ttl", "keep_alive_interval", "keep_alive_max_attempt", "node_unit"]
SHAPES = {"--rdzv-endpoint": "127.0.0.1:{}", "--ports": "20000-{}"}
TAKEN = {("--local-ranks-filter", "-7")}  # people write a negative rank for "none"


@pytest.fixture
def refusal(monkeypatch, capfd):
    """Runs the command in this process, up to where the agent would start."""

    def refusal(*flags):
        monkeypatch.setattr(sys, "argv", ["elaunch", "--nnodes=2", *flags, "--no-python", "true"])
        with pytest.raises(SystemExit) as end:
            run_command(command, "elaunch")
        *_, line = lines = capfd.readouterr().err.splitlines() or [""]
        assert end.value.code == 2 and len(line) < 250, (flags[-1][:60], lines)
        assert all("has no effect" in other for other in lines[:-1])
        return line

    monkeypatch.setattr("elaunch.launcher.cli.CommandAgent.run_to_status", lambda _: 0)
    return refusal


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag(refusal, flag):
    for value in ABSURD:
        if (flag, value) not in TAKEN:
            assert flag in refusal(f"{flag}={SHAPES.get(flag, '{}').format(value)}")


@pytest.mark.parametrize("key", CONF_KEYS)
def test_a_key_of_rdzv_conf(refusal, key):
    for value in ABSURD:
        line = refusal("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:1", f"--rdzv-conf={key}={value}")
        assert key in line.replace("-", "_")


def test_a_job_restarts_with_the_largest_numbers_that_are_taken(lab):
    conf = ",".join([*(f"{key}={MAX_SECONDS:.0f}" for key in CONF_TIMES), "lease_ttl=1000000"])
    flags = [f"{flag}={MAX_SECONDS:.0f}" for flag in TIMES] + [
        "--shutdown-timeout=1e8"
    ]  # within the time limit
    flags += [f"--rdzv-conf={conf}", f"--max-restarts={sys.maxsize}", "--health-check=true", "--log-dir=logs"]
    agent = lab.run(*flags, "--nproc-per-node=2", lab.script("tell('up'); sys.exit(ROUND == RANK == 0)"))
    assert len(agent.told("up", round=1)) == 2 and "Error" not in agent.stderr
