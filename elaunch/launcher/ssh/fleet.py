"""Connects to every host, starts their agents together, and turns their ends into one exit status."""

import asyncio
import os
import signal
from collections.abc import Collection, Sequence

from elaunch.agent.local import FLUSH_TIMEOUT_S
from elaunch.agent.options import parse_signals
from elaunch.agent.output import Console
from elaunch.agent.signals import handling_signals
from elaunch.errors import ConfigError
from elaunch.launcher.exits import BAD_USAGE
from elaunch.launcher.ssh.connection import SSH_FAILED, Ssh, SshConnection
from elaunch.launcher.ssh.frames import Kind
from elaunch.launcher.ssh.hosts import SshHost
from elaunch.launcher.ssh.orders import Orders
from elaunch.launcher.translate import Flags
from elaunch.parsing import collecting_warnings

_LOGINS_AT_ONCE = 10  # beyond this, a jump host's sshd starts to drop connections (MaxStartups)
_REMEMBERED_MESSAGES = 1024


def launch_on_hosts(flags: Flags, given: Collection[str], script: str, args: Sequence[str]) -> int:
    orders, ssh = Orders(flags, given, script, args), Ssh.from_environment()
    with collecting_warnings():  # the hosts give the same ones
        signals = parse_signals(flags["signals_to_handle"])
    console = Console()
    try:
        return asyncio.run(_Fleet(orders, ssh, console).run(signals))
    finally:
        console.close(FLUSH_TIMEOUT_S)


class _Fleet:
    def __init__(self, orders: Orders, ssh: Ssh, console: Console) -> None:
        self._orders, self._ssh, self._console = orders, ssh, console
        self._connections = [SshConnection(host, ssh, console, self._say_once) for host in orders.hosts]
        self._started: list[SshConnection] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._logins = asyncio.Semaphore(_LOGINS_AT_ONCE)
        self._first_said_by: dict[str, SshHost] = {}
        self._exit_signal: int | None = None
        self._left_early: list[SshConnection] = []
        self._gave_up: tuple[int, str] | None = None  # the status, and why

    async def run(self, signals: Sequence[signal.Signals]) -> int:
        with handling_signals(signals, self._end_by_signal, self._signal_all):
            self._tasks = [asyncio.create_task(self._attend(connection)) for connection in self._connections]
            await asyncio.wait(self._tasks)
        for task in self._tasks:
            if not task.cancelled():
                task.result()
        status, last_words = self._outcome()
        if last_words:
            self._console.say(last_words)
        return status

    async def _attend(self, connection: SshConnection) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                async with self._logins:
                    group.create_task(connection.run(self._orders.preparation))
                    await connection.answered.wait()
                self._start_when_all_answered()
        except* ConfigError as errors:
            self._give_up(BAD_USAGE, str(errors.exceptions[0]))
        if connection in self._started:
            self._agent_ended(connection)
        else:
            self._start_when_all_answered()

    def _start_when_all_answered(self) -> None:
        """Starts all agents together, so that a slow login cannot join a job that is already over."""
        if self._started or self._ending():
            return
        failed = [c for c in self._connections if c.status is not None]
        if len(self._connections) - len(failed) < self._orders.min_nodes:
            self._give_up(self._status_after(failed[0]), self._cannot_start(failed))
        elif all(connection.answered.is_set() for connection in self._connections):
            if failed:
                self._console.say(f"going on without {_names(failed)}")
            ready = {c: c.offer for c in self._connections if c.offer and c not in failed}
            self._started = list(ready)
            orders = self._orders.for_hosts([(connection.host, offer) for connection, offer in ready.items()])
            for connection, order in zip(ready, orders, strict=True):
                connection.send(Kind.START, order)

    def _cannot_start(self, failed: Sequence[SshConnection]) -> str:
        problem = f"cannot start on {_names(failed)}"
        if failed[0].status == SSH_FAILED:
            return f"{problem}. Check that `ssh {failed[0].host.name} true` works without asking anything."
        if failed[0].status == BAD_USAGE:
            return problem
        return f"{problem}. Install elaunch there for {self._ssh.python}, or set ELAUNCH_SSH_PYTHON."

    def _agent_ended(self, connection: SshConnection) -> None:
        if self._ending():
            return
        if connection.verdict:
            # The others have it too, unless one never got to join.
            asyncio.get_running_loop().call_later(self._ssh.timeout_s, self._stop, signal.SIGTERM)
        if any(other.verdict for other in self._started):
            return
        how = "lost its connection" if connection.status == SSH_FAILED else f"ended with {connection.status}"
        what = f"{_names([connection])} {how}"
        saw_no_round = connection.saw_no_round or connection.status == BAD_USAGE
        if sum(other.status is None for other in self._started) < self._orders.min_nodes:
            self._give_up(self._status_after(connection), f"{what}, which leaves too few for the job")
        elif self._orders.coordinator_on_first_host and connection is self._started[0] and saw_no_round:
            self._give_up(
                self._status_after(connection), f"{what} before the job formed, and had its coordinator"
            )
        else:
            self._left_early.append(connection)
            self._console.say(f"{what}; the job goes on")

    def _status_after(self, connection: SshConnection) -> int:
        return BAD_USAGE if connection.status == BAD_USAGE else os.EX_TEMPFAIL

    def _ending(self) -> bool:
        return bool(self._exit_signal or self._gave_up)

    def _give_up(self, status: int, why: str) -> None:
        if not self._ending():
            self._gave_up = status, why
            self._stop(signal.SIGTERM)

    def _end_by_signal(self, signum: int) -> None:
        self._exit_signal = self._exit_signal or signum
        self._stop(signum)

    def _stop(self, signum: int) -> None:
        self._signal_all(signum)
        patience_s = self._orders.grace_s + self._ssh.timeout_s if self._started else 0
        asyncio.get_running_loop().call_later(patience_s, self._cut_off)

    def _cut_off(self) -> None:
        """Ends the connections that are overdue. An agent that stores a last checkpoint has its own deadlines."""
        for connection, task in zip(self._connections, self._tasks, strict=True):
            if not connection.is_storing:
                task.cancel()

    def _signal_all(self, signum: int) -> None:
        for connection in self._started:
            connection.send(Kind.SIGNAL, signum)

    def _say_once(self, host: SshHost, text: str) -> None:
        """Prints a host's message unless another host said it first, since every agent tells of the job's events."""
        if self._first_said_by.setdefault(text, host) == host:
            self._console.say(f"[{host.name}] {text}")
        if len(self._first_said_by) > _REMEMBERED_MESSAGES + len(self._connections):
            del self._first_said_by[next(iter(self._first_said_by))]

    def _outcome(self) -> tuple[int, str]:
        if any(
            c.status == os.EX_IOERR and not c.verdict and c not in self._left_early for c in self._started
        ):
            return os.EX_IOERR, ""  # the agent has said where the last save is
        if self._exit_signal:
            return 128 + self._exit_signal, ""
        if verdict := next((c.verdict for c in self._started if c.verdict), None):
            return verdict["status"], verdict["last_words"]
        assert self._gave_up
        return self._gave_up


def _names(connections: Sequence[SshConnection]) -> str:
    more = f" and {len(connections) - 3} more" if len(connections) > 3 else ""
    return ", ".join(connection.host.name for connection in connections[:3]) + more
