"""Sizes that a script refuses, lists of sizes and --restart-file, in virtual time."""

import signal

import pytest

from elaunch.agent.rules import Requested
from elaunch.rendezvous.protocol.policy.sizes import MAX_REMEMBERED, TRIAL_S
from elaunch.rendezvous.protocol.records import Budget
from tests.simulation.scenes import DEEP, end, finish, next_round, running_job, statuses
from tests.simulation.workers import Script
from tests.simulation.world import World

RETRY_S = 600
either_script = pytest.mark.parametrize("shows_steps", [False, True], ids=["silent", "heartbeats"])


def sizes_of(world):
    """Return the size of each round so far."""
    return list({job.round: job.node_count for _, job in world.checks.history if job.round >= 0}.values())


def join(world, nodes=1):
    agents = [world.start() for _ in range(nodes)]
    world.run(20)
    return agents


@either_script
@pytest.mark.parametrize("settings", [{}, DEEP, {"preflight": True}], ids=["plain", "deep", "preflight"])
def test_a_refused_size_is_undone_for_free_and_the_next_is_tried(shows_steps, settings):
    world, *members = running_job(
        2, 4, nodes=2, script=Script(refuses=(3,), shows_steps=shows_steps), **settings
    )
    world.run(1)
    [third] = join(world)
    assert sizes_of(world) == [2, 3, 2] and world.running == members
    assert third.has_said("since the script failed to start on 3; this node is a spare")
    assert "the script seems to refuse 3 nodes (world size 3)" in world.job.last_end.detail
    [fourth] = join(world)
    assert sizes_of(world) == [2, 3, 2, 4]
    finish(world)
    assert statuses(*members, third, fourth) == {0} and world.job.ledger.restarts == 0


def test_the_job_goes_back_and_is_not_stopped_for_the_sizes_in_between():
    world, *_ = running_job(2, 8, nodes=2, script=Script(refuses=(7,)))
    join(world, 5)
    world.run(500)
    assert sizes_of(world) == [2, 7, 2]


def test_a_refused_size_is_tried_once_more_and_then_left_alone():
    world, *_ = running_job(2, 4, nodes=2, script=Script(refuses=(3,)))
    join(world)
    world.run(RETRY_S - 30)
    assert sizes_of(world) == [2, 3, 2]
    world.run(3 * RETRY_S)
    assert sizes_of(world) == [2, 3, 2, 3, 2]


def test_a_chance_failure_after_growing_does_not_leave_nodes_idle_for_good():
    world, *_ = running_job(2, 4, nodes=2)
    join(world, 2)[0].crew.fail()
    world.run(RETRY_S + 10)
    assert sizes_of(world) == [2, 4, 2, 4] and len(world.running) == 4


@either_script
def test_a_job_that_loses_a_node_passes_over_a_refused_size_and_grows_back(shows_steps):
    world, *agents = running_job(1, 4, script=Script(refuses=(3,), shows_steps=shows_steps))
    world.run(1)
    agents[1].crash()
    world.run(20)
    join(world)
    assert sizes_of(world) == [4, 3, 2, 4] and world.job.ledger.restarts == 0


def test_a_shrinking_job_takes_the_largest_size_that_runs_not_an_old_small_one():
    world, _ = running_job(1, 8, nodes=1, script=Script(refuses=(3, 5, 7)))
    join(world, 7)[0].crash()
    world.run(100)
    assert sizes_of(world) == [1, 8, 7, 6]


def test_after_three_refusals_the_search_goes_to_a_divisor_and_no_hold_cuts_it_short():
    script = Script(refuses=tuple(range(7, 12)))
    world, *agents = running_job(1, 12, script=script, budget=Budget(hold_s=100))
    agents[-1].signal()
    world.run(100)
    assert sizes_of(world) == [12, 11, 10, 9, 6] and len(world.running) == 6


def test_a_refusal_is_an_ordinary_failure_when_no_other_size_can_form():
    world, *agents = running_job(3, 4, script=Script(refuses=(3,)), budget=Budget(1))
    agents.pop().crash()
    end(world)
    assert sizes_of(world) == [4, 3, 3] and statuses(*agents) == {1}


def test_a_node_in_a_cool_down_is_taken_if_the_size_without_it_is_refused():
    world, *agents = running_job(3, 4, script=Script(refuses=(3,)), budget=Budget(3))
    world.run(TRIAL_S)
    for _ in range(3):
        agents[0].crew.fail()
        next_round(world)
    world.run(5)
    assert sizes_of(world) == [4, 4, 4, 3, 4] and world.job.ledger.restarts == 3


def test_a_script_that_fails_at_its_first_size_ends_the_job():
    world, *agents = running_job(1, 3, script=Script(refuses=(1, 2, 3)))
    end(world)
    assert sizes_of(world) == [3] and statuses(*agents) == {1}


