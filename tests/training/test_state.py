"""What `steps()` restores, and what it refuses, in one process outside elaunch."""

import collections
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from elaunch import ConfigError, checkpoint
from elaunch.checkpoint import CheckpointError
from elaunch.training import shares, steps

pytestmark = pytest.mark.usefixtures("folder")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_goes_on_from_the_last_step_and_says_when_none_is_left(monkeypatch, capsys):
    monkeypatch.setattr(checkpoint, "due", lambda: False)
    assert list(steps(3.0)) == [1, 2, 3]
    assert list(steps(5)) == [4, 5]
    assert "resuming after step 3" in capsys.readouterr().err
    assert list(steps(5)) == list(steps(2)) == []
    assert "none of the 5 steps is left" in capsys.readouterr().err


def test_a_step_that_raises_is_not_saved():
    with pytest.raises(ZeroDivisionError):
        for step in steps(5):
            1 / (3 - step)
    assert list(steps(5)) == [3, 4, 5]


def test_generators_are_restored_after_all_set_up(folder):
    def draws(total):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        own = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator()]
        loop = steps(total, own=own)
        torch.rand(3)
        sources = [random.gauss, np.random.normal, own[0].gauss, own[1].normal, own[2].normal]
        return [
            [*(draw() for draw in sources), *torch.randn(1).tolist(), torch.randn(1, generator=own[3]).item()]
            for _ in loop
        ]

    interrupted = draws(1) + draws(3)
    folder("calm")
    assert interrupted == draws(3)


def test_what_the_loop_changes_in_place_is_restored_in_place_and_the_rest_is_replaced(folder):
    def train(total):
        data = np.arange(10.0)
        held = {
            "weights": np.zeros(2),
            "parameter": nn.Parameter(torch.zeros(2)),
            "layers": [np.zeros(1), np.zeros(1)],
            "recent": collections.deque(maxlen=2),
            "counts": collections.Counter(),
            "meter": types.SimpleNamespace(sum=0),
            "seen": set(),
        }
        first_layer, losses = held["layers"][0], []
        state = held | {"batch": data[:2], "grown": np.zeros(0), "first_time": True, "pair": (0, 0)}
        for step in steps(total, state=state, losses=losses):
            held["weights"] += step
            held["parameter"].data += step
            first_layer += 1
            held["recent"].append(step)
            held["counts"][step % 2] += 1
            held["meter"].sum += step
            held["seen"].add(step)
            losses.append(step)
            state.update(
                batch=data[step : step + 2], grown=np.append(state["grown"], step), pair=(step, step)
            )
            state.pop("first_time", None)
        assert data.tolist() == list(range(10))
        assert all(state[name] is value for name, value in held.items()) and state["layers"][0] is first_layer
        return repr((state, losses))

    train(1), train(2)
    interrupted = train(4)
    folder("calm")
    assert interrupted == train(4)


def test_a_script_may_gain_keys_and_dicts_and_drop_state(capsys):
    list(steps(1, stats={"old": 1}, model=nn.Linear(1, 1)))
    stats, added = {"old": 1, "new": 2}, {"average": nn.Linear(1, 1)}
    assert list(steps(2, stats=stats, added=added, model=None)) == [2]
    assert stats == {"old": 1, "new": 2}
    said = capsys.readouterr().err
    assert "the checkpoint lacks added" in said and "model is dropped" in said
    later = {"average": nn.Linear(1, 1)}
    steps(3, stats=stats, added=later)
    assert later["average"].weight == added["average"].weight


def test_gradients_modes_and_frozen_layers_outlast_a_restart(folder):
    def train(total):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 1))
        optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))
        for step in steps(total, models=[model], optimizer=optimizer):
            model(torch.randn(4, 3)).sum().backward()
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if step == 2:
                model[0].requires_grad_(False)
                model[1].eval()
        return [each.tolist() for each in model.parameters()]

    wanted = train(6)
    folder("interrupted")
    assert [train(total) for total in range(1, 7)][-1] == wanted


