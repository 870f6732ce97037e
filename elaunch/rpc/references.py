"""Drives the ledger: feeds it this worker's events under a lock, and carries out what it decides."""

import math
import threading
from collections import Counter, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from elaunch.rpc import ledger, mail
from elaunch.rpc.courier import Courier
from elaunch.rpc.errors import Failure
from elaunch.rpc.futures import Future, run_callbacks
from elaunch.rpc.ledger import Id, Ledger, Note
from elaunch.rpc.rref import RRef

if TYPE_CHECKING:
    from elaunch.rpc.agent import Agent

Slot = Future[Any]  # its result is the value, or a Failure
Fork = tuple[int, Id, Id]  # owner, RRef, fork

_ACK_DELAY_S = 0.01
_RETRY_S = 0.1
_SHUT_DOWN = Failure.saying("RPC was shut down before the RRef had its value.")
_NEVER_CREATED = Failure.saying("The RRef has no value: its creator was lost, or could not send the call.")


class References:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._ledger: Ledger[Slot] = Ledger(agent.rank, agent.mesh.world_size, Future)
        self._courier = Courier()
        self._confirmations: dict[Id, Future[None]] = {}
        self._silent_channels: Counter[int] = Counter()
        self._ack_at = self._retry_at = 0.0
        self._busy = 0  # threads that are carrying out effects
        self.dropped: deque[Id] = deque()  # finalizers append here, since they must take no lock

    def new_id(self) -> Id:
        with self._lock:
            return self._ledger.new_id()

    def create(self, owner: int) -> RRef[Any]:
        with self._lock:
            rref, fork = self._ledger.create(owner)
            if owner == self._agent.rank:
                return RRef._make(self._agent, owner, rref, None, self._ledger.owned[rref].slot)
        return RRef._make(self._agent, owner, rref, fork, None)

    def abandon(self, owner: int, rref: Id) -> None:
        with self._lock:
            self._ledger.abandon(owner, rref)
        self._carry_out()

    def take_call(self, rref: Id) -> Slot:
        with self._lock:
            slot = self._ledger.take_call(rref)
        self._carry_out()
        return slot

    def find(self, rref: Id) -> Slot | None:
        entry = self._ledger.owned.get(rref)
        return entry.slot if entry else None

    def lend(self, rrefs: Sequence[RRef[Any]], receiver: int) -> list[Fork]:
        forks = []
        with self._lock:
            for rref in rrefs:
                if rref._slot is not None:
                    fork = self._ledger.lend_owned(rref._id, rref._slot, receiver)
                else:
                    assert rref._fork is not None
                    fork = self._ledger.lend_held(rref._fork, receiver)
                forks.append((rref._owner, rref._id, fork))
        return forks

    def recall(self, forks: Sequence[Fork]) -> None:
        with self._lock:
            for _, rref, fork in forks:
                self._ledger.recall(rref, fork)
        self._carry_out()

    def borrow(self, forks: Sequence[Any]) -> list[RRef[Any]]:
        rrefs = []
        with self._lock:
            for owner, (creator, number), (sender, fork_number) in forks:
                rref_id, fork = (creator, number), (sender, fork_number)
                slot = self._ledger.borrow(owner, rref_id, fork)
                rref = RRef._make(self._agent, owner, rref_id, fork if slot is None else None, slot)
                if fork in self._ledger.unconfirmed:
                    rref._confirmation = self._confirmations[fork] = Future()
                rrefs.append(rref)
        self._carry_out()
        return rrefs

    def on_note(self, peer: int, sequence: int, fields: Any) -> None:
        kind, rref, fork = fields
        with self._lock:
            for note in self._courier.receive(peer, sequence, Note(kind, tuple(rref), tuple(fork))):
                self._ledger.receive(peer, note)
        self._carry_out()

    def on_acknowledgement(self, peer: int, sequence: int) -> None:
        with self._lock:
            self._courier.acknowledged(peer, sequence)

    def on_silence(self, peer: int) -> None:
        """One channel has reported the peer's loss. Forks may still wait in the other."""
        with self._lock:
            self._silent_channels[peer] += 1
            if self._silent_channels[peer] == 2:
                self._ledger.lose(peer)
                self._courier.forget(peer)
        self._carry_out()
        self._agent.ticker.arm()

    def tick(self, now: float) -> float:
        if self.dropped:
            with self._lock:
                while self.dropped:
                    self._ledger.unpin(self.dropped.popleft())
            self._carry_out()
        courier, requests = self._courier, self._agent.requests
        if courier.owed and now >= self._ack_at:
            self._ack_at = now + _ACK_DELAY_S
            with self._lock:
                acknowledgements = courier.take_acknowledgements()
            for peer, sequence in acknowledgements:
                requests.post(peer, mail.NOTE_ACK, sequence, urgent=False)
        if courier.awaited and now >= self._retry_at:
            self._retry_at = now + _RETRY_S
            with self._lock:
                # A peer whose window is full has lost nothing: it is not reading.
                retries = [retry for retry in courier.retries() if retry[0] not in requests.unsent]
            for peer, sequence, note in retries:
                self._agent.send_note(peer, sequence, note, urgent=False)
        return min(
            self._ack_at if courier.owed else math.inf, self._retry_at if courier.awaited else math.inf
        )

    def is_idle(self) -> bool:
        with self._lock:
            half_lost = 1 in self._silent_channels.values()
            undone = self.dropped or self._ledger.has_effects or self._busy or half_lost
            return not (undone or self._ledger.unconfirmed or self._courier.awaited)

    @property
    def num_notes(self) -> int:
        return self._courier.num_sent

    def counts(self) -> dict[str, int]:
        with self._lock:
            return {
                "num_owner_rrefs": len(self._ledger.owned),
                "num_user_rrefs": len(self._ledger.holds),
                "num_pending_users": len(self._ledger.unconfirmed) + self._agent.calls.count(mail.CREATE),
            }

    def held(self, with_owned: bool) -> list[Id]:
        with self._lock:
            dropped = set(self.dropped)
            held = {hold.rref for fork, hold in self._ledger.holds.items() if fork not in dropped}
            return sorted(held | (self._ledger.owned.keys() if with_owned else set()))

    def close(self) -> None:
        """Lets go of every value, and ends the waits for what will not come now."""
        with self._lock:
            owned, self._ledger.owned = self._ledger.owned, {}
            confirmations, self._confirmations = self._confirmations, {}
        for confirmation in confirmations.values():
            confirmation.set_result(None)
        for entry in owned.values():
            run_callbacks(entry.slot, entry.slot._settle(_SHUT_DOWN, None) or ())

    def _carry_out(self) -> None:
        if not self._ledger.has_effects:
            return
        with self._lock:
            if (effects := self._ledger.take_effects()) is None:
                return
            notes = [
                (peer, self._courier.send(peer, note), note)
                for peer, note in effects.notes
                if self._silent_channels[peer] < 2
            ]
            confirmations = [self._confirmations.pop(fork, None) for fork in effects.confirmed]
            self._busy += 1
        agent = self._agent
        try:
            for peer, sequence, note in notes:
                # A call waits for the first two kinds. The others can ride with later traffic.
                agent.send_note(peer, sequence, note, urgent=note.kind in (ledger.REGISTER, ledger.CONFIRM))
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
