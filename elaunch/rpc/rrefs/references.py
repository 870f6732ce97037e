"""Runs the reference-counting rules: feeds them this worker's events under a lock, and applies their effects."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from elaunch.locks import Lock
from elaunch.rpc.errors import CapturedError
from elaunch.rpc.futures import Future, run_callbacks
from elaunch.rpc.messages import protocol
from elaunch.rpc.rrefs import refcounts
from elaunch.rpc.rrefs.ordered_delivery import OrderedDelivery
from elaunch.rpc.rrefs.refcounts import Id, Note, RefCounts
from elaunch.rpc.rrefs.rref import RRef, RRefAgent

Slot = Future[Any]  # its result is the value, or a Failure
Fork = tuple[int, Id, Id]  # owner, RRef, fork

_ACK_DELAY_S = 0.01
_RETRY_S = 0.1
_SHUT_DOWN = CapturedError.saying("RPC was shut down before the RRef had its value.")
_NEVER_CREATED = CapturedError.saying(
    "The RRef has no value: its creator was lost, or could not send the call."
)


class References:
    def __init__(self, agent: RRefAgent) -> None:
        self._agent = agent
        self._lock = Lock()
        self._counts: RefCounts[Slot] = RefCounts(agent.rank, Future)
        self._delivery = OrderedDelivery()
        self._confirmations: dict[Id, Future[None]] = {}
        self._lost_channels: Counter[int] = Counter()
        self._ack_at = self._retry_at = 0.0
        self._busy = 0  # threads that are carrying out effects
        self.dropped: deque[Id] = deque()  # finalizers append here, since they must take no lock

    def add_peer(self, peer: int) -> None:
        with self._lock:
            self._counts.join(peer)
        self._apply_effects()

    def new_id(self) -> Id:
        with self._lock:
            return self._counts.new_id()

    def create(self, owner: int) -> RRef[Any]:
        with self._lock:
            rref, fork = self._counts.create(owner)
            if owner == self._agent.rank:
                return RRef._make(self._agent, owner, rref, None, self._counts.owned[rref].slot)
        return RRef._make(self._agent, owner, rref, fork, None)

    def abandon(self, owner: int, rref: Id) -> None:
        with self._lock:
            self._counts.abandon(owner, rref)
        self._apply_effects()

    def take_call(self, rref: Id) -> Slot:
        with self._lock:
            slot = self._counts.take_call(rref)
        self._apply_effects()
        return slot

    def find(self, rref: Id) -> Slot | None:
        entry = self._counts.owned.get(rref)
        return entry.slot if entry else None

    def lend(self, rrefs: Sequence[RRef[Any]], receiver: int) -> list[Fork]:
        forks = []
        with self._lock:
            for rref in rrefs:
                if rref._slot is not None:
                    fork = self._counts.lend_owned(rref._id, rref._slot, receiver)
                else:
                    assert rref._fork is not None
                    fork = self._counts.lend_held(rref._fork, receiver)
                forks.append((rref._owner, rref._id, fork))
        return forks

    def recall(self, forks: Sequence[Fork]) -> None:
        with self._lock:
            for _, rref, fork in forks:
                self._counts.recall(rref, fork)
        self._apply_effects()

    def borrow(self, forks: Sequence[Any]) -> list[RRef[Any]]:
        rrefs = []
        for owner, _, _ in forks:
            if owner not in self._agent.workers.infos:
                self._agent.add_departed(owner)
        with self._lock:
            for owner, (creator, number), (sender, fork_number) in forks:
                rref_id, fork = (creator, number), (sender, fork_number)
                slot = self._counts.borrow(owner, rref_id, fork)
                rref = RRef._make(self._agent, owner, rref_id, fork if slot is None else None, slot)
                if fork in self._counts.unconfirmed:
                    rref._confirmation = self._confirmations[fork] = Future()
                rrefs.append(rref)
        self._apply_effects()
        return rrefs

    def on_note(self, peer: int, sequence: int, fields: Any) -> None:
        kind, rref, fork = fields
        with self._lock:
            for note in self._delivery.receive(peer, sequence, Note(kind, tuple(rref), tuple(fork))):
                self._counts.receive(peer, note)
        self._apply_effects()

    def on_acknowledgement(self, peer: int, sequence: int) -> None:
        with self._lock:
            self._delivery.acknowledged(peer, sequence)

    def on_channel_lost(self, peer: int) -> None:
        """Counts the peer as lost once both channels have said so, since forks may still wait in the second."""
        with self._lock:
            self._lost_channels[peer] += 1
            if self._lost_channels[peer] == 2:
                self._counts.lose(peer)
                self._delivery.forget(peer)
        self._apply_effects()
        self._agent.ticker.arm()

    def tick(self, now: float) -> float:
        if self.dropped:
            with self._lock:
                while self.dropped:
                    self._counts.unpin(self.dropped.popleft())
            self._apply_effects()
        delivery, requests = self._delivery, self._agent.requests
        if delivery.owed and now >= self._ack_at:
            self._ack_at = now + _ACK_DELAY_S
            with self._lock:
                acknowledgements = delivery.take_acknowledgements()
            for peer, sequence in acknowledgements:
                requests.post(peer, protocol.NOTE_ACK, sequence, urgent=False)
        if delivery.awaited and now >= self._retry_at:
            self._retry_at = now + _RETRY_S
            with self._lock:
                # A peer whose window is full has lost nothing: it is not reading.
                retries = [retry for retry in delivery.retries() if retry[0] not in requests.unsent]
            for peer, sequence, note in retries:
                self._agent.send_note(peer, sequence, note, urgent=False)
        return min(
            self._ack_at if delivery.owed else math.inf, self._retry_at if delivery.awaited else math.inf
        )

    def is_idle(self) -> bool:
        with self._lock:
            half_lost = 1 in self._lost_channels.values()
            undone = self.dropped or self._counts.has_effects or self._busy or half_lost
            return not (undone or self._counts.unconfirmed or self._delivery.awaited)

    @property
    def num_notes(self) -> int:
        return self._delivery.num_sent

    def counts(self) -> dict[str, int]:
        with self._lock:
            return {
                "num_owner_rrefs": len(self._counts.owned),
                "num_user_rrefs": len(self._counts.holds),
                "num_pending_users": len(self._counts.unconfirmed),
            }

    def held(self, with_owned: bool) -> list[Id]:
        with self._lock:
            dropped = set(self.dropped)
            held = {hold.rref for fork, hold in self._counts.holds.items() if fork not in dropped}
            return sorted(held | (self._counts.owned.keys() if with_owned else set()))

    def close(self) -> None:
        """Lets go of every value, and ends the waits for what will not come now."""
        with self._lock:
            owned, self._counts.owned = self._counts.owned, {}
            confirmations, self._confirmations = self._confirmations, {}
        for confirmation in confirmations.values():
            confirmation.set_result(None)
        for entry in owned.values():
            run_callbacks(entry.slot, entry.slot._settle(_SHUT_DOWN, None) or ())

    def _apply_effects(self) -> None:
        if not self._counts.has_effects:
            return
        with self._lock:
            if (effects := self._counts.take_effects()) is None:
                return
            notes = [
                (peer, self._delivery.send(peer, note), note)
                for peer, note in effects.notes
                if self._lost_channels[peer] < 2
            ]
            confirmations = [self._confirmations.pop(fork, None) for fork in effects.confirmed]
            self._busy += 1
        agent = self._agent
        try:
            for peer, sequence, note in notes:
                # A call waits for the first two kinds. The others can ride with later traffic.
                agent.send_note(
                    peer, sequence, note, urgent=note.kind in (refcounts.REGISTER, refcounts.CONFIRM)
                )
            for confirmation in filter(None, confirmations):
                confirmation.set_result(None)
            for slot in effects.orphaned:
                if callbacks := slot._settle(_NEVER_CREATED, None):
                    agent.pool.submit(run_callbacks, slot, callbacks)
            if effects.freed:
                agent.pool.submit_lazily(effects.freed.clear)  # a value's finalizer may do anything
        finally:
            with self._lock:
                self._busy -= 1
            agent.ticker.arm()
