"""The parts of the callbacks that need only torch: cutting batches up, and returning to a place in the data."""

import itertools

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from elaunch.checkpoint import CheckpointError
from elaunch.integrations.batches import Dealer, DistributedBatches
from elaunch.integrations.feed import Feed
from elaunch.integrations.plan import Plan
from elaunch.training import ElasticSampler, generators
from tests.frameworks.trainings import parts


def new_feed():
    return Feed(Plan(None, is_resized=False, speaks=True), rank=0)


def test_the_pieces_with_a_share_hold_each_sample_once():
    for samples, ranks, pieces in itertools.product(range(1, 14), range(1, 5), range(1, 4)):
        cuts = [each for rank in range(ranks) for each in Dealer(rank, ranks, pieces).cuts(samples)]
        parts_of = [(range(samples)[cut], share) for cut, share in cuts]
        assert len(cuts) == ranks * pieces and all(part for part, _ in parts_of)
        assert sorted(sample for part, share in parts_of if share for sample in part) == [*range(samples)]
        assert all(share in (0, len(part) / samples) for part, share in parts_of)


def test_joined_batches_are_those_of_torchs_distributed_sampler():
    for length, ranks, *drops in itertools.product((7, 12, 13), (1, 2, 3), (False, True), (False, True)):
        samplers = [
            DistributedSampler(range(length), ranks, rank, drop_last=drops[0]) for rank in range(ranks)
        ]
        at_once = zip(*(BatchSampler(sampler, 2, drops[1]) for sampler in samplers), strict=True)
        wanted = [[*itertools.chain(*batches)] for batches in at_once]
        joined = DistributedBatches(
            DistributedSampler(range(length), 5, 4, drop_last=drops[0]), ranks, 2, drops[1]
        )
        assert list(joined) == wanted and len(joined) == len(wanted)


@pytest.mark.parametrize("data", [parts.Samples, parts.Stream])
def test_a_feed_returns_to_every_place_in_an_epoch(data, capsys):
    def begin(feed):
        [loader] = feed.watch([DataLoader(data(12, noise=True), 2, shuffle=data is parts.Samples)])
        feed.begin(1)
        return iter(loader)

    def step(feed, iterator):
        return feed.fetch(iterator)["x"].tolist(), torch.rand(1).item()

    parts.seed(0)
    feed, saves, wanted = new_feed(), [], []
    iterator = begin(feed)
    for _ in range(6):
        wanted.append(step(feed, iterator))
        saves.append((feed.capture(), generators.capture()))
    for used, (saved, state) in enumerate(saves, 1):
        parts.seed(used)
        (feed := new_feed()).resume(1, used, saved)
        feed.catch_up(iterator := begin(feed))
        generators.restore(state)
        assert [step(feed, iterator) for _ in range(6 - used)] == wanted[used:]
    assert not capsys.readouterr().err


def test_an_elastic_sampler_is_refused():
    with pytest.raises(CheckpointError, match="Give the loader a batch_size instead"):
        new_feed().watch([DataLoader(range(8), batch_sampler=ElasticSampler(8, 2))])
