"""Who pays for a round, which nodes sit out, and how a job ends, in virtual time."""

import signal

import pytest

from elaunch.agent.rules import Requested
from elaunch.rendezvous.protocol.records import Budget
from tests.simulation.scenes import end, finish, next_round, running_job, statuses, undisturbed
from tests.simulation.workers import Script
from tests.simulation.world import World


def fail(world, agent, exitcode=1):
    agent.crew.fail(exitcode)
    return next_round(world)


def test_failures_on_many_nodes_cost_one_restart_a_round():
    world, *agents = running_job(3, 3, budget=Budget(2))
    for spent in (1, 2):
        for agent in agents:
            agent.crew.fail(3)
        assert next_round(world) < 0.2
        assert world.job.ledger.restarts == spent
        assert {agent.crew.restarts_left for agent in agents} == {2 - spent}
    agents[1].crew.fail(3)
    end(world)
    assert statuses(*agents) == {3} and world.job.verdict.why == "2 of 2 restarts are spent"


def test_a_restart_takes_two_job_writes_and_three_of_the_nodes():
    world, a, b = running_job(2, 2, budget=Budget(1))
    world.run(0.7)
    before = world.coordinator.keys.revision
    fail(world, b)
    assert world.coordinator.keys.revision - before <= 5
    assert world.running == [a, b]


def test_workers_that_crash_because_a_node_died_cost_nothing():
    world, a, b, lost = running_job(1, 3, script=Script(follows=True))
    lost.crash(powered=False)
    world.run(2)
    assert a.crew.failure or b.crew.failure
    assert (world.job.phase, world.job.ending.reason) == ("ending", "failure")
    next_round(world)
    assert (world.job.last_end.reason, world.job.ledger.restarts) == ("lost", 0)


def test_the_restart_window_forgets_old_failures():
    world, agent = running_job(1, 1, budget=Budget(1, window_s=60))
    for _ in range(3):
        world.run(61)
        fail(world, agent)
    world.run(30)
    agent.crew.fail()
    end(world)
    assert world.job.verdict.why == "1 of 1 restarts are spent within 60 s"


def test_a_fatal_exit_code_ends_the_job_with_restarts_left():
    world, *agents = running_job(2, 2, budget=Budget(9, fatal_exit_codes=(42,)))
    fail(world, agents[0], 41)
    agents[1].crew.fail(42)
    end(world)
    assert statuses(*agents) == {42} and "--fatal-exit-codes" in world.job.verdict.why


def test_back_off_begins_at_the_fifth_quick_failure_grows_and_ends_with_a_long_round():
    world, agent = running_job(1, 1, budget=Budget(99))
    assert [round(fail(world, agent)) for _ in range(8)] == [0, 0, 0, 0, 1, 2, 4, 8]
    assert agent.has_said("rounds in a row failed at once")
    world.run(11)
    assert [round(fail(world, agent)) for _ in range(2)] == [0, 0]


def test_sigkill_is_no_crash_loop():
    world, agent = running_job(1, 1, budget=Budget(99))
    assert max(fail(world, agent, -signal.SIGKILL) for _ in range(8)) < 0.2


def test_success_waits_for_every_member_however_long():
    world, early, late = running_job(2, 2, join_timeout_s=10)
    early.crew.finish()
    world.run(100)
    assert early.alive and world.job.verdict is None
    late.crew.finish()
    end(world)
    assert statuses(early, late) == {0}


def test_a_node_that_had_finished_exits_with_a_later_failure():
    world, early, late = running_job(2, 2)
    early.crew.finish()
    world.run(1)
    late.crew.fail(-signal.SIGSEGV)
    end(world)
    assert statuses(early, late) == {128 + signal.SIGSEGV}


def test_a_member_lost_before_reporting_voids_the_round():
    world, early, lost = running_job(1, 2)
    early.crew.finish()
    lost.crash()
    next_round(world)
    assert world.running == [early] and world.job.verdict is None


@pytest.mark.parametrize("how", ["crash", "signal"])
def test_a_member_lost_after_reporting_success_does_not(how):
    world, early, late = running_job(1, 2)
    early.crew.finish()
    world.run(1)
    getattr(early, how)()
    world.run(20)
    assert undisturbed(late)
    late.crew.finish()
    end(world)
    assert statuses(late) == {0}


