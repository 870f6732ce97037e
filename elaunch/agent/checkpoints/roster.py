"""Finds the holders of a round's members, and the agents of the job's other nodes."""

import asyncio

from elaunch.agent.checkpoints.addresses import HolderAddress
from elaunch.agent.checkpoints.rules.messages import HolderNode, RoundNodes
from elaunch.agent.service import LocalNode
from elaunch.endpoints import Endpoint
from elaunch.errors import ConfigError
from elaunch.net.tree import Query
from elaunch.rendezvous.coordinators.contract import Unreachable
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.records import Job, Node, peer_endpoint
from elaunch.timing import backoff

_COORDINATOR_TIMEOUT_S = 1.0
_GATHER_TIMEOUT_S = 30.0
_FIRST_PAUSE_S = 0.005
_LONGEST_PAUSE_S = 0.5


class Roster:
    def __init__(self, node: LocalNode, addresses: Query[None, list[HolderAddress]]) -> None:
        self._node, self._addresses = node, addresses
        self._others: list[HolderNode] = []

    async def gather(self, job: Job) -> RoundNodes:
        """Ask until every member has answered. The holder has the deadline, and the round's end cancels this."""
        others, pauses = await self.read_others(), backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, 1.5)
        while (
            len(found := (await self._node.gather(self._addresses, None, _GATHER_TIMEOUT_S)).value)
            < job.node_count
        ):
            await asyncio.sleep(next(pauses))
        members = [
            HolderNode(node, name, Endpoint(address, port), (first, count))
            for _, node, name, address, port, first, count in sorted(found)
        ]
        present = {member.node for member in members}
        outside = [agent for agent in others if agent.node not in present]
        return RoundNodes(
            (job.run, job.round), members, outside, job.size.fit(len(members) + len(outside) - 1) > 0
        )

    async def read_others(self) -> list[HolderNode]:
        """Return the agents of all other nodes, spares included: as last read, if the coordinator does not answer."""
        facts = self._node.facts
        try:
            entries = await self._node.read_keys((facts.settings.keys.live,), _COORDINATOR_TIMEOUT_S)
            nodes = [decode(entry.key, entry.value or b"", Node) for entry in entries]
        except (Unreachable, ConfigError):
            return self._others
        others = (node for node in nodes if node.id != facts.id and node.peer_port)
        self._others = [HolderNode(node.id, node.name, peer_endpoint(node)) for node in others]
        return self._others
