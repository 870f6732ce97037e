"""`elastic_launch()`. The agent runs in a child process, so the caller keeps its signals, threads and children."""

import codecs
import contextlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, Any, TextIO

import cloudpickle

from elaunch.agent.local import FLUSH_TIMEOUT_S
from elaunch.agent.output.console import CONSOLE_ENDS_VARIABLE
from elaunch.agent.processes.program import PickledCall
from elaunch.agent.types import (
    HEALTH_PORT_VARIABLE,
    ProcessFailure,
    RolesResult,
    RunResult,
    SignalException,
    WorkerState,
    describe_exit,
)
from elaunch.errors import ConfigError, NotStoredError
from elaunch.launcher.config import LaunchConfig
from elaunch.metrics import dispatch
from elaunch.rendezvous import RendezvousClosedError, RendezvousTimeoutError, rendezvous_handler_registry

if TYPE_CHECKING:
    from elaunch.launcher.roles.definition import Role, RolePlan

_LAG_RECHECK_S = 0.01
_CHILD = "import sys; sys.path[:] = sys.argv[3:]; from elaunch.launcher.child import main; main()"


class ChildFailedError(Exception):
    """The job failed. `failures` is by global rank: the root cause first, on whichever node, then this node's."""

    def __init__(self, name: str, failures: dict[int, ProcessFailure]) -> None:
        super().__init__(name, failures)
        self.name, self.failures = name, failures

    def get_first_failure(self) -> tuple[int, ProcessFailure]:
        """Returns the root cause and its rank."""
        return next(iter(self.failures.items()))

    def __str__(self) -> str:
        rank, failure = self.get_first_failure()
        message = failure.message
        if isinstance(message, dict):
            message = f"{message.get('message')}\n{message.get('extraInfo', {}).get('py_callstack', '')}"
        return f"{self.name} failed (rank {rank} {describe_exit(failure.exitcode)}): {message}".rstrip()


class elastic_launch:
    """`elastic_launch(config, entrypoint)(*args)` runs a function or a command, and gives this node's values by rank.

    With a dict of `Role`s as the entrypoint, it runs them as one job, and gives their values by role and rank.
    As in torch, `health_check_server` is already running. It stays in this process, and is stopped after the job.
    """

    def __init__(
        self,
        config: LaunchConfig,
        entrypoint: "Callable[..., Any] | str | Mapping[str, Role]",
        health_check_server: Any = None,
    ) -> None:
        self._config, self._entrypoint, self._health_check_server = config, entrypoint, health_check_server

    def __call__(self, *args: Any) -> dict[Any, Any]:
        config = replace(self._config)  # which checks fields that were set later
        entrypoint: PickledCall | str | list[RolePlan]
        if isinstance(self._entrypoint, Mapping):
            from elaunch.launcher.roles.definition import plans_of_roles

            entrypoint, words = plans_of_roles(self._entrypoint, config, args), args
        elif callable(self._entrypoint):  # `args` keeps shared tensors alive until the job ends.
            entrypoint, words = PickledCall.of(self._entrypoint, args), ()
        else:
            entrypoint, words = self._entrypoint, args
        environment = dict(os.environ)
        with contextlib.ExitStack() as stack:
            if self._health_check_server:
                stack.callback(self._health_check_server.stop)
                environment.pop(HEALTH_PORT_VARIABLE, None)  # the caller's server has that port
            result = _run_agent(config, entrypoint, [str(word) for word in words], environment)
        if isinstance(entrypoint, list):
            return _values_of_roles(result)
        name = entrypoint.name if isinstance(entrypoint, PickledCall) else str(entrypoint)
        if result.is_failed():
            raise ChildFailedError(name, result.failures)
        if result.state != WorkerState.SUCCEEDED:
            raise RendezvousClosedError(f"the job that ran {name} was stopped")
        return {rank: _load(name, rank, result.return_values) for rank in list(result.return_values)}


def _values_of_roles(result: RunResult) -> dict[str, dict[int, Any]]:
    assert isinstance(result, RolesResult)
    if result.is_failed() and result.role:
        raise ChildFailedError(f"role {result.role}", result.failures)
    if result.is_failed():  # No worker is to blame.
        kinds = {os.EX_IOERR: NotStoredError, os.EX_TEMPFAIL: RendezvousTimeoutError, 2: ConfigError}
        raise kinds.get(result.failures[-1].exitcode, RuntimeError)(result.why)
    if result.state != WorkerState.SUCCEEDED:
        raise RendezvousClosedError("the job of roles was stopped")
    return {
        role: {rank: _load(f"role {role}", rank, values) for rank in sorted(values)}
        for role, values in result.values.items()
    }


