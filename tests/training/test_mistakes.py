"""Loops as people write them either resume exactly or are refused before anything wrong is saved."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from elaunch import ConfigError, checkpoint
from elaunch.checkpoint import CheckpointError
from elaunch.training import ElasticSampler, position, steps

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture(autouse=True)
def _no_earlier_loop():
    position.end_loop()


class Average:
    """It has no state_dict, and refers to the model in one of the usual ways."""

    def __init__(self, source):
        self.source, self.mean = source, 0

    def update(self):
        parameters = self.source.parameters() if isinstance(self.source, nn.Module) else self.source
        self.mean = 0.5 * self.mean + next(iter(parameters)).detach()


class Warmup:
    def __init__(self, optimizer, stats):
        self.optimizer, self.stats, self.count = optimizer, stats, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.stats["rate"] = self.count / 10
        self.optimizer.step()


@pytest.mark.parametrize("begins_in_step", [0, 2])
@pytest.mark.parametrize(
    "source",
    [
        lambda model: model,
        lambda model: model[0],
        lambda model: list(model.parameters()),
        lambda model: list(model.state_dict().values()),
    ],
)
def test_an_object_in_a_dict_stays_attached_to_the_state_that_it_refers_to(folder, source, begins_in_step):
    def train(total):
        torch.manual_seed(0)
        model, stats = nn.Sequential(nn.Linear(2, 1)), {}
        optimizer = torch.optim.Adam(model.parameters())
        warmup = Warmup(optimizer, stats)
        own = {"warmup": warmup, "average": None if begins_in_step else Average(source(model))}
        for step in steps(total, model=model, optimizer=optimizer, own=own, stats=stats):
            model(torch.randn(2)).backward()
            warmup.step()
            if step == begins_in_step:
                own["average"] = Average(source(model))
            if own["average"]:
                own["average"].update()
        return model[0].weight.tolist(), own["average"] and own["average"].mean.tolist(), stats

    wanted = train(5)
    folder("interrupted")
    assert [train(total) for total in range(1, 6)][-1] == wanted


def test_a_dict_whose_keys_are_parameters_is_refused():
    model = nn.Linear(2, 1)
    with pytest.raises(CheckpointError, match="average has a Parameter as a key"):
        steps(2, model=model, average={each: each.detach().clone() for each in model.parameters()})


class Shadows:
    def __init__(self):
        self.by_id = {}


class SavedShadows(Shadows):
    def state_dict(self):
        return {"by_id": self.by_id}

    def load_state_dict(self, state):
        self.by_id = state["by_id"]


@pytest.mark.parametrize("kind", [dict, Shadows, SavedShadows])
def test_keys_from_id_are_refused_before_the_first_save(kind):
    model, shadows = nn.Linear(2, 1), kind()
    with pytest.raises(CheckpointError, match=r"own.shadows\S* has an id\(\) as a key"):
        for _ in steps(2, model=model, own={"shadows": shadows}):
            getattr(shadows, "by_id", shadows).update({id(each): 0 for each in model.parameters()})
    assert checkpoint.latest() is None


def test_other_large_numbers_are_good_keys():
    assert list(steps(2, own={2**40: 1})) == [1, 2]


def test_a_modules_attribute_with_keys_from_id_is_named_and_starts_afresh(capfd):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
            self.counts = {id(self.weight): 0}

    for total in (1, 2):
        model = Counting()
        for _ in steps(total, model=model):
            model.counts[id(model.weight)] += 1
        assert "not exact if later steps depend on model.counts" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["weights", "other"])
def test_a_variable_that_the_loop_assigns_to_is_refused_before_the_save(name):
    weights = np.zeros(2)
    with pytest.raises(CheckpointError, match="assigned a new object to weights"):
        for _ in steps(3, **{name: weights}):
            weights = weights + 1
    assert checkpoint.latest() is None


def test_a_global_variable_is_watched_too():
    with pytest.raises(CheckpointError, match="assigned a new object to stats"):
        exec("stats = {}\nfor _ in steps(3, stats=stats): stats = stats | {1: 2}", {"steps": steps})


def test_other_uses_of_variables_are_left_alone_and_nothing_is_kept_alive():
    pair = [nn.Linear(1, 1), nn.Linear(1, 1)]
    each, weights, model = pair[0], np.zeros(1), nn.Linear(1, 1)
    alias, alive = weights, weakref.ref(model)
    for _ in steps(3, first=pair[0], second=pair[1], weights=weights, model=model):
        each, alias = pair[1], alias + 1
        weights += each.in_features
        model = model.train()
    del model
    assert alive() is None


def test_uneven_shares_without_their_weights_are_refused_before_the_save():
    sampler = ElasticSampler(9, 4, rank=0, world_size=3)
    with pytest.raises(ConfigError, match=r"3 ranks have uneven shares .* sampler.weight"):
        for step in steps(2, model=nn.Linear(1, 1)):
            sampler.indices(step)
    assert checkpoint.latest() is None
    assert sampler.weight == 1.5
    assert [len(sampler.indices(step)) for step in steps(2, model=nn.Linear(1, 1))] == [2, 2]


def test_one_micro_batch_is_not_taken_for_a_whole_step():
    loader = DataLoader(range(9), batch_sampler=ElasticSampler(9, 4, micro_batch_size=2))
    with pytest.raises(ConfigError, match="each step has 2 micro-batches"):
        list(zip(steps(3, model=nn.Linear(1, 1)), loader, strict=False))


def test_a_script_without_a_torch_model_is_told_of_uneven_shares_once(capsys):
    sampler = ElasticSampler(9, 4, rank=0, world_size=3)
    assert len([sampler.indices(step) for step in steps(3)]) == 3
    assert capsys.readouterr().err.count("uneven shares") == 1


class Meter:
    total = 0


@pytest.mark.filterwarnings("ignore:.*(worker processes|fork)")
@pytest.mark.parametrize("habit", ["lazy layer", "sums with a graph", "persistent workers", "added group"])
def test_common_habits_resume_exactly(folder, habit):
    def train(total):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(3) if habit == "lazy layer" else nn.Linear(3, 3), nn.Linear(3, 1))
        optimizer = torch.optim.Adam((model[1] if habit == "added group" else model).parameters())
        stats = {"sum": 0, "meter": Meter()}
        evaluation = DataLoader(range(2), num_workers=1, persistent_workers=True)
        for step in steps(total, optimizer=optimizer, model=model, stats=stats):
            loss = model(torch.randn(3)).sum()
            loss.backward()
            optimizer.step()
            if habit == "sums with a graph":
                stats["sum"] += loss
                stats["meter"].total += loss
            elif habit == "persistent workers":
                list(evaluation)
            elif habit == "added group" and step == 1:
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.5})
        return [each.tolist() for each in model.parameters()], stats["sum"], stats["meter"].total

    wanted = train(3)
    folder("interrupted")
    assert [train(total) for total in range(1, 4)][-1] == wanted
