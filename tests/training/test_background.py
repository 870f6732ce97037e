"""Saves that are copied during the next step, and split over the ranks, hold exactly what the step ended with."""

import signal
import sys
from pathlib import Path

import pytest
import safetensors.numpy

from elaunch.checkpoint.page_watch import page_watch
from tests.support.waiting import wait_until

SCRIPT = Path(__file__).with_name("overlapped.py")
ELAUNCHCTL = Path(sys.executable).with_name("elaunchctl")
slow = pytest.mark.slow


def checked(agent, **facts):
    return [told["step"] for told in agent.told("checked", rank=0, **facts)]


def final(agent):
    return [told["state"] for told in agent.told("done")]


@pytest.mark.parametrize(
    "habits",
    [
        "clip average zero-in-place",
        *(pytest.param(each, marks=slow) for each in ("one-item", "numpy", "swap", "offload", "closure", "")),
    ],
)
def test_every_save_is_exact_whatever_changes_the_weights(lab, habits):
    plain = lab.spawn(sys.executable, SCRIPT, *habits.split())
    agent = lab.run("--max-restarts=1", "--warm=off", SCRIPT, "kill", *habits.split())
    assert plain.wait() == 0 and final(agent) == final(plain)
    # A habit may first meet a copy in the step of the kill, and so cost the save before it.
    assert agent.told("began", round=1)[0]["step"] in (7, 8)
    # A tensor that changes costs one save in each round, and without the kernel's help nothing is copied later.
    lost = {"": 0, "closure": 0}.get(habits, 3) if page_watch() else 0
    assert len({*range(1, 8)} - {*checked(agent, round=0)}) <= lost


@slow
@pytest.mark.parametrize("habits", ["", "clip average", "drift", "apart"])
def test_ranks_split_what_they_have_in_common_and_no_more(lab, habits):
    flags = ["--nproc-per-node=3", "--warm=off", "--max-restarts=1", SCRIPT, *habits.split()]
    undisturbed, agent = lab.run(*flags), lab.run(*flags, "kill")
    assert final(agent) == final(undisturbed) and len(agent.told("began", round=1)) == 3
    sizes = undisturbed.told("checked", rank=0, step=11)[0]["sizes"]
    whole = 10 * 601 * 601 * 4
    if habits == "apart":
        assert min(sizes) > whole * 0.75
    else:
        assert whole < sum(sizes) < whole * (1.4 if habits == "drift" else 1.1)
    if habits in ("", "clip average"):
        assert max(sizes) < whole * 0.45


@slow
def test_a_split_checkpoint_is_exported_and_resumed_at_another_size(lab):
    first = lab.run("--nproc-per-node=2", "--checkpoint-dir=saved", SCRIPT, "break")
    export = lab.spawn(ELAUNCHCTL, "export", "saved", "model.safetensors")
    assert export.wait() == 0, export
    weights = safetensors.numpy.load_file(lab.folder / "model.safetensors")
    stored = [
        safetensors.numpy.load_file(each) for each in lab.folder.glob("saved/step-000000005-*/*.safetensors")
    ]
    assert len(stored) == 2 and checked(first)[-1] == 5
    for name in ("0.weight", "2.weight"):
        (only,) = (each[f"model.{name}"] for each in stored if f"model.{name}" in each)
        assert (weights[name] == only).all()
    second = lab.run("--nproc-per-node=3", "--checkpoint-dir=saved", SCRIPT)
    assert {told["step"] for told in second.told("began")} == {6}


@slow
def test_a_loop_that_is_left_after_a_save_was_given_up_ends_well(lab):
    agent = lab.run("--nproc-per-node=2", "--checkpoint-dir=saved", SCRIPT, "drift", "break")
    assert checked(agent)[-1] == 4 and list(lab.folder.glob("saved/step-000000004-*"))


LARGE = """
    import torch
    from elaunch import checkpoint
    from elaunch.training import steps

    checkpoint.due = lambda: True
    model = torch.nn.ParameterList(torch.zeros(2**20) for _ in range(12))
    for step in steps(10**6, model=model):
        saved = checkpoint.latest()
        assert all((each == step - 1).all() for each in model)
        assert not saved or all((each == saved.step).all() for each in saved.load()["model"].values())
        tell("step", step=step, saved=saved and saved.step)
        for each in model:
            each.data += 1
        time.sleep(0.05)
"""


