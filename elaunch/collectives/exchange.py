"""The messages of one collective after another, sent and received on the caller's thread."""

import math
import struct
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import numpy as np

from elaunch.arrays import as_bytes
from elaunch.collectives.arrays import Flat
from elaunch.collectives.errors import Cancelled, GroupError, Mismatch, Unavailable
from elaunch.collectives.health import restart_error
from elaunch.collectives.progress import Progress, distances
from elaunch.collectives.records import Hello, Problem, Trace
from elaunch.collectives.service_thread import COLLECTIVES_CHANNEL, ServiceThread
from elaunch.locks import Lock
from elaunch.store.base import listed
from elaunch.transport import Mesh, MeshClosed, Message, PeerLost

# A header is the collective's number; while ranks agree, also their call or, after "!", a conflict.
_SEQUENCE = struct.Struct("!Q")
_CONFLICT = b"!"
_TEXT_CHARS = 2000
_SLICE_S = 0.1  # for waits that the background thread cannot interrupt
_LAST_DATA_S = 0.05  # a peer may die having sent all that this rank needs
_TRACE_S = 1.0
_EXIT_HEAD_START_S = 0.5
_STORE_PATIENCE_S = 0.5


class Exchange:
    def __init__(self, service_thread: ServiceThread, mesh: Mesh) -> None:
        self.rank, self.world_size = mesh.rank, mesh.world_size
        self.distances = distances(self.world_size)
        self.progress = Progress(service_thread, mesh, self._send_owed)
        self.supervised = False
        self._service_thread = service_thread
        self._mesh = mesh
        self._turn = Lock()
        self._joined = False
        self._early: defaultdict[int, deque[tuple[bytes, memoryview]]] = defaultdict(deque)
        self._ended: set[int] = set()
        self._owed: defaultdict[int, deque[bytes]] = defaultdict(deque)
        self._owed_lock = Lock()
        self._number = self._call = b""
        self._name = ""
        self._timeout_s = self._deadline = math.inf

    def run(self, name: str, call: str, timeout_s: float, steps: Callable[[], None]) -> None:
        """Runs the next collective. `call` is what all ranks must agree on; `steps` begins with `agree`."""
        progress = self.progress
        self._take_turn()
        try:
            self._name, self._call, self._number = name, call.encode(), _SEQUENCE.pack(progress.sequence)
            self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
            progress.running = True
            if self._halted():
                self._fail()
            if not self._joined:
                self._join()
            steps()
            progress.sequence += 1
        except Mismatch:
            progress.sequence += 1
            raise
        except MeshClosed:
            self._fail()
        except BaseException as error:
            if not self._halted():
                text = f"rank {self.rank} was interrupted by {error!r:.{_TEXT_CHARS}}"
                progress.stop(Problem("Cancelled", text, self.rank), error)
            raise
        finally:
            progress.running, progress.awaited = False, None
            self._turn.release()

    def reject(self, name: str, error: Exception) -> None:
        """Stands in for a call whose arguments are wrong, so that its peers fail too. Waits for nobody."""
        text = f"rank {self.rank} called {name} wrongly: {error!s:.{_TEXT_CHARS}}"
        self._take_turn()
        try:
            header = _SEQUENCE.pack(self.progress.sequence) + _CONFLICT + text.encode(errors="replace")
            for distance in self.distances:
                peer = (self.rank + distance) % self.world_size
                with self._owed_lock:
                    self._owed[peer].append(header)
                self._send_owed(peer)
            self.progress.sequence += 1
        finally:
            self._turn.release()

    def agree(self, own: Flat | None = None) -> Flat:
        """Waits until all ranks have made the same call; otherwise each one raises Mismatch.

        Every rank's `own` travels along, and is returned: row i is from the rank i places before this one.
        In each round a rank passes on all that it knows, twice as far as before (Bruck's all-gather).
        """
        rank, size = self.rank, self.world_size
        rows = np.empty((size, 0 if own is None else own.size), np.uint8 if own is None else own.dtype)
        if own is not None:
            rows[0] = own
        memory, row_bytes = as_bytes(rows), rows[0].nbytes
        header = agreed = self._number + self._call
        for distance in self.distances:
            count_bytes, source = min(distance, size - distance) * row_bytes, (rank - distance) % size
            self._send((rank + distance) % size, header, memory[:count_bytes] if header is agreed else b"")
            theirs, data = self._receive(source)
            if header is not agreed:
                continue
            if theirs == agreed:
                memory[distance * row_bytes : distance * row_bytes + count_bytes] = data
            elif (their_call := theirs[_SEQUENCE.size :]).startswith(_CONFLICT):
                header = theirs
            else:
                conflict = b"rank %d called %s, rank %d called %s" % (source, their_call, rank, self._call)
                header = self._number + _CONFLICT + conflict
        if header is not agreed:
            raise Mismatch(f"{self._name} failed: ranks disagree: {header[_SEQUENCE.size + 1 :].decode()}")
        return rows

    def send(self, peer: int, piece: Flat) -> None:
        self._send(peer % self.world_size, self._number, as_bytes(piece))

    def receive(self, peer: int, like: Flat) -> Flat:
        """Returns the peer's next piece, which is valid until the next call."""
        return np.frombuffer(self._receive(peer % self.world_size)[1], like.dtype, like.size)

    def _take_turn(self) -> None:
        if not self._turn.acquire(blocking=False):
            raise GroupError("two threads are in one group's collectives at once. Give each thread a group.")

    def _join(self) -> None:
        missing = sorted(self.progress.neighbours)
        while missing:
            for peer in list(missing):
                with suppress(TimeoutError):
                    self._mesh.connect(peer, min(_SLICE_S / len(missing), self._deadline - time.monotonic()))
                    self._service_thread.post(peer, Hello())
                    self._send_owed(peer)
                    missing.remove(peer)
            if missing and time.monotonic() >= self._deadline:
                who = f"{'ranks' if len(missing) > 1 else 'rank'} {listed(missing)}"
                text = f"{who} did not join within {self._timeout_s:g} s"
                self.progress.stop(Problem("DeadlineExceeded", text, missing[0]))
            if missing and self._halted():
                self._fail()
        self._joined = True

    def _send_owed(self, peer: int) -> None:
        with self._owed_lock, suppress(PeerLost):
            while self._owed[peer] and self._mesh.pinned(peer) and not self._halted():
                try:
                    self._mesh.send(peer, COLLECTIVES_CHANNEL, self._owed[peer].popleft(), b"", _TRACE_S)
                except TimeoutError:  # without this header the peer would be one collective out of step
                    self._give_up_on(peer, _TRACE_S)

    def _send(self, peer: int, header: bytes, data: bytes | memoryview) -> None:
        while True:
            try:
                return self._mesh.send(peer, COLLECTIVES_CHANNEL, header, data, _SLICE_S)
            except PeerLost:
                return None  # the background thread is about to say why, and may know of an earlier cause
            except TimeoutError:
                if time.monotonic() >= self._deadline:
                    self._give_up_on(peer, self._timeout_s)
                if self._halted():
                    self._fail()

    def _receive(self, peer: int) -> tuple[bytes, memoryview]:
        early, number = self._early[peer], self._number
        while early:
            # Older ones were meant for a call that this rank rejected.
            if (message := early.popleft())[0] >= number:
                return message
        progress, deadline, traced = self.progress, self._deadline, False
        progress.awaited = peer
        while True:
            now = time.monotonic()
            if peer in self._ended and peer in progress.losses:
                progress.stop(Problem("Unavailable", str(progress.losses[peer]), peer))
            if progress.halt is not None and self._halted():
                deadline = min(deadline, now + _LAST_DATA_S)
            item = self._mesh.receive(COLLECTIVES_CHANNEL, max(deadline - now, 0))
            if isinstance(item, Message):
                if item.header < number:
                    continue
                if item.peer == peer:
                    return item.header, item.data
                self._early[item.peer].append((item.header, memoryview(bytes(item.data))))
            elif item is not None:
                self._ended.add(item.rank)
            elif time.monotonic() >= deadline:
                if traced:
                    self._give_up_on(peer, self._timeout_s)
                if self._halted():
                    self._fail()
                # The peer may itself be waiting. The rank at the end of that chain reports itself as late.
                self._service_thread.post(peer, Trace(progress.sequence, self._timeout_s, self.world_size))
                deadline, traced = time.monotonic() + _TRACE_S, True

    def _give_up_on(self, peer: int, waited_s: float) -> None:
        text = f"rank {self.rank} waited {waited_s:g} s for rank {peer}"
        self.progress.stop(Problem("DeadlineExceeded", text, peer))

    def _halted(self) -> bool:
        return (halt := self.progress.halt) is not None and halt.sequence <= self.progress.sequence

    def _fail(self) -> NoReturn:
        assert self.progress.halt is not None
        problem = self.progress.halt.problem
        error = problem.to_error(f"{self._name} failed")
        if self.progress.left and self.progress.cause is None:
            error = Cancelled(f"{self._name} failed: rank {self.rank} has closed the group", self.rank)
        elif problem.left and self.supervised:
            # A failing script leaves the group before it exits. The launcher must see that exit before ours.
            time.sleep(_EXIT_HEAD_START_S)
        elif isinstance(error, Unavailable):
            with suppress(MeshClosed):
                card = self._mesh.pinned(problem.rank)
                error = (card and restart_error(self._mesh, card, _STORE_PATIENCE_S)) or error
        raise error from self.progress.cause