def test_a_model_loads_with_or_without_wrappers():
    def model(wrap):
        inner = nn.ModuleDict({"module": nn.Linear(2, 2)})
        return wrap(nn.Sequential(wrap(inner)))

    wraps = [lambda each: each, lambda each: torch.compile(nn.DataParallel(each), backend="eager")]
    models = [model(wrap) for wrap in (*wraps, wraps[0])]
    for total, each in enumerate(models, 1):
        list(steps(total, model=each))
        assert list(checkpoint.latest().load()["model"]) == ["0.module.weight", "0.module.bias"]
        assert torch.equal(next(each.parameters()), next(models[0].parameters()))


class Broken:
    def state_dict(self):
        raise RuntimeError("not consolidated")

    def load_state_dict(self, state):
        raise KeyError("position")


class Unloadable(Broken):
    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (0.5, "thing is of type float, which steps.. cannot restore in place. Keep it in a dict"),
        (DataLoader(range(3)), "thing is a DataLoader, which cannot save its position"),
        ({"f": lambda: 0}, "thing cannot be saved .*lambda"),
        ({"f": np.array([(each for each in ())])}, "thing cannot be saved .*generator"),
        (Broken(), "thing cannot be saved .RuntimeError: not consolidated"),
    ],
)
def test_state_that_cannot_be_saved_is_refused_before_the_first_step(value, message):
    with pytest.raises(CheckpointError, match=message):
        steps(3, thing=value)


def training(width=2, optimizer=torch.optim.Adam, bias=True):
    model = nn.Linear(width, 1, bias=bias)
    return {"model": model, "optimizer": optimizer(model.parameters()), "stats": {"mean": np.zeros(2)}}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: training(width=3), r"in model, weight has the shape \(1, 3\), and was saved as \(1, 2\)"),
        (lambda: training(bias=False), "in model, the script lacks bias"),
        (lambda: training(optimizer=torch.optim.SGD), "optimizer is of type SGD, and was saved from a Adam"),
        (lambda: training() | {"optimizer": training(3)["optimizer"]}, "saved with other parameters"),
        (lambda: training() | {"stats": {"mean": np.zeros(3)}}, r"stats.mean has the shape \(3,\)"),
        (lambda: training() | {"stats": []}, "stats is a list, and was saved as a dict"),
        (lambda: training() | {"model": {}}, "model was a Module"),
        (lambda: training() | {"average": nn.Linear(1, 1)}, "it lacks average"),
        (lambda: {"model": nn.Linear(2, 1), "stats": {}}, "it has optimizer.*give optimizer=None"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_nothing_changes(folder, state, message):
    list(steps(2, **training()))
    state, before = state(), contents(folder("checkpoints"))
    weights = repr(getattr(state["model"], "weight", None))
    with pytest.raises(CheckpointError, match=f"step 2 does not fit: .*{message}"):
        steps(4, **state)
    assert contents(folder("checkpoints")) == before
    assert repr(getattr(state["model"], "weight", None)) == weights


def test_an_object_that_fails_to_load_is_named():
    list(steps(1, reader=Unloadable()))
    with pytest.raises(CheckpointError, match=r"loading reader failed .KeyError: 'position'"):
        steps(2, reader=Unloadable())


@pytest.mark.parametrize("state", [None, np.zeros(2), {"model": {}}])
def test_another_scripts_checkpoint_is_refused(state):
    checkpoint.save(7, state)
    with pytest.raises(CheckpointError, match=r"step 7 was not saved by steps"):
        steps(9)


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shares, "VERSION", shares.VERSION + 1)
        list(steps(1))
    with pytest.raises(CheckpointError, match="Upgrade elaunch"):
        steps(2)


@pytest.mark.parametrize("total", [-1, 2.5, "10", None, float("inf")])
def test_a_bad_total_gets_a_message(total):
    with pytest.raises(ConfigError, match=r"the number of steps is .* Give a whole number from 0"):
        steps(total)
