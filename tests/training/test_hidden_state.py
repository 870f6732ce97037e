"""State that no `state_dict` has either resumes as in an undisturbed run, or the run says that it cannot."""

import collections
import copy
import dataclasses
import functools
import gc
import random
import sys
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from elaunch import checkpoint
from elaunch.training import ElasticSampler, own_generators, reach, shares, steps, trees
from elaunch.training.attributes import Attributes

pytestmark = [
    pytest.mark.usefixtures("folder"),
    pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|fork)"),
]

STEPS = 5
GENERATORS = [
    lambda: random.Random(1),
    lambda: np.random.default_rng(1),
    lambda: np.random.RandomState(1),
    lambda: torch.Generator().manual_seed(1),
]


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


@pytest.fixture
def resumes_exactly(folder, capsys):
    """`train(total)` returns a list with what each of its steps has seen."""

    def check(train, totals=(1, 2, STEPS)):
        gc.collect()  # The run would warn of an earlier test's loaders.
        wanted = train(STEPS)
        folder("interrupted")
        assert [seen for total in totals for seen in train(total)] == wanted
        assert len(set(map(repr, wanted))) > 1
        assert "exact" not in capsys.readouterr().err

    return check


class Meter:
    def __init__(self):
        self.count, self.recent = np.int64(0), collections.deque(maxlen=2)


class Habits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout, self.meter = nn.Linear(2, 2), nn.Dropout(0.1), Meter()
        self.register_buffer("mask", torch.ones(100, 100), persistent=False)
        self.register_buffer("mean", torch.zeros(2), persistent=False)
        self.register_buffer("cache", None, persistent=False)
        self.cached, self.hidden, self.alias, self.is_hooked = 0, torch.zeros(2), [self.mean], False

    def forward(self, step):
        if not self.is_hooked:
            self.layer.register_forward_hook(lambda _, __, output: output + 1)
            self.is_hooked = True
        if self.cached < step:
            self.cached, self.cache, self.shape = 2 * step, torch.rand(2 * step), self.mean.shape
        if step == 2:
            self.register_buffer("late", torch.rand(1), persistent=False)
        self.hidden = self.layer(self.hidden.detach())
        self.mean.data.add_(self.hidden.detach())
        self.dropout.p += 0.1
        self.meter.count += 1
        self.meter.recent.append(self.hidden.sum())
        tensors = [self.alias[0], self.cache, *self.meter.recent, *self.buffers(), self.hidden]
        return [each.sum().item() for each in tensors], self.dropout.p, self.meter.count, self.shape


def train_habits(total, rate=0.1):
    torch.manual_seed(0)
    model = Habits()
    model.dropout.p = rate
    seen = [model(step) for step in steps(total, model=model)]
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]
    return seen


def test_buffers_and_attributes_that_training_changes_come_back(resumes_exactly):
    resumes_exactly(train_habits)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_and_one_whose_weight_is_an_attribute_resume(resumes_exactly):
    def train(total):
        torch.manual_seed(0)
        model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)), nn.utils.spectral_norm(nn.Linear(2, 2)))
        return [model(torch.randn(2)).tolist() for _ in steps(total, model=model)]

    resumes_exactly(train)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def test_what_was_one_object_before_a_restart_is_one_after_it(resumes_exactly):
    def train(total):
        torch.manual_seed(0)
        model = nn.Sequential(layer := nn.Linear(2, 2), other := nn.Identity())
        model.averages = {each: torch.zeros_like(each) for each in model.parameters()}
        model.slotted, model.space, model.log = Slotted(0), types.SimpleNamespace(count=0), []
        model.log.append(model.log)
        seen = []
        for step in steps(total, model=model):
            if step == 1:
                model.row, model.decayed = layer.weight.detach()[1], [layer.bias]
                layer.total = torch.zeros(1)
                other.totals, layer.log, other.log = [layer.total], model.log, model.log
            with torch.no_grad():
                layer.weight += step
                model.decayed[0] *= 0.5
                model.averages[layer.bias] += layer.bias
            layer.total += step
            layer.log.append(step)
            model.slotted.value += 1
            model.space.count += 1
            tensors = model.row, model.averages[layer.bias], other.totals[0]
            counts = model.slotted.value, model.space.count, model.log[1:], other.log[1:]
            seen.append([*(each.tolist() for each in tensors), *counts])
        return seen

    resumes_exactly(train)


def test_an_attribute_is_not_mistaken_for_a_freed_array_of_the_state():
    model, taken = nn.Identity(), [np.zeros(1) for _ in range(100)]
    freed = set(map(id, taken))
    attributes = Attributes(lambda: {"model": model}, taken, pytest.fail)
    taken.clear()
    model.hidden = next(each for each in [np.ones(1) for _ in range(1000)] if id(each) in freed)
    assert list(attributes.capture()["values"]) == [("model", "hidden")]


