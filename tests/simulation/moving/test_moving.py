"""The embedded coordinator's moves: scenes, seeds, and planted bugs that would allow two jobs."""

import math
import signal
from functools import partial

import pytest

from elaunch.agent.rules import Abandoned, Requested
from elaunch.rendezvous.protocol.lead.election import LeaderElection
from elaunch.rendezvous.protocol.messages import AwaitCompany
from elaunch.rendezvous.protocol.records import Budget
from elaunch.rendezvous.protocol.succession import quorum
from elaunch.rendezvous.protocol.succession.guard import Guard
from elaunch.rendezvous.protocol.succession.hosting import Hosting
from elaunch.rendezvous.protocol.succession.messages import ShutOut
from elaunch.rendezvous.protocol.succession.rules import Succession
from elaunch.rendezvous.protocol.succession.search import Search
from elaunch.rendezvous.protocol.succession.voter import Voter
from tests.simulation.moving.seeds import run_seed
from tests.simulation.moving.world import MovingWorld
from tests.simulation.scenes import DEEP, end, finish, next_round, statuses, undisturbed
from tests.simulation.test_planted_bugs import plant
from tests.simulation.violation import Violation
from tests.simulation.workers import Script

LEASE_S = 5


def running_job(min_nodes, max_nodes, nodes=None, **settings):
    """A world in which round 0 runs, followed by its agents. The first hosts the coordinator."""
    world = MovingWorld(min_nodes, max_nodes, **settings)
    for number in range(nodes or max_nodes):
        world.start(hosts_coordinator=number == 0)
        world.run(0.03)
    next_round(world, after=-1)
    world.run(0.5)
    return world, *world.agents


@pytest.mark.parametrize("layout", [{}, DEEP], ids=["listed", "in pages"])
def test_the_job_outlives_each_host_in_turn_and_keeps_its_ranks_and_restarts(layout):
    world, *agents = running_job(1, 5, budget=Budget(3), **layout)
    agents[2].crew.fail()
    next_round(world)
    run = world.job.run
    while len(before := world.running) > 1:
        world.run(0.5)
        (host := world.host).crash()
        assert next_round(world) < 1.5
        stayers = [(rank, agent) for rank, agent in enumerate(before[:-1]) if agent is not host]
        assert [(rank, world.running[rank]) for rank, _ in stayers] == stayers
        assert (world.job.run, world.job.ledger.restarts) == (run, 1)
    finish(world)


def test_one_survivor_is_enough_if_it_has_proof_of_the_others_ends():
    world, *agents = running_job(1, 4)
    for agent in agents[:3]:
        agent.crash()
    assert next_round(world) < 2 and world.running == agents[3:]


@pytest.mark.parametrize("fault", ["silent", "rejected", "frozen"])
def test_a_host_that_is_out_of_reach_runs_nothing_alone_and_joins_again(fault):
    world, host, *others = running_job(1, 3, script=Script(stop_s=math.inf, grace_s=1))
    host.freeze(30) if fault == "frozen" else world.cut_off(host, 30, fault)
    assert next_round(world) < LEASE_S + 1 and set(world.running) == set(others)
    next_round(world)
    assert [crew.job.node_count for crew in host.crews] == [3, 3]
    assert world.host in others


@pytest.mark.parametrize("spares", [0, 1])
@pytest.mark.parametrize("worker_fails", [False, True])
def test_a_host_of_two_that_is_cut_off_runs_nothing_alone_and_joins_again(spares, worker_fails):
    world, host, _ = running_job(1, 2, budget=Budget(3))
    if spares:
        world.start()
        world.run(2)
    world.cut_off(host, 60)
    if worker_fails:
        host.crew.fail()
    world.run(59)
    assert not any(crew.alive for agent in world.agents for crew in agent.crews)
    assert "this node may be the one that is cut off (start another node" in host.participant.waiting.what
    world.run(4 * LEASE_S)
    assert len(world.running) == 2 and host in world.running


