"""Keeps on disk the output that a stalled destination has no room for, so that the workers run on and lose nothing."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from elaunch.agent.output.writer import STALL_S, Writer

MAX_BYTES = 2**30
_BUFFER_BYTES = 32 * 2**20
_CHUNK_BYTES = 64 * 1024


class Overflow:
    """A private folder under TMPDIR, made at first use. Only its own thread writes there, since it may hang too."""

    def __init__(self) -> None:
        base = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
        self.path = os.path.join(base, f"elaunch_output_{os.urandom(6).hex()}")
        self.writer = Writer("elaunch overflow", _BUFFER_BYTES)
        self._numbers = itertools.count()
        self._sizes: dict[str, int] = {}  # These are the files that are there, by name.
        self._has_rescued_all = True

    def close(self, timeout_s: float) -> bool:
        """Waits for what is queued, and returns whether all that was to be rescued is on disk."""
        return self.writer.drain(max(timeout_s, STALL_S)) and self._has_rescued_all

    def new_name(self) -> str:
        return f".waiting-{next(self._numbers)}"

    def rescue(self, name: str, data: bytes) -> bool:
        """Appends what is left at the end of the job, for which the folder may pass its limits. It leaves no hole."""
        self._has_rescued_all = self._has_rescued_all and self.append(name, data, is_limited=False)
        self.writer.note_progress()
        return self._has_rescued_all

    def append(self, name: str, data: bytes, is_limited: bool = True) -> bool:
        """Appends to the file, and returns whether all was written. Call this on the writer's thread."""
        used_bytes = sum(self._sizes.values())
        try:
            if not self._sizes:
                os.mkdir(self.path, 0o700)
            self._sizes.setdefault(name, 0)
            # The job needs TMPDIR too, so this takes no more than it leaves.
            disk = os.statvfs(self.path)
            if is_limited and used_bytes + len(data) > min(MAX_BYTES, disk.f_bavail * disk.f_frsize):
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

    def read(self, name: str, size_bytes: int) -> Iterator[bytes]:
        """Yields as much of the file's start as can be read, in pieces that end with a line where they can."""
        if not size_bytes:  # The folder may hang.
            return
        with contextlib.suppress(OSError), open(os.path.join(self.path, name), "rb") as file:
            while data := (file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES))[:size_bytes]:
                size_bytes -= len(data)
                yield data

    def remove(self, name: str) -> None:
        """Removes the file, and the folder with its last file. Call this on the writer's thread."""
        if self._sizes.pop(name, None) is not None:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.path, name))
            if not self._sizes:
                with contextlib.suppress(OSError):
                    os.rmdir(self.path)


class _Stretch:
    """The bytes that one stream got during one stall: first those in a file of the overflow folder, then the rest."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.stored_bytes = 0
        self.unstored: deque[bytes] = deque()
        self.is_open = True  # More may be added.
        self.may_store = True


class Backlog:
    """Takes one stream's bytes to its destination in order, by way of the overflow folder while that is stalled.

    Bytes leave memory only once they are on disk. Those that the folder does not take make the writer ask for a pause.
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
                self._writer.submit(partial(self._write, data), len(data), partial(self._rescue, data))
                return
            if not (self._stretch and self._stretch.is_open):
                self._stretch = new = _Stretch(self._overflow.new_name())
                self._writer.submit(partial(self._replay, new), 0, partial(self._rescue_stretch, new))
            self._stretch.unstored.append(data)
            self._writer.note_unstored(len(data))
            self._overflow.writer.submit(partial(self._store, self._stretch))

    def set_aside(self, data: bytes) -> None:
        """Leaves bytes that the destination has refused in the overflow folder, for the user."""
        if data:
            self._overflow.writer.submit(partial(self._overflow.append, self._name, data), len(data))

    def _rescue(self, data: bytes) -> None:
        self._overflow.writer.submit(partial(self._overflow.rescue, self._name, data), len(data))

    def _store(self, stretch: _Stretch) -> None:
        with self._lock:
            if not stretch.may_store:
                return
            data = stretch.unstored[0]
        is_stored = self._overflow.append(stretch.name, data)
        with self._lock:
            stretch.may_store &= is_stored
            if stretch.may_store:
                stretch.stored_bytes += len(stretch.unstored.popleft())
                self._writer.note_unstored(-len(data))

    def _close(self, stretch: _Stretch) -> None:
        with self._lock:
            stretch.is_open = stretch.may_store = False

    def _replay(self, stretch: _Stretch) -> None:
        self._close(stretch)
        left_bytes = stretch.stored_bytes
        for data in self._overflow.read(stretch.name, left_bytes):
            self._write(data)
            self._writer.note_progress()
            left_bytes -= len(data)
        self._overflow.writer.submit(partial(self._overflow.remove, stretch.name))
        if left_bytes:
            self._on_loss(left_bytes)
        for data in stretch.unstored:
            self._write(data)
            self._writer.note_progress()
        self._writer.note_unstored(-sum(map(len, stretch.unstored)))

    def _rescue_stretch(self, stretch: _Stretch) -> None:
        self._close(stretch)
        self._overflow.writer.submit(partial(self._move, stretch))
        for data in stretch.unstored:
            self._rescue(data)

    def _move(self, stretch: _Stretch) -> None:
        for data in self._overflow.read(stretch.name, stretch.stored_bytes):
            if not self._overflow.rescue(self._name, data):
                return
        stretch.stored_bytes = 0
        self._overflow.remove(stretch.name)
