"""Keeps the board and the job's store alike on every node, so that both outlast any of them.

The rendezvous says who the members of a round are. Its first member orders their operations, and sends each entry to
all of them twice: to hold, and then to apply. A new round begins from the latest copy that any member has.

Invariants:
- A node applies an entry only when every member of the round holds it. So any survivor can carry it on.
- A node takes nothing from a round once it has entered a later one.
- A batch is applied once, however often it is sent.
"""

from collections.abc import Sequence

from msgspec import Struct

from elaunch import codec
from elaunch.launcher.roles.rules import decisions
from elaunch.launcher.roles.rules import records as r
from elaunch.roles import PUBLISHED, owner_of
from elaunch.store.clients import Client
from elaunch.store.requests import DONE, Reply, Request
from elaunch.store.table import Table

# A copy, with one entry, must fit in a message between agents.
STORE_BYTES = 8 * 2**20
MAX_WRITE_BYTES = 2**20
_MAX_ENTRY_BYTES = 2 * 2**20


class Batch(Struct, frozen=True):
    """Some operations of one node. It sends the next batch only when this one has been applied."""

    node: str
    number: int
    operations: tuple[r.AnyOperation, ...]


class Entry(Struct, frozen=True):
    at_s: float
    batches: tuple[Batch, ...]


class Copy(Struct):
    board: r.Board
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
    info: r.NodeInfo | None = None
    copy: bytes = b""


class Replica:
    """One node's copy."""

    def __init__(self, board: r.Board, info: r.NodeInfo) -> None:
        self.board, self.info = board, info
        self.table = Table(STORE_BYTES)
        self.applied: dict[str, tuple[int, list[Reply]]] = {}  # each node's last batch, and the replies to it
        self.round = self.installed_round = -1
        self.said: list[r.Said] = []  # for the owner to take
        self.board_changes = 0
        self._serial = 0
        self._held: Entry | None = None

    def answer(self, order: AnyOrder) -> Ack | None:
        """Carries the order out, unless it is for another round than this node's."""
        if order.round != self.round:
            return None
        match order:
            case Greet():
                freshness = self.board.has_started, self.installed_round, self.last_held
                return Ack(self.info.id, freshness, self.info)
            case Fetch(node=node) if node == self.info.id:
                copy = Copy(self.board, self.table.contents(), self.applied, self._serial, self._held)
                return Ack(node, copy=codec.encode(copy))
            case Install() if self.installed_round != order.round:
                self._install(codec.decode(order.copy, Copy))
            case Push(serial=serial, entry=entry):
                if self._held and serial == self._serial + 1:
                    self._apply(self._held)
                if entry and serial == self._serial:
                    self._held = entry
        return Ack(self.info.id)

    @property
    def last_held(self) -> int:
        return self._serial + bool(self._held)

    def _install(self, copy: Copy) -> None:
        self.board, self.applied, self._serial, self._held = copy.board, copy.applied, copy.serial, copy.held
        self.installed_round = self.round
        self.board_changes += 1
        self.table.replace_contents(copy.values)

    def _apply(self, entry: Entry) -> None:
        self._serial, self._held = self._serial + 1, None
        for batch in entry.batches:
            if not batch.node or batch.number > self.applied.get(batch.node, (0,))[0]:
                replies = [self._carry_out(operation, entry.at_s) for operation in batch.operations]
                self.applied[batch.node] = batch.number, replies

    def _carry_out(self, operation: r.AnyOperation, at_s: float) -> Reply:
        if isinstance(operation, r.Write):
            self.table.apply(codec.decode(operation.request, Request), writer := _Writer())
            return writer.reply
        self.board_changes += 1
        for effect in decisions.apply(self.board, operation, at_s):
            if isinstance(effect, r.Said):
                self.said.append(effect)
            elif isinstance(effect, r.ClearStore):
                self.table.replace_contents({})
            else:
                self._unpublish(effect)
        return DONE

    def _unpublish(self, order: r.Unpublish) -> None:
        for key, value in self.table.contents().items():
            if key.startswith(PUBLISHED):
                unit, round = owner_of(value)
                if unit == order.unit and round <= order.round:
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
        self._members = r.Members(self.round, ())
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
                self._members = r.Members(self.round, tuple(ack.info for ack in acks if ack.info))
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
        self._queued: list[r.AnyOperation] = []
        self._batch: Batch | None = None

    def add(self, operation: r.AnyOperation) -> None:
        self._queued.append(operation)

    def batch(self) -> Batch | None:
        """Returns the same batch until `settle` is called."""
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


def size_of(operation: r.AnyOperation) -> int:
    return len(codec.encode(operation))
