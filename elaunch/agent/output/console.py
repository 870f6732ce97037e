"""The agent's stdout and stderr, shared by its own messages and every worker's output."""

import math
import os
import select
import threading
import time
from collections.abc import Callable

from elaunch.agent.output.overflow import Backlog, Overflow
from elaunch.agent.output.writer import Writer

BUFFER_BYTES = 4 * 1024 * 1024
# It is set for an agent whose console nobody reads once the job has ended, as under --hosts.
CONSOLE_ENDS_VARIABLE = "ELAUNCH_CONSOLE_ENDS"
_ALONE_S = 1.0


class Console:
    """Writes from threads, so no caller ever blocks, and the descriptors keep their blocking mode."""

    def __init__(self, stdout_fd: int = 1, stderr_fd: int = 2) -> None:
        # One destination has one cursor and one order. Two must not hold each other up.
        if _identity(stdout_fd) == _identity(stderr_fd):
            self.stdout = self.stderr = Destination("the console", stderr_fd, self.say)
        else:
            self.stdout = Destination("stdout", stdout_fd, self.say)
            self.stderr = Destination("stderr", stderr_fd, self.say)

    def say(self, text: str) -> None:
        """Prints one of the agent's messages, from any thread. It is never dropped to make room."""
        message = "elaunch: " + text.removesuffix("\n") + "\n"
        self.stderr.announce(message.encode(errors="backslashreplace"))

    def close(self, timeout_s: float) -> None:
        """Flushes while the reader makes progress. After a stall of `timeout_s`, the rest goes to disk if it can."""
        for destination in dict.fromkeys((self.stdout, self.stderr)):
            destination.close(timeout_s)


class Destination:
    """Writes to stdout, stderr or both. It knows whose line is unfinished, so that no other source continues it."""

    def __init__(self, name: str, fd: int, say: Callable[[str], None]) -> None:
        self.writer = Writer(f"elaunch {name}", BUFFER_BYTES)
        # The number of a closed descriptor will soon belong to some other file.
        self.fd = fd if _identity(fd) else -1
        self.is_terminal = os.isatty(fd)
        self._name = name
        self._say = say
        self._lock = threading.RLock()
        self._source: object = None
        self._source_since = 0.0
        self._last_byte = b"\n"
        self._in_progress_bar = False
        self._has_told_of_stall = self._has_output = self._failed = False
        self._overflow = Overflow()
        self._file_name = name.removeprefix("the ") + ".log"
        self._backlog = Backlog(self.writer, self._overflow, self._file_name, self._write, self._report_loss)

    def is_mid_line(self, source: object) -> bool:
        return self._source is source and self._last_byte != b"\n"

    def is_alone(self, source: object) -> bool:
        """Returns whether nobody else has written of late."""
        return self._source is source and time.monotonic() - self._source_since > _ALONE_S

    def announce(self, line: bytes) -> None:
        with self._lock:
            self._send(None, line if self._last_byte == b"\n" else b"\n" + line)

    def show(self, source: object, data: bytes, prefix: bytes, continues_line: bool) -> None:
        """Queues a worker's output. With `continues_line`, the source's previous output ended mid-line."""
        with self._lock:
            if self.writer.overflowing:
                self._report_stall()
            else:
                self._has_told_of_stall = False
            self._has_output = True
            if self.is_mid_line(source):
                self._send(source, _prefixed(data, prefix, self._last_byte))
                return
            if continues_line:
                # Whoever interrupted the line has ended it already.
                data = data[2:] if data.startswith(b"\r\n") else data.removeprefix(b"\n")
            if data:
                self._send(source, self._line_break(data) + _prefixed(data, prefix, b"\n"))

    def close(self, timeout_s: float) -> None:
        if self.writer.drain(timeout_s) or not self._has_output or not self.writer.give_up():
            self._overflow.close(timeout_s)
        elif self._overflow.close(timeout_s):
            path = os.path.join(self._overflow.path, self._file_name)
            self._say(f"nothing is reading {self._name}, so the rest of its output goes to {path}")
        else:
            self._say(
                f"waiting for a reader of {self._name}, since {self._overflow.path} cannot take its output"
            )
            self.writer.drain(math.inf)

    def _report_stall(self) -> None:
        if not self._has_told_of_stall:
            self._has_told_of_stall = True
            self._say(
                f"nothing is reading {self._name}, so worker output waits in {self._overflow.path}. "
                "Once that is full, the workers wait too."
            )

    def _report_loss(self, size_bytes: int) -> None:
        self._say(
            f"{size_bytes} bytes for {self._name} are lost, since they have gone from {self._overflow.path}; "
            "--log-dir keeps all output"
        )

    def _line_break(self, data: bytes) -> bytes:
        if self._last_byte == b"\n":
            return b""
        if self.is_terminal and self._in_progress_bar and data.startswith(b"\r"):
            return b"\r\x1b[K"  # The ranks' bars take turns on one row, and do not scroll the screen.
        return b"\n"

    def _send(self, source: object, data: bytes) -> None:
        if source is not self._source:
            self._source, self._source_since = source, time.monotonic()
        _, newline, last_line = data.rpartition(b"\n")
        self._in_progress_bar = b"\r" in last_line or (self._in_progress_bar and not newline)
        self._last_byte = data[-1:]
        self._backlog.send(data, in_memory=source is None)

    def _write(self, data: bytes) -> None:
        start = 0
        while start < len(data):
            # Small writes reveal a slow reader's progress. They are also atomic in a pipe, so ending
            # them at a newline keeps lines whole where several agents share one.
            end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or start + select.PIPE_BUF
            try:
                start += os.write(self.fd, data[start:end])
                self.writer.note_progress()
            except BlockingIOError:
                writable = select.poll()
                writable.register(self.fd, select.POLLOUT)
                writable.poll()
            except OSError as error:
                if not self._failed:
                    self._failed = True
                    self._say(
                        f"cannot write to {self._name} ({error.strerror}), so worker output to it is "
                        "dropped; the job goes on"
                    )
                return


def _identity(fd: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _prefixed(data: bytes, prefix: bytes, previous_byte: bytes) -> bytes:
    """Puts the prefix before each line, and before each redrawing of a line after a carriage return."""
    if not prefix:
        return data
    pieces = data.splitlines(keepends=True)
    starts_row = previous_byte == b"\n" or (previous_byte == b"\r" and pieces[0] != b"\n")
    head = b"" if starts_row else pieces.pop(0)
    return head + b"".join([piece if piece == b"\r" else prefix + piece for piece in pieces])
