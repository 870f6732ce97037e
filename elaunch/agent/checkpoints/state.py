"""What all parts of a holder share: its settings, its shares, the round, and the way to other holders."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.addresses import PORT_VERB
from elaunch.agent.checkpoints.disk import Disk
from elaunch.agent.checkpoints.holdings import Holdings
from elaunch.agent.hardware.cgroups import read
from elaunch.agent.scope import Scope
from elaunch.checkpoint.records import CheckpointError
from elaunch.endpoints import Endpoint
from elaunch.net.calls import PeerError, Peers, call_each
from elaunch.net.tree import Tree

T = TypeVar("T")

OUTSIDER_TIMEOUT_S = 1.0  # a node outside the round may be dead, and the restart waits for this
# Bulk work fails when it stops making progress. This is for a holder that vanishes in the middle of it.
WORK_TIMEOUT_S = 3600.0


@dataclass
class HolderRound:
    """This node's part in one round."""

    began: m.RoundBegan
    scope: Scope
    roster: m.RoundNodes | None = None
    plans: dict[int, m.ResumePlan] = field(default_factory=dict)  # the first, and the latest few
    reached: dict[int, int] = field(default_factory=dict)  # the serial of each local rank's last save
    costs_s: dict[int, float] = field(default_factory=dict)
    whole_serial: int = 0
    loaded_at: float | None = None
    ended_at: float | None = None

    @property
    def key(self) -> m.RoundKey:
        return self.began.key

    @property
    def ranks(self) -> range:
        return range(self.began.ranks[0], sum(self.began.ranks))

    def all_reached(self) -> int:
        return min(self.reached.get(rank, 0) for rank in self.ranks)


class HolderState:
    def __init__(self, setup: m.Setup, tell_agent: Callable[[m.Notice], None], scope: Scope) -> None:
        self.setup, self.tell_agent, self.scope = setup, tell_agent, scope
        self.host = read("/proc/sys/kernel/random", "boot_id").strip() or socket.gethostname()
        self.holdings = Holdings()
        self.disk = Disk(os.fsdecode(setup.folder)) if setup.folder else None
        self.peers = Peers(setup.secret, self.say)
        self.tree = Tree(self.peers)
        self.round: HolderRound | None = None
        self.members: list[m.HolderNode] = []  # of the last round that had a plan
        self.lineage: m.Lineage | None = None
        self.status = m.SafeStatus()
        self.stored_at = time.monotonic()
        self.cost_s: float | None = None
        self.ran_s: float | None = None  # from latest() to the end, in the round of `lineage`
        self.leaving = self.storing = False
        self._handlers: dict[str, Callable[[Any], Awaitable[Any]]] = {}
        self._changed = asyncio.Event()
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        self.tell_agent(m.Notify(text.encode(errors="replace").decode()))

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.say(text)

    def may_say_again(self, topic: str) -> None:
        self._said.discard(topic)

    def set_status(self, status: m.SafeStatus) -> None:
        if status.stored != self.status.stored:
            self.stored_at = time.monotonic()
        if status != self.status:
            self.status = status
            self.tell_agent(status)

    def changed(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout_s: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    async def enter(self, key: m.RoundKey) -> HolderRound:
        """That round, which another node may have begun a moment before this one."""
        await self.until(lambda: self.round and self.round.key[0] == key[0] and self.round.key >= key, 5)
        if not self.round or self.round.key != key:
            raise PeerError(f"it is not in round {key[1]}")
        return self.round

    def offer(self, verb: str, request_type: Any, handler: Callable[[Any], Awaitable[Any]]) -> None:
        async def guarded(request: Any) -> Any:
            try:
                return await handler(request)
            except CheckpointError as error:
                raise PeerError(str(error)) from None

        self._handlers[verb] = guarded
        self.peers.offer(verb, request_type, guarded)

    async def call(
        self, peer: m.HolderNode, verb: str, request: object, reply_type: Any, timeout_s: float
    ) -> Any:
        """Raises `OSError` or `PeerError`."""
        if peer.node == self.setup.node:
            return await self._handlers[verb](request)
        return await self.peers.call(peer.endpoint, verb, request, reply_type, timeout_s)

    async def find_holder(self, agent: m.HolderNode, start: bool, timeout_s: float) -> m.HolderNode | None:
        port = await self.peers.call(agent.endpoint, PORT_VERB, start, int, timeout_s)
        return m.HolderNode(agent.node, agent.name, Endpoint(agent.endpoint.host, port)) if port else None

    async def find_holders(self, agents: Iterable[m.HolderNode], start: bool = False) -> list[m.HolderNode]:
        found = await call_each(agents, lambda agent: self.find_holder(agent, start, OUTSIDER_TIMEOUT_S))
        return [each for each in found if isinstance(each, m.HolderNode)]

    async def survey(
        self, peers: list[m.HolderNode], request: m.TakeInventory, timeout_s: float
    ) -> dict[m.HolderNode, m.Inventory]:
        """Of those that answer."""
        replies = await call_each(
            peers, lambda peer: self.call(peer, "survey", request, m.Inventory, timeout_s)
        )
        return {
            peer: reply for peer, reply in zip(peers, replies, strict=True) if isinstance(reply, m.Inventory)
        }


async def shared(work: "asyncio.Future[T]") -> T:
    """The result of a task that several wait for, and that ends with its round."""
    await asyncio.wait([work])
    if work.cancelled():
        raise PeerError("the round has ended")
    return work.result()