def test_an_object_that_is_replaced_or_a_dict_of_another_class_that_changes_is_named():
    class Settings(dict):
        pass

    model, said = Habits(), []
    model.prior, model.settings = functools.partial(print), Settings(rate=1)
    attributes = Attributes(lambda: {"model": model}, (), said.append)
    model.prior = None  # The next one gets the same identity.
    model.prior, model.settings["rate"] = functools.partial(print), 2
    assert attributes.capture()["lost"] == ["model.prior", "model.settings"]


def test_a_resize_names_what_may_be_a_cache_and_keeps_no_other_ranks_device():
    said, old, new = [], Habits(), Habits()
    before, after = (Attributes({"model": each}.copy, (), said.append) for each in (old, new))
    old.cached, old.cache, old.place = 1, torch.ones(1), torch.device("cuda", 3)
    after.restore(before.capture(), is_resized=True)
    assert (new.cached, new.cache.item(), new.place) == (1, 1, torch.device("cuda"))
    [line] = said
    assert "the job keeps model.cache, model.place, which" in line


def test_a_save_reads_a_shared_table_once_and_no_nested_data(monkeypatch):
    model, table, read = nn.Sequential(nn.Identity(), nn.Identity()), torch.ones(9), []
    model[0].table = model[1].table = table
    attributes = Attributes(lambda: {"model": model}, (), pytest.fail)
    monkeypatch.setattr(trees, "digest", lambda each, plain=trees.digest: read.append(each) or plain(each))
    assert not attributes.capture()["values"] and len(read) == 1
    data = [[[] for _ in range(200)] for _ in range(200)]
    assert len(list(reach.walk({"data": data}, bool))) == 1 + len(data)


def test_a_framework_outside_site_packages_is_not_taken_for_the_script(monkeypatch):
    names = "lightning.elsewhere", "project.elsewhere"
    for name in names:
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__="/src/elsewhere.py"))
    assert [*map(reach.is_scripts, names)] == [False, True]


def test_a_constant_buffer_is_not_saved_and_the_model_holds_none(folder):
    train_habits(2)
    saved = checkpoint.latest()
    assert list(saved.load()["model"]) == ["layer.weight", "layer.bias"]
    [file] = max(folder("checkpoints").glob("step-*")).glob("*.safetensors")
    assert max(each.numel() for each in load_file(file).values()) < 100 * 100


def test_an_edit_to_an_attribute_applies_unless_training_changes_it_which_is_said(capsys):
    train_habits(1)
    assert train_habits(2, rate=0.5)[0][1] == pytest.approx(0.3)
    assert "model.dropout.p starts as 0.5, and started as 0.1" in capsys.readouterr().err


def test_an_edit_to_a_constant_attribute_applies():
    list(steps(1, model=nn.Dropout(0.1)))
    assert [model.p for model in [nn.Dropout(0.2)] for _ in steps(2, model=model)] == [0.2]


def test_a_checkpoint_from_before_these_were_saved_resumes():
    train_habits(2)
    share = checkpoint.latest().load()
    del share[shares.RECORD]["attributes"], share[shares.RECORD]["own_generators"]
    checkpoint.save(3, share)
    assert len(train_habits(5)) == 2


def test_what_cannot_be_saved_is_named_and_set_up_again(capsys):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.length = nn.Linear(1, 1), 0
            self.averages = [copy.deepcopy(self.layer)]

        def forward(self):
            if not self.length:
                self.length, self.prior = 1, torch.distributions.Normal(0, 1)
            self.averages[0].weight.data += self.prior.sample()

    for total in (1, 2):
        for _ in steps(total, model=(model := Model())):
            said = capsys.readouterr().err
            model()
    assert "not exact if later steps depend on model.prior, the weights of model.averages.0" in said


class Noisy:
    """It serves as a data set, a transform, a collator and a model's helper."""

    def __init__(self, own):
        self.own = own

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + draw(self.own)

    def __call__(self, batch):
        return torch.tensor(batch) + draw(self.own)


@pytest.mark.parametrize(
    "make", [pytest.param(each, marks=pytest.mark.slow) for each in GENERATORS[1:]] + GENERATORS[:1]
)
def test_generators_that_the_loop_can_reach_come_back(resumes_exactly, make):
    def train(total):
        torch.manual_seed(0)
        model, variable = nn.Sequential(nn.Identity()), make()
        model[0].helpers, model.lazy, model.replaced = {"noise": Noisy(make())}, None, make()
        order = torch.Generator().manual_seed(0)
        collate = functools.partial(Noisy(make()))
        evaluation = DataLoader(Noisy(make()), 3, shuffle=True, generator=order, collate_fn=collate)
        loader = DataLoader(Noisy(make()), batch_sampler=ElasticSampler(6, 2))
        seen = []
        for step, batch in zip(steps(total, model=model), loader, strict=False):
            model.lazy = model.lazy or make()
            if step == 2:
                model.replaced = make()
            own = [variable, model[0].helpers["noise"].own, model.lazy, model.replaced]
            seen.append([*map(draw, own), batch.tolist(), [each.tolist() for each in evaluation]])
        return seen

    resumes_exactly(train)


