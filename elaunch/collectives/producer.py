"""Peer buffers on the rank that provides them."""

import math
import time
from collections import deque
from concurrent.futures import Future
from typing import TypeVar

from elaunch.collectives.arrays import HostArray
from elaunch.collectives.errors import DeadlineExceeded, Unavailable
from elaunch.collectives.records import Chunk, Problem, Record, Refuse, Taken, Want, Withdraw
from elaunch.collectives.service_thread import RETRY_S, ServiceThread
from elaunch.collectives.transfers import MAX_PENDING, Transfer, Transfers
from elaunch.transport import CHUNK_BYTES, PeerLost

Claim = tuple[int, int]  # a consumer's rank and ticket
K = TypeVar("K")
T = TypeVar("T")


class Producer(Transfers):
    """Matches the arrays and the consumers of a key in the order in which they came.

    Each pending offer is either unclaimed, or claimed by exactly one consumer. No key has both an unclaimed offer and
    a waiting consumer. An offer's future settles once, when the offer leaves `_pending`.
    """

    def __init__(self, service_thread: ServiceThread, rank: int) -> None:
        super().__init__(service_thread)
        self._rank = rank
        self._closed = False
        self._pending: dict[Transfer, Claim | None] = {}
        self._unclaimed: dict[str, deque[Transfer]] = {}
        self._wants: dict[Claim, Want] = {}  # those that wait for an array
        self._wants_by_key: dict[str, deque[Claim]] = {}
        self._claimed: dict[Claim, Transfer] = {}
        self._sending: dict[int, deque[Claim]] = {}  # by rank

    def provide(self, key: str, array: HostArray, timeout_s: float) -> Future[None]:
        offer = Transfer(key, array, timeout_s)
        with self._changing():
            if self._admit(offer, len(self._pending), offer.deadline):
                self._pending[offer] = None
                self._unclaimed.setdefault(key, deque()).append(offer)
                self._match(key)
                if self._sending:
                    self._service_thread.wake()
        return offer.future

    def close(self, problem: Problem) -> None:
        """Consumers are told nothing: they will see this rank go, and can then tell a restart from an end."""
        self._closed = True
        self.abort(problem, None)

    def on_record(self, peer: int, record: Record, data: memoryview) -> None:
        if not isinstance(record, Want | Taken | Withdraw):
            return
        claim = peer, record.ticket
        with self._changing():
            if isinstance(record, Want):
                self._on_want(claim, record)
            elif claim in self._wants:
                self._forget_want(claim)
            elif (offer := self._claimed.get(claim)) is None:
                pass  # it has timed out here
            elif isinstance(record, Taken):
                self._finish(offer, None)
            else:
                self._release(offer)
                self._pending[offer], offer.moved_bytes = None, 0
                self._unclaimed.setdefault(offer.key, deque()).appendleft(offer)
                self._match(offer.key)

    def on_loss(self, loss: PeerLost) -> None:
        with self._changing():
            for claim in [claim for claim in self._wants if claim[0] == loss.rank]:
                self._forget_want(claim)
            for offer in [offer for claim, offer in self._claimed.items() if claim[0] == loss.rank]:
                self._finish(offer, Unavailable(f"providing {offer.key!r} failed: {loss}", loss.rank))

    def work(self) -> float:
        sweep_at = super().work()
        if not self._sending:
            return sweep_at
        with self._lock:
            progress = [self._send_chunk(claims[0]) for claims in list(self._sending.values())]
        return 0.0 if any(progress) else time.monotonic() + RETRY_S

    def _on_want(self, claim: Claim, want: Want) -> None:
        if self._abort is not None:
            self._refuse(claim, self._abort[0])
        elif len(self._wants) >= MAX_PENDING:
            text = f"{MAX_PENDING} receives already wait on rank {self._rank}, which is the limit"
            self._refuse(claim, Problem("Unavailable", text, self._rank))
        elif claim not in self._wants and claim not in self._claimed:
            self._wants[claim] = want
            self._wants_by_key.setdefault(want.key, deque()).append(claim)
            self._match(want.key)

    def _match(self, key: str) -> None:
        if key not in self._unclaimed or key not in self._wants_by_key:
            return
        offer, claim = self._unclaimed[key][0], self._wants_by_key[key][0]
        want = self._forget_want(claim)
        if (want.size_bytes, want.dtype_name) == (len(offer.memory), offer.array.dtype_name):
            self._release(offer)
            self._pending[offer], self._claimed[claim] = claim, offer
            self._sending.setdefault(claim[0], deque()).append(claim)
            return
        text = (
            f"Tensor {'Type' if want.size_bytes == len(offer.memory) else 'Size'} Mismatch: "
            f"rank {self._rank} provided {offer.array} ({len(offer.memory)} bytes), "
            f"but the destination has {want.size_bytes} bytes of {want.dtype_name}"
        )
        self._refuse(claim, Problem("Mismatch", text, self._rank))
        self._finish(offer, None)

    def _send_chunk(self, claim: Claim) -> bool:
        (peer, ticket), offer = claim, self._claimed[claim]
        chunk = offer.memory[offer.moved_bytes : offer.moved_bytes + CHUNK_BYTES]
        if not self._service_thread.try_send(peer, Chunk(ticket), chunk):
            return False
        offer.moved_bytes += len(chunk)
        if offer.moved_bytes == len(offer.memory):
            _remove(self._sending, peer, claim)
        return True

    def _sweep(self, now: float) -> float:
        for offer, claim in list(self._pending.items()):
            if offer.deadline <= now:
                who = f"rank {claim[0]} did not finish receiving" if claim else "no rank received"
                text = f"{who} {offer.key!r} from rank {self._rank} within {offer.timeout_s:g} s"
                if claim:
                    self._refuse(claim, Problem("DeadlineExceeded", text, self._rank))
                self._finish(offer, DeadlineExceeded(text, claim[0] if claim else None))
        return min((offer.deadline for offer in self._pending), default=math.inf)

    def _cancel_all(self, problem: Problem) -> None:
        for claim in (*self._wants, *self._claimed):
            self._refuse(claim, problem)
        self._wants.clear()
        self._wants_by_key.clear()
        for offer in list(self._pending):
            self._release(offer)
            self._cancel(offer)

    def _refuse(self, claim: Claim, problem: Problem) -> None:
        if not self._closed:
            self._service_thread.post(claim[0], Refuse(claim[1], problem))

    def _forget_want(self, claim: Claim) -> Want:
        want = self._wants.pop(claim)
        _remove(self._wants_by_key, want.key, claim)
        return want

    def _finish(self, offer: Transfer, error: Exception | None) -> None:
        self._release(offer)
        self._settled.append((offer.future, error))

    def _release(self, offer: Transfer) -> None:
        if (claim := self._pending.pop(offer)) is None:
            _remove(self._unclaimed, offer.key, offer)
        else:
            del self._claimed[claim]
            if offer.moved_bytes < max(len(offer.memory), 1) and claim in self._sending.get(claim[0], ()):
                _remove(self._sending, claim[0], claim)


def _remove(queues: dict[K, deque[T]], name: K, item: T) -> None:
    queues[name].remove(item)
    if not queues[name]:
        del queues[name]
