"""Each common way to read a loader gives the same batches and draws, wherever the loop is interrupted."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from elaunch.checkpoint import CheckpointError
from elaunch.training import ElasticSampler, steps

STEPS = 7
pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|fork)")


class Augmented:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index + (random.random() + np.random.rand() + torch.rand(()).item()) / 4


def elastic(kind, workers):
    sampler = ElasticSampler(9, 3)
    return kind(Augmented(), batch_sampler=sampler, num_workers=workers)


LOADERS = {
    "elastic": lambda workers: elastic(DataLoader, workers),
    "elastic and stateful": lambda workers: elastic(StatefulDataLoader, workers),
    "shuffled": lambda workers: StatefulDataLoader(range(9), 3, shuffle=True, num_workers=workers),
    "distributed": lambda workers: StatefulDataLoader(
        range(9), 3, sampler=DistributedSampler(range(9), 1, 0), num_workers=workers
    ),
}


def epochs(loader, stats, first=None):
    while True:
        yield from first or loader
        first = None
        stats["epoch"] += 1
        if isinstance(loader.sampler, DistributedSampler):
            loader.sampler.set_epoch(stats["epoch"])


def train(make_loader, begins, leave_after=STEPS):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    loader, stats = make_loader(), {"epoch": 0, "seen": []}
    first = iter(loader) if begins == "before steps()" else None
    loop = steps(STEPS, loader=loader, stats=stats)
    batches = epochs(loader, stats, iter(loader) if begins == "before the loop" else first)
    for step in loop:
        if step > leave_after:
            break
        stats["seen"].append((next(batches).tolist(), torch.rand(()).item()))
    loop.close()
    return stats["seen"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.optin)])
@pytest.mark.parametrize("begins", ["before steps()", "before the loop", "in the loop"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_after_every_step_changes_no_batch_and_no_draw(folder, kind, begins, workers):
    def make_loader():
        return LOADERS[kind](workers)

    wanted = train(make_loader, begins)
    folder("interrupted")
    for step in range(1, STEPS + 1):
        assert train(make_loader, begins, step) == wanted[:step]


def test_a_loaders_workers_augment_alike_after_a_resume(folder):
    def make_loader():
        return LOADERS["elastic"](2)

    wanted = train(make_loader, "in the loop")
    assert len({sample % 1 for batch, _ in wanted for sample in batch}) == 3 * STEPS
    folder("interrupted")
    train(make_loader, "in the loop", 3)
    assert train(make_loader, "in the loop") == wanted


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_loader_gives_micro_batches_from_the_next_step_on_and_skips_nothing(folder, kind):
    fetched = []

    class Counted(Augmented):
        def __getitem__(self, index):
            fetched.append(index)
            return index

    sampler = ElasticSampler(9, 5, micro_batch_size=2)
    for total in (3, 4):
        fetched.clear()
        batches = iter(loader := kind(Counted(), batch_sampler=sampler))
        for step in steps(total, loader=loader):
            taken = [
                (batch.tolist(), weight) for weight, batch in zip(sampler.weights, batches, strict=False)
            ]
            assert taken == [(indices.tolist(), weight) for indices, weight in sampler.micro_batches(step)]
    assert fetched == sampler.indices(4).tolist()


def test_taking_the_batch_before_the_step_is_refused(folder):
    loader = LOADERS["shuffled"](0)
    with pytest.raises(CheckpointError, match="Take the step first"):
        next(zip(loader, steps(3, loader=loader), strict=False))


@pytest.mark.optin
def test_a_stateful_loader_changes_size_only_with_an_elastic_sampler(lab):
    script = lab.script("""
        from torchdata.stateful_dataloader import StatefulDataLoader
        from elaunch.training import ElasticSampler, steps

        options = {"batch_sampler": ElasticSampler(20, 4)} if sys.argv[1] == "elastic" else {}
        loader = StatefulDataLoader(range(20), **options)
        for step, batch in zip(steps(WORLD + 1, loader=loader), loader):
            tell("batch", step=step, samples=batch.tolist())
    """)
    for kind in ("elastic", "plain"):
        lab.run(f"--checkpoint-dir={kind}", script, kind)
    grown = lab.run("--nproc-per-node=2", "--checkpoint-dir=elastic", script, "elastic").told("batch")
    assert [sample for told in grown for sample in told["samples"]] == ElasticSampler(20, 4).indices(
        3
    ).tolist()
    refused = lab.run("--nproc-per-node=2", "--checkpoint-dir=plain", script, "plain", status=1)
    assert "the position of loader holds for that size only" in refused.stderr
    assert not refused.told("batch")
