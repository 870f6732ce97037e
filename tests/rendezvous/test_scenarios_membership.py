"""Growing, shrinking, spares and preemption, in virtual time."""

import signal

import pytest

from elaunch.rendezvous.protocol.records import Budget, Size
from tests.simulation.scenes import end, finish, next_round, running_job, statuses, undisturbed
from tests.simulation.workers import Script
from tests.simulation.world import World


def test_a_job_starts_at_once_at_max():
    world = World(1, 3)
    agents = [world.start() for _ in range(3)]
    assert next_round(world, after=-1) < 0.2
    assert set(world.running) == set(agents)


def test_below_max_it_starts_after_the_quiet_window():
    world = World(2, 4)
    world.start()
    world.run(10)
    assert world.agents[0].has_said("1 of 2 nodes joined job job at the coordinator")
    world.start()
    assert 2 <= next_round(world) < 2.2


def test_arrivals_lengthen_the_window_until_the_last_call():
    world = World(1, 8, last_call_timeout_s=5)
    for number in range(6):
        world.at(1.5 * number, world.start)
    assert 5 <= next_round(world, after=-1) < 5.2
    assert len(world.running) == 4


def test_a_last_call_outlasts_the_join_timeout():
    world = World(1, 2, join_timeout_s=1)
    world.start()
    assert next_round(world, after=-1) < 2.2


def test_arrivals_are_batched_into_one_free_resize():
    world, first = running_job(1, 5, nodes=1)
    for delay_s in (0, 1, 2):
        world.after(delay_s, world.start)
    assert 4 <= next_round(world) < 4.3
    assert (world.job.round, len(world.running), world.job.ledger.restarts) == (1, 4, 0)
    assert world.running[0] is first


def test_the_size_stays_a_multiple_of_the_unit():
    world, *agents = running_job(2, 6, nodes=3, unit=2)
    world.run(20)
    assert undisturbed(*agents[:2]) and not agents[2].crews
    fourth = world.start()
    next_round(world)
    assert len(world.running) == 4
    fourth.crash()
    next_round(world)
    assert world.running == agents[:2]


@pytest.mark.parametrize("victim", [0, 2], ids=["the lead", "another"])
@pytest.mark.parametrize("how", ["killed", "frozen"])
def test_survivors_regroup_after_the_lease_with_no_last_call(how, victim):
    world, *agents = running_job(1, 3, quiet_window_s=2)
    world.run(3.3)  # just after a keep-alive, which is the worst time
    lost = agents.pop(victim)
    lost.crash(powered=False) if how == "killed" else lost.freeze(1000)
    assert next_round(world) < 5 + 0.8
    assert set(world.running) == set(agents)
    assert (world.job.last_end.reason, world.job.ledger.restarts) == ("lost", 0)


def test_the_lease_is_configurable():
    world, _, lost = running_job(1, 2, lease_ttl_s=20)
    lost.crash(powered=False)
    assert 19 < next_round(world) < 21


def test_below_min_the_survivor_waits_says_so_and_gives_up():
    world, survivor, lost = running_job(2, 2, join_timeout_s=40)
    lost.crash(powered=False)
    assert 44 < end(world) < 47
    assert survivor.has_said("waiting: 1 of 2 nodes joined")
    assert survivor.finished.problem == "timeout"
    assert "gave up after 40 s: 1 of 2 nodes joined" in survivor.finished.why


def test_a_spare_disturbs_nothing_outwaits_the_join_timeout_and_shares_the_verdict():
    world, *members = running_job(2, 2, join_timeout_s=10)
    spare = world.start()
    world.run(60)
    assert undisturbed(*members) and spare.has_said("this node is a spare")
    members[1].crew.fail(7)
    end(world)
    assert statuses(spare, *members) == {7} and not spare.crews


def test_a_replacement_takes_the_vacated_rank():
    world, a, b, c, spare = running_job(3, 3, nodes=4)
    b.crash()
    next_round(world)
    assert world.running == [a, spare, c]


def test_on_a_shrink_only_the_last_rank_moves():
    world, a, b, c, d = running_job(1, 4)
    b.signal()
    next_round(world)
    assert world.running == [a, d, c]


