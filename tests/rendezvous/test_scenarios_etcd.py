"""What etcd does in the hands of its operators, in virtual time: restores, elections and a full quota."""

import pytest

from elaunch.rendezvous.protocol.records import Budget, Size
from tests.simulation.scenes import DEEP, end, finish, next_round, running_job, statuses, undisturbed


@pytest.mark.slow
@pytest.mark.parametrize("other_writes", [0, 1000], ids=["idle", "shared"])
@pytest.mark.parametrize("down_s", [0.5, 30])
@pytest.mark.parametrize(("nodes", "shape"), [(2, {}), (7, DEEP)], ids=["listed", "in pages"])
def test_started_from_a_copy_the_job_keeps_its_round_and_its_count(nodes, shape, down_s, other_writes):
    world, *agents = running_job(nodes, nodes, budget=Budget(9), **shape)
    copy = world.coordinator.keys.copy()
    for _ in range(2):  # so that the copy's pages lie where the current ones belong
        agents[1].crew.fail()
        next_round(world)
    world.coordinator.restore(copy, down_s, other_writes)
    world.run(down_s + 20)
    assert world.running == agents and all(len(agent.crews) == 3 for agent in agents)
    assert (world.job.round, world.job.ledger.restarts) == (2, 2)
    agents[0].crew.fail()
    next_round(world)
    assert world.running == agents and (world.job.round, world.job.ledger.restarts) == (3, 3)
    finish(world)
    assert statuses(*agents) == {0}


@pytest.mark.parametrize("other_writes", [0, 1000])
def test_a_report_that_the_copy_lacks_is_written_again(other_writes):
    world, lead, early = running_job(2, 2)
    world.run(2)
    copy = world.coordinator.keys.copy()
    early.crew.finish()
    world.run(1)
    world.coordinator.restore(copy, 1, other_writes)
    lead.crew.finish(3)
    assert end(world) < 15
    assert statuses(lead, early) == {0}


def test_a_copy_from_an_earlier_run_does_not_end_this_one():
    world, *first = running_job(2, 2, join_timeout_s=10, takeover_delay_s=10)
    finish(world)
    copy = world.coordinator.keys.copy()
    world.run(60)
    agents = [world.start() for _ in first]
    next_round(world, after=-1)
    world.coordinator.restore(copy, 1)
    world.run(30)
    assert undisturbed(*agents)
    finish(world)
    assert statuses(*agents) == {0}


def test_a_replacement_outwaits_leases_that_elections_renew():
    world, zero, one = running_job(2, 2, ranked=True)
    one.crash(powered=False)
    world.coordinator.change_leaders(30)
    replacement = world.start(node_rank=1)
    assert 30 < next_round(world) < 37
    assert world.running == [zero, replacement]


def revoke_leases(world, agents):
    """As an etcd leader does that wakes from a stall."""
    keys = world.coordinator.keys
    for agent in agents:
        keys.revoke(keys._lease_of[world.settings.keys.live + agent.id])


@pytest.mark.parametrize("after_s", [0.2, 0.9, 1.6])
@pytest.mark.parametrize("whose", [slice(None), slice(1), slice(1, None), slice(-1, None)], ids=str)
@pytest.mark.parametrize(("nodes", "shape"), [(2, {}), (7, DEEP)], ids=["listed", "in pages"])
def test_leases_that_are_revoked_before_their_time_end_no_round(nodes, shape, whose, after_s):
    world, *agents = running_job(1, nodes, **shape)
    world.run(after_s)
    revoke_leases(world, agents[whose])
    world.run(30)
    assert undisturbed(*agents)
    finish(world)
    assert statuses(*agents) == {0}


def test_a_member_that_dies_just_after_it_has_answered_for_its_key_costs_one_lease():
    world, lead, member = running_job(1, 2)
    world.run(0.2)
    revoke_leases(world, [member])
    world.run(0.1)
    member.crash(powered=False)
    assert 4 < next_round(world) < 5.5 and world.running == [lead]


def test_a_killed_run_is_not_taken_for_alive_however_long_its_keys_stay():
    world, *killed = running_job(2, 2, budget=Budget(3))
    killed[1].crew.fail()
    next_round(world)
    for agent in killed:
        agent.crash()
    world.coordinator.change_leaders(30)
    agent = world.start(size=Size(1, 1))
    next_round(world, after=-1)
    world.run(40)
    assert world.running == [agent] and (world.job.round, world.job.ledger.restarts) == (0, 0)


def test_a_newcomer_that_wins_the_lead_learns_that_the_run_is_alive():
    world, lead, member = running_job(1, 2)
    world.run(3)
    member.stall_watches(6.5)
    lead.crash(powered=False)
    world.run(4.5)
    run, newcomer = world.job.run, world.start()
    world.run_until(lambda: world.lead is newcomer, 3)
    assert world.lead is newcomer
    next_round(world)
    assert world.job.run == run and set(world.running) == {member, newcomer}


@pytest.mark.parametrize("fault", ["a worker fails", "a node is killed", "the lead loses power"])
def test_over_the_quota_all_nodes_stop_say_why_and_exit_alike(fault):
    world, *agents = running_job(1, 7, join_timeout_s=30, budget=Budget(3), **DEEP)
    world.coordinator.fill(1000)
    world.run(20)
    assert undisturbed(*agents)
    if fault == "a worker fails":
        agents[5].crew.fail()
    else:
        agents.pop(0 if "lead" in fault else 5).crash(powered="killed" in fault)
    assert world.run_until(lambda: not any(agent.crew.alive for agent in agents)) < 20
    end(world)
    for agent in agents:
        assert agent.finished.problem == "unreachable"
        assert "over its quota" in agent.finished.why and "--quota-backend-bytes" in agent.finished.why


@pytest.mark.parametrize("full_s", [2, 40])
def test_the_job_goes_on_once_there_is_room(full_s):
    world, *agents = running_job(3, 3, budget=Budget(3))
    world.coordinator.fill(full_s)
    agents[2].crew.fail()
    assert next_round(world) < full_s + 2
    finish(world)
    assert statuses(*agents) == {0}