@pytest.mark.parametrize("fault", ["frozen", "killed behind a proxy"])
def test_a_host_of_two_goes_on_if_the_others_machine_answers(fault):
    world, host, other = running_job(1, 2)
    world.proxied = True
    other.freeze(100) if fault == "frozen" else other.crash()
    assert next_round(world) < LEASE_S + 1 and world.running == [host]
    assert not host.has_said("killing the workers")


@pytest.mark.parametrize("helper", ["a spare", "a newcomer", "the machine, when it is back"])
def test_a_host_of_two_whose_other_node_lost_power_goes_on_once_anything_answers(helper):
    world, host, other = running_job(1, 2)
    if helper == "a spare":
        world.start()
        world.run(2)
    other.crash(powered=False)
    if helper != "a spare":
        world.run(60)
        assert not host.crew.alive and len(host.crews) == 1
        world.start() if helper == "a newcomer" else setattr(other, "powered", True)
    assert next_round(world) < 2 * LEASE_S and host in world.running
    assert world.job.ledger.restarts == 0


def test_of_two_nodes_only_the_host_goes_on_behind_a_firewall_that_refuses():
    world, host, other = running_job(1, 2, join_timeout_s=30)
    world.cut_off(host, 100, "rejected")
    world.run(40)
    assert world.running == [host] and len(other.crews) == 1
    assert other.finished.problem == "unreachable" and "node n0 may be cut off" in other.finished.why


def test_an_end_proves_nothing_to_a_node_that_the_job_had_left_behind():
    world, host, left_behind, spare = running_job(1, 2, nodes=3)
    left_behind.freeze(20)
    next_round(world)
    world.run(1)
    host.crash()
    world.split([left_behind], [spare], 60)
    world.run(50)
    assert world.running == [spare] and len(left_behind.crews) == 1
    next_round(world)
    assert set(world.running) == {spare, left_behind}


def test_a_host_that_is_only_a_spare_is_replaced_under_running_workers():
    world = MovingWorld(2, 2)
    host = world.start(hosts_coordinator=True)
    host.healthy, world.script.health_check_s = False, 0.01
    members = [world.start(), world.start()]
    next_round(world, after=-1)
    world.run(0.5)
    host.crash()
    world.run(30)
    assert undisturbed(*members) and world.host in members


def test_a_drained_host_hands_over_where_no_end_can_be_proved():
    world, host, other = running_job(1, 2)
    world.proxied = True
    host.signal(signal.SIGTERM)
    assert next_round(world) < 1 and world.running == [other]
    assert world.job.last_end.reason == "leave"


def test_the_success_of_a_host_that_has_finished_outlasts_it():
    world, host, *others = running_job(3, 3)
    host.crew.finish()
    world.run(1)
    host.crash()
    world.run(10)
    assert undisturbed(*others)
    for agent in others:
        agent.crew.finish()
    end(world)
    assert statuses(*others) == {0}


def test_a_paused_job_stays_paused_across_a_move():
    world, host, *others = running_job(1, 3)
    host.post(Requested("pause", "an operator asked"))
    world.run(5)
    host.crash(powered=False)
    world.run(60)
    assert world.job.standby and world.host in others and not world.running
    others[0].order("resume")
    next_round(world)


@pytest.mark.parametrize("away_s", [0.01, 0.7, 20])
def test_replacements_at_the_endpoint_start_no_job_of_their_own(away_s):
    world, host, other = running_job(1, 2, quiet_window_s=1)
    run = world.job.run
    host.crash()
    world.run(away_s)
    newcomers = [world.start(hosts_coordinator=True), world.start()]
    world.run(30)
    assert {crew.job.run for agent in newcomers for crew in agent.crews} == {run}
    assert other in world.running and len(world.running) == 2