def test_fixed_ranks_hold_and_a_second_claim_is_refused():
    world = World(2, 2)
    one, zero = world.start(node_rank=1), world.start(node_rank=0)
    next_round(world, after=-1)
    rival = world.start(node_rank=1)
    world.run(10)
    assert world.running == [zero, one] and undisturbed(zero, one)
    assert "has --node-rank 1" in rival.finished.why


def test_nodes_that_prefer_one_rank_are_warned_once_and_all_run():
    world = World(3, 3)
    nodes = [world.start(node_rank=rank, node_rank_is_required=False) for rank in (0, 1, 1)]
    next_round(world, after=-1)
    world.run(10)
    assert world.running[0] is nodes[0] and len(world.running) == 3 and undisturbed(*nodes)
    assert sum("--node-rank 1 too" in text for node in nodes for text in node.said) == 1


@pytest.mark.parametrize(
    ("setting", "words"), [({"size": Size(1, 3)}, "--nnodes 1:3"), ({"token_mark": "x"}, "another token")]
)
def test_a_node_that_disagrees_is_told_and_harms_nothing(setting, words):
    world, member = running_job(1, 2, nodes=1)
    odd = world.start(**setting)
    world.run(15)
    assert odd.finished.problem == "config" and words in odd.finished.why
    assert undisturbed(member)


@pytest.mark.parametrize("leaver", [0, 1], ids=["the lead", "another"])
def test_sigterm_tells_the_job_at_once_and_costs_nothing(leaver):
    world, *agents = running_job(1, 2, script=Script(follows=True))
    gone = agents.pop(leaver)
    gone.signal()
    assert next_round(world) < 0.4
    assert world.running == agents and world.job.last_end.reason == "leave"
    assert gone.crew.signals == [signal.SIGTERM] and gone.finished.verdict is None


def test_every_rank_stops_at_the_same_call_and_that_is_no_success():
    world, *agents = running_job(1, 3, script=Script(step_s=0.5))
    world.run(10.2)
    crews = [agent.crew for agent in agents]
    agents[1].signal()
    assert next_round(world) < 1
    assert {crew.stopped_at_call for crew in crews} == {21}
    assert [(crew.signals, crew.report.outcome) for crew in crews] == [([], "stopped")] * 3
    assert world.job.verdict is None


def test_without_agreement_a_leaving_node_falls_back_on_the_signal():
    world, leaver, silent = running_job(1, 2, script=Script(step_s=0.5))
    world.run(2)
    silent.freeze(100)
    leaver.signal()
    assert world.run_until(lambda: not leaver.alive) < 3.3
    assert leaver.crew.signals == [signal.SIGTERM] and leaver.crew.stopped_at_call is None


def test_workers_that_ignore_the_signal_are_killed_after_the_grace_period():
    world, _, leaver = running_job(1, 2, script=Script(stop_s=1000, grace_s=12))
    leaver.signal()
    assert 12 <= next_round(world) < 12.4
    assert leaver.crew.killed


def test_a_member_that_never_reports_leaves_and_the_others_go_on():
    world, a, stuck, b = running_job(1, 3, budget=Budget(1))
    stuck.crew.never_reports = True
    a.crew.fail()
    assert next_round(world) < 30
    assert world.running == [a, b] and stuck.finished.problem == "node"


def test_a_second_interrupt_kills_at_once():
    world, agent = running_job(1, 1, script=Script(stop_s=1000))
    agent.signal(signal.SIGINT)
    world.run(1)
    assert agent.crew.alive and agent.crew.signals == [signal.SIGINT]
    agent.signal(signal.SIGINT)
    assert end(world) < 0.2


def test_requests_per_node_do_not_grow_with_the_job():
    def requests_per_node(nodes):
        world = World(nodes, nodes)
        for _ in range(nodes):
            world.start()
        next_round(world, after=-1)
        return world.coordinator.requests / nodes

    assert requests_per_node(256) <= requests_per_node(64) < 5


def test_a_lead_that_is_a_spare_hands_over_to_a_member():
    world, a, b, spare = running_job(2, 2, nodes=3)
    a.cut_from_coordinator(10)
    b.cut_from_coordinator(10)
    world.run(9)
    assert world.lead is spare
    world.run(10)
    assert world.lead is a and undisturbed(a, b)
    finish(world)
    assert statuses(a, b, spare) == {0}