@slow
def test_a_large_state_skips_saves_until_its_buffers_are_ready_but_not_the_last(lab):
    agent = lab.start("--checkpoint-dir=saved", lab.script(LARGE))
    wait_until(
        lambda: sum(told["saved"] == told["step"] - 1 for told in agent.told("step")) > 5, agent.__repr__
    )
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143
    again = lab.start("--checkpoint-dir=saved", "script.py")
    assert again.wait_told("step")[0]["step"] == agent.told("step")[-1]["step"] + 1


@slow
def test_saves_are_exact_on_a_kernel_that_cannot_watch_pages(lab):
    refusal = "from elaunch import linux; linux._SYS_USERFAULTFD.clear()\n"
    script = lab.script(refusal + SCRIPT.read_text(), prelude="")
    assert checked(lab.run(script, "clip", "average")) == [*range(1, 12)]


# A parameter is rebuilt from its array as it is unpickled.
WRAPS_ARRAYS = """
import types
import numpy as np
import torch
from elaunch.training import steps
weight = torch.nn.Parameter(torch.zeros(2**17))
stats = {"tied": torch.nn.Parameter(weight.data[:9]), "own": types.SimpleNamespace(seen=np.zeros(3))}
for step in steps(int(sys.argv[1]), weight=weight, stats=stats):
    weight.data += 1
    stats["own"].seen += 1
tell("done", sums=[weight.sum().item(), stats["own"].seen.sum()])
"""


@slow
def test_arrays_inside_other_objects_are_resumed_at_another_size(lab):
    lab.run("--nproc-per-node=2", "--checkpoint-dir=saved", script := lab.script(WRAPS_ARRAYS), 2)
    second = lab.run("--checkpoint-dir=saved", script, 3)
    assert second.told("done")[0]["sums"] == [3 * 2**17, 9] and "resuming from step 2" in second.stderr


# Step 3 is kept, so it is not split as the others are.
GAINS_NAN = """
import torch
from elaunch import checkpoint
from elaunch.training import steps
torch.manual_seed(0)
model, stats = torch.nn.ModuleDict({name: torch.nn.Linear(600, 600) for name in "abcd"}), {}
checkpoint.due = lambda plain=checkpoint.due: plain() or True
for step in steps(4, model=model, stats=stats):
    checkpoint.latest()
    if step == 3:
        tensor = stats.setdefault("recall", torch.ones(5)) if sys.argv[1] == "new" else model.b.weight.data
        tensor[1] = torch.nan
"""


@slow
@pytest.mark.parametrize("array", ["new", "moved"])
def test_a_save_that_is_split_otherwise_raises_the_same_alarms(lab, array):
    agent = lab.run("--nproc-per-node=2", "--checkpoint-keep-every=3", lab.script(GAINS_NAN), array)
    assert (
        ("step 3 has NaN in model.b.weight" in agent.stderr) == ("NaN" in agent.stderr) == (array == "moved")
    )


# It makes the calls of a save in the background, without torch. Rank 1 gives up the first save after the restart.
GIVEN_UP = """
    import numpy as np
    from elaunch import checkpoint
    from elaunch.checkpoint import api, objects
    from elaunch.checkpoint.copying import Copying
    from elaunch.training.ranks import Ranks

    ranks, process = Ranks(), api.current()
    first = saved.step + 1 if (saved := checkpoint.latest()) else 1
    for step in range(first, 40 if saved else 4):
        payload = objects.Encoded(np.full(1000, step)).payload(ranks.rank)
        while process.backend.prepare(payload.share.size, None):
            pass
        with process.saving(step) as saving:
            if opened := saving.open(payload, may_skip=True):
                Copying(payload, opened.buffer)
                opened.describe()
                if saved and (ranks.rank, step) == (1, first):
                    opened.withdraw()
                else:
                    opened.commit(0.0, is_tentative=True)
                opened.close()
        time.sleep(0.05)
        if (newest := checkpoint.latest()) and saved and newest.step > first:
            assert (newest.load() == newest.step).all()
            tell("went on")
            break
    ranks.ask_rank_0(lambda: None)
    sys.exit(0 if saved or not ranks.rank else 1)
"""


@slow
def test_a_save_that_one_rank_gives_up_does_not_keep_the_others_last_free_buffers(lab):
    agent = lab.run("--nproc-per-node=2", "--max-restarts=1", lab.script(GIVEN_UP))
    assert len(agent.told("went on")) == 2
