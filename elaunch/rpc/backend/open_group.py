"""A group without a `world_size`, which workers join and leave while it runs.

Each start of a worker takes a new rank in the mesh, so its name and its own rank can be used again. It adds that
number to a list in the store, and introduces itself to all who are listed before it, in two steps: first everyone
learns of it, and only then may anyone call it. So no worker meets an RRef of a live worker that it does not know.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from elaunch import codec
from elaunch.rpc.backend.calls import Calls
from elaunch.rpc.backend.presence import Presence
from elaunch.rpc.errors import RpcConfigError, timed_out
from elaunch.rpc.messages import protocol
from elaunch.rpc.runtime.core import AgentCore
from elaunch.rpc.workers import WorkerInfo
from elaunch.store import Store, StoreError
from elaunch.transport import Card
from elaunch.transport.cards import card_key

# The steps, each with its answer.
_JOIN, _KNOWN, _READY, _WELCOME, _LEAVE, _FAREWELL = range(6)
_MEMBERS = "members"
_RECHECK_S = 0.01
_CLOSED_RECHECK_S = 0.5
_STORE_PATIENCE_S = 2.0  # a worker must be able to leave after the store has gone


def take_mesh_rank(store: Store) -> int:
    return store.add("starts", 1) - 1


def card_info(info: WorkerInfo, world_size: int | None) -> bytes:
    return codec.encode((info.name, info.id, world_size))


def read_card(card: Card) -> tuple[WorkerInfo, int | None]:
    name, rank, world_size = codec.decode(card.info, tuple[str, int, int | None])
    return WorkerInfo(name, rank), world_size


class OpenGroup:
    def __init__(self, agent: AgentCore, calls: Calls, store: Store) -> None:
        self._agent = agent
        self._calls = calls
        self._store = store
        self._presence = Presence(store)
        self._changed = threading.Condition()
        self._peers: set[int] = set()  # known, and not lost
        self._earlier: list[int] = []
        self._awaited: dict[int, set[int]] = {_KNOWN: set(), _WELCOME: set(), _FAREWELL: set()}
        self._unwelcomed: list[int] | None = []  # None once this worker can be called
        self._leaving = False
        self._leavers: set[int] = set()  # they wait for our calls to them to end

    def introduce(self, deadline: float) -> None:
        """Starts the agent's threads, and returns once every member knows this worker."""
        agent = self._agent
        self._presence.announce(agent.rank)
        self._store.append(_MEMBERS, f"{agent.rank} ")
        listed = [int(word) for word in self._store.get(_MEMBERS).split()]
        cards = list(filter(None, map(self._card_of, listed[: listed.index(agent.rank)])))
        ended = self._presence.ended(card.rank for card in cards)
        replaced = {card.rank for card in cards if card.rank in ended or self._replaces(card)}
        cards = [card for card in cards if card.rank not in replaced]
        self._earlier = [card.rank for card in cards]
        for card in [*cards, agent.mesh.card]:
            agent.add_worker(card.rank, read_card(card)[0])
            agent.mesh.pin(card)
        self._peers.update(self._earlier)
        agent.workers.publish(agent.rank)
        agent.ticker.start()
        self._presence.watch(self._live_peers, set(self._earlier), self._lose)
        self._ask(self._earlier, _JOIN, deadline, "init_rpc")
        self._unlist(replaced | {peer for peer in self._earlier if agent.mesh.lost(peer)})

    def start(self, deadline: float) -> None:
        """Returns once every member can call this worker."""
        self._ask(self._earlier, _READY, deadline, "init_rpc")
        with self._changed:
            unwelcomed, self._unwelcomed = self._unwelcomed or [], None
        for peer in unwelcomed:
            self._post(peer, _WELCOME)

    def leave(self, limit_s: float) -> None:
        """Returns once this worker's own calls have ended, and those that others have made to it."""
        deadline = time.monotonic() + (limit_s or math.inf)
        what = f"RPC ran for more than {limit_s:g} s: shutdown"
        agent, last_call = self._agent, self._calls.last_id
        # These go first, since what they run may call this worker back.
        self._wait_for(lambda: self._calls.callees(up_to=last_call), deadline, what)
        with self._changed:
            self._leaving = True
            peers = list(self._peers)
        self._ask(peers, _LEAVE, deadline, what)
        self._wait_for(lambda: [] if agent.is_idle() else [agent.rank], deadline, what)
        self._store.set_timeout(_STORE_PATIENCE_S)
        self._unlist({agent.rank})
        self._presence.withdraw(agent.rank)

    def close(self) -> None:
        self._presence.close()

    def wait_for_member(self, name: str, limit_s: float) -> None:
        agent, deadline = self._agent, time.monotonic() + (limit_s or math.inf)
        with self._changed:
            # A call may have failed before this object has heard of the loss.
            while (rank := agent.workers.live_rank(name)) is None or agent.mesh.lost(rank):
                if agent.closed or time.monotonic() >= deadline:
                    raise timed_out(f"the wait for worker {name}", limit_s)
                self._changed.wait(min(deadline - time.monotonic(), _CLOSED_RECHECK_S))

    def on_packet(self, peer: int, step: int) -> None:
        agent = self._agent
        with self._changed:
            if step == _JOIN:
                card = agent.mesh.pinned(peer)
                assert card is not None
                agent.add_worker(peer, read_card(card)[0])
                self._peers.add(peer)
                self._post(peer, _KNOWN)
            elif step == _READY:
                agent.workers.publish(peer)
                if self._unwelcomed is not None:
                    self._unwelcomed.append(peer)
                else:
                    self._post(peer, _LEAVE if self._leaving else _WELCOME)
            elif step == _LEAVE:
                agent.workers.withdraw(peer)
                self._calls.refuse_new(peer, "it has left the group")
                self._leavers.add(peer)
                self._awaited[_WELCOME].discard(peer)
            else:
                if step == _WELCOME:
                    agent.workers.publish(peer)
                self._awaited[step].discard(peer)
            self._changed.notify_all()

    def on_loss(self, peer: int) -> None:
        with self._changed:
            self._agent.workers.withdraw(peer)
            self._peers.discard(peer)
            self._changed.notify_all()

    def tick(self, now: float) -> float:
        if not self._leavers:
            return math.inf
        with self._changed:
            for peer in self._leavers - set(self._calls.callees()):
                self._leavers.remove(peer)
                self._post(peer, _FAREWELL)
        return now + _RECHECK_S

    def _live_peers(self) -> set[int]:
        with self._changed:
            return set(self._peers)

    def _lose(self, peer: int) -> None:
        self._agent.mesh.drop(peer, "the job reports that it has ended")

    def _card_of(self, peer: int) -> Card | None:
        """Returns the card of a worker that was listed, unless it has been taken off the list since."""
        timeout = self._store.timeout
        self._store.set_timeout(_STORE_PATIENCE_S)
        try:
            return (
                self._agent.mesh.lookup(peer, _STORE_PATIENCE_S)
                if self._store.check([card_key(peer)])
                else None
            )
        except TimeoutError:
            if self._store.check([card_key(peer)]):
                raise
            return None
        finally:
            self._store.set_timeout(timeout)

    def _replaces(self, card: Card) -> bool:
        """Returns whether this worker has the name or the rank of that one, which must then be dead."""
        agent, (other, _) = self._agent, read_card(card)
        own = agent.info
        clashes = other.name == own.name or other.id == own.id
        if clashes and agent.mesh.probe(card, agent.mesh.options.heartbeat_timeout_s):
            what = f"Worker name {own.name}" if other.name == own.name else f"Rank {own.id}"
            raise RpcConfigError(
                f"{what} is not unique: {other.name} (rank {other.id}) is in the group. "
                "Choose another, or let that worker leave first."
            )
        return clashes

    def _unlist(self, peers: set[int]) -> None:
        """Takes these off the list and removes their cards, which would slow later joiners and fill the store."""
        with suppress(StoreError):
            while peers:
                listed = self._store.get(_MEMBERS)
                kept = b"".join(word + b" " for word in listed.split() if int(word) not in peers)
                if self._store.compare_set(_MEMBERS, listed, kept) == kept:
                    break
            for peer in peers:
                self._store.delete_key(card_key(peer))

    def _post(self, peer: int, step: int) -> None:
        self._agent.requests.post(peer, protocol.MEMBERSHIP, step)

    def _ask(self, peers: list[int], step: int, deadline: float, what: str) -> None:
        """Waits until each has answered or is lost."""
        awaited = self._awaited[step + 1]
        with self._changed:
            awaited.update(peers)
        for peer in peers:
            self._post(peer, step)
        self._wait_for(lambda: sorted(awaited & self._peers), deadline, what)

    def _wait_for(self, missing: Callable[[], list[int]], deadline: float, what: str) -> None:
        with self._changed:
            while peers := missing():
                self._changed.wait(min(self._agent.time_left_for(peers, deadline, what), _RECHECK_S))