def test_a_job_that_was_founded_out_of_reach_of_the_moved_one_gives_way_to_it():
    world, host, *others = running_job(1, 3)
    run, world.checks.blind_replacement = world.job.run, True
    host.crash()
    next_round(world)
    world.cut_off(replacement := world.start(hosts_coordinator=True), 20)
    world.run(30)
    assert [crew.job.run == run for crew in replacement.crews] == [False, True]
    assert all(agent.crew.alive and agent.crew.job.node_count == 3 for agent in (replacement, *others))


def claim_job(world, host, duration_s, *, is_refutable):
    for number in range(int(duration_s / 0.2)):
        world.after(0.1 + 0.2 * number, host.post, ShutOut(is_refutable))


@pytest.mark.parametrize(("nodes", "is_refutable"), [(1, True), (2, False)])
def test_a_new_host_waits_for_as_long_as_a_caller_claims_the_job(nodes, is_refutable):
    world = MovingWorld(1, 2, quiet_window_s=0, join_timeout_s=30 if nodes == 1 else 90)
    agents = [world.start(hosts_coordinator=number == 0) for number in range(nodes)]
    claim_job(world, agents[0], 60, is_refutable=is_refutable)
    world.run(60)
    assert world.alive == agents and not any(agent.crews for agent in agents)
    assert "runs on other nodes" in agents[0].participant.waiting.what
    world.run(2 * LEASE_S)
    assert set(world.running) == set(agents)


def test_a_second_node_with_the_secret_outweighs_a_caller_that_claims_the_job():
    world = MovingWorld(2, 2)
    claim_job(world, host := world.start(hosts_coordinator=True), 60, is_refutable=True)
    world.run(10)
    other = world.start()
    assert next_round(world, after=-1) < 1
    world.run(50)
    assert undisturbed(host, other)


@pytest.mark.parametrize("company_comes", [False, True])
def test_a_node_that_awaits_company_starts_no_first_round_alone(company_comes):
    world = MovingWorld(1, 3, quiet_window_s=0)
    world.after(0.3, world.start(hosts_coordinator=True).post, AwaitCompany(15))
    world.run(8)
    if company_comes:
        world.start()
    next_round(world, after=-1)
    assert (world.now < 15, len(world.running)) == (company_comes, 1 + company_comes)


def test_two_nodes_outlive_the_silent_loss_of_either_after_a_move():
    world, host, other = running_job(2, 2)
    host.crash(powered=False)
    world.run(20)
    replacement = world.start(hosts_coordinator=True)
    next_round(world)
    crews = [agent.crew for agent in world.running]
    world.run(2 * LEASE_S)
    assert world.host is replacement and not any(crew.told for crew in crews)
    other.crash(powered=False)
    world.start()
    assert next_round(world) < LEASE_S + 1


@pytest.mark.parametrize("last_host", ["is drained", "is killed", "loses power"])
def test_a_job_whose_voters_have_all_ended_goes_on_when_the_endpoint_is_back(last_host):
    world, host, *others = running_job(3, 3, budget=Budget(3))
    others[0].crew.fail()
    next_round(world)
    run = world.job.run
    for agent in others:
        agent.signal()
    world.run(1)
    world.start()
    world.run(2)
    host.signal() if last_host == "is drained" else host.crash(powered=last_host == "is killed")
    world.run(10)
    world.start(hosts_coordinator=True), world.start()
    assert next_round(world, after=1) < 3 * LEASE_S
    assert (world.job.run, world.job.ledger.restarts) == (run, 1)


def test_a_stop_without_a_coordinator_reaches_members_and_spares():
    world, *agents = running_job(1, 5, nodes=6)
    for agent in agents[:3]:
        agent.crash(powered=False)
    world.run(30)
    agents[3].post(Abandoned("an operator asked"))
    assert end(world) < 5 and statuses(*agents[3:]) == {143}


def seen_unless_by(excused, job_seen, agent, job):
    """A node that stops a job without a coordinator makes a last record of its own."""
    if agent is not excused:
        job_seen(agent, job)


