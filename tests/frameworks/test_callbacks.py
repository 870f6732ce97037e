"""Under real agents, signals and resizes change nothing in a training with the callback."""

import os
import signal

import pytest

from tests.frameworks.rounds import Training, assert_same, assert_same_within_rounding, samples_by_step
from tests.support.agents import PRELUDE, embedded_flags

pytestmark = [pytest.mark.optin, pytest.mark.timeout(900)]

# Later rounds begin after the imports.
SCRIPT = """
import gc, torch._dynamo, {imports}
from elaunch.integrations import {framework}_loop as loop
from elaunch.worker import restart_from_here
from tests.frameworks.trainings import parts, with_{framework} as training
torch.set_num_threads(1)
gc.freeze()  # Collecting the imports' garbage would be most of a round's work.
restart_from_here()
{prelude}
begun = []
def before_step(done):
    begun.append(done)
    tell("step", done=done)
{more}
training.train(before_step, **{options!r})
tell("finished")
"""
# Each round stays at the end of its first step, and goes on asking whether to save and to stop.
UNTIL_STOPPED = """
def until_stopped(step, save, plain=loop.after_step):
    plain(step, save)  # The agent asks for a last save only of a round that has called due().
    tell("waiting", step=step)
    while not os.path.exists(f"hurry-{WORLD}"):
        plain(step, save)
        time.sleep(0.05)
        if WORLD > 1:
            torch.distributed.barrier()
loop.after_step = until_stopped
"""
UNTIL_KILLED = """
parts.save_every_step()
def before_step(done, plain=before_step):
    plain(done)
    if len(begun) > 1:
        wait_for("never")
"""
IMPORTS = {"transformers": "transformers.trainer", "lightning": "lightning.pytorch"}
STEPS = 6


@pytest.fixture(params=IMPORTS)
def framework(request):
    return request.param


def script(lab, framework, options, more=""):
    lab.env["HF_HUB_OFFLINE"] = "1"
    values = {"framework": framework, "imports": IMPORTS[framework], "prelude": PRELUDE, "options": options}
    return lab.script(SCRIPT.format(**values, more=more), prelude="")


def short(framework, ranks):
    return {"samples": 12 * ranks, "max_epochs" if framework == "lightning" else "num_train_epochs": 2}


def assert_same_as_undisturbed(lab, framework, ranks):
    undisturbed = Training(lab.folder / "undisturbed", framework, **short(framework, ranks)).run(ranks)
    assert len(samples_by_step(undisturbed.folder)) == STEPS
    assert_same(lab.folder, undisturbed.folder)


def test_sigterm_at_every_step_changes_nothing_and_a_finished_run_takes_no_step(lab, framework):
    path = script(lab, framework, short(framework, 1), UNTIL_STOPPED)
    job = ["--warm=off", "--shutdown-timeout=600", "--checkpoint-dir=stored", path]
    for step in range(1, STEPS):
        agent = lab.start(*job)
        agent.wait_told("waiting", step=step)
        agent.signal(signal.SIGTERM)
        assert agent.wait() == 143 and not agent.told("finished")
    assert len(lab.run(*job).told("step")) == 1
    again = lab.run(*job)
    assert again.told("finished") and not again.told("step")
    assert_same_as_undisturbed(lab, framework, 1)


def test_a_planned_stop_of_three_ranks_at_every_step_changes_nothing(lab, ctl, framework):
    path = script(lab, framework, short(framework, 3), UNTIL_STOPPED)
    agent = lab.start("--nproc-per-node=3", "--shutdown-timeout=600", "--checkpoint-dir=stored", path)
    for step in range(1, STEPS):
        agent.wait_told("waiting", 3, step=step, round=step - 1)
        ctl.start("restart")
    assert agent.wait() == 0
    assert_same_as_undisturbed(lab, framework, 3)


def test_sigkill_of_one_of_three_ranks_in_every_step_changes_nothing(lab, framework):
    path = script(lab, framework, short(framework, 3), UNTIL_KILLED)
    flags = [f"--max-restarts={STEPS}", "--shutdown-timeout=2", "--checkpoint-dir=stored"]
    agent = lab.start("--nproc-per-node=3", *flags, path)
    for done in range(1, STEPS):
        os.kill(agent.wait_told("step", 3, done=done, round=done - 1)[done % 3]["pid"], signal.SIGKILL)
    assert agent.wait() == 0
    assert_same_as_undisturbed(lab, framework, 3)


def test_two_nodes_become_three_and_then_one_with_the_same_samples_and_weights(lab, framework):
    options = {
        "transformers": {
            "is_random": False,
            "per_device_train_batch_size": 3,
            "per_device_eval_batch_size": 1,
        },
        "lightning": {"is_random": False, "loader": {"batch_size": 3}, "val_check_interval": 1.0},
    }[framework]
    lab.env["ELAUNCH_TOKEN"] = "a secret of this test"
    lab.touch("hurry-1")
    flags = [
        "--nnodes=1:3",
        "--rdzv-conf=quiet_window=10,cool_down=0",
        "--shutdown-timeout=600",
        "--warm=off",
    ]
    job = [
        *flags,
        *embedded_flags(),
        "--checkpoint-dir=stored",
        script(lab, framework, options, UNTIL_STOPPED),
    ]
    first = lab.start(*job)
    first.wait_said("coordinator")
    second = lab.start(*job)
    first.wait_told("waiting", world=2)
    third = lab.start(*job)
    first.wait_told("waiting", world=3)
    for node in (second, third):
        node.signal(signal.SIGTERM)
    first.wait_told("step", world=1)
    assert [node.wait() for node in (first, second, third)] == [0, 143, 143]
    undisturbed = Training(lab.folder / "undisturbed", framework, **options).run(2)
    assert samples_by_step(lab.folder) == samples_by_step(undisturbed.folder)
    assert_same_within_rounding(lab.folder, undisturbed.folder)


# Skipping takes 30 s or more. Output covers the set-up before it, which may take long on a busy machine.
SLOW_SKIPPING = """
import threading
parts.save_every_step()
skipping = threading.Event()
def chatter():
    while not (skipping.wait(0.2) or begun):
        print(flush=True)
threading.Thread(target=chatter, daemon=True).start()
def slowly(*arguments, plain=parts.sample):
    if ROUND and not begun:
        skipping.set()
        time.sleep(0.75)
    return plain(*arguments)
parts.sample = slowly
def before_step(done, plain=before_step):
    plain(done)
    if done == 10 and not ROUND:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_skipping_a_slow_stream_is_no_hang(lab, framework):
    path = script(lab, framework, {"data": "stream", "samples": 48, "max_steps": 11}, SLOW_SKIPPING)
    imports = (
        'from elaunch.worker import section\nwith section("imports", timeout=300):\n    import '
        + IMPORTS[framework]
    )
    lab.script(imports + (lab.folder / path).read_text(), prelude="")
    agent = lab.start("--hang-timeout=15", "--max-restarts=1", "--checkpoint-dir=stored", path)
    assert agent.wait(400) == 0
    [resumed] = agent.told("step", round=1)
    assert resumed["done"] == 10 and resumed["at"] - agent.told("step", round=0)[-1]["at"] > 30
