"""Openings and observations that the scenario tests share."""

import math

from tests.simulation.world import World

DEEP = {"fan_out": 2, "max_listed_nodes": 1, "page_nodes": 2}  # the rules for large jobs, with few nodes


def running_job(min_nodes, max_nodes, nodes=None, ranked=False, **settings):
    """A world in which round 0 runs, followed by its agents in order of arrival."""
    world = World(min_nodes, max_nodes, **settings)
    agents = []
    for number in range(nodes or max_nodes):
        hosts = world.settings.embedded and number == 0
        agents.append(world.start(hosts_coordinator=hosts, node_rank=number if ranked else None))
        world.run(0.03)
    next_round(world, after=-1)
    return world, *agents


def next_round(world, after=None, limit_s=300):
    """Runs until a later round is running on all its members. Returns the time that it took."""
    after = world.job.round if after is None else after
    took_s = world.run_until(lambda: world.running and world.job.round > after, limit_s)
    assert took_s < math.inf, f"no round after {after}: {world.job}"
    return took_s


def end(world, limit_s=1000):
    """Runs until every agent has exited. Returns the time that it took."""
    took_s = world.run_until(lambda: not world.alive, limit_s)
    assert took_s < math.inf, f"{world.alive} never exit"
    return took_s


def finish(world):
    """The running workers exit 0."""
    for agent in world.running:
        agent.crew.finish()
    end(world)


def statuses(*agents):
    return {agent.finished.verdict.status for agent in agents}


def undisturbed(*agents):
    return all(len(agent.crews) == 1 and agent.crew.alive and not agent.crew.told for agent in agents)
