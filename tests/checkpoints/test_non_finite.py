"""Finding NaN and infinity, and what a folder then keeps and resumes from."""

import io
import math
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from elaunch import checkpoint
from elaunch.checkpoint.contents import stream
from elaunch.training import steps
from tests.checkpoints.rig import stored_steps

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2]


def marked(folder):
    return sorted(int(path.parent.name[5:14]) for path in folder.glob("*/rank-0.non-finite"))


def state(value=1.0, dtype=torch.float32):
    weight = torch.tensor([1.0, -2.0, value, 0.0]).to(dtype)
    mask = torch.tensor([0.0, -math.inf])
    return {"mask": mask, "counts": torch.tensor([-1, 2**63 - 1]), "model": {"0.weight": weight}}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "value", [math.nan, -math.nan, math.inf, -math.inf], ids=["nan", "-nan", "inf", "-inf"]
)
def test_a_new_value_is_found_in_every_type(stored, no_fsync, capsys, dtype, value):
    for step, each in enumerate([torch.finfo(dtype).max / 2, torch.finfo(dtype).min / 2, value, value], 1):
        checkpoint.save(step, state(each if dtype != torch.float64 or step > 2 else 1e30, dtype))
    what = "NaN" if math.isnan(value) else "infinity"
    assert marked(stored) == [3, 4]
    assert capsys.readouterr().err.count(f"step 3 has {what} in model.0.weight") == 1


def save_as_files(kind, step, value):
    flat = {name: each for name, each in state(value).items() if name != "model"} | state(value)["model"]
    with checkpoint.writing(step) as files:
        (files.path / "notes.safetensors").write_text("This file is not what its name says.")
        if kind == "dcp":
            dcp.save(state(value), checkpoint_id=files.url, no_dist=True)
        elif kind == "torch":
            torch.save({"text": "PK" * 5000, **state(value)}, files.path / f"step-{step}.ckpt")
        else:
            safetensors.torch.save_file(flat, files.path / "model.safetensors")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["dcp", "torch", "safetensors"])
def test_a_new_value_is_found_in_files(stored, no_fsync, kind):
    for step, value in enumerate([1, 2, math.nan], 1):
        save_as_files(kind, step, value)
    assert marked(stored) == [3]


def test_what_was_always_there_or_is_a_single_value_is_no_alarm(stored, no_fsync, new_run):
    def more(step):
        history = {
            "history": np.where(np.arange(9) < step, 1.0, np.nan),
            "norm": torch.tensor(math.inf * step),
        }
        return state() | history | {f"late.{layer}": np.full(3, -np.inf) for layer in range(step - 2)}

    for step in (1, 2, 3, 4):
        checkpoint.save(step, more(step))
    assert new_run().step == 4
    checkpoint.save(5, more(5))
    assert marked(stored) == []


def test_one_members_nan_hides_no_others(stored, no_fsync, new_run):
    for step in (1, 2, 3):
        checkpoint.save(step, (np.full(4, np.nan if step == 3 else 1.0), np.full(4, np.nan)))
        new_run()
    assert marked(stored) == [3]


def test_many_masks_hide_no_nan_and_many_arrays_with_nan_are_told(stored, no_fsync, new_run, capsys):
    for step in (1, 2):
        checkpoint.save(step, [*np.full((40, 2), -np.inf), np.full(2, np.nan if step == 2 else 1.0)])
    assert marked(stored) == [2] and "none is checked" not in capsys.readouterr().err
    checkpoint.save(3, {"x" * count: np.full(2, np.nan) for count in range(1, 40)})
    assert "39 arrays have NaN when first saved" in capsys.readouterr().err


@pytest.mark.parametrize("is_file", [False, True])
def test_an_array_that_first_comes_after_a_resume_is_no_alarm(stored, no_fsync, new_run, is_file):
    def save(step, state):
        if is_file:
            with checkpoint.writing(step) as files:
                torch.save(state, files.path / "last.pt")
        else:
            checkpoint.save(step, state)

    save(1, {"w": torch.ones(4)})
    new_run()
    save(2, {"w": torch.ones(4), "mask": torch.full((3,), -math.inf)})
    new_run()
    save(3, {"w": torch.full((4,), math.inf), "mask": torch.full((3,), -math.inf)})
    assert marked(stored) == [3]


