"""A large job through a restart and an outage of the coordinator, with default settings."""

from typing import NamedTuple

from elaunch.rendezvous.protocol.records import Budget
from elaunch.rendezvous.protocol.settings import default_lease_ttl_s
from tests.simulation.scenes import next_round
from tests.simulation.world import World


class Traffic(NamedTuple):
    busiest_second: int  # the most messages that any node received from other nodes within a second
    round_bytes: float  # what a member received from the coordinator for the restart, on average
    most_round_bytes: int  # and at most. Neither counts the lead, which hears from every node.


def measure(nodes):
    lease_ttl_s = default_lease_ttl_s(nodes)
    world = World(nodes, nodes, budget=Budget(1), lease_ttl_s=lease_ttl_s)
    agents = [world.start(f"gpu-node-{number:05}") for number in range(nodes)]
    next_round(world, after=-1)
    world.run(1)
    for agent in agents:
        agent.received_bytes = 0
    world.running[-1].crew.fail()
    next_round(world)
    sizes = [agent.received_bytes for agent in agents if agent is not world.lead]
    crews = [agent.crew for agent in agents]
    world.coordinator.go_down(2 * lease_ttl_s)
    world.run(2.5 * lease_ttl_s)
    assert all(crew.alive and not crew.told for crew in crews), "the outage ended the round"
    return Traffic(max(agent.port.busiest_second for agent in agents), sum(sizes) / len(sizes), max(sizes))
