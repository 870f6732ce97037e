import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from elaunch import ConfigError
from elaunch.training import ElasticSampler


def on_each_rank(world_size, *arguments, **options):
    return [ElasticSampler(*arguments, **options, rank=r, world_size=world_size) for r in range(world_size)]


@given(st.integers(1, 300), st.integers(1, 40), st.integers(-5, 2**64 - 1))
def test_each_epoch_has_each_sample_once(size, batch_size, seed):
    sampler = ElasticSampler(size, batch_size, seed)
    stream = np.concatenate([sampler.indices(step) for step in range(1, 3 * size // batch_size + 2)])
    epochs = stream[: 3 * size].reshape(3, size).tolist()
    assert [sorted(epoch) for epoch in epochs] == [list(range(size))] * 3
    assert size < 12 or epochs[0] != epochs[1] != epochs[2]


@given(
    st.integers(1, 10**15), st.integers(1, 40), st.integers(1, 9), st.integers(1, 8), st.integers(1, 10**12)
)
def test_any_split_gives_the_same_samples_and_the_same_mean(size, batch_size, world_size, micro, step):
    assume(world_size <= batch_size)
    wanted = ElasticSampler(size, batch_size).indices(step)
    samplers = on_each_rank(world_size, size, batch_size, micro_batch_size=micro)
    assert np.concatenate([each.indices(step) for each in samplers]).tolist() == wanted.tolist()
    means = [each.weight * each.indices(step).mean() for each in samplers]
    assert np.mean(means) == pytest.approx(wanted.mean(), rel=1e-12)

    pieces = [each.micro_batches(step) for each in samplers]
    assert len(set(map(len, pieces))) == 1
    assert all(0 < len(indices) <= micro for own in pieces for indices, _ in own)
    assert [
        index for own in pieces for indices, weight in own if weight for index in indices
    ] == wanted.tolist()
    sums = [sum(weight * indices.mean() for indices, weight in own) for own in pieces]
    assert np.mean(sums) == pytest.approx(wanted.mean(), rel=1e-12)


@pytest.mark.parametrize("size", [5, 16, 37])
def test_every_pair_of_samples_is_equally_likely_to_begin_an_epoch(size):
    sampler, pairs = ElasticSampler(size, size), size * (size - 1)
    counts = Counter(tuple(sampler.indices(step)[:2]) for step in range(1, 20_001))
    expected = 20_000 / pairs
    chi_square = sum(
        (counts[pair] - expected) ** 2 / expected for pair in itertools.permutations(range(size), 2)
    )
    assert chi_square < pairs + 5 * (2 * pairs) ** 0.5


def test_the_order_is_the_one_that_running_jobs_rely_on():
    assert ElasticSampler(1000, 6, seed=7).indices(200).tolist() == [795, 706, 199, 462, 175, 274]
    assert ElasticSampler(1000, 6, seed=8).indices(200).tolist() != [795, 706, 199, 462, 175, 274]
    assert ElasticSampler(10**6, 3, seed=7).indices(200).tolist() == [370963, 254569, 486177]


def test_its_length_is_the_steps_of_an_epoch_at_any_size():
    assert {len(each) for size in (1, 3) for each in on_each_rank(size, 100, 8, micro_batch_size=2)} == {13}


def test_changing_the_indices_does_not_change_the_step():
    sampler = ElasticSampler(100, 10)
    wanted = sampler.indices(3).tolist()
    sampler.indices(3).fill(0)
    assert sampler.indices(3).tolist() == wanted


def test_it_follows_the_rank_that_the_process_has_now(monkeypatch):
    sampler = ElasticSampler(100, 10)
    whole = sampler.indices(1).tolist()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert sampler.indices(1).tolist() == whole[4:7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ElasticSampler(0, 4), "the number of samples is 0"),
        (lambda: ElasticSampler([1, 2], 4), "the number of samples is a list"),
        (lambda: ElasticSampler(2**70, 4), "from 1 to 1152921504606846976"),
        (lambda: ElasticSampler(9, 2.5), "batch_size is 2.5"),
        (lambda: ElasticSampler(9, 4, None), "seed is None"),
        (lambda: ElasticSampler(9, 4, micro_batch_size=0), "micro_batch_size is 0"),
        (lambda: ElasticSampler(9, 4, rank=1), "world_size is None"),
        (lambda: ElasticSampler(9, 4, rank=2, world_size=2), "rank is 2"),
        (lambda: ElasticSampler(9, 4, rank=0, world_size=5), "some of the 5 ranks without a sample"),
        (lambda: ElasticSampler(9, 4).indices(0), "the step is 0. Give a whole number from 1"),
    ],
)
def test_bad_numbers_get_a_message(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
