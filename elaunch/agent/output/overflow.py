"""Keeps on disk the output that a stalled destination has no room for, so that the workers run on and lose nothing."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial

from elaunch.agent.output.writer import STALL_S, Writer

MAX_BYTES = 2**30
_BUFFER_BYTES = 32 * 2**20
_CHUNK_BYTES = 64 * 1024
_FLUSH_TIMEOUT_S = 30.0


class Overflow:
    """A private folder under TMPDIR, made at first use. Only its own thread writes there, since it may hang too."""

    def __init__(self) -> None:
        base = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        self.path = os.path.join(base, f"elaunch_output_{os.urandom(6).hex()}")
        self.writer = Writer("elaunch overflow", _BUFFER_BYTES)
        self._numbers = itertools.count()
        self._sizes: dict[str, int] = {}  # These are the files that are there, by name.

    def close(self, timeout_s: float) -> None:
        self.writer.drain(max(timeout_s, STALL_S))

    def new_name(self) -> str:
        return f".waiting-{next(self._numbers)}"

    def append(self, name: str, data: bytes) -> bool:
        """Appends to the file, and returns whether all was written. Call this on the writer's thread."""
        used_bytes = sum(self._sizes.values())
        try:
            if not self._sizes:
                os.mkdir(self.path, 0o700)
            self._sizes.setdefault(name, 0)
            # The job needs TMPDIR too, so this takes no more than it leaves.
            disk = os.statvfs(self.path)
            if used_bytes + len(data) > min(MAX_BYTES, disk.f_bavail * disk.f_frsize):
                return False
            path = os.path.join(self.path, name)
            if os.sep in name:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as file:
                file.write(data)
        except OSError:
            return False
        self._sizes[name] += len(data)
        return True

    def read(self, name: str) -> Iterator[bytes]:
        """Yields as much of the file as can be read, in pieces that end with a line where they can."""
        with contextlib.suppress(OSError), open(os.path.join(self.path, name), "rb") as file:
            while data := file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES):
                yield data

    def move(self, name: str, target: str) -> None:
        """Adds one file to the end of another. Call this on the writer's thread."""
        if name not in self._sizes:
            return
        self._sizes[name] = 0  # It is about to go, so its copy may have its room.
        for data in self.read(name):
            if not self.append(target, data):
                return
            self.writer.note_progress()
        self.remove(name)

    def remove(self, name: str) -> None:
        """Removes the file, and the folder with its last file. Call this on the writer's thread."""
        if self._sizes.pop(name, None) is not None:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.path, name))
            if not self._sizes:
                with contextlib.suppress(OSError):
                    os.rmdir(self.path)


class _Stretch:
    """The bytes that one stream got during one stall, in a file of the overflow folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.size_bytes = 0
        self.is_open = True  # More may be added.
        # After a loss nothing more is stored, so that the file has no hole. Each thread has its own flag.
        self.was_dropped = self.write_failed = False


class Backlog:
    """Takes one stream's bytes to its destination in order, by way of the overflow folder while that is stalled.

    `write` and `on_loss` run on the destination's thread. `name` is where the folder keeps what is never written.
    """

    def __init__(
        self,
        writer: Writer,
        overflow: Overflow,
        name: str,
        write: Callable[[bytes], None],
        on_loss: Callable[[int], None],
    ) -> None:
        self._writer, self._overflow, self._name = writer, overflow, name
        self._write, self._on_loss = write, on_loss
        self._lock = threading.Lock()
        self._stretch: _Stretch | None = None

    def send(self, data: bytes, *, in_memory: bool = False) -> None:
        with self._lock:
            if in_memory or not self._writer.overflowing:
                self._stretch = None
                self._writer.submit(partial(self._write, data), len(data), partial(self.set_aside, data))
                return
            if not (self._stretch and self._stretch.is_open):
                self._stretch = new = _Stretch(self._overflow.new_name())
                self._writer.submit(partial(self._replay, new), 0, partial(self._set_stretch_aside, new))
            stretch = self._stretch
            stretch.size_bytes += len(data)
            stretch.was_dropped |= self._overflow.writer.is_full
            if not stretch.was_dropped:
                self._overflow.writer.submit(partial(self._store, stretch, data), len(data))

    def set_aside(self, data: bytes) -> None:
        """Leaves bytes that the destination will not get in the overflow folder, for the user."""
        if data:
            self._overflow.writer.submit(partial(self._overflow.append, self._name, data), len(data))

    def _store(self, stretch: _Stretch, data: bytes) -> None:
        stretch.write_failed = stretch.write_failed or not self._overflow.append(stretch.name, data)

    def _replay(self, stretch: _Stretch) -> None:
        with self._lock:
            stretch.is_open = False
        stored, left_bytes = threading.Event(), stretch.size_bytes
        self._overflow.writer.submit(stored.set)
        if stored.wait(_FLUSH_TIMEOUT_S):
            for data in self._overflow.read(stretch.name):
                self._write(data)
                self._writer.note_progress()
                left_bytes -= len(data)
        self._overflow.writer.submit(partial(self._overflow.remove, stretch.name))
        if left_bytes:
            self._on_loss(left_bytes)

    def _set_stretch_aside(self, stretch: _Stretch) -> None:
        self._overflow.writer.submit(partial(self._overflow.move, stretch.name, self._name))
