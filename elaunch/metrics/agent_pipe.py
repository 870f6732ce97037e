"""Carries a worker's values to its agent, as frames in a named pipe. The agent makes it only if it has a handler.

A worker waits while the pipe is full, for as long as the agent holds a shared lock on it.
"""

import fcntl
import os
import select
import time
from collections.abc import Iterator
from functools import cache

from elaunch.metrics.records import WorkerMetricData, one_line

PIPE_NAME = "metrics"  # in the agent's private folder, two levels above each worker's
MAX_FRAME_BYTES = 1024  # below PIPE_BUF, so that a frame is written whole or not at all
_RECHECK_MS = 1000

_Value = tuple[float, str, str, int | float, int, int]  # time, group, name, value, rank, number dropped


class AgentPipe:
    def __init__(self, worker_folder: str, rank: int) -> None:
        path = os.path.join(os.path.dirname(os.path.dirname(worker_folder)), PIPE_NAME)
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # being a reader too rules out SIGPIPE
        from elaunch.codec import frame  # Only a job with a handler pays for this import.

        self._frame, self._rank, self._dropped = frame, rank, 0

    def send(self, group: str, name: str, value: float) -> None:
        try:
            number = value if type(value) is int and abs(value) < 2**63 else float(value)
            names = one_line(str(group)), one_line(str(name))
            frame = self._frame((time.time(), *names, number, self._rank, self._dropped))
        except Exception:  # A value that is no number is not worth a worker.
            frame = b""
        is_sent = 0 < len(frame) <= MAX_FRAME_BYTES and self._write(frame)
        self._dropped = 0 if is_sent else self._dropped + 1

    def _write(self, frame: bytes) -> bool:
        while True:
            try:
                return bool(os.write(self.fd, frame))
            except BlockingIOError:
                if not self._has_reader():
                    return False
                writable = select.poll()
                writable.register(self.fd, select.POLLOUT)
                writable.poll(_RECHECK_MS)
            except OSError:  # The script has closed the descriptor.
                return False

    def _has_reader(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


def take_values(unread: bytearray) -> Iterator[tuple[WorkerMetricData, int]]:
    """Removes each whole value from `unread`, and yields it with the number that its worker dropped just before it.

    Its names are safe for any handler to print.
    """
    from elaunch.codec import Malformed, take_frames

    try:
        for at, group, name, value, rank, dropped in take_frames(unread, _Value, MAX_FRAME_BYTES):
            yield WorkerMetricData.of(rank, at, one_line(group), one_line(name), value), dropped
    except Malformed:
        # Something else wrote to the pipe. Once that is empty, the next read begins with a frame.
        unread.clear()


@cache
def to_agent() -> AgentPipe | None:
    """Returns the pipe to the agent, if any. It looks at first use, since a warm worker gets its variables late."""
    try:
        return AgentPipe(os.environ["ELAUNCH_WORKER_DIR"], int(os.environ["RANK"]))
    except (KeyError, ValueError, OSError):
        return None


os.register_at_fork(after_in_child=to_agent.cache_clear)  # The child of a warm template becomes a worker.
