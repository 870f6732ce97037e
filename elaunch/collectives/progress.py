"""How far a group's collectives have come, and from which one on they cannot complete.

Each rank watches only its neighbours: the ranks at a distance that is a power of two. Whoever learns of a
death, a departure, an abort or a time-out tells its neighbours, whose background threads pass the news on.
So every rank fails for the first cause, not for a neighbour that gave up because of it.
"""

import math
from collections.abc import Callable

from elaunch.collectives.records import Halt, Hello, Leaving, Problem, Record, Trace
from elaunch.collectives.service_thread import COLLECTIVES_CHANNEL, ServiceThread
from elaunch.locks import Lock
from elaunch.transport import Mesh, PeerLost


def distances(world_size: int) -> list[int]:
    return [1 << power for power in range((world_size - 1).bit_length())]


class Progress:
    """Spreads the news of a halt. `sequence` only grows, and `halt` only gives way to one for an earlier collective."""

    def __init__(self, service_thread: ServiceThread, mesh: Mesh, on_hello: Callable[[int], None]) -> None:
        self._service_thread = service_thread
        self._mesh = mesh
        self._on_hello = on_hello
        self._lock = Lock()
        self._leaving: set[int] = set()
        rank, size = mesh.rank, mesh.world_size
        self.neighbours = {
            (rank + sign * distance) % size for distance in distances(size) for sign in (1, -1)
        }
        self.sequence = 0  # the number of the running collective, or else of the next
        self.running = self.left = False
        self.awaited: int | None = None
        self.losses: dict[int, PeerLost] = {}
        self.halt: Halt | None = None
        self.cause: BaseException | None = None

    def stop(self, problem: Problem, cause: BaseException | None = None) -> None:
        """Fails the running or next collective and all later ones, on every rank."""
        self._spread(Halt(self.sequence, problem), cause)

    def leave(self) -> None:
        self.left = True
        rank = self._mesh.rank
        self.stop(Problem("Unavailable", f"rank {rank} has left the group", rank, left=True))
        if not self.running:
            self._tell_neighbours(Leaving())

    def on_record(self, peer: int, record: Record, data: memoryview) -> None:
        if isinstance(record, Halt):
            self._spread(record, None)
        elif isinstance(record, Leaving):
            self._leaving.add(peer)
        elif isinstance(record, Trace):
            self._follow(record)
        elif isinstance(record, Hello):
            self._on_hello(peer)
            with self._lock:
                if self.halt is not None:
                    self._service_thread.post(peer, self.halt)

    def on_loss(self, loss: PeerLost) -> None:
        if loss.rank in self.neighbours and loss.rank not in self._leaving:
            self.stop(Problem("Unavailable", str(loss), loss.rank))
        self.losses[loss.rank] = loss
        self._mesh.wake(COLLECTIVES_CHANNEL)

    def work(self) -> float:
        return math.inf  # the thread that runs a collective keeps its deadline

    def _follow(self, trace: Trace) -> None:
        rank, awaited = self._mesh.rank, self.awaited
        if self.sequence <= trace.sequence and not self.running:
            text = f"rank {rank} did not call it within {trace.timeout_s:g} s"
            self._spread(Halt(trace.sequence, Problem("DeadlineExceeded", text, rank)), None)
        elif awaited is not None and trace.hops_left > 0:
            self._service_thread.post(awaited, Trace(trace.sequence, trace.timeout_s, trace.hops_left - 1))

    def _spread(self, halt: Halt, cause: BaseException | None) -> None:
        with self._lock:
            if self.halt is not None and self.halt.sequence <= halt.sequence:
                return
            self.cause, self.halt = cause, halt
            self._tell_neighbours(halt)
        self._mesh.wake(COLLECTIVES_CHANNEL)

    def _tell_neighbours(self, record: Record) -> None:
        for peer in self.neighbours:
            if self._mesh.pinned(peer):  # the others hear it when they say hello
                self._service_thread.post(peer, record)
