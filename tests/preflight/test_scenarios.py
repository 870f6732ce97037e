"""Preflight in the protocol, in virtual time."""

import pytest
from msgspec.structs import replace

from elaunch.agent.preflight.rules.records import bad_nodes
from elaunch.rendezvous.protocol.records import Budget
from tests.simulation.scenes import DEEP, end, next_round, running_job, undisturbed
from tests.simulation.world import World

SETTINGS = {"preflight": True, "preflight_timeout_s": 20, "budget": Budget(9)}


def job_with(defects, min_nodes, max_nodes, **settings):
    world = World(min_nodes, max_nodes, **SETTINGS | settings)
    for defect in defects:
        world.start().defect = defect
        world.run(0.03)
    return world


def faults(world):
    return {fault.name: fault for fault in bad_nodes(world.job).values()}


def fail_without_a_rank(agent):
    agent.crew.fail()
    agent.crew.failure = replace(agent.crew.failure, uncertain=True)


@pytest.mark.parametrize("defect", ["slow", "wrong", "cut off"])
@pytest.mark.parametrize("place", [0, 3, 7])
def test_the_bad_one_of_eight_sits_out_even_if_it_is_the_lead(defect, place):
    world = job_with([defect if number == place else None for number in range(8)], 4, 8)
    assert next_round(world, after=-1) < 7
    bad = world.agents[place]
    assert list(faults(world)) == [bad.name] and len(bad.tested_with) == 2
    world.run(600)
    assert set(world.running) == set(world.agents) - {bad} and undisturbed(*world.running)
    assert bad.has_said("sits out until it passes preflight")


def test_a_slow_node_runs_if_the_job_cannot_do_without_it():
    world = job_with([None, None, "slow", None], 4, 4)
    next_round(world, after=-1)
    assert len(world.running) == 4 and faults(world)["n2"].slow


@pytest.mark.parametrize("defect", ["wrong", "cut off", "mute"])
def test_a_broken_node_that_the_job_needs_ends_the_wait_with_its_name(defect):
    world = job_with([None, None, defect, None], 4, 4)
    assert end(world) < (180 if defect == "mute" else 7)
    assert {agent.finished.verdict.why[:24] for agent in world.agents} == {"node n2 failed preflight"}


def test_a_job_with_room_waits_for_a_replacement_and_names_the_node_when_it_gives_up():
    world = job_with([None, None, "wrong"], 3, 4, join_timeout_s=100)
    assert 100 < end(world) < 120
    assert "node n2 failed preflight: its sum is wrong" in world.agents[0].finished.why
    world = job_with([None, None, "wrong"], 3, 4)
    world.run(50)
    world.start()
    next_round(world, after=-1)
    assert [agent.name for agent in world.running] == ["n0", "n1", "n3"]


def test_only_a_failure_that_names_no_rank_has_the_nodes_tested_again():
    world, *agents = running_job(3, 4, **SETTINGS)
    agents[1].defect = "cut off"
    agents[0].crew.fail()
    assert next_round(world) < 0.2 and {len(agent.tested_with) for agent in agents} == {1}
    fail_without_a_rank(agents[0])
    next_round(world)
    assert list(faults(world)) == ["n1"] and agents[1] not in world.running


def test_uncertain_blame_never_counts_against_a_node():
    for uncertain in (False, True):
        world, *agents = running_job(1, 2, budget=Budget(9))
        for _ in range(3):
            fail_without_a_rank(agents[1]) if uncertain else agents[1].crew.fail()
            next_round(world)
        assert (agents[1] in world.running) == uncertain


def test_newcomers_are_tested_among_themselves_and_a_bad_one_costs_no_round():
    world, *members = running_job(2, 8, 2, **SETTINGS)
    lone = world.start()
    lone.defect = "wrong"
    world.run(20)
    assert lone.tested_with == [None] and undisturbed(*members)
    first, second = world.start(), world.start()
    next_round(world)
    assert first.tested_with == [second] and len(world.running) == 4
    assert {len(agent.tested_with) for agent in members} == {1}


def test_a_node_that_has_been_mended_comes_back():
    world = job_with([None, None, "wrong"], 2, 3)
    next_round(world, after=-1)
    world.agents[2].defect = None
    assert 25 < next_round(world) < 40 and len(world.running) == 3 and not faults(world)


def test_two_newcomers_in_doubt_are_told_apart_at_the_next_restart():
    world, *members = running_job(2, 4, 2, **SETTINGS)
    good, bad = world.start(), world.start()
    bad.defect = "cut off"
    world.run(150)
    assert undisturbed(*members) and all(fault.uncertain for fault in faults(world).values())
    members[0].crew.fail()
    next_round(world)
    assert world.running == [*members, good] and not faults(world)[bad.name].uncertain


def test_a_restart_does_not_wait_for_a_newcomers_test():
    world, *members = running_job(2, 4, 2, **SETTINGS)
    world.start().defect = "mute"
    world.run(5)
    members[0].crew.fail()
    assert next_round(world) < 0.2


def test_a_new_lead_begins_again_and_keeps_what_was_found():
    world = job_with([None, None, "cut off", None, None], 2, 5)
    world.run_until(lambda: world.lead and world.lead.tested_with)
    world.lead.crash()
    next_round(world, after=-1)
    assert list(faults(world)) == ["n2"] and len(world.running) == 3
    world.lead.crash()
    assert next_round(world) < 7 and list(faults(world)) == ["n2"] and len(world.running) == 2


def test_a_node_without_the_flag_is_refused():
    world, *members = running_job(2, 4, 2, **SETTINGS)
    plain = world.start(preflight=False)
    world.run(10)
    assert "runs with --preflight, but this node was given no --preflight" in plain.finished.why
    assert undisturbed(*members)


def test_a_node_whose_link_is_back_is_tested_at_the_next_restart():
    world = job_with([None, None, "cut off", None], 2, 4)
    next_round(world, after=-1)
    world.agents[0].crew.fail()
    assert next_round(world) < 0.2  # its cool-down is not over
    world.agents[2].defect = None
    world.run(60)
    world.agents[0].crew.fail()
    next_round(world)
    assert len(world.running) == 4 and not faults(world)


def test_two_nodes_go_on_when_the_link_between_them_is_back():
    world, first, second = running_job(2, 2, **SETTINGS)
    second.defect = "cut off"
    fail_without_a_rank(first)
    world.run(20)
    assert first.has_said("has 0 of 2 good nodes, since node n0 or its partner failed preflight")
    second.defect = None
    assert next_round(world) < 20 and not faults(world)


def test_a_large_job_is_tested_in_two_passes_and_its_record_stays_small():
    defects = ["wrong" if number % 8 == 3 else None for number in range(320)]
    world = World(100, 320, **SETTINGS | DEEP)  # so many pages take two transactions
    for defect in defects:
        world.start().defect = defect
    next_round(world, after=-1)
    assert set(world.running) == {agent for agent in world.agents if not agent.defect}
    assert max(len(agent.tested_with) for agent in world.agents) == 2
    assert len(world.job.bad_nodes) == 32
