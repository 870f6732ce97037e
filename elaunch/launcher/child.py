"""The agent's process under `elastic_launch()`."""

import asyncio
import contextlib
import math
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from elaunch import linux
from elaunch.agent.local import LocalElasticAgent
from elaunch.agent.output import Console
from elaunch.agent.types import RunResult
from elaunch.launcher.config import make_agent
from elaunch.metrics import MetricHandler, dispatch
from elaunch.metrics.events import EventHandler
from elaunch.metrics.handler_queue import queue_for
from elaunch.rendezvous import rendezvous_handler_registry

_CALLER_DIED = signal.SIGRTMIN


class _Caller(MetricHandler, EventHandler):
    def __init__(self, fd: int) -> None:
        self.channel = Connection(fd)
        self._sending = threading.Lock()

    def emit(self, item: Any) -> None:
        self.send("item", item)

    def send(self, kind: str, item: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self.channel.send((kind, item))


class _ChildAgent(LocalElasticAgent):
    _owns_process = True
    caller: _Caller
    _interrupts_seen = _interrupts_taken = 0

    async def _run(self, console: Console) -> RunResult:
        loop = asyncio.get_running_loop()
        loop.add_reader(self.caller.channel.fileno(), self._read_caller)
        loop.add_signal_handler(_CALLER_DIED, self._abandon)
        return await super()._run(console)

    def _load_value(self, data: bytes) -> bytes:
        return data  # the caller unpickles it, with its own modules

    def _end_by_signal(self, signum: int) -> None:
        if signum == signal.SIGINT:
            self._interrupts_seen += 1
            self._interrupt(self._interrupts_seen)
        else:
            super()._end_by_signal(signum)

    def _interrupt(self, number: int) -> None:
        """Takes each Ctrl-C once, though a terminal sends it to both processes and the caller passes its own on."""
        if number > self._interrupts_taken:
            self._interrupts_taken = number
            super()._end_by_signal(signal.SIGINT)

    def _read_caller(self) -> None:
        try:
            self._interrupt(self.caller.channel.recv())
        except (EOFError, OSError):
            self._abandon()

    def _abandon(self) -> None:
        asyncio.get_running_loop().remove_reader(self.caller.channel.fileno())
        super()._end_by_signal(signal.SIGKILL)


def _portable(error: BaseException) -> BaseException:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError("the agent failed:\n" + "".join(traceback.format_exception(error)))
    return error


def main() -> None:
    linux.signal_at_parent_death(_CALLER_DIED)  # the caller's forks may keep the channel open after its death
    if os.getppid() != int(sys.argv[2]):  # it died while we were starting
        return
    caller = _Caller(int(sys.argv[1]))
    outcome: RunResult | BaseException
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, _CALLER_DIED])
        config, creator, entrypoint, args, relay = pickle.loads(caller.channel.recv_bytes())
        with contextlib.suppress(ValueError):  # it is built in
            rendezvous_handler_registry.register(config.rdzv_backend, creator)
        if relay:
            dispatch.subscribe(caller)
        if isinstance(entrypoint, list):
            from elaunch.launcher.roles.agent import make_roles_agent

            agent = make_roles_agent(_ChildAgent, config, entrypoint, "roles")
        else:
            agent = make_agent(_ChildAgent, config, entrypoint, args)
        agent.caller = caller
        outcome = agent.run()
    except (Exception, KeyboardInterrupt) as error:
        outcome = _portable(error)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    queue_for(caller).flush(math.inf)  # The caller stops reading at the outcome.
    caller.send("outcome", outcome)
