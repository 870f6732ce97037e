"""Keeps the job's store alike on every node, so that it outlasts any of them.

The rendezvous says who the members of a round are. Its first member orders their operations, and sends each entry to
all of them twice: to hold, and then to apply. A new round begins from the latest copy that any member has.

Invariants:
- A node applies an entry only when every member of the round holds it. So any survivor can carry it on.
- A node takes nothing from a round once it has entered a later one.
- A batch is applied once, however often it is sent.
- A write is not sent again once its caller has gone, or it could undo what that worker's replacement has written.
"""

import math
from collections.abc import Sequence

from msgspec import Struct

from elaunch import codec
from elaunch.roles import OWNED, owner_of
from elaunch.store.clients import Client
from elaunch.store.requests import DONE, Reply, Request
from elaunch.store.table import Table

# A copy, with one entry, must fit in a message between agents.
STORE_BYTES = 8 * 2**20
MAX_WRITE_BYTES = 2**20
_MAX_ENTRY_BYTES = 2 * 2**20


class Write(Struct, frozen=True, tag=True):
    """An encoded request that changes the store."""

    request: bytes


class Members(Struct, frozen=True, tag=True):
    """A round has begun with these nodes."""

    round: int
    infos: tuple[bytes, ...]


class Change(Struct, frozen=True, tag=True):
    """An operation on the state that a subclass of `Replica` keeps beside the store."""

    data: bytes


Operation = Write | Members | Change
NO_WRITE = Write(b"")


class Batch(Struct, frozen=True):
    """Some operations of one node. It sends the next batch only when this one has been applied."""

    node: str
    number: int
    operations: tuple[Operation, ...]


class Entry(Struct, frozen=True):
    at_s: float
    batches: tuple[Batch, ...]


class Copy(Struct):
    own_state: bytes
    members_round: int
    values: dict[str, bytes]
    applied: dict[str, tuple[int, list[Reply]]]
    serial: int
    held: Entry | None


class Order(Struct, frozen=True, tag=True):
    round: int


class Greet(Order, frozen=True):
    pass


class Fetch(Order, frozen=True):
    node: str


class Install(Order, frozen=True):
    copy: bytes


class Push(Order, frozen=True):
    """Every member holds the entries up to `serial`, and `entry` is the next."""

    serial: int
    entry: Entry | None


AnyOrder = Greet | Fetch | Install | Push


class Ack(Struct, frozen=True):
    node: str
    freshness: tuple[bool, int, int] = (False, -1, 0)
    info: bytes = b""
    copy: bytes = b""


class Replica:
    """One node's copy, in a job whose workers all end with their round."""

    def __init__(self, node: str, info: bytes = b"") -> None:
        self._node, self._info = node, info
        self.table = Table(STORE_BYTES)
        self.applied: dict[str, tuple[int, list[Reply]]] = {}  # each node's last batch, and the replies to it
        self.round = self.installed_round = self.members_round = -1
        self._serial = 0
        self._held: Entry | None = None

    def answer(self, order: AnyOrder) -> Ack | None:
        """Carries the order out, unless it is for another round than this node's."""
        if order.round != self.round:
            return None
        match order:
            case Greet():
                freshness = self._has_started(), self.installed_round, self.last_held
                return Ack(self._node, freshness, self._info)
            case Fetch(node=node) if node == self._node:
                state, values = self._own_state(), self.table.contents()
                copy = Copy(state, self.members_round, values, self.applied, self._serial, self._held)
                return Ack(node, copy=codec.encode(copy))
            case Install() if self.installed_round != order.round:
                self._install(codec.decode(order.copy, Copy))
            case Push(serial=serial, entry=entry):
                if self._held and serial == self._serial + 1:
                    self._apply(self._held)
                if entry and serial == self._serial:
                    self._held = entry
        return Ack(self._node)

    @property
    def last_held(self) -> int:
        return self._serial + bool(self._held)

    def _has_started(self) -> bool:
        return self.members_round >= 0

    def _own_state(self) -> bytes:
        return b""

    def _install_own_state(self, state: bytes) -> None:
        pass

    def _take_members(self, members: Members, at_s: float) -> None:
        self._withdraw(None, math.inf)

    def _take_change(self, change: Change, at_s: float) -> None:
        pass

    def _install(self, copy: Copy) -> None:
        self.applied, self._serial, self._held = copy.applied, copy.serial, copy.held
        self.installed_round, self.members_round = self.round, copy.members_round
        self._install_own_state(copy.own_state)
        self.table.replace_contents(copy.values)

    def _apply(self, entry: Entry) -> None:
        self._serial, self._held = self._serial + 1, None
        for batch in entry.batches:
            if not batch.node or batch.number > self.applied.get(batch.node, (0,))[0]:
                replies = [self._carry_out(operation, entry.at_s) for operation in batch.operations]
                self.applied[batch.node] = batch.number, replies

    def _carry_out(self, operation: Operation, at_s: float) -> Reply:
        if isinstance(operation, Members):
            self.members_round = operation.round
            self._take_members(operation, at_s)
        elif isinstance(operation, Change):
            self._take_change(operation, at_s)
        elif operation.request:
            self.table.apply(codec.decode(operation.request, Request), writer := _Writer())
            return writer.reply
        return DONE

    def _withdraw(self, unit: str | None, last_round: float) -> None:
        """Deletes the keys that belong to the workers of a unit, or of all, up to that round."""
        for key, value in self.table.contents().items():
            if key.startswith(OWNED):
                owner, round = owner_of(value)
                if unit in (None, owner) and round <= last_round:
                    self.table.delete(key)


