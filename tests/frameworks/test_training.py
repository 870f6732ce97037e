"""Scripts that know nothing of elaunch lose a worker, and go on from their checkpoints. Run bin/test-frameworks."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.agents import ROOT
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.optin, pytest.mark.timeout(400)]

SCRIPTS = Path(__file__).with_name("scripts")
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def wait_for_output(agent, pattern, count):
    def found():
        return len(re.findall(pattern, agent.stdout)) >= count

    wait_until(lambda: found() or agent.process.poll() is not None, lambda: f"{pattern} from {agent}", 180)
    assert found(), agent
    return re.findall(pattern, agent.stdout)


def kill_when_restartable(agent, pid, warm):
    if warm == "auto":
        agent.wait_said("warm starts are ready")
    os.kill(int(pid), signal.SIGKILL)
    assert (", warm" in agent.wait_said("round 1 started.*")[0]) == (warm == "auto")


def survive_a_killed_worker(lab, warm, *command):
    agent = lab.start("--nproc-per-node", 2, "--max-restarts", 1, "--warm", warm, *command, env=OFFLINE)
    paused = r"rank (\d) \(pid (\d+)\) has done 6 steps"
    kill_when_restartable(agent, dict(wait_for_output(agent, paused, 2))["1"], warm)
    wait_for_output(agent, paused, 4)
    lab.touch("go")
    assert agent.wait() == 0
    assert re.search(r"round 0 ended: rank 1 on \S+ was killed by SIGKILL", agent.stderr)
    for rank in (0, 1):
        steps = re.findall(rf"rank {rank} \S+ \S+ has done (\d+) steps", agent.stdout)
        assert [*map(int, steps)] == [*range(7), *range(4, 10)]
    first, second = re.findall(r"ends with (\S+)", agent.stdout)
    assert first == second


@pytest.mark.parametrize("warm", ["auto", "off"])
@pytest.mark.parametrize(
    "name", ["torch_ddp", "torch_fsdp2", "lightning_trainer", "accelerate_loop", "transformers_trainer"]
)
def test_a_framework_resumes(lab, name, warm):
    # Lightning and others put off SIGTERM until the step is over, and here it never is.
    survive_a_killed_worker(lab, warm, "--shutdown-timeout", 2, SCRIPTS / f"{name}.py")


def test_a_shell_program_resumes(lab):
    survive_a_killed_worker(lab, "off", "--no-python", SCRIPTS / "shell_program.sh")


@pytest.mark.parametrize("warm", ["auto", "off"])
def test_the_jax_example_resumes(lab, warm):
    flags = ["--nproc-per-node", 2, "--max-restarts", 1, "--warm", warm]
    agent = lab.start(*flags, ROOT / "examples/jax_distributed.py", "--steps", 1000)
    wait_for_output(agent, "step 50:", 1)
    pid = re.search(r"rank 1 \(pid (\d+)", agent.stdout)[1]
    os.kill(int(pid), signal.SIGSTOP)  # so that the job cannot finish first
    kill_when_restartable(agent, pid, warm)
    assert agent.wait(300) == 0
    starts = re.findall(r"starts at step (\d+), with 2 devices", agent.stdout)
    assert [int(step) >= 50 for step in starts] == [False, False, True, True]
    assert "step 1000: loss 0.0000" in agent.stdout
