import random

import pytest

from elaunch.agent.slowness.slowdown import PaceHistory


def slowdowns(step_s, until_s, seed=0, noise=0.1):
    """Reads the last 63 heartbeats every 4 s, as the agent does. `step_s` takes the time and the step."""
    chance, history, beats, found = random.Random(seed), PaceHistory(), [(0, 1000.0)], []
    for now in range(4, until_s, 4):
        while beats[-1][1] < 1000 + now:
            step, at = beats[-1]
            beats.append((step + 1, at + step_s(at - 1000, step) * chance.uniform(1 - noise, 1 + noise)))
        if slowdown := history.note(beats[-64:-1]):
            found.append((now, slowdown))
    return found


@pytest.mark.parametrize(
    ("usual_s", "begins_s", "within_s"), [(0.02, 20, 42), (0.5, 200, 42), (20, 3000, 500)]
)
def test_a_lasting_slowdown_is_said_once(usual_s, begins_s, within_s):
    [(at, slowdown)] = slowdowns(lambda at, _: usual_s * (1.5 if at > begins_s else 1), 4 * begins_s + 200)
    assert 30 <= at - begins_s <= within_s
    assert (slowdown.usual_step_s, slowdown.step_s) == pytest.approx((usual_s, 1.5 * usual_s), rel=0.1)


def test_a_further_slowdown_is_news_and_so_is_one_after_a_recovery():
    def step_s(at, _):
        return 0.8 if 200 < at < 300 else 0.4 if 100 < at < 300 or at > 900 else 0.2

    assert [round(each.step_s, 1) for _, each in slowdowns(step_s, 1200)] == [0.4, 0.8, 0.4]


def test_a_job_that_keeps_turning_slow_and_fast_is_said_once():
    assert len(slowdowns(lambda at, _: 0.4 if at > 60 and at // 60 % 2 else 0.2, 1000)) == 1


@pytest.mark.parametrize(
    "step_s",
    [
        lambda at, step: 120 if step % 500 == 499 else 0.2,
        lambda at, step: 30 if step % 5 == 0 and at > 300 else 3,
        lambda at, step: 0.8 if at % 100 > 80 else 0.2,
        lambda at, step: 0.2 if step > 20 else 5,
        lambda at, step: 0.23 if at > 100 else 0.2,
    ],
    ids=["evaluation", "saves", "short spells", "warm-up", "a little"],
)
def test_these_are_no_slowdown(step_s):
    for seed in range(5):
        assert slowdowns(step_s, 1000, seed, noise=0.3 if step_s(200, 101) < 1 else 0.1) == []


def test_steps_that_grow_little_by_little_are_a_slowdown():
    found = slowdowns(lambda at, _: 1 + at / 10_000, 8000)
    assert len(found) == 1 and 1.3 <= found[0][1].step_s <= 1.7 and found[0][1].usual_step_s < 1.2


def test_hours_of_noise_are_none():
    assert slowdowns(lambda at, _: 1, 10_000, noise=0.5) == []


@pytest.mark.parametrize("beats_per_step", [4, 32])
def test_a_step_that_beats_many_times_is_timed_whole(beats_per_step):
    history, beats, found = PaceHistory(), [(0, 1000.0)], []
    for now in range(1004, 1400, 4):
        while (at := beats[-1][1]) < now:
            beats.append((len(beats) // beats_per_step, at + (0.1 if at < 1200 else 0.2)))
        found += filter(None, [history.note(beats[-63:])])
    [slowdown] = found
    assert (slowdown.usual_step_s, slowdown.step_s) == pytest.approx(
        (0.1 * beats_per_step, 0.2 * beats_per_step)
    )
