"""Nodes whose processes are killed on a host that stays up, and firewalls that look the same, in virtual time."""

import pytest

from elaunch.rendezvous.protocol.records import Budget
from tests.simulation.scenes import DEEP, finish, next_round, running_job, statuses, undisturbed
from tests.simulation.workers import Script


@pytest.mark.parametrize("follows", [False, True], ids=["workers run on", "workers crash"])
@pytest.mark.parametrize("victim", [0, 1, 6], ids=["the lead", "an inner node", "a leaf"])
def test_survivors_run_again_within_a_second(victim, follows):
    world, *agents = running_job(1, 7, script=Script(follows=follows), budget=Budget(0), **DEEP)
    world.run(1)
    agents.pop(victim).crash()
    assert 0.5 < next_round(world) < 0.8
    assert set(world.running) == set(agents) and not any(agent.has_said("killing") for agent in agents)
    assert (world.job.last_end.reason, world.job.ledger.restarts) == ("lost", 0)


def test_nodes_that_die_together_are_evicted_together():
    world, *agents = running_job(1, 12)
    world.run(1)
    for agent in agents[8:]:
        agent.crash()
    assert next_round(world) < 0.8
    assert world.running == agents[:8]


def test_the_replacement_gets_the_rank_at_once():
    world, zero, one = running_job(2, 2, ranked=True)
    world.run(1)
    one.crash()
    replacement = world.start(node_rank=1)
    assert next_round(world) < 1.5
    assert world.running == [zero, replacement]


def test_silence_takes_the_lease():
    world, _, lost = running_job(1, 2)
    world.run(1)
    lost.crash(powered=False)
    assert next_round(world) > 3.3


@pytest.mark.parametrize("notices", [True, False], ids=["both ends are reset", "one end is reset"])
@pytest.mark.parametrize("victim", [0, 1, 6])
def test_a_firewall_between_nodes_evicts_nobody(victim, notices):
    world, *agents = running_job(1, 7, **DEEP)
    world.run(1)
    revision = world.coordinator.keys.revision
    agents[victim].reject_from_peers(60, notices)
    world.run(70)
    assert undisturbed(*agents)
    assert 0 < world.coordinator.keys.revision - revision <= 12  # each link is evidence once
    agents.pop(victim).crash()
    assert next_round(world) < 0.8


def test_a_node_that_is_rejected_from_everything_kills_its_workers_before_the_next_round():
    world, other, rejected = running_job(1, 2)
    world.run(1)
    rejected.reject_from_everything(30)
    assert next_round(world) < 0.8
    assert rejected.crews[0].killed and rejected.crews[0].ended_at < other.crew.started_at
    next_round(world)
    finish(world)
    assert statuses(other, rejected) == {0} and world.job.ledger.restarts == 0


def test_if_its_connections_are_idle_it_finds_out_at_its_next_renewal():
    world, other, rejected = running_job(1, 2)
    world.run(0.3)
    rejected.reject_from_everything(30, notices=False)
    world.run(3)
    overlap_s = rejected.crews[0].ended_at - other.crews[1].started_at
    assert 0 < overlap_s < world.settings.keep_alive_every_s


def test_a_node_that_leaves_is_not_accused():
    world, stayer, leaver = running_job(1, 2)
    world.run(1)
    leaver.signal()
    next_round(world)
    assert world.running == [stayer] and not any("suspects" in key for key in world.coordinator.keys.entries)
