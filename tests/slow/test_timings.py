import random

import pytest

from elaunch.agent.slowness.timings import MAX_RANKS, Beats, combine_beats, find_straggler
from elaunch.net.tree import Part

SEEDS = range(100)


def simulate(seed, work_s, lockstep, beat_first=True, starts_s=(0, 0, 0, 0)):
    """Heartbeat times by rank and step. In lockstep, each step ends with a collective."""
    rng, now, ranks = random.Random(seed), list(starts_s), {rank: {} for rank in range(len(work_s))}
    for step in range(63):
        arrived = [now[rank] + work * rng.uniform(0.95, 1.05) for rank, work in enumerate(work_s)]
        now = [max(arrived) + rng.uniform(0, 0.001) for _ in work_s] if lockstep else arrived
        for rank in ranks:
            ranks[rank][step] = (arrived if beat_first else now)[rank]
    return ranks


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("work_s", [(0.1, 0.1, 0.15, 0.1), (0.15, 0.1)])
def test_a_slow_rank_is_found(lockstep, work_s):
    for seed in SEEDS:
        found = find_straggler(simulate(seed, work_s, lockstep))
        assert (found.rank, found.in_lockstep) == (work_s.index(0.15), lockstep)
        assert found.delay_s == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize("slow", [None, 0, 333])
def test_relays_pass_on_few_ranks_and_the_straggler_is_among_them(lockstep, slow):
    work_s = [0.15 if rank == slow else 0.1 for rank in range(600)]
    ranks = simulate(0, work_s, lockstep, starts_s=[0] * 600)

    def relay(first):
        """Its clock is `first` seconds behind."""
        own = {
            rank: {step: at - first for step, at in ranks[rank].items()} for rank in range(first, first + 100)
        }
        return Part(combine_beats([Part(Beats(own, dict.fromkeys(own, "host")))]), clock_offset_s=first)

    beats = combine_beats([relay(first) for first in range(0, 600, 100)])
    found = find_straggler(beats.ranks)
    assert len(beats.ranks) <= MAX_RANKS and (found and found.rank) == slow


def test_a_slow_rank_is_found_when_the_others_have_begun_a_step_number_anew():
    ranks = simulate(0, (0.1, 0.15), lockstep=True)
    ranks[0][30] += 63 * 0.15
    assert find_straggler(ranks).rank == 1


def test_nobody_is_named_when_the_timings_show_nothing():
    for seed in SEEDS:
        assert not find_straggler(simulate(seed, [0.1] * 4, lockstep=True))
        assert not find_straggler(simulate(seed, [0.1] * 4, lockstep=False))
        assert not find_straggler(simulate(seed, [0.1, 0.2], lockstep=True, beat_first=False))
        assert not find_straggler(simulate(seed, [0.1, 0.15], lockstep=True), clock_error_s=0.03)


def test_a_rank_that_only_started_later_is_hardly_ever_named():
    runs = (simulate(seed, [0.1, 0.1], lockstep=False, starts_s=(0, 0.05)) for seed in SEEDS)
    assert sum(bool(find_straggler(ranks)) for ranks in runs) <= 5
