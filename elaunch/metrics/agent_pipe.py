"""Carries a worker's values to its agent, as lines in a named pipe. The agent makes it only if it has a handler."""

import os
import time
from contextlib import suppress

from elaunch.metrics.records import WorkerMetricData, one_line

PIPE_NAME = "metrics"  # in the agent's private folder, two levels above each worker's
MAX_LINE_BYTES = 1024  # below PIPE_BUF, so that a line is written whole or not at all


class AgentPipe:
    def __init__(self, worker_folder: str, rank: int) -> None:
        import json

        self._encode, self._rank, self._dropped = json.JSONEncoder().encode, rank, 0
        path = os.path.join(os.path.dirname(os.path.dirname(worker_folder)), PIPE_NAME)
        self.fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # being a reader too rules out SIGPIPE

    def send(self, group: str, name: str, value: float) -> None:
        try:
            number = value if type(value) is int and abs(value) < 2**63 else float(value)
            fields = [time.time(), str(group), str(name), number, self._rank, self._dropped]
            line = f"{self._encode(fields)}\n".encode()
            if len(line) <= MAX_LINE_BYTES:
                os.write(self.fd, line)
                self._dropped = 0
                return
        except Exception:  # A full pipe, or a value that is no number. Neither is worth a worker.
            pass
        self._dropped += 1


def decode(line: bytes) -> tuple[WorkerMetricData, int] | None:
    """The value, and how many its worker dropped just before it. Its names are safe for any handler to print."""
    import json

    with suppress(ValueError, RecursionError):
        match json.loads(line):
            case [float(at), str(group), str(name), int() | float() as value, int(rank), int(dropped)]:
                return WorkerMetricData.of(rank, at, one_line(group), one_line(name), value), dropped
    return None


_pipe: AgentPipe | None = None
_looked = False


def to_agent() -> AgentPipe | None:
    """Looks at first use, because a warm worker gets its variables after its imports."""
    global _pipe, _looked
    if not _looked:
        with suppress(KeyError, ValueError, OSError):
            _pipe = AgentPipe(os.environ["ELAUNCH_WORKER_DIR"], int(os.environ["RANK"]))
        _looked = True
    return _pipe


def _after_fork() -> None:
    """The child of a warm template becomes a worker, so it looks again."""
    global _pipe, _looked
    _pipe, _looked = None, False


os.register_at_fork(after_in_child=_after_fork)