def test_generators_come_back_though_the_loop_moves_and_makes_them(resumes_exactly):
    def train(total):
        sources = [Noisy(random.Random(number)) for number in range(2)]
        current, rebound, lazy = sources[0].own, random.Random(2), Noisy(None)
        slotted, queue = Slotted(random.Random(3)), collections.deque([random.Random(4)])
        space, seen = types.SimpleNamespace(own=slotted.value), []
        for step in steps(total):
            current, lazy.own = sources[step % 2].own, lazy.own or random.Random(5)
            if step == 2:
                rebound, space.own = random.Random(6), random.Random(7)
            seen.append([*map(draw, (current, rebound, lazy.own, slotted.value, queue[0], space.own))])
        return seen

    resumes_exactly(train)


def test_a_python_generator_that_is_read_across_steps_is_named(capsys):
    batches, unused = (each for each in range(9)), (each for each in range(9))
    for _ in steps(2):
        next(batches)
    [line] = [each for each in capsys.readouterr().err.splitlines() if "Python generator" in each]
    assert "exact only if batches keeps nothing" in line and next(unused) == 0


@pytest.mark.slow
def test_a_generator_that_a_worker_makes_at_its_first_use_is_named(capfd):
    class Lazy(Noisy):
        def __getitem__(self, index):
            self.own = self.own or random.Random(0)
            return draw(self.own)

    loader = DataLoader(Lazy(None), batch_sampler=ElasticSampler(6, 2), num_workers=1)
    list(zip(steps(3), loader, strict=False))
    assert capfd.readouterr().err.count("not be exact if several batches draw from dataset.own") == 1


@pytest.mark.slow
def test_generators_in_a_loaders_workers_follow_the_batch(resumes_exactly):
    def train(total):
        data, collate = Noisy(np.random.RandomState(0)), Noisy(random.Random(0))
        loader = DataLoader(data, batch_sampler=ElasticSampler(6, 2), num_workers=2, collate_fn=collate)
        return [batch.tolist() for _, batch in zip(steps(total), loader, strict=False)]

    resumes_exactly(train, (3, STEPS))


@pytest.mark.slow
def test_an_evaluation_with_persistent_workers_shuffles_alike(folder):
    def train(total):
        order = torch.Generator().manual_seed(0)
        loader = DataLoader(range(9), 9, True, num_workers=1, persistent_workers=True, generator=order)
        return [[each.tolist() for each in loader] for _ in steps(total)]

    interrupted = train(1) + train(3)
    folder("calm")
    assert interrupted == train(3)


@pytest.mark.slow
def test_a_stateful_loaders_generators_come_back(resumes_exactly):
    def train(total):
        torch.manual_seed(0)
        order = torch.Generator().manual_seed(0)
        loader = StatefulDataLoader(Noisy(random.Random(0)), 3, shuffle=True, generator=order)
        loop, batches = steps(total, loader=loader), (batch for _ in range(9) for batch in loader)
        return [batch.tolist() for _, batch in zip(loop, batches, strict=False)]

    resumes_exactly(train, range(1, STEPS + 1))


def test_after_a_resize_only_generators_that_started_alike_stay_alike():
    def on_rank(rank, captured=None):
        roots = {"shared": random.Random(0), "own": random.Random(rank)}
        generators = own_generators.OwnGenerators(roots.copy, pytest.fail)
        generators.restore(captured or {}, (1, rank))
        return [*map(draw, roots.values())], generators.capture()

    shared, own = zip(*(on_rank(rank, on_rank(0)[1])[0] for rank in range(3)), strict=True)
    wanted = random.Random(0)
    assert set(shared) == {own[0]} == {[draw(wanted), draw(wanted)][1]} and len(set(own)) == 3


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        (
            DataLoader,
            {"num_workers": 1, "persistent_workers": True},
            "draws no random numbers in its workers",
        ),
        (DataLoader, {"num_workers": 2, "in_order": False}, "gives its batches out of order"),
        (StatefulDataLoader, {"num_workers": 1}, "draws no random numbers in its workers"),
        (StatefulDataLoader, {"sampler": RandomSampler(range(6))}, "shuffles, and has no state_dict"),
    ],
)
def test_a_loader_that_cannot_resume_exactly_is_named_before_the_first_step(capsys, kind, options, reason):
    loader = kind(range(6), **options)
    next(steps(1, loader=loader if kind is StatefulDataLoader else None))
    assert f"the loader of range {reason}" in capsys.readouterr().err


def test_a_plain_loader_that_is_read_across_steps_is_named(capsys):
    for _ in zip(steps(2), DataLoader(range(6)), strict=False):
        pass
    assert capsys.readouterr().err.count("the loader of range is read across steps") == 1