def test_an_operator_restarts_for_free_and_stops_with_one_verdict():
    world, *agents = running_job(2, 2)
    agents[1].post(Requested("restart", "asked"))
    next_round(world)
    agents[1].post(Requested("stop", "asked"))
    end(world)
    assert (world.job.ledger.restarts, world.job.verdict.outcome, statuses(*agents)) == (0, "stopped", {143})


@pytest.mark.parametrize("ending", ["finished", "killed"])
def test_an_id_can_be_used_again_with_a_fresh_budget(ending):
    world, *old = running_job(2, 2, budget=Budget(1))
    fail(world, old[0])
    old_run = world.job.run
    if ending == "finished":
        finish(world)
    for agent in old:
        agent.crash()
    new = [world.start(), world.start()]
    assert world.run_until(lambda: world.running) < (0.3 if ending == "finished" else 7)
    assert world.job.run != old_run and (world.job.round, world.job.ledger.restarts) == (0, 0)
    assert all(agent.has_said("starting a new run of job job") for agent in new)


def test_a_node_that_arrives_after_the_verdict_waits_for_that_run_to_clear():
    world, member, spare = running_job(1, 1, nodes=2)
    world.run(10)
    spare.stall_watches(4)
    member.crew.finish()
    world.run(0.5)
    late = world.start()
    world.run(3)
    assert late.has_said("an earlier run of job job have yet to leave") and not late.crews
    world.run(2)
    assert statuses(member, spare) == {0} and world.running == [late]


def test_the_keys_of_a_finished_job_expire():
    world, *_ = running_job(2, 2)
    finish(world)
    world.run(world.settings.run_ttl_s + 1)
    assert not world.coordinator.keys.entries and not world.coordinator.keys.leases


def test_a_node_joins_only_once_its_health_check_passes():
    world = World(2, 2, script=Script(health_check_s=0.5))
    world.start()
    sick = world.start()
    sick.healthy = False
    world.run(20)
    assert not world.running and sick.has_said("fails its health check")
    sick.healthy = True
    assert next_round(world) < 6  # no cool-down, since the job cannot do without it


def test_a_node_that_fails_the_check_after_a_failure_sits_out_longer_each_time():
    world, well, sick = running_job(1, 2, budget=Budget(9), script=Script(health_check_s=0.1))
    for cool_down_s in (30, 60):
        sick.healthy = False
        fail(world, sick)
        assert world.running == [well]
        sick.healthy = True
        assert cool_down_s + 5 <= next_round(world) < cool_down_s + 6
    assert well.health_checks == 1


def test_a_member_that_was_needed_during_its_rest_does_not_block_growth():
    world, _, sick = running_job(2, 3, nodes=2, budget=Budget(9), script=Script(health_check_s=0.1))
    sick.healthy = False
    sick.crew.fail()
    world.after(1, setattr, sick, "healthy", True)
    next_round(world)
    world.run(31)
    world.start()
    assert next_round(world) < 0.5


def test_a_node_that_keeps_being_the_root_cause_sits_out():
    world, well, bad = running_job(1, 2, budget=Budget(99))
    for _ in range(2):
        fail(world, bad)
        assert len(world.running) == 2
    for cool_down_s in (30, 60):
        fail(world, bad)
        assert world.running == [well]
        assert cool_down_s - 1 < next_round(world) < cool_down_s + 1
    assert bad.has_said("sits out a cool-down")


def test_it_stays_when_the_job_cannot_do_without_it():
    world, _, bad = running_job(2, 2, budget=Budget(99))
    assert max(fail(world, bad) for _ in range(4)) < 0.2


def test_a_failure_that_moves_between_nodes_benches_none():
    world, *agents = running_job(1, 2, budget=Budget(99))
    for agent in agents * 4:
        world.run(11)
        fail(world, agent)
        assert len(world.running) == 2


def test_a_node_that_flaps_sits_out():
    world, _, flapper = running_job(1, 2)
    waits_s = []
    for _ in range(4):
        flapper.crash()
        next_round(world)
        flapper = world.start(flapper.name)
        waits_s.append(round(next_round(world)))
    assert waits_s == [0, 0, 30, 60]
