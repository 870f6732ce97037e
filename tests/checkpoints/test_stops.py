"""`due()` before planned stops and on request, and what a job that stands by keeps."""

import signal

import pytest

from tests.checkpoints.rig import STATES, WHEN_DUE, next_start, start_node, stored_steps

TRIAL_SAVES = 4  # which measure what a save costs
# Saves seem slow, so that after those none is due for 40 s unless something asks for it.
RARELY_DUE = WHEN_DUE.replace("if checkpoint.due():", "if checkpoint.due():\n        time.sleep(0.4)")


def start(lab, *flags, arguments=(), after_saves=TRIAL_SAVES):
    agent = start_node(lab, "--nproc-per-node=2", *flags, lab.script(RARELY_DUE), *arguments)
    agent.wait_told("saved", 2 * after_saves)
    return agent


def saves(agent, rank=0):
    return [told["step"] for told in agent.told("saved", rank=rank)]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--should-stop"]])
def test_sigterm_gets_one_last_checkpoint_and_then_the_workers_end(lab, arguments):
    agent = start(lab, "--checkpoint-dir=stored", "--shutdown-timeout=600", arguments=arguments)
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143
    [last] = saves(agent)[TRIAL_SAVES:]
    assert stored_steps(lab.folder / "stored") == [saves(agent)[0], last]
    assert [told["step"] for told in agent.told("stopped")] == [last, last] * len(arguments)


@pytest.mark.slow
def test_a_checkpoint_on_request_then_a_pause_that_loses_no_step(lab, ctl):
    agent = start(lab, "--checkpoint-dir=stored", arguments=["--should-stop"])
    said = ctl("checkpoint").stdout
    [_, asked] = stored_steps(lab.folder / "stored")
    agent.wait_told("saved", 2, step=asked)
    assert saves(agent)[TRIAL_SAVES:] == saves(agent, rank=1)[TRIAL_SAVES:] == [asked]
    assert f"step {asked} is in memory (1 copy) and in {lab.folder / 'stored'}" in said

    ctl("pause")
    last = agent.wait_told("stopped")[0]["step"]
    status = ctl.status(until=lambda status: status["standby"])
    assert status["checkpoint"] == {
        "safe_step": last,
        "copies": 1,
        "stored_step": asked,
        "folder": str(lab.folder / "stored"),
    }
    assert next_start(agent, lambda: ctl("resume")) == last
    agent.wait_said(f"resuming from step {last}, in memory")


@pytest.mark.slow
def test_the_time_limits_last_checkpoint_reaches_storage(lab):
    flags = ["--checkpoint-dir=stored", "--time-limit=612", "--shutdown-timeout=600"]
    agent = start(lab, *flags, arguments=["--should-stop"], after_saves=1)
    assert agent.wait() == 75
    assert stored_steps(lab.folder / "stored")[-1:] == [agent.told("stopped")[0]["step"]] == saves(agent)[-1:]


@pytest.mark.slow
def test_saves_count_as_progress_and_a_mended_script_gets_the_newest_after_a_hold(lab, ctl):
    script = f"""{STATES}
step = resume()
if os.path.exists("mended"):
    sys.exit()
if step < 4 and ROUND < 4:
    checkpoint.save(step + 1, state(step + 1))
raise ValueError("the same error each time")
"""
    agent = start_node(lab, "--max-restarts=20", "--hold-on-failure=600", lab.script(script))
    agent.wait_said("is held")
    # Three rounds without a save, of which the last had fallen back.
    assert [up["step"] for up in agent.told("up")] == [None, 1, 2, 3, 4, 4, 3]
    lab.touch("mended")
    assert next_start(agent, lambda: ctl("resume")) == 4
    assert agent.wait() == 0