def test_a_script_that_now_fails_at_every_size_ends_the_job_after_a_bounded_search():
    world, *agents = running_job(1, 24)
    world.script.refuses = tuple(range(25))
    agents.pop().signal()
    end(world)
    assert statuses(*agents) == {1} and len(sizes_of(world)) == 1 + MAX_REMEMBERED + 1


@pytest.mark.parametrize(("shows_steps", "after_s"), [(True, 1), (False, TRIAL_S)])
def test_a_failure_at_a_size_that_has_worked_costs_a_restart(shows_steps, after_s):
    world, first, _ = running_job(2, 4, nodes=2, script=Script(shows_steps=shows_steps), budget=Budget(2))
    world.start()
    next_round(world)
    for wait_s in (after_s, 0):
        world.run(wait_s)
        first.crew.fail()
        next_round(world)
    assert sizes_of(world) == [2, 3, 3, 3] and world.job.ledger.restarts == 2


def test_a_script_that_shows_steps_may_take_long_to_refuse():
    world, *_ = running_job(2, 4, nodes=2, script=Script(refuses=(3,), shows_steps=True))
    world.run(1)
    world.script.start_s = 2 * TRIAL_S
    join(world)
    world.run(2 * TRIAL_S)
    assert sizes_of(world) == [2, 3, 2]


def test_a_failure_at_the_size_that_the_job_went_back_to_costs_a_restart():
    world, first = running_job(1, 3, nodes=1, script=Script(refuses=(3,)), budget=Budget(1))
    join(world), join(world)
    first.crew.fail()
    next_round(world)
    assert sizes_of(world) == [1, 2, 3, 2, 2] and world.job.ledger.restarts == 1


@pytest.mark.parametrize(("exitcode", "status"), [(-signal.SIGKILL, 137), (42, 42)])
def test_a_kill_or_a_fatal_status_is_no_refusal(exitcode, status):
    world, first = running_job(1, 2, nodes=1, budget=Budget(fatal_exit_codes=(42,)))
    join(world)[0].crew.fail(exitcode)
    end(world)
    assert statuses(first) == {status}


def test_a_new_lead_knows_what_was_refused():
    world, *_ = running_job(2, 4, nodes=2, script=Script(refuses=(3,)))
    join(world)
    world.lead.crash()
    world.run(20)
    join(world)
    assert sizes_of(world) == [2, 3, 2, 2]


@pytest.mark.parametrize("request_", ["restart", "pause"])
def test_an_operator_who_has_mended_the_script_gets_the_size_tried_again(request_):
    world, first, _ = running_job(2, 4, nodes=2, script=Script(refuses=(3,)))
    join(world)
    world.script.refuses = ()
    first.post(Requested(request_, "an operator asked"))
    world.run(2)
    first.order("resume")
    world.run(20)
    assert sizes_of(world) == [2, 3, 2, 3]


def test_only_listed_sizes_are_formed_on_the_way_up_and_down():
    world, _ = running_job(1, 8, nodes=1, allowed=(1, 2, 4, 8))
    for _ in range(8):
        join(world)
    assert sizes_of(world) == [1, 2, 4, 8]
    for left in range(8, 0, -1):
        world.alive[-1].signal()
        world.run(20)
        assert len(world.running) == {8: 8, 7: 4, 6: 4, 5: 4, 4: 4, 3: 2, 2: 2, 1: 1}[left]


def test_a_node_with_another_list_is_turned_away():
    world, _ = running_job(1, 4, nodes=1, allowed=(1, 2, 4))
    other = world.start(size=World(1, 4).settings.size)
    world.run(10)
    assert "runs with --nnodes 1,2,4, but this node was given --nnodes 1:4" in other.finished.why


def test_rounds_resume_once_the_restart_file_exists_and_not_before():
    world, first, second = running_job(2, 2, budget=Budget(2))
    first.crew.fail()
    next_round(world)
    world.set_restart_file(True)
    second.crew.fail()
    next_round(world)
    for agent in (first, second):
        assert [crew.job.has_restart_file for crew in agent.crews] == [False, False, True]


def test_the_first_round_of_a_requeued_run_resumes():
    world = World(2, 2)
    world.set_restart_file(True)
    world.start(), world.start()
    next_round(world, after=-1)
    assert (world.job.round, world.job.has_restart_file) == (0, True)


def test_a_file_that_a_leaving_node_writes_last_counts_for_those_that_stopped_sooner():
    world, first, second = running_job(1, 2, script=Script(saves_file=True, stop_s=0.5))
    first.signal()
    world.run(0.1)
    second.crew._exit()
    next_round(world)
    assert world.running == [second] and world.job.has_restart_file


def test_a_restart_file_that_is_removed_during_a_pause_is_not_resumed_from():
    world, first, _ = running_job(2, 2, script=Script(saves_file=True))
    first.post(Requested("pause", "an operator asked"))
    world.run(2)
    world.set_restart_file(False)
    world.run(2)
    first.order("resume")
    next_round(world)
    assert not world.job.has_restart_file