def _load(name: str, rank: int, values: dict[int, bytes | None]) -> Any:
    data = values.pop(rank)
    try:
        return None if data is None else pickle.loads(data)
    except Exception as error:
        failure = ProcessFailure(local_rank=-1, pid=0, exitcode=1)
        failure.message = f"rank {rank} returned a value that cannot be unpickled: {error!r}"
        raise ChildFailedError(name, {rank: failure}) from error


def _run_agent(
    config: LaunchConfig,
    entrypoint: "PickledCall | str | list[RolePlan]",
    args: list[str],
    environment: dict[str, str],
) -> RunResult:
    creator = rendezvous_handler_registry.creator_of(config.rdzv_backend)
    request = cloudpickle.dumps((config, creator, entrypoint, args, dispatch.has_handlers()))
    ours, theirs = Pipe()
    with ours, theirs:
        child = _start_child(theirs.fileno(), environment)
        theirs.close()
        try:
            outcome = _follow(child, ours, request)
        finally:
            _hang_up(ours)  # which tells an agent that is still there to kill its workers
            child.wait()
            dispatch.flush(FLUSH_TIMEOUT_S)
    if isinstance(outcome, BaseException):
        raise outcome
    if outcome is None:
        what = f"the agent {describe_exit(child.returncode)}"
        if child.returncode < 0:
            raise SignalException(what, signal.Signals(-child.returncode))
        raise RuntimeError(what)
    return outcome


def _start_child(channel_fd: int, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    """Starts the agent's process with SIGINT blocked. It lets that through once it is past its imports."""
    arguments = [str(channel_fd), str(os.getpid()), *map(os.path.abspath, sys.path)]
    stdout, stderr = _destination(sys.stdout, sys.__stdout__), _destination(sys.stderr, sys.__stderr__)
    if subprocess.PIPE in (stdout, stderr):
        environment = environment | {CONSOLE_ENDS_VARIABLE: "1"}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD, *arguments],
            env=environment,
            pass_fds=[channel_fd],
            stdout=stdout,
            stderr=stderr,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _hang_up(channel: Connection) -> None:
    """Shuts the channel down. Closing would not be seen at the other end while one of our threads is reading."""
    with socket.socket(fileno=os.dup(channel.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)


def _destination(stream: TextIO | None, original: TextIO | None) -> int | None:
    """Returns PIPE if a notebook or a test has replaced the stream, and so would miss the descriptor's output."""
    if stream:
        stream.flush()
    return None if stream is original or stream is None else subprocess.PIPE


def _follow(
    child: "subprocess.Popen[bytes]", channel: Connection, request: bytes
) -> RunResult | BaseException | None:
    """Relays until the agent has ended. The relaying has threads of its own, so Ctrl-C cannot tear a message."""
    outcome: list[RunResult | BaseException | None] = [None]
    done, interrupts = threading.Event(), 0
    streams = [
        (pipe, sink) for pipe, sink in ((child.stdout, sys.stdout), (child.stderr, sys.stderr)) if pipe
    ]
    copiers = [threading.Thread(target=_copy, args=stream, daemon=True) for stream in streams]

    def receive() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, item = channel.recv()
                if kind == "outcome":
                    outcome[0] = item
                    break
                dispatch.deliver(item)
                while dispatch.metrics_lag() and not interrupts:
                    time.sleep(_LAG_RECHECK_S)
        for copier in copiers:
            copier.join()
        done.set()

    for thread in (*copiers, threading.Thread(target=receive, daemon=True)):
        thread.start()
    with contextlib.suppress(OSError):
        channel.send_bytes(request)
    while not done.is_set():
        try:
            done.wait()
        except KeyboardInterrupt:
            interrupts += 1
            with contextlib.suppress(OSError):
                channel.send(interrupts)
    return KeyboardInterrupt() if interrupts else outcome[0]


def _copy(pipe: io.BufferedReader, sink: TextIO) -> None:
    with pipe, contextlib.suppress(OSError, ValueError):
        for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
            sink.write(text)
            sink.flush()
