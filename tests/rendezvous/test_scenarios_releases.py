"""Agents of two releases that share a format of records, in virtual time."""

import pytest

from elaunch import __version__
from tests.simulation.scenes import next_round, running_job, undisturbed
from tests.simulation.world import World


def is_refused(agent, ours, theirs):
    return agent.finished.problem == "config" and agent.finished.why == (
        f"job job has agents of elaunch {theirs}, and this is elaunch {ours}. "
        "Install the same elaunch on every node, or choose another --rdzv-id."
    )


@pytest.mark.parametrize("release", ["0.1.9", "99.0"])
def test_a_node_of_another_release_is_refused_and_disturbs_nobody(release):
    world, *members = running_job(2, 4, nodes=2)
    other = world.start(release=release)
    world.run(2)
    assert is_refused(other, release, __version__) and undisturbed(*members)


@pytest.mark.parametrize("seed", range(10))
def test_of_two_releases_that_start_together_one_is_refused(seed):
    world = World(1, 2, seed=seed)
    first, second = world.start(release="1"), world.start(release="2")
    world.run(10)
    (runs,) = world.running
    assert is_refused(second, "2", "1") if runs is first else is_refused(first, "1", "2")


def test_a_node_of_another_release_leaves_a_vacant_lead_to_the_members():
    world, *_ = running_job(1, 4, nodes=2)
    world.lead.crash(powered=False)
    world.run(2)
    other = world.start(release="99.0")
    next_round(world)
    world.run(2)
    assert is_refused(other, "99.0", __version__) and len(world.running) == 1


def test_a_job_that_was_killed_is_followed_by_one_of_another_release():
    world, *members = running_job(2, 2)
    for agent in members:
        agent.crash()
    others = [world.start(release="99.0") for _ in members]
    assert world.run_until(lambda: set(world.running) == set(others)) < 10
    assert others[0].has_said(f"has records of elaunch {__version__}")
