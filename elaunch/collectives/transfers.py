"""What the two ends of peer buffers share: a lock, deadlines, and futures that settle outside the lock."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from elaunch.arrays import as_bytes
from elaunch.collectives.arrays import HostArray
from elaunch.collectives.errors import GroupError
from elaunch.collectives.records import Problem
from elaunch.collectives.service_thread import ServiceThread
from elaunch.locks import Lock

MAX_PENDING = 65536
_SWEEP_PAUSE_S = 0.01  # so that many deadlines cost a few passes, not one each


class Transfer:
    def __init__(self, key: str, array: HostArray, timeout_s: float) -> None:
        self.key = key
        self.array = array
        self.memory = as_bytes(array.flat)
        self.moved_bytes = 0
        self.timeout_s = timeout_s
        self.deadline = time.monotonic() + timeout_s
        self.future: Future[Any] = Future()
        self.future.set_running_or_notify_cancel()  # only the group can end a transfer


class Transfers(ABC):
    def __init__(self, service_thread: ServiceThread) -> None:
        self._service_thread = service_thread
        self._lock = Lock()
        self._settled: list[tuple[Future[Any], Any]] = []
        self._sweep_at = math.inf
        self._abort: tuple[Problem, BaseException | None] | None = None

    def abort(self, problem: Problem, cause: BaseException | None) -> None:
        """Fails all transfers, pending and future. No array is touched once this has returned."""
        with self._changing():
            if self._abort is None:
                self._abort = problem, cause
                self._cancel_all(problem)

    @abstractmethod
    def _cancel_all(self, problem: Problem) -> None: ...

    @abstractmethod
    def _sweep(self, now: float) -> float:
        """Ends what is overdue, and returns the next deadline."""

    @contextmanager
    def _changing(self) -> Iterator[None]:
        # A future's callbacks may start the next transfer, so they must run without the lock.
        with self._lock:
            yield
            settled, self._settled = self._settled, []
        for future, outcome in settled:
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def _admit(self, transfer: Transfer, pending: int, due: float) -> bool:
        if self._abort is not None:
            self._cancel(transfer)
            return False
        if pending >= MAX_PENDING:
            raise GroupError(
                f"{MAX_PENDING} transfers are pending, which is the limit. Wait for some to end."
            )
        if due < self._sweep_at:
            self._sweep_at = due
            self._service_thread.wake()
        return True

    def _cancel(self, transfer: Transfer) -> None:
        assert self._abort is not None
        error = self._abort[0].to_error(f"the transfer of {transfer.key!r} was cancelled")
        error.__cause__ = self._abort[1]
        self._settled.append((transfer.future, error))

    def work(self) -> float:
        if (now := time.monotonic()) >= self._sweep_at:
            with self._changing():
                self._sweep_at = max(self._sweep(now), now + _SWEEP_PAUSE_S)
        return self._sweep_at