class _Writer(Client):
    reply = DONE

    def deliver(self, reply: Reply) -> None:
        self.reply = reply


class Sequencer:
    """The first member's part in one round. Send `order` to all members until `take` accepts their answers."""

    def __init__(self, replica: Replica, size: int) -> None:
        self.round = replica.round
        self.settled: dict[str, int] = {}  # by node, the last batch that every member has applied
        self._replica, self._size = replica, size
        self._order: AnyOrder | None = Greet(self.round)
        self._waiting: dict[str, Batch] = {}
        self._unsettled: Sequence[Batch] = ()  # All hold them, and the next push has them applied.
        self._members = Members(self.round, ())
        self._serial = 0

    def submit(self, batch: Batch) -> None:
        if batch.number > self.settled.get(batch.node, 0):
            self._waiting[batch.node] = batch

    def order(self, at_s: float) -> AnyOrder | None:
        if self._order is None and (self._waiting or self._unsettled):
            batches, size_bytes = [], 0
            while self._waiting and size_bytes < _MAX_ENTRY_BYTES:
                batches.append(self._waiting.pop(next(iter(self._waiting))))
                size_bytes += sum(map(size_of, batches[-1].operations))
            self._order = Push(self.round, self._serial, Entry(at_s, tuple(batches)) if batches else None)
        return self._order

    def take(self, acks: Sequence[Ack]) -> bool:
        """Returns whether every member has answered the order."""
        if len({ack.node for ack in acks}) < self._size:
            return False
        order, self._order = self._order, None
        match order:
            case Greet():
                self._members = Members(self.round, tuple(ack.info for ack in acks))
                self._order = Fetch(self.round, max(acks, key=lambda ack: ack.freshness).node)
            case Fetch():
                self._order = Install(self.round, max(ack.copy for ack in acks))
            case Install():
                self._serial = self._replica.last_held
                self._waiting = {"": Batch("", 0, (self._members,))} | self._waiting
            case Push(entry=entry):
                for batch in self._unsettled:
                    self.settled[batch.node] = max(batch.number, self.settled.get(batch.node, 0))
                self._unsettled = entry.batches if entry else ()
                self._serial += bool(entry)
        return True


class Outbox:
    """One node's operations that have yet to be applied, in order."""

    def __init__(self, node: str) -> None:
        self._node, self._number = node, 0
        self._queued: list[Operation] = []
        self._batch: Batch | None = None

    def add(self, operation: Operation) -> None:
        self._queued.append(operation)

    def withdraw(self, write: Write) -> None:
        """Sends nothing more of that very write. The first member may have it already, and then still applies it."""
        self._queued = [NO_WRITE if each is write else each for each in self._queued]
        if (batch := self._batch) and any(each is write for each in batch.operations):
            kept = tuple(NO_WRITE if each is write else each for each in batch.operations)
            self._batch = Batch(batch.node, batch.number, kept)

    def batch(self) -> Batch | None:
        """Returns the batch of one number until `settle` is called."""
        if self._batch is None and self._queued:
            count, size_bytes = 0, 0
            while count < len(self._queued) and size_bytes < MAX_WRITE_BYTES:
                count, size_bytes = count + 1, size_bytes + size_of(self._queued[count])
            self._number += 1
            self._batch, self._queued = (
                Batch(self._node, self._number, tuple(self._queued[:count])),
                self._queued[count:],
            )
        return self._batch

    def settle(self) -> None:
        self._batch = None


def size_of(operation: Operation) -> int:
    return len(codec.encode(operation))
