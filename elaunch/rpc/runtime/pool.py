"""The threads that receive calls and run them.

Waking a thread costs more than a small call does. So the thread that receives a call runs it, and nobody
listens meanwhile. If it is not back within a tick, or says that it will block, other threads step in.

At most one thread receives, and it runs no task meanwhile. A task starts only while fewer than `size` are running,
and one that is blocked does not count. Nothing is received while the queue is full.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from elaunch.locks import Lock

log = logging.getLogger("elaunch.rpc")

# Past either limit nobody receives, so the callers' windows fill and they wait.
MAX_QUEUED_TASKS = 8192
MAX_QUEUED_BYTES = 64 << 20
_SHORT_TASKS_PER_S = 10_000  # tasks this short gain nothing from more threads

Task = tuple[Callable[..., None], tuple[Any, ...], int]  # function, arguments, bytes held


class _ThisThread(threading.local):
    pool: "Pool | None" = None


this_thread = _ThisThread()
os.register_at_fork(after_in_child=lambda: setattr(this_thread, "pool", None))
_NOT_IN_POOL = nullcontext()


def blocking() -> AbstractContextManager[None]:
    """Has a pool thread give up its place while it waits. Put it around every wait."""
    pool = this_thread.pool
    return _NOT_IN_POOL if pool is None else pool.blocked()


class Pool:
    def __init__(
        self, size: int, max_blocked: int, receive: Callable[[], list[Task] | None], arm: Callable[[], None]
    ) -> None:
        # `receive` waits for tasks, and returns None once there will be no more. `arm` asks for a `tick`.
        self.size = size
        self.queue: deque[Task] = deque()
        self.running = self.num_blocked = self.started = 0
        self._max_blocked = max_blocked
        self._receive = receive
        self._arm = arm
        self._lock = Lock()
        self._queued_bytes = 0
        self._receiving = self._closed = False
        self._parked: list[threading.Lock] = []
        self._waking = 0
        self._last_tick = (0.0, 0)

    def submit(self, function: Callable[..., None], *args: Any, size_bytes: int = 0) -> None:
        with self._lock:
            if not self._closed:
                self.queue.append((function, args, size_bytes))
                self._queued_bytes += size_bytes
                self._wake_threads(most=1)
                self._arm()
                return
        function(*args)  # callbacks of the calls that shutdown has failed

    def submit_lazily(self, function: Callable[[], None]) -> None:
        """Queues a task without waking a thread. It runs with the next tasks, or after a tick."""
        with self._lock:
            if not self._closed:
                self.queue.append((function, (), 0))
        self._arm()

    def is_idle(self) -> bool:
        with self._lock:
            return not (self.queue or self.running or self.num_blocked)

    def tick(self, now: float) -> bool:
        """Wakes more threads if the running ones are slow. Returns True if it must tick again."""
        (then, started_then), self._last_tick = self._last_tick, (now, self.started)
        if self._receiving and not self.queue:
            return False
        if self.started - started_then > (now - then) * _SHORT_TASKS_PER_S:
            return True
        with self._lock:
            self._wake_threads()
        return False

    def check_room_to_block(self) -> None:
        if self.num_blocked >= self._max_blocked:
            raise RuntimeError(
                f"{self.num_blocked} RPC handlers are already blocked on this worker, which is the limit. "
                "Raise max_blocked_handlers, or return a future with @rpc.functions.async_execution."
            )

    @contextmanager
    def blocked(self) -> Iterator[None]:
        with self._lock:
            self.check_room_to_block()
            self.running -= 1
            self.num_blocked += 1
        try:
            with self._lock:
                self._wake_threads()
            yield
        finally:
            # It goes on even if the pool is full: it may hold a lock that the others wait for.
            with self._lock:
                self.running += 1
                self.num_blocked -= 1

    def close(self) -> None:
        """Drops the tasks that have not started. Running ones are not waited for."""
        with self._lock:
            self._closed = True
            dropped, self.queue = self.queue, deque()
            while self._parked:
                self._parked.pop().release()
        dropped.clear()

    def _may_receive(self) -> bool:
        return (
            not self._receiving
            and len(self.queue) < MAX_QUEUED_TASKS
            and self._queued_bytes < MAX_QUEUED_BYTES
        )

    def _wake_threads(self, most: int | None = None) -> None:
        wanted = max(min(len(self.queue), self.size - self.running), 0) + self._may_receive() - self._waking
        for _ in range(0 if self._closed else min(wanted, most or wanted)):
            if self._parked:
                self._parked.pop().release()
            else:
                threading.Thread(target=self._work, name="elaunch-rpc-worker", daemon=True).start()
            self._waking += 1

    def _work(self) -> None:
        this_thread.pool = self
        lock, wakeup = self._lock, threading.Lock()
        wakeup.acquire()
        lock.acquire()
        self._waking -= 1
        while not self._closed:
            if self.queue and self.running < self.size:
                function, args, size_bytes = self.queue.popleft()
                self._queued_bytes -= size_bytes
                self.running += 1
                self.started += 1
                lock.release()
                try:
                    function(*args)
                except BaseException:
                    log.exception("an RPC task failed")
                del function, args  # an idle thread must not keep references alive
                lock.acquire()
                self.running -= 1
                self._arm()
            elif self._may_receive():
                self._receiving = True
                lock.release()
                tasks = self._receive_safely()
                lock.acquire()
                if tasks is None:
                    break
                self._receiving = False
                self.queue += tasks
                self._queued_bytes += sum([task[2] for task in tasks])
                del tasks
                self._arm()
            elif len(self._parked) < self.size:
                self._parked.append(wakeup)
                lock.release()
                wakeup.acquire()
                lock.acquire()
                self._waking -= 1
            else:
                break
        lock.release()

    def _receive_safely(self) -> list[Task] | None:
        try:
            return self._receive()
        except Exception:
            log.exception("receiving an RPC message failed")
            return []
