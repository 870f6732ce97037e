"""Peer buffers on the rank that receives them."""

import copy
import itertools
import math
import threading
import time
from concurrent.futures import Future
from typing import Any

from elaunch.collectives.arrays import HostArray
from elaunch.collectives.errors import DeadlineExceeded, Unavailable
from elaunch.collectives.health import restart_error
from elaunch.collectives.records import Chunk, Problem, Record, Refuse, Taken, Want, Withdraw
from elaunch.collectives.service_thread import ServiceThread
from elaunch.collectives.transfers import Transfer, Transfers
from elaunch.transport import Mesh, PeerLost

# A receive that waits this long asks the store, once, whether its peer has been replaced without dying.
_SUSPECT_AFTER_S = 0.2
_CONNECT_SLICE_S = 0.5


class _IncomingTransfer(Transfer):
    def __init__(self, peer: int, key: str, array: HostArray, timeout_s: float) -> None:
        super().__init__(key, array, timeout_s)
        self.peer = peer
        self.asked = False
        self.suspect_at = time.monotonic() + _SUSPECT_AFTER_S
        self.context = f"receiving {key!r} from rank {peer} failed"


class Consumer(Transfers):
    """Asks peers for arrays. An array is written to only while its ticket is pending, and no ticket is used twice."""

    def __init__(self, service_thread: ServiceThread, mesh: Mesh) -> None:
        super().__init__(service_thread)
        self._mesh = mesh
        self._tickets = itertools.count()
        self._pending: dict[int, _IncomingTransfer] = {}  # by ticket
        self._connected: set[int] = set()
        self._losses: dict[int, PeerLost] = {}
        self._inquiries: dict[int, bool] = {}  # by rank: whether the running one must go round again

    def receive(self, peer: int, key: str, array: HostArray, timeout_s: float) -> Future[Any]:
        transfer = _IncomingTransfer(peer, key, array, timeout_s)
        with self._changing():
            if self._admit(transfer, len(self._pending), min(transfer.deadline, transfer.suspect_at)):
                ticket = next(self._tickets)
                self._pending[ticket] = transfer
                if peer in self._connected:
                    self._ask(ticket, transfer)
                else:
                    self._inquire(peer)
        return transfer.future

    def on_record(self, peer: int, record: Record, data: memoryview) -> None:
        if not isinstance(record, Chunk | Refuse):
            return
        with self._changing():
            transfer = self._pending.get(record.ticket)
            if transfer is None or transfer.peer != peer:
                pass  # it has timed out here
            elif isinstance(record, Refuse):
                self._finish(record.ticket, record.problem.to_error(transfer.context))
            elif (end := transfer.moved_bytes + len(data)) <= len(transfer.memory):
                transfer.memory[transfer.moved_bytes : end] = data
                transfer.moved_bytes, transfer.suspect_at = end, math.inf
                if end == len(transfer.memory):
                    self._complete(record.ticket, transfer)

    def on_loss(self, loss: PeerLost) -> None:
        with self._lock:
            self._losses[loss.rank] = loss
            self._connected.discard(loss.rank)
            if self._pending_from(loss.rank):
                self._inquire(loss.rank)

    def _ask(self, ticket: int, transfer: _IncomingTransfer) -> None:
        transfer.asked = True
        self._service_thread.post(
            transfer.peer, Want(ticket, transfer.key, len(transfer.memory), transfer.array.dtype_name)
        )

    def _complete(self, ticket: int, transfer: _IncomingTransfer) -> None:
        self._service_thread.post(transfer.peer, Taken(ticket))
        try:
            transfer.array.write_back()
        except Exception as error:  # from the device, say; it belongs to this transfer alone
            self._finish(ticket, error)
        else:
            self._finish(ticket, transfer.array.original)

    def _finish(self, ticket: int, outcome: Any) -> None:
        self._settled.append((self._pending.pop(ticket).future, outcome))

    def _withdraw(self, ticket: int) -> _IncomingTransfer:
        transfer = self._pending.pop(ticket)
        if transfer.asked:
            self._service_thread.post(transfer.peer, Withdraw(ticket))
        return transfer

    def _sweep(self, now: float) -> float:
        for ticket, transfer in list(self._pending.items()):
            if transfer.deadline <= now:
                why = "did not send it" if transfer.asked else "did not join"
                text = f"{transfer.context}: rank {transfer.peer} {why} within {transfer.timeout_s:g} s"
                self._settled.append((self._withdraw(ticket).future, DeadlineExceeded(text, transfer.peer)))
            elif transfer.suspect_at <= now:
                transfer.suspect_at = math.inf
                self._inquire(transfer.peer)
        return min((min(t.deadline, t.suspect_at) for t in self._pending.values()), default=math.inf)

    def _cancel_all(self, problem: Problem) -> None:
        for ticket in list(self._pending):
            self._cancel(self._withdraw(ticket))

    def _pending_from(self, peer: int) -> list[int]:
        return [ticket for ticket, transfer in self._pending.items() if transfer.peer == peer]

    def _inquire(self, peer: int) -> None:
        """Asks the store about a peer, on a thread of its own, since that may take long."""
        if peer not in self._inquiries:
            threading.Thread(
                target=self._inquiry, args=(peer,), name="elaunch-group-inquiry", daemon=True
            ).start()
        self._inquiries[peer] = True

    def _inquiry(self, peer: int) -> None:
        while True:
            with self._lock:
                if not self._inquiries[peer] or not self._pending_from(peer):
                    del self._inquiries[peer]
                    return
                self._inquiries[peer] = False
                loss = self._losses.get(peer)
            try:
                error: Exception | None = restart_error(
                    self._mesh, self._mesh.connect(peer, _CONNECT_SLICE_S)
                )
            except TimeoutError:
                self._inquiries[peer] = True
                continue
            except Exception as failure:
                error = failure
            if error is None and loss is not None:
                error = Unavailable(str(loss), peer)
            with self._changing():
                self._conclude(peer, error)

    def _conclude(self, peer: int, error: Exception | None) -> None:
        if error is None and peer not in self._losses:
            self._connected.add(peer)
        else:
            self._connected.discard(peer)
        for ticket in self._pending_from(peer):
            if error is not None:
                transfer, own_error = self._withdraw(ticket), copy.copy(error)
                own_error.args = (f"{transfer.context}: {error}",)
                self._settled.append((transfer.future, own_error))
            elif not self._pending[ticket].asked:
                self._ask(ticket, self._pending[ticket])
