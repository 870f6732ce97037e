"""Holds, pauses and time limits, in virtual time."""

import pytest

from elaunch.agent.rules import Requested
from elaunch.rendezvous.protocol.records import Budget
from tests.simulation.scenes import end, finish, next_round, running_job, statuses
from tests.simulation.workers import Script


def held_job(**settings):
    world, *agents = running_job(2, 3, budget=Budget(1, hold_s=3600), join_timeout_s=10, **settings)
    agents[1].crew.fail(3)
    next_round(world)
    agents[1].crew.fail(4)
    world.run(1)
    assert world.job.standby.verdict.status == 4
    return world, *agents


@pytest.mark.parametrize("embedded", [False, True])
def test_a_held_job_keeps_its_nodes_until_the_deadline_and_then_fails(embedded):
    world, *agents = held_job(embedded=embedded)
    assert 3598 < end(world, 4000) < 3600
    assert statuses(*agents) == {4} and all(len(agent.crews) == 2 for agent in agents)


def test_the_deadline_outlasts_the_lead():
    world, *_ = held_job()
    world.run(100)
    world.lead.crash(powered=False)
    survivors = world.alive
    assert 3498 < end(world, 4000) < 3510 and statuses(*survivors) == {4}


def test_a_resume_outlasts_the_lead_and_gives_a_fresh_budget():
    world, *_ = held_job()
    world.lead.crash(powered=False)
    world.alive[0].order("resume")
    next_round(world)
    assert world.job.ledger.restarts == 2 and [agent.crew.restarts_left for agent in world.running] == [1, 1]
    for _ in range(2):
        world.running[0].crew.fail(5)
        world.run(5)
    assert world.job.standby.verdict.status == 5  # the old order does not count again
    world.alive[1].order("stop")
    survivors = world.alive
    end(world)
    assert statuses(*survivors) == {5}


@pytest.mark.parametrize(
    ("exitcodes", "lasts_s", "held"), [((3, 3, 3), 59, True), ((3, 3, 3), 61, False), ((3, 4, 3), 1, False)]
)
def test_the_same_early_error_holds_a_job_that_has_restarts_left(exitcodes, lasts_s, held):
    world, *agents = running_job(2, 2, budget=Budget(100, hold_s=3600))
    for number, exitcode in enumerate(exitcodes):
        world.run(lasts_s)
        agents[number % 2].crew.fail(exitcode)
    world.run(1)
    assert (world.job.standby is not None) == held and world.job.ledger.restarts == 3 - held


def test_a_paused_job_waits_for_ever_and_spends_nothing():
    world, a, b = running_job(2, 2, join_timeout_s=10, script=Script(step_s=0.3))
    world.run(1)
    b.post(Requested("pause", "an operator asked"))
    world.run(2000)
    assert (
        world.alive == [a, b] and not world.running and a.crew.stopped_at_call == b.crew.stopped_at_call > 0
    )
    a.order("resume")
    next_round(world)
    finish(world)
    assert statuses(a, b) == {0} and world.job.ledger.restarts == 0


def test_one_nodes_time_limit_stops_all_politely_with_75():
    world, a, b = running_job(2, 2, script=Script(step_s=0.3))
    b.limit_time(100)
    assert 70 < end(world) < 72
    assert statuses(a, b) == {75} and a.crew.stopped_at_call == b.crew.stopped_at_call > 0


def test_a_time_limit_holds_without_the_coordinator_and_against_stubborn_workers():
    world, a = running_job(1, 1, script=Script(stop_s=1000))
    a.limit_time(100)
    a.cut_from_coordinator(1000)
    began_at = world.now
    assert end(world) < 105 and a.finished.problem == "timeout" and 99 < a.crew.ended_at - began_at < 101


def test_a_time_limit_ends_a_held_job_with_its_failure_and_a_paused_one_with_75():
    world, *agents = held_job()
    agents[2].limit_time(100)
    end(world)
    assert statuses(*agents) == {4}
    world, a, b = running_job(2, 2)
    a.post(Requested("pause", "an operator asked"))
    a.limit_time(100)
    end(world)
    assert statuses(a, b) == {75}