def test_a_stop_on_a_node_that_alone_lacks_the_coordinator_lets_the_others_save():
    world, host, other, cut_off = running_job(1, 3, script=Script(step_s=0.1))
    world.split([cut_off], [host], 100)
    next_round(world)
    world.run(2 * LEASE_S)
    world.checks.job_seen = partial(seen_unless_by, cut_off, world.checks.job_seen)
    cut_off.post(Abandoned("an operator asked"))
    end(world)
    assert statuses(host, other, cut_off) == {143}
    assert next(job.ending for _, job in world.checks.history if job.round == 1 and job.ending).polite


def test_a_replacement_waits_for_nodes_that_are_still_draining():
    world, host, *others = running_job(1, 3, script=Script(stop_s=15, grace_s=30), budget=Budget(3))
    run = world.job.run
    host.crash()
    next_round(world)
    for agent in others:
        agent.signal()
    replacement = world.start(hosts_coordinator=True)
    world.run(40)
    assert [crew.job.run for crew in replacement.crews] == [run]


@pytest.mark.parametrize("lost", [1, 2])
def test_fresh_nodes_are_not_held_up_by_a_job_that_has_too_few_left_to_run(lost):
    world, *agents, last = running_job(lost + 1, lost + 1)
    for agent in agents:
        agent.crash(powered=False)
    world.run(20)
    fresh = [world.start(hosts_coordinator=number == 0) for number in range(lost)]
    world.run(2)
    last.signal()
    fresh.append(world.start())
    world.run(4 * LEASE_S)
    assert set(world.running) == set(fresh)


def test_a_replacement_stays_with_a_job_whose_silent_nodes_may_be_running():
    world, host, near, *far = running_job(1, 5)
    host.crash()
    next_round(world)
    world.split([near], far, 200)
    world.run(30)
    world.split([replacement := world.start(hosts_coordinator=True)], far, 200)
    world.run(2)
    near.signal()
    world.run(100)
    assert set(world.running) == set(far) and not replacement.crews


def test_in_a_large_job_too_the_node_at_the_endpoint_learns_that_no_voter_is_left():
    world, *killed, last = running_job(3, 64, nodes=3)
    run = world.job.run
    for agent in killed:
        agent.crash()
    world.run(3)
    world.start(hosts_coordinator=True)
    world.run(8)
    last.crash()
    world.start(), world.start()
    next_round(world)
    assert (world.job.run, len(world.running)) == (run, 3)


@pytest.mark.parametrize("remembered_by", ["both", "the endpoint", "the other"])
@pytest.mark.parametrize("stale_is_spare", [False, True])
def test_a_node_that_missed_the_verdict_stays_out_of_the_next_run(remembered_by, stale_is_spare):
    world, *others, stale = running_job(2, 3) if not stale_is_spare else running_job(2, 2)
    if stale_is_spare:
        others, stale = [*others, stale], world.start()
        world.run(2)
    world.cut_off(stale, 20)
    world.run(10)
    for agent in others:
        agent.crew.finish()
    world.run(5)
    assert statuses(*others) == {0}
    for agent in others:
        agent.powered = False  # So their last words never arrive.
    old = world.job.run
    world.run(10)
    fresh = [
        world.start(hosts_coordinator=True, ended_runs=(old,) * (remembered_by != "the other")),
        world.start(ended_runs=(old,) * (remembered_by != "the endpoint")),
    ]
    world.run(2 * LEASE_S)
    assert set(world.running) == set(fresh) and undisturbed(*fresh) and world.job.run != old
    assert stale.finished.problem == "expired" and "stays out of the next" in stale.finished.why


def test_a_node_that_is_about_to_get_its_verdict_ignores_news_of_it():
    world, *agents = running_job(2, 2)
    spare = world.start(ended_runs=(world.job.run,))
    world.run(1)
    spare.crash()
    finish(world)
    assert statuses(*agents) == {0}


