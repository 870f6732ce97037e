"""The agent's end of the keeper."""

import asyncio
import contextlib
import itertools
import marshal
import os
import shutil
import signal
import socket
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from elaunch.agent.processes import keeper_main
from elaunch.threads import in_thread, within

_REMEMBERED_EXITS = 4096


class SpawnError(Exception):
    """The program could not be started."""


class Keeper:
    """It removes `folder` at its end, whatever becomes of the agent.

    `owns_process`: the agent is all that this process does, so its orphans are ours to end and to reap.
    """

    def __init__(self, say: Callable[[str], None], folder: str, owns_process: bool) -> None:
        self._say, self.folder = say, folder
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._unclaimed_exits: OrderedDict[int, int] = OrderedDict()
        self._socket: socket.socket | None = None
        self._bystanders: set[int] | None = None
        if owns_process:
            self._bystanders = set(keeper_main.children(os.getpid()))  # from before a shell's `exec elaunch`
            keeper_main.become_subreaper()
            self._loop.add_signal_handler(signal.SIGCHLD, self._reap_orphans)
        self._start()

    async def spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        fds: Sequence[int],
        *,
        cpus: Iterable[int] = (),
        spared: bool = False,
    ) -> int:
        """Starts a session leader whose descriptors 0, 1, 2… are `fds`. Sweeps pass over a spared process."""
        program = shutil.which(argv[0], path=env.get("PATH")) or argv[0]
        request = {
            "program": program,
            "argv": list(argv),
            "env": dict(env),
            "cpus": list(cpus),
            "spared": spared,
        }
        with open(os.memfd_create("spawn"), "wb") as file:  # an environment can outgrow one message
            file.write(marshal.dumps(request))
            file.flush()
            reply = self._ask("spawn", fds=[file.fileno(), *fds])
        pid = await reply
        if not isinstance(pid, int):
            raise SpawnError(pid or "the keeper process died")
        return pid

    async def claim(self, pid: int, *, spared: bool = False) -> bool:
        """Whether a process that another one forked is now the keeper's child. A spared one may be any descendant."""
        return bool(await self._ask("claim", pid, spared))

    def exit_of(self, pid: int) -> "asyncio.Future[int]":
        """The exit code, negative for a signal, of a process that is or will be the keeper's child."""
        future = self._exits.setdefault(pid, self._loop.create_future())
        if pid in self._unclaimed_exits:
            self._exits.pop(pid).set_result(self._unclaimed_exits.pop(pid))
        return future

    def signal(self, pids: Iterable[int], signum: int, *, whole_group: bool = True) -> None:
        if self._socket:  # without a keeper there is nobody to signal, and no reason to start one
            self._send("signal", 0, list(pids), int(signum), whole_group)

    async def sweep(self, groups: Iterable[int] = (), patience_s: float = 0) -> None:
        """Kills every process that is not spared, after giving these process groups time to end by themselves."""
        for pid, state in await self._ask("sweep", list(groups), patience_s) or ():
            self._say(
                f"pid {pid} is still there {keeper_main.KILL_TIMEOUT_S:g} s after SIGKILL (state {state}); going on "
                "without it. It is stuck in the kernel or belongs to another user, and may still hold a GPU."
            )

    async def close(self) -> None:
        if self._bystanders is not None:
            self._loop.remove_signal_handler(signal.SIGCHLD)
        if self._socket:
            self._disconnect()
            with contextlib.suppress(ChildProcessError, TimeoutError):
                await within(in_thread(lambda: os.waitpid(self._pid, 0)), keeper_main.KILL_TIMEOUT_S + 2)

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", keeper_main.__file__, self.folder],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), keeper_main.AGENT_FD),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                ],
                setsid=True,
                setsigmask=signal.valid_signals(),
            )
        self._socket = ours
        self._loop.add_reader(ours, self._receive, ours)
        return ours

    def _ask(self, verb: str, *arguments: Any, fds: Sequence[int] = ()) -> "asyncio.Future[Any]":
        number = next(self._numbers)
        self._send(verb, number, *arguments, fds=fds)
        return self._replies.setdefault(number, self._loop.create_future())

    def _send(self, *message: Any, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # the reader will find it dead
            socket.send_fds(self._socket or self._start(), [marshal.dumps(message)], fds)

    def _receive(self, sock: socket.socket) -> None:
        while True:
            try:
                data = sock.recv(2**16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                self._bury()
                return
            kind, key, value = marshal.loads(data)
            if kind == "reply" and isinstance(value, int):
                self._unclaimed_exits.pop(value, None)  # an earlier process with the new one's pid
            if future := (self._replies if kind == "reply" else self._exits).pop(key, None):
                _resolve(future, value)
            elif kind == "exited":
                self._unclaimed_exits[key] = value
                if len(self._unclaimed_exits) > _REMEMBERED_EXITS:
                    self._unclaimed_exits.popitem(last=False)

    def _disconnect(self) -> None:
        assert self._socket
        self._loop.remove_reader(self._socket)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold it open
        self._socket.close()
        self._socket = None

    def _bury(self) -> None:
        """The keeper was killed, and its children with it. We end what they left; the next request starts another."""
        self._disconnect()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)
        self._say(f"the keeper process (pid {self._pid}) was killed, and took the workers with it")
        for pid in self._exits:
            keeper_main.send_signal(-pid, signal.SIGKILL)
        if self._bystanders is not None:
            for pid in keeper_main.descendants(self._bystanders):
                keeper_main.send_signal(pid, signal.SIGKILL)
        while self._exits:
            _resolve(self._exits.popitem()[1], -signal.SIGKILL.value)
        while self._replies:
            _resolve(self._replies.popitem()[1], None)

    def _reap_orphans(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _resolve(future: "asyncio.Future[Any]", value: object) -> None:
    if not future.cancelled():
        future.set_result(value)
