"""Hands the values that workers publish to the agent's handlers."""

import asyncio
import fcntl
import os
from contextlib import suppress

from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode, Service
from elaunch.metrics import agent_pipe, dispatch
from elaunch.rendezvous.protocol.messages import Finished

MAX_VALUES_PER_S = 10_000
PIPE_BYTES = 2**19
_READ_BYTES = 2**13
_RECHECK_S = 0.05


class WorkerMetrics(Service):
    title = "collecting the workers' metrics"

    def __init__(self, node: LocalNode, scope: Scope) -> None:
        super().__init__(node, scope)
        self._loop = asyncio.get_running_loop()
        self._fd: int | None = None
        self._unread = bytearray()
        self._pause: asyncio.TimerHandle | None = None
        self._warned = self._told_of_lag = False

    async def open(self) -> None:
        self.node.host.scratch.keep(agent_pipe.PIPE_NAME, self._open_pipe)

    async def close(self, finished: Finished | None) -> None:
        self._close_pipe()

    def _open_pipe(self, path: str) -> None:
        """Makes and opens the pipe. It runs on a thread."""
        try:
            with suppress(FileExistsError):  # from this agent's previous session
                os.mkfifo(path, 0o600)
            fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # as a writer too, so that it never ends
        except OSError as error:
            self.node.say(f"the workers' own metrics cannot be collected ({error}): check TMPDIR")
            return
        with suppress(OSError):  # the user's quota of pipe memory may be spent
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        with suppress(OSError):  # Without the lock, the workers drop what does not fit, and say how much.
            fcntl.flock(fd, fcntl.LOCK_SH)
        self._loop.call_soon_threadsafe(self._read_from, fd)

    def _read_from(self, fd: int) -> None:
        self._close_pipe()
        if self.scope.closed:
            os.close(fd)
        else:
            self._fd = fd
            self._loop.add_reader(fd, self._take_some, fd)

    def _close_pipe(self) -> None:
        if self._fd is None:
            return
        self._loop.remove_reader(self._fd)
        if self._pause:
            self._pause.cancel()
        self._deliver(self._fd, PIPE_BYTES)
        os.close(self._fd)
        self._fd = None

    def _take_some(self, fd: int) -> None:
        """Pauses after each read and while a handler lags, so that a flood slows the workers and not the agent."""
        if dispatch.metrics_lag():
            pause_s = _RECHECK_S
            if not self._told_of_lag:
                self._told_of_lag = True
                self.node.say(
                    "a metric handler cannot keep up, so workers that go on publishing will wait for it"
                )
        else:
            pause_s = self._deliver(fd, _READ_BYTES) / MAX_VALUES_PER_S
        self._loop.remove_reader(fd)
        self._pause = self._loop.call_later(pause_s, self._loop.add_reader, fd, self._take_some, fd)

    def _deliver(self, fd: int, size_bytes: int) -> int:
        with suppress(BlockingIOError):
            self._unread += os.read(fd, size_bytes)
        values = list(agent_pipe.take_values(self._unread))
        for data, dropped in values:
            data._role = self.node.facts.settings.role if self.node.unit else None
            dispatch.deliver(data)
            if dropped and not self._warned:
                self._warned = True
                self.node.say(
                    f"some metrics of rank {data.rank} were dropped: publish numbers with short names; the job goes on"
                )
        return len(values)