def test_gradients_that_overflow_are_no_alarm(stored, no_fsync):
    model = torch.nn.Linear(2, 2)
    for step in steps(2, model=model):
        model.weight.grad = torch.full((2, 2), math.inf if step == 2 else 1.0)
    assert stored_steps(stored) == [1, 2] and marked(stored) == []


def test_removing_the_mark_accepts_the_value(stored, no_fsync, new_run):
    checkpoint.save(1, state())
    checkpoint.save(2, state(math.nan))
    next(stored.glob("*/rank-0.non-finite")).unlink()
    assert new_run().step == 2
    checkpoint.save(3, state(math.nan))
    assert marked(stored) == []


def test_nan_pushes_out_no_finite_step_and_the_next_run_goes_back(stored, no_fsync, new_run, capsys):
    for step in range(1, 11):
        checkpoint.save(step, state(math.nan if step > 4 else step))
    assert stored_steps(stored) == [2, 3, 4, 8, 9, 10] and checkpoint.latest().step == 10
    assert new_run().step == 4 and "step 10 is not finite" in capsys.readouterr().err
    checkpoint.save(5, state(math.nan))  # The baseline has come with the checkpoint.
    assert new_run().step == 4


@given(st.integers(1, 300), st.sampled_from(["whole", "cut", "changed"]), st.integers(0, 2000))
def test_arrays_are_found_however_the_bytes_are_split_and_a_bad_file_raises_nothing(size, harm, place):
    torch.save([torch.arange(5.0), "text", torch.ones(3, dtype=torch.bfloat16)], file := io.BytesIO())
    data = file.getvalue() * 2
    data = {"whole": data, "cut": data[:place], "changed": data[:place] + b"\xff" + data[place + 1 :]}[harm]
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    problems = []
    found = [
        (kind.name, b"".join(views)) for _, kind, _, views in stream.arrays_in("f", chunks, problems.append)
    ]
    saved = [("F32", np.arange(5, dtype="f4").tobytes()), ("BF16", b"\x80\x3f" * 3)]
    assert harm != "whole" or (found, problems) == (saved * 2, [])
    assert harm != "cut" or place < 4 or problems or found[:2] == saved


def test_a_file_with_a_large_pickle_is_checked(stored, no_fsync, capsys):
    for step, value in enumerate([1, math.nan], 1):
        with checkpoint.writing(step) as files:
            torch.save({"text": "PK\x03\x04" * 5 * 2**20, **state(value)}, files.path / "last.pt")
    assert marked(stored) == [2] and "not checked" not in capsys.readouterr().err


def test_each_file_that_cannot_be_checked_is_named_once(stored, no_fsync, capsys, monkeypatch):
    monkeypatch.setattr(stream, "_MAX_PICKLE_BYTES", 2**12)
    for step in (1, 2):
        with checkpoint.writing(step) as files:
            (files.path / f"text-{step}.safetensors").write_text("This file is not what its name says.")
            torch.save(state(), files.path / "old.pt", _use_new_zipfile_serialization=False)
            torch.save({"text": "x" * 2**13, **state()}, files.path / "long.pt")
            torch.save(torch.ones(1000), cut := files.path / "cut.pt")
            cut.write_bytes(cut.read_bytes()[:2000])
            torch.save(state(), files.path / "sound.pt")
            np.savez(files.path / "other.npz", np.ones(2))
            (files.path / "config.json").write_text("{}")
    said = re.findall(
        r"(\S+) is saved, but not checked for NaN, since (\w+ \w+ \w+)", capsys.readouterr().err
    )
    assert sorted(said) == [
        ("cut.pt", "it cannot be"),
        ("long.pt", "its pickle takes"),
        ("old.pt", "it has torch"),
        ("text-1.safetensors", "it cannot be"),
    ]
