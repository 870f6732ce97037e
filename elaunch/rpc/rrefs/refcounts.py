"""The rules of distributed reference counting. No I/O, threads or clocks: events go in, and notes come out.

Each copy of an RRef that leaves a worker is a fork. The owner keeps a value while it knows of a fork.

- `remote()` gives its caller the first fork. The owner assumes that one from whichever message it sees first.
- The owner registers the forks that it sends itself.
- Any other sender keeps its own fork until the receiver's is safe: the receiver asks the owner (REGISTER),
  is answered (CONFIRM), and tells the sender (RELEASE).
- A holder that is done with a fork says DELETE.

A dead worker may have passed a fork on just before it died. So its forks, and those kept for its sake, stay
until every live worker has read its last message and had the forks in it confirmed (CLEAR).

`OrderedDelivery` delivers the notes between two workers once each and in order. Nothing else is assumed about order.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

Slot = TypeVar("Slot")
Id = tuple[int, int]  # the rank that made it, and a number
NO_ID = (-1, -1)

REGISTER, CONFIRM, RELEASE, DELETE, ABANDON, CLEAR = range(6)


class Note(NamedTuple):
    kind: int
    rref: Id = NO_ID
    fork: Id = NO_ID  # for CLEAR, the dead rank comes first


@dataclass(slots=True)
class Owned(Generic[Slot]):
    slot: Slot  # where the value is or will be
    holders: dict[Id, int] = field(default_factory=dict)  # fork: rank
    awaits_call: bool = False


@dataclass(slots=True)
class Hold:
    owner: int
    rref: Id
    pins: int = 1  # the program's handle, a pending confirmation, and each loan


@dataclass
class Effects(Generic[Slot]):
    notes: list[tuple[int, Note]] = field(default_factory=list)
    confirmed: list[Id] = field(default_factory=list)
    orphaned: list[Slot] = field(default_factory=list)  # the call that would fill them will never come
    freed: list[Slot] = field(default_factory=list)


class RefCounts(Generic[Slot]):
    def __init__(self, rank: int, make_slot: Callable[[], Slot]) -> None:
        self.rank = rank
        self.owned: dict[Id, Owned[Slot]] = {}
        self.holds: dict[Id, Hold] = {}
        self.unconfirmed: set[Id] = set()
        self.loans: dict[Id, tuple[Id, int]] = {}  # the fork sent: our fork, and the receiver
        self._effects: Effects[Slot] | None = None
        self._make_slot = make_slot
        self._next_number = 0
        self._alive: set[int] = set()
        self._uncleared: set[int] = set()  # dead, with forks still counted
        self._cleared_by: dict[int, set[int]] = {}
        self._told_clear: dict[int, set[int]] = {}  # by dead rank, once this worker has cleared it

    @property
    def has_effects(self) -> bool:
        return self._effects is not None

    def take_effects(self) -> Effects[Slot] | None:
        effects, self._effects = self._effects, None
        return effects

    def new_id(self) -> Id:
        self._next_number += 1
        return self.rank, self._next_number - 1

    def create(self, owner: int) -> tuple[Id, Id]:
        """Returns a new RRef for `remote()`, and its first fork. Then send the creating call, or `abandon`."""
        rref, fork = self.new_id(), self.new_id()
        if owner == self.rank:
            self.owned[rref] = Owned(self._make_slot(), awaits_call=True)
        else:
            self.holds[fork] = Hold(owner, rref)
        return rref, fork

    def abandon(self, owner: int, rref: Id) -> None:
        self._tell(owner, Note(ABANDON, rref))

    def take_call(self, rref: Id) -> Slot:
        """Notes that the creating call has arrived, and returns the slot to fill."""
        entry = self._entry(rref)
        entry.awaits_call = False
        self._collect(rref, entry)
        return entry.slot

    def lend_owned(self, rref: Id, slot: Slot, receiver: int) -> Id:
        fork = self.new_id()
        if receiver in self._alive:
            self.owned.setdefault(rref, Owned(slot)).holders[fork] = receiver
        return fork

    def lend_held(self, held: Id, receiver: int) -> Id:
        fork = self.new_id()
        if receiver in self._alive:
            self.holds[held].pins += 1
            self.loans[fork] = (held, receiver)
        return fork

    def recall(self, rref: Id, fork: Id) -> None:
        """Takes back a fork whose message was not sent."""
        if fork in self.loans:
            self.unpin(self.loans.pop(fork)[0])
        elif rref in self.owned:
            self._delete(rref, fork)

    def borrow(self, owner: int, rref: Id, fork: Id) -> Slot | None:
        """Takes a fork that has arrived. The owner gets the slot; any other worker has a hold, and must `unpin` it."""
        sender = fork[0]
        if owner == self.rank:
            entry = self._entry(rref)
            if sender == self.rank:
                entry.holders.pop(fork, None)
            else:
                self._tell(sender, Note(RELEASE, rref, fork))
            self._collect(rref, entry)
            return entry.slot
        self.holds[fork] = hold = Hold(owner, rref)
        if sender != owner:
            hold.pins += 1
            self.unconfirmed.add(fork)
            self._tell(owner, Note(REGISTER, rref, fork))
            if owner not in self._alive:
                self._confirm(fork)
        return None

    def unpin(self, fork: Id) -> None:
        hold = self.holds[fork]
        hold.pins -= 1
        if hold.pins == 0:
            del self.holds[fork]
            self._tell(hold.owner, Note(DELETE, hold.rref, fork))

    def receive(self, sender: int, note: Note) -> None:
        kind, rref, fork = note
        if kind == REGISTER:
            self._entry(rref).holders[fork] = sender
            self._tell(sender, Note(CONFIRM, rref, fork))
        elif kind == CONFIRM:
            self._confirm(fork)
            self._clear_the_dead()
        elif kind == RELEASE and fork in self.loans:
            self.unpin(self.loans.pop(fork)[0])
        elif kind == DELETE:
            self._delete(rref, fork)
        elif kind == ABANDON:
            self._orphan(rref, self._entry(rref))
        elif kind == CLEAR:
            dead = fork[0]
            self._cleared_by.setdefault(dead, set()).add(sender)
            if dead not in self._alive and (dead in self._told_clear or dead not in self._uncleared):
                self._tell_clear(dead, sender)  # one of us joined after the other had lost it
            self._clear_the_dead()

    def join(self, peer: int) -> None:
        """Adds a new worker, which has no forks yet."""
        self._alive.add(peer)
        for dead in sorted(self._uncleared & self._told_clear.keys()):
            self._tell_clear(dead, peer)

    def lose(self, peer: int) -> None:
        """Notes that the peer is gone, and that nothing more will arrive from it."""
        if peer not in self._alive:
            return
        self._alive.discard(peer)
        self._uncleared.add(peer)
        for fork in [fork for fork in self.unconfirmed if self.holds[fork].owner == peer]:
            self._confirm(fork)  # there is no value left to protect
        for rref, entry in list(self.owned.items()):
            if rref[0] == peer:
                self._orphan(rref, entry)
        self._clear_the_dead()

    def _out(self) -> Effects[Slot]:
        if self._effects is None:
            self._effects = Effects()
        return self._effects

    def _tell(self, peer: int, note: Note) -> None:
        if peer in self._alive:
            self._out().notes.append((peer, note))

    def _entry(self, rref: Id) -> Owned[Slot]:
        """Returns the RRef's entry. One that we have not heard of is one whose creating call is still on its way."""
        if (entry := self.owned.get(rref)) is None:
            creator, number = rref
            entry = self.owned[rref] = Owned(self._make_slot())
            if creator in self._alive or creator in self._uncleared:
                entry.holders[creator, number + 1] = creator
            if creator in self._alive:
                entry.awaits_call = True
            else:
                self._out().orphaned.append(entry.slot)
        return entry

    def _orphan(self, rref: Id, entry: Owned[Slot]) -> None:
        if entry.awaits_call:
            entry.awaits_call = False
            self._out().orphaned.append(entry.slot)
            self._collect(rref, entry)

    def _delete(self, rref: Id, fork: Id) -> None:
        entry = self._entry(rref)
        entry.holders.pop(fork, None)
        self._collect(rref, entry)

    def _collect(self, rref: Id, entry: Owned[Slot]) -> None:
        if not entry.holders and not entry.awaits_call:
            del self.owned[rref]
            self._out().freed.append(entry.slot)

    def _confirm(self, fork: Id) -> None:
        self.unconfirmed.remove(fork)
        self._out().confirmed.append(fork)
        self._tell(fork[0], Note(RELEASE, self.holds[fork].rref, fork))
        self.unpin(fork)

    def _tell_clear(self, dead: int, peer: int) -> None:
        told = self._told_clear.setdefault(dead, set())
        if peer != self.rank and peer not in told:
            told.add(peer)
            self._tell(peer, Note(CLEAR, fork=(dead, 0)))

    def _clear_the_dead(self) -> None:
        for dead in sorted(self._uncleared):
            cleared_by = self._cleared_by.setdefault(dead, set())
            if self.rank not in cleared_by and all(fork[0] != dead for fork in self.unconfirmed):
                cleared_by.add(self.rank)
                for peer in sorted(self._alive):
                    self._tell_clear(dead, peer)
        # All at once, since a fork may have passed through several of them.
        if not self._uncleared or any(self._alive - self._cleared_by[dead] for dead in self._uncleared):
            return
        self._uncleared.clear()
        for fork in [fork for fork, (_, receiver) in self.loans.items() if receiver not in self._alive]:
            self.unpin(self.loans.pop(fork)[0])
        for rref, entry in list(self.owned.items()):
            entry.holders = {fork: rank for fork, rank in entry.holders.items() if rank in self._alive}
            self._collect(rref, entry)
