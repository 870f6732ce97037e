"""The thread behind each destination that may block: a console stream, or the log folder."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

# A destination that takes nothing for this long holds the workers back only once the overflow folder is full.
STALL_S = 3.0
PAUSE_BYTES = 512 * 1024
_TASK_OVERHEAD_BYTES = 256
_RECHECK_S = 0.1
_LINGER_S = 5.0


class Writer:
    """Runs blocking tasks in order, and tells those who feed it when to pause and when it has no more room."""

    def __init__(self, name: str, limit_bytes: int) -> None:
        self._name = name
        self._limit_bytes = limit_bytes
        self._changed = threading.Condition()
        self._tasks: deque[tuple[Callable[[], object], int, Callable[[], None] | None]] = deque()
        self._queued_bytes = self._unstored_bytes = 0
        self._progress_at = 0.0
        self._running = False
        self._held = False
        self._waiting_for_room: dict[Callable[[], None], None] = {}  # oldest first

    def submit(
        self, task: Callable[[], object], size_bytes: int = 0, rescue: Callable[[], None] | None = None
    ) -> None:
        """Queues a task, which must not raise. `rescue` saves its data if the task is given up."""
        size_bytes += _TASK_OVERHEAD_BYTES
        with self._changed:
            if not self._tasks:
                self.note_progress()
                self._changed.notify_all()
            self._tasks.append((task, size_bytes, rescue))
            self._queued_bytes += size_bytes
            self._start_thread()

    @contextlib.contextmanager
    def thread_held(self) -> Iterator[None]:
        """Keeps the thread through silences, since the workers may leave no room to start another."""
        with self._changed:
            self._held = True
            self._start_thread()
        try:
            yield
        finally:
            with self._changed:
                self._held = False
                self._changed.notify_all()

    def note_unstored(self, change_bytes: int) -> None:
        """Counts bytes that wait in memory because the overflow folder has not taken them."""
        with self._changed:
            self._unstored_bytes += change_bytes

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def patience_s(self) -> float:
        """Returns the time left until the destination counts as stalled, unless it makes progress."""
        return STALL_S - (time.monotonic() - self._progress_at if self._tasks else 0.0)

    @property
    def stalled(self) -> bool:
        return self.patience_s() <= 0

    @property
    def is_full(self) -> bool:
        return self._queued_bytes > self._limit_bytes

    @property
    def overflowing(self) -> bool:
        return self.is_full and self.stalled

    def give_up(self) -> bool:
        """Rescues what is queued, and returns whether any of it had data. The stuck task may yet finish."""
        with self._changed:
            rescues = [rescue for _, _, rescue in self._tasks if rescue]
            self._tasks = deque((task, size_bytes, None) for task, size_bytes, _ in self._tasks)
        for rescue in rescues:
            rescue()
        return bool(rescues)

    def pause_s(self, on_room: Callable[[], None]) -> float:
        """Returns for how long the caller must stop feeding, unless `on_room` is called sooner, or 0."""
        with self._changed:
            if self._unstored_bytes > self._limit_bytes:
                return _RECHECK_S
            if self._queued_bytes <= PAUSE_BYTES or (patience_s := self.patience_s()) <= 0:
                return 0
            self._waiting_for_room[on_room] = None
            return patience_s

    def drain(self, stall_s: float) -> bool:
        """Waits for the queue to empty. Returns False once it has made no progress for `stall_s`."""
        with self._changed:
            while self._tasks:
                self._start_thread()
                if not self._running:  # the last message may be the one that says why no thread starts
                    task, size_bytes, _ = self._tasks.popleft()
                    self._queued_bytes -= size_bytes
                    task()
                    continue
                left_s = self._progress_at + stall_s - time.monotonic()
                if left_s <= 0:
                    return False
                self._changed.wait(min(left_s, threading.TIMEOUT_MAX))
        return True

    def _start_thread(self) -> None:
        if not self._running:
            with contextlib.suppress(RuntimeError):  # `ulimit -u` is used up. The next task tries again.
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._running = True

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._tasks or not self._held)
                if not self._changed.wait_for(lambda: self._tasks, _LINGER_S):
                    self._running = False
                    return
                task, size_bytes, _ = self._tasks[0]
            task()
            with self._changed:
                self.note_progress()
                self._tasks.popleft()
                self._queued_bytes -= size_bytes
                if self._queued_bytes <= PAUSE_BYTES // 2:
                    for on_room in self._waiting_for_room:
                        on_room()
                    self._waiting_for_room.clear()
                if not self._tasks:
                    self._changed.notify_all()
