"""A coordinator out of reach, frozen nodes and second copies, in virtual time."""

import pytest

from elaunch.rendezvous.protocol.records import Budget
from tests.simulation.scenes import end, finish, next_round, running_job, statuses, undisturbed


def cut(agents, duration_s):
    for agent in agents:
        agent.cut_from_coordinator(duration_s)


@pytest.mark.parametrize("duration_s", [1, 4, 5.5, 30, 200])
@pytest.mark.parametrize(
    "outage", ["etcd is down", "all are cut off", "the lead is cut off", "another is cut off"]
)
def test_while_all_confirm_no_outage_restarts_the_round(outage, duration_s):
    # The longest outage outlasts every key.
    world, *agents = running_job(2, 3, join_timeout_s=20, takeover_delay_s=20)
    run = world.job.run
    if outage == "etcd is down":
        world.coordinator.go_down(duration_s)
    else:
        cut({"all": agents, "the": agents[:1], "ano": agents[2:]}[outage[:3]], duration_s)
    world.run(duration_s + 15)
    assert undisturbed(*agents)
    finish(world)
    assert statuses(*agents) == {0} and (world.job.run, world.job.round) == (run, 0)


def test_an_agent_says_when_an_outage_begins_and_ends():
    world, agent, _ = running_job(2, 2)
    world.coordinator.go_down(20)
    world.run(25)
    assert [text.split(";")[0] for text in agent.said] == [
        "cannot reach the coordinator",
        "reached the coordinator again",
    ]


def test_an_isolated_node_kills_its_workers_before_its_lease_can_expire():
    world, other, isolated = running_job(1, 2)
    isolated.isolate(30)
    key = world.settings.keys.live + isolated.id
    world.run_until(lambda: key not in world.coordinator.keys.entries)
    assert isolated.crew.ended_at < world.now - 0.4
    assert isolated.crew.killed and not isolated.crew.signals
    next_round(world)
    assert world.running == [other]
    next_round(world)
    assert world.running == [other, isolated] and world.job.ledger.restarts == 0


def test_one_missing_confirmation_ends_the_round_everywhere():
    world, *agents = running_job(1, 3)
    world.coordinator.go_down(60)
    world.run(20)
    agents.pop().crash()
    world.run(3.5)
    assert all(agent.crew.killed for agent in agents)
    next_round(world)
    assert world.running == agents and world.job.ledger.restarts == 0


@pytest.mark.parametrize(("max_nodes", "survives"), [(1, True), (2, False)])
def test_a_lone_member_outlives_an_outage_only_if_max_is_one(max_nodes, survives):
    world, agent = running_job(1, max_nodes, nodes=1)
    world.coordinator.go_down(30)
    world.run(5)
    assert agent.crew.alive == survives
    world.run(30)
    assert world.running == [agent]


def test_workers_may_finish_during_an_outage():
    world, early, late = running_job(2, 2, join_timeout_s=20)
    world.coordinator.go_down(100)
    early.crew.finish(10)
    late.crew.finish(90)
    end(world)
    assert statuses(early, late) == {0} and world.job.round == 0


@pytest.mark.parametrize("spares_came", ["before", "during"])
def test_spares_start_no_second_copy_while_the_members_answer(spares_came):
    world, *members = running_job(2, 2, join_timeout_s=20, takeover_delay_s=20)
    world.after(10, cut, members, 150)
    for _ in range(2):
        world.after(0 if spares_came == "before" else 20, world.start)
    world.run(180)
    assert undisturbed(*members) and not any(spare.crews for spare in world.agents[2:])
    finish(world)
    assert statuses(*world.agents) == {0}


def test_spares_take_over_at_once_from_members_known_to_be_gone():
    world, a, b, *spares = running_job(2, 2, nodes=4)
    world.run(10)
    a.crash()
    b.crash()
    assert next_round(world) < 6.5
    assert world.running == spares


def test_from_silent_members_they_take_over_after_the_delay_with_a_higher_round():
    world, a, b, *spares = running_job(2, 2, nodes=4)
    world.run(10)
    cut([a, b], 100)
    for spare in spares:
        spare.cut_from_peers(100)
    assert 63 < next_round(world) < 67
    assert any(spare.has_said("or after 60 s") for spare in spares)
    assert a.crew.alive and a.crew.job.round < world.job.round  # the documented second copy
    world.run(40)
    assert a.crew.killed and b.crew.killed and a.has_said("the job has gone on without this node")


def test_a_node_that_wakes_from_a_freeze_kills_its_stale_workers_and_rejoins():
    world, other, sleeper = running_job(1, 2)
    stale = sleeper.crew
    sleeper.freeze(20)
    world.run(20.1)
    assert stale.killed and not stale.alive and not stale.signals
    next_round(world, after=1)
    assert world.running == [other, sleeper] and (world.job.round, world.job.ledger.restarts) == (2, 0)


def test_a_short_freeze_goes_unnoticed():
    world, *agents = running_job(1, 2)
    agents[0].freeze(2.5)
    world.run(20)
    assert undisturbed(*agents)


@pytest.mark.parametrize(("frozen_s", "problem"), [(20, None), (200, "expired")])
def test_a_node_that_slept_through_the_end_does_not_run_the_job_again(frozen_s, problem):
    world, _, sleeper = running_job(1, 2, join_timeout_s=30)
    sleeper.freeze(frozen_s)
    next_round(world)
    finish(world)
    assert len(sleeper.crews) == 1
    assert (sleeper.finished.problem, sleeper.finished.verdict is None) == (problem, problem is not None)


def test_losing_the_embedded_coordinators_host_is_an_error_that_points_to_etcd():
    world, host, other = running_job(1, 2, embedded=True, join_timeout_s=30)
    host.crash()
    assert 30 < end(world) < 36
    assert other.finished.problem == "unreachable" and "--rdzv-backend etcd" in other.finished.why


@pytest.mark.parametrize("away_s", [0.1, 3, 25])
def test_a_host_that_returns_empty_gets_the_job_back_from_the_survivors(away_s):
    world, host, other = running_job(2, 2, embedded=True, join_timeout_s=30, budget=Budget(3))
    other.crew.fail()
    next_round(world)
    run = world.job.run
    host.crash()
    world.run(away_s)
    new_host = world.start(hosts_coordinator=True)
    assert next_round(world) < 8
    assert world.running == [new_host, other]
    assert (world.job.run, world.job.round, world.job.ledger.restarts) == (run, 2, 1)
