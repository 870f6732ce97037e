"""Reads one of a worker's two streams, and feeds it to wherever it goes."""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from elaunch.agent.output.scheduler import ReadScheduler
from elaunch.agent.output.writer import Writer
from elaunch.threads import on_this_loop

TAIL_BYTES = 16 * 1024
_READ_BYTES = 64 * 1024
# The most that an unprivileged process can make a pipe hold. More than this is a live writer's new output.
_PIPE_MAX_BYTES = 1024 * 1024
_RESIZE_INTERVAL_S = 0.5


class Sink(Protocol):
    writer: Writer

    def feed(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class Stream:
    def __init__(self, scheduler: ReadScheduler, terminal_fd: int | None) -> None:
        """With a `terminal_fd`, the worker writes to a pseudo-terminal of that terminal's size."""
        self.sinks: list[Sink] = []
        self._taps: list[Callable[[bytes], None]] = []
        self._loop = asyncio.get_running_loop()
        self._scheduler, self._terminal_fd = scheduler, terminal_fd
        self._resized_at = 0.0
        self._fds: list[int] = []
        self._tail = bytearray()
        self._read_at: float | None = None
        self._pause: asyncio.TimerHandle | None = None
        self._on_room = on_this_loop(partial(scheduler.request, self._take_turn))

    def connect(self) -> int:
        """Returns a descriptor for the worker to write to. The caller closes it."""
        ours, theirs = self._open_terminal() or os.pipe()
        os.set_blocking(ours, False)
        self._fds.append(ours)
        if not self.is_paused():
            self._watch(ours)
        return theirs

    def tap(self, listener: Callable[[bytes], None]) -> None:
        """Gives the listener the last output, and then all that follows."""
        listener(bytes(self._tail))
        self._taps.append(listener)

    def is_paused(self) -> bool:
        return self._pause is not None

    def last_output_at(self) -> float | None:
        # A worker that we hold back must not look hung.
        return time.monotonic() if self.is_paused() else self._read_at

    def tail(self) -> str:
        """Returns the last output, with each progress bar reduced to its final state."""
        self.catch_up()
        lines = self._tail.decode(errors="replace").split("\n")
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)

    def close(self) -> None:
        self.catch_up()
        for fd in list(self._fds):
            self._disconnect(fd)
        self._resume()
        while self.sinks:
            sink = self.sinks.pop()
            self._use(sink, sink.close)

    def detach(self) -> list[int]:
        """Stops reading, and gives up the descriptors that some process can still write to."""
        self.catch_up()
        fds, self._fds = self._fds, []
        for fd in fds:
            self._loop.remove_reader(fd)
        return fds

    def catch_up(self) -> None:
        """Takes in what is still in the pipe."""
        for fd in list(self._fds):
            left_bytes = _PIPE_MAX_BYTES
            while left_bytes > 0 and (size := self._read(fd)):
                left_bytes -= max(size, 1024)  # A trickle of tiny writes must not keep us here either.

    def _watch(self, fd: int) -> None:
        self._loop.add_reader(fd, self._scheduler.request, self._take_turn)

    def _take_turn(self) -> None:
        """Reads once. If a sink has no room, the stream queues behind the others, so that no rank starves."""
        for sink in self.sinks:
            if pause_s := sink.writer.pause_s(self._on_room):
                self._pause_for(pause_s)
                return
        self._resume()
        for fd in list(self._fds):
            self._read(fd)

    def _use(self, sink: Sink, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self.sinks = [other for other in self.sinks if other is not sink]
            self._scheduler.report_broken_sink(error)

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # A pseudo-terminal reports its end as EIO.
            data = b""
        if not data:
            self._disconnect(fd)
            return 0
        self._read_at = time.monotonic()
        self._tail += data[-TAIL_BYTES:]
        del self._tail[:-TAIL_BYTES]
        for sink in list(self.sinks):
            self._use(sink, partial(sink.feed, data))
        for tap in self._taps:
            tap(data)
        if self._read_at - self._resized_at > _RESIZE_INTERVAL_S:
            self._copy_window_size(fd)
        return len(data)

    def _disconnect(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        self._fds.remove(fd)
        os.close(fd)

    def _pause_for(self, pause_s: float) -> None:
        if self._pause is None:
            for fd in self._fds:
                self._loop.remove_reader(fd)
        else:
            self._pause.cancel()
        self._pause = self._loop.call_later(pause_s, self._scheduler.request, self._take_turn)

    def _resume(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
            self._pause = None
            for fd in self._fds:
                self._watch(fd)

    def _open_terminal(self) -> tuple[int, int] | None:
        if self._terminal_fd is None:
            return None
        import tty

        try:
            ours, theirs = os.openpty()
        except OSError:  # Some containers have no /dev/pts.
            return None
        tty.setraw(theirs)  # Bytes pass unchanged: the real terminal does the translating.
        self._copy_window_size(ours)
        return ours, theirs

    def _copy_window_size(self, fd: int) -> None:
        self._resized_at = time.monotonic()
        if self._terminal_fd is not None:
            import termios

            with suppress(termios.error):  # The terminal has hung up.
                termios.tcsetwinsize(fd, termios.tcgetwinsize(self._terminal_fd))