def test_a_node_that_gets_the_endpoints_name_while_the_host_runs_is_a_spare():
    world, host, other = running_job(2, 2, endpoint_is_name=True)
    replacement = world.start(hosts_coordinator=True)
    world.run(6 * LEASE_S)
    assert undisturbed(host, other) and world.host is host and "spare" in replacement.participant.waiting.what
    host.crash(powered=False)
    assert next_round(world) < 3 * LEASE_S and set(world.running) == {other, replacement}


@pytest.mark.slow("100", "200", "300")
@pytest.mark.parametrize("first", [0, 100, 200, 300])
def test_every_check_holds(first):
    for seed in range(first, first + (100 if first else 40)):
        try:
            run_seed(seed)
        except Exception as error:
            error.add_note(f"replay it with: bin/simulate --moving --seed {seed}")
            raise


def test_a_job_is_restored_from_the_newest_record_that_a_node_holds():
    world, host, other = running_job(1, 2)
    other._connect = lambda then: then(None)  # Only its calls and lifelines work.
    other.connection.close()
    next_round(world)
    world.run(1)
    host.crash()
    world.run(1)
    del other._connect
    world.start(hosts_coordinator=True)
    next_round(world)
    assert [crew.job.round for crew in other.crews] == [0, 2]


def test_a_seed_replays_exactly():
    first, second = [], []
    run_seed(3, first)
    run_seed(3, second)
    assert first == second


def split_two_from_three():
    """The host's neighbour renews its lease for as long as the host serves, so its workers run on."""
    world, *agents = running_job(1, 5, script=Script(stop_s=math.inf, grace_s=0))
    world.split(agents[:2], agents[2:], 60)
    next_round(world)
    assert set(world.running) == set(agents[2:])


def test_the_overlap_check_catches_a_new_lead_that_does_not_wait_for_old_leases(monkeypatch):
    split_two_from_three()
    plant(monkeypatch, LeaderElection._wait_out_hold, "len(census.missing) <= gone", "True")
    with pytest.raises(Violation, match="one round at a time"):
        split_two_from_three()


# The bug: the check that catches it, the function, its right text, and the wrong text.
BUGS = {
    "any node that is left may go on alone": ("one ", quorum.is_quorum, "if lead < 0 or (", "if False and ("),
    "both sides win a tie": ("one ", quorum.is_quorum, "left[0] not in agreeing", "False"),
    "a host of two goes on alone": ("never alone", Hosting._may_act, "rivals <= self._outvoted", "True"),
    "a promise to the host is not kept": (
        "one round at a time",
        Voter.free_at.fget,
        "return self._bound_until",
        "return self._bound_until - 0.7 * self.replica.lease_s",
    ),
    "a host serves without promises": (
        "one round at a time",
        Hosting._backed_until,
        "return promises[id]",
        "return math.inf",
    ),
    "a host's workers outlive the promises": (
        "one round at a time",
        Succession._serve,
        "self._registration.served_until = order.until",
        "pass",
    ),
    "a record is shown before the voters hold it": (
        "one history",
        Guard.show,
        "self._changed_revision > self._shown_revision",
        "False",
    ),
    "a change of voters is not sent down the lifelines": (
        "one ",
        Succession._publish,
        "_agreed(last) != _agreed(standing)",
        "False",
    ),
    "a replacement at the endpoint is not told of the job": (
        "one ",
        Search.call_endpoints,
        "if is_needed and",
        "if False and",
    ),
}


@pytest.mark.slow(*list(BUGS)[2:])
@pytest.mark.parametrize("bug", BUGS)
def test_a_check_catches(bug, monkeypatch):
    check, *edit = BUGS[bug]
    plant(monkeypatch, *edit)
    fired = set()
    for seed in range(1000):
        try:
            run_seed(seed)
        except Violation as violation:
            if violation.check.startswith(check):
                return
            fired.add(violation.check)
    pytest.fail(f"{check!r} never fired, only {fired}")
