"""Carries out the commands of the folder's rules, with a deadline for storage that hangs."""

import errno
import os
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from elaunch.checkpoint.layout import Process
from elaunch.checkpoint.records import CheckpointError, Damaged, NoRoom, Unavailable
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules.folder import CallStorage, IsRunning, Place
from elaunch.checkpoint.rules.tasks import Tasks
from elaunch.checkpoint.storage import Chunks, EntryKind, LocalFolder, Storage, on_thread
from elaunch.timing import AwakeClock

T = TypeVar("T")

_MAX_HUNG_CALLS = 4  # to one folder
_TICKS = 20  # of the clock that times a stall

_hung: dict[bytes, list["Future[Any]"]] = {}


def run_rules(work: Callable[[Tasks], Awaitable[T]]) -> T:
    """Run rules to their end in this thread, for a script that waits for them."""
    tasks = Tasks(time.monotonic())
    outcome = tasks.attempt(work(tasks))
    while (orders := tasks.advance(time.monotonic())) or not outcome.done:
        for order in orders:
            assert isinstance(order.command, CallStorage | IsRunning)
            try:
                order.finish(carry_out(order.command))
            except CheckpointError as error:
                order.finish(error)
        if not orders:
            time.sleep(max(0, tasks.wake_at - time.monotonic()))
    return outcome.result()


def carry_out(command: CallStorage | IsRunning) -> Any:
    """Return the command's result, or raise `CheckpointError`. It blocks, but not for ever."""
    if isinstance(command, IsRunning):
        return _is_running(command.process)
    return with_deadline(command.place, command.stall_s, lambda storage: call_repository(storage, command))


def open_storage(place: Place) -> Storage:
    if not place.is_bucket:
        return LocalFolder(os.fsdecode(place.path), place.private)
    from elaunch.checkpoint.bucket import Bucket

    return Bucket(str(place))


def with_deadline(place: Place, stall_s: float, work: Callable[[Storage], T]) -> T:
    """Do the work on a thread, and raise `Unavailable` once it has made no progress for that long."""
    hung = _hung[place.path] = [call for call in _hung.get(place.path, ()) if not call.done()]
    if len(hung) >= _MAX_HUNG_CALLS:
        raise Unavailable(f"{place} still does not answer")
    storage = _Watched(open_storage(place), clock := AwakeClock(stall_s / _TICKS))
    result = on_thread(lambda: work(storage))
    try:
        while not wait([result], clock.step_s).done:
            if clock.tick() >= stall_s:
                _hung[place.path].append(result)
                raise Unavailable(f"{place} gave no answer in {stall_s:g} s")
    finally:
        storage.abandoned = True
    return result.result()


def call_repository(storage: Storage, command: CallStorage) -> Any:
    """Call the method, and turn each error of the storage into `Unavailable`, which is never taken for damage."""
    try:
        return command.method(Repository(storage), *command.arguments)
    except OSError as error:
        name = command.method.__name__
        action = "write to" if name.startswith(("write", "put")) else "read"
        action = "delete in" if name.startswith(("remove", "delete")) else action
        cause = error.strerror or str(error)
        if isinstance(error, FileNotFoundError) and action == "read" and error.filename:
            cause = f"{'/'.join(os.fsdecode(error.filename).split('/')[-2:])} is missing"
        kind = NoRoom if error.errno in (errno.ENOSPC, errno.EDQUOT) else Unavailable
        raise kind(f"cannot {action} {command.place} ({cause})") from None
    except (Damaged, Unavailable):
        raise
    except CheckpointError as error:
        raise CheckpointError(f"in {command.place}: {error}") from None


def this_process(pid: int | None = None) -> Process:
    """Name a process of this machine: by default, the calling one."""
    pid = pid or os.getpid()
    with open("/proc/sys/kernel/random/boot_id") as boot, open(f"/proc/{pid}/stat", "rb") as stat:
        state, *fields = stat.read().rpartition(b")")[2].split()
        machine = f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return Process(machine, pid, -1 if state == b"Z" else int(fields[18]))


def _is_running(process: Process) -> bool | None:
    try:
        if process.machine != this_process().machine:
            return None
        os.kill(process.pid, 0)
        return this_process(process.pid) == process
    except ProcessLookupError:
        return False
    except (OSError, OverflowError):
        return None


class _Watched:
    """Storage that notes its progress, and does nothing more once its caller has given up on it."""

    def __init__(self, storage: Storage, silence: AwakeClock) -> None:
        self._storage, self._silence, self.abandoned = storage, silence, False
        self.concurrency = storage.concurrency

    @property
    def has_exclusive_put(self) -> bool:
        return self._storage.has_exclusive_put

    def put(
        self, key: str, chunks: Chunks, *, size: int = 0, exclusive: bool = False, executable: bool = False
    ) -> None:
        def copied() -> Iterator[bytes]:
            for chunk in chunks:
                # The memory may be used again while this write hangs, so the write gets a copy of its own.
                copy = bytes(chunk)
                self._go_on()
                yield copy

        self._go_on()
        self._storage.put(key, copied(), size=size, exclusive=exclusive, executable=executable)

    def get(self, key: str, offset: int, size: int) -> bytes | memoryview:
        self._go_on()
        data = self._storage.get(key, offset, size)
        self._go_on()
        return data

    def list(self, prefix: str) -> dict[str, EntryKind]:
        self._go_on()
        return self._storage.list(prefix)

    def delete(self, key: str, *, size: int = 0) -> None:
        self._go_on()
        self._storage.delete(key, size=size)

    def _go_on(self) -> None:
        if self.abandoned:
            raise Unavailable("the call was given up")
        self._silence.reset()
