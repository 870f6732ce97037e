"""The agent's end of the keeper. No wait for it is endless: a keeper that stops answering is replaced."""

import asyncio
import contextlib
import itertools
import marshal
import math
import os
import posix
import signal
import socket
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from elaunch import linux
from elaunch.agent.processes import keeper_main, tree
from elaunch.threads import in_thread, within
from elaunch.timing import AwakeClock

# These limits count from the keeper's last message.
_PING_AFTER_S = 3.0  # each ping wakes two processes, which shows in an idle agent's CPU time
_SIGCONT_AFTER_S = 5.0
_SIGKILL_AFTER_S = 18.0
_REMEMBERED_EXITS = 4096
_START = os.path.join(os.path.dirname(__file__), "keeper_start.py")


class SpawnError(Exception):
    """The program could not be started."""


class Keeper:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.on_failing: Callable[[], None] = lambda: None  # some worker has written its crash record
        self.on_fenced: Callable[[], None] = lambda: None  # the keeper killed the workers at the deadline
        self.skips_sweeps = False  # It is set while a successful round's processes may run on.
        self._say = say
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._unclaimed_exits: OrderedDict[int, int] = OrderedDict()
        self._socket: socket.socket | None = None
        self._bystanders = set(tree.children(os.getpid()))  # from before a shell's `exec elaunch`
        self._adopts_orphans = False
        self._folders: list[str] = []
        self._deadline = math.inf
        self._silence = AwakeClock(step_s=1.0)
        self._start()

    @property
    def answers(self) -> bool:
        return self._silence.elapsed_s < _SIGCONT_AFTER_S

    def adopt_orphans(self) -> None:
        """Has this process end and reap what a killed keeper leaves. The agent must be all that the process runs."""
        self._adopts_orphans = True
        linux.become_subreaper()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap_orphans)
        self._reap_orphans()

    def remove_at_end(self, folder: str) -> None:
        """Has the keeper remove the folder when the agent ends, however that happens."""
        self._folders.append(folder)
        self._notify("folders", self._folders)

    def kill_workers_at(self, deadline: float) -> None:
        """Has the keeper kill the workers at this time of CLOCK_BOOTTIME, even if the agent stands still."""
        if deadline != self._deadline:
            self._deadline = deadline
            self._notify("deadline", deadline)

    async def spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        fds: Sequence[int],
        *,
        cpus: Iterable[int] = (),
        spared: bool = False,
    ) -> int:
        """Starts a session leader whose descriptors 0, 1, 2… are `fds`. Sweeps pass over a spared process.

        `exec` hangs while the program's file system does, so give this a time-out.
        """
        request = {"argv": list(argv), "env": dict(env), "cpus": list(cpus), "spared": spared}
        with open(linux.memfd_create("spawn"), "wb") as file:  # an environment can outgrow one message
            file.write(marshal.dumps(request))
            file.flush()
            reply = self._ask("spawn", 1 + len(fds), fds=[file.fileno(), *fds])
        pid = await reply
        if not isinstance(pid, int):
            raise SpawnError(pid or "the keeper process died")
        return pid

    async def claim(self, pid: int, *, spared: bool = False) -> bool:
        """Returns whether a process that another one forked is now the keeper's child.

        A spared one may be any descendant. It stays spared until it is claimed without that.
        """
        return bool(await self._ask("claim", pid, spared))

    def exit_of(self, pid: int) -> "asyncio.Future[int]":
        """Returns the future exit code, negative for a signal, of a process that is or will be the keeper's child."""
        future = self._exits.setdefault(pid, self._loop.create_future())
        if pid in self._unclaimed_exits:
            self._exits.pop(pid).set_result(self._unclaimed_exits.pop(pid))
        return future

    def signal(self, pids: Iterable[int], signum: int, *, whole_group: bool = True) -> None:
        self._notify("signal", list(pids), int(signum), whole_group)

    async def sweep(self, groups: Iterable[int] = (), patience_s: float = 0) -> None:
        """Kills every process that is not spared, after giving these process groups time to end by themselves."""
        if self.skips_sweeps:
            return
        for pid, state in await self._ask("sweep", list(groups), patience_s) or ():
            self._say(
                f"pid {pid} is still there {keeper_main.KILL_TIMEOUT_S:g} s after SIGKILL (state {state}). "
                "It is stuck in the kernel, or belongs to another user."
            )

    async def leftovers(self, *, of_workers: bool = False) -> list[int]:
        """Returns the processes that a sweep would kill now. `of_workers` leaves out what spared ones have started."""
        return list(await self._ask("leftovers", of_workers) or ())

    def kill_adopted(self) -> None:
        """Kills what programs that have ended left running. Those that still run keep their descendants."""
        self._notify("kill adopted")

    def leave_running(self) -> None:
        """Has the keeper kill only the spared processes, and what they have started, when the agent ends."""
        self._notify("leave")

    async def stuck(self) -> list[int]:
        """Returns the processes that a sweep gave up on, and that are still there."""
        return list(await self._ask("stuck") or ())

    async def close(self) -> None:
        if self._adopts_orphans:
            self._loop.remove_signal_handler(signal.SIGCHLD)
        if self._socket:
            self._disconnect()
            tree.send_signal(self._pid, signal.SIGCONT)
            with contextlib.suppress(TimeoutError):
                await within(self._reap_keeper(), keeper_main.KILL_TIMEOUT_S + 2)

    def _start(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as on_error:
            on_error.callback(ours.close)
            # Debuggers patch os.posix_spawn to put themselves into each new Python, which the keeper cannot bear.
            self._pid = posix.posix_spawn(
                sys.executable,
                [sys.executable, "-I", "-S", _START],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), keeper_main.AGENT_FD),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                ],
                setsigmask=signal.valid_signals(),
            )
            on_error.pop_all()
        ours.setblocking(False)
        self._socket = ours
        self._loop.add_reader(ours, self._receive, ours)
        self._timer = self._loop.call_later(self._silence.step_s, self._tick)
        self._notify("folders", self._folders)
        self._notify("deadline", self._deadline)

    def _ask(self, verb: str, *arguments: Any, fds: Sequence[int] = ()) -> "asyncio.Future[Any]":
        """Sends a request, and returns the future of its reply, which is None if the keeper dies first."""
        reply: asyncio.Future[Any] = self._loop.create_future()
        try:
            if not self._socket:
                self._start()
            self._send(verb, number := next(self._numbers), *arguments, fds=fds)
        except OSError as error:
            reply.set_result(error.strerror if verb == "spawn" else None)
        else:
            self._replies[number] = reply
        return reply

    def _notify(self, verb: str, *arguments: Any) -> None:
        """Sends a request that has no reply. It starts no keeper, since without one there are no workers."""
        if self._socket:
            self._send(verb, 0, *arguments)

    def _send(self, *message: Any, fds: Sequence[int] = ()) -> None:
        assert self._socket
        try:
            socket.send_fds(self._socket, [marshal.dumps(message)], fds)
        except ConnectionError:
            pass  # the reader will find it dead
        except BlockingIOError:
            # Hundreds of requests are unread, and dropping one could leave workers running.
            self._loop.call_soon(self._replace, self._socket)

    def _tick(self) -> None:
        assert self._socket
        self._timer = self._loop.call_later(self._silence.step_s, self._tick)
        if (silent_s := self._silence.tick()) == _PING_AFTER_S:
            self._send("ping", -1)
        elif silent_s >= _SIGKILL_AFTER_S:
            self._replace(self._socket)
        elif not self.answers and tree.state_of(self._pid) == "T":
            self._say(f"the keeper process (pid {self._pid}) was stopped by a signal; continuing it")
            tree.send_signal(self._pid, signal.SIGCONT)

    def _receive(self, sock: socket.socket) -> None:
        while True:
            try:
                data = sock.recv(2**16)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                self._clean_up_after_keeper("was killed, and took the workers with it")
                return
            self._silence.reset()
            self._take(*marshal.loads(data))

    def _take(self, kind: str, key: int, value: Any) -> None:
        if kind == "failing":
            self.on_failing()
        elif kind == "fenced":
            self.on_fenced()
        elif kind == "reply":
            if isinstance(value, int):
                self._unclaimed_exits.pop(value, None)  # an earlier process with the new one's pid
            _resolve(self._replies.pop(key, None), value)
        elif key in self._exits:
            _resolve(self._exits.pop(key), value)
        else:
            self._unclaimed_exits[key] = value
            if len(self._unclaimed_exits) > _REMEMBERED_EXITS:
                self._unclaimed_exits.popitem(last=False)

    def _disconnect(self) -> None:
        assert self._socket
        self._timer.cancel()
        self._loop.remove_reader(self._socket)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a fork of this process may hold it open
        self._socket.close()
        self._socket = None
        self._silence.reset()

    def _replace(self, sock: socket.socket) -> None:
        if sock is self._socket:
            tree.send_signal(self._pid)
            self._clean_up_after_keeper("does not answer, so it and the workers are killed")

    def _clean_up_after_keeper(self, what_happened: str) -> None:
        """Ends what the keeper left. The next request starts another."""
        self._disconnect()
        self._reap_keeper()
        self._say(f"the keeper process (pid {self._pid}) {what_happened}")
        if self._adopts_orphans:
            for pid in tree.descendants(self._bystanders):
                if not tree.is_resource_tracker(pid):
                    tree.send_signal(pid)
        else:
            for pid in self._exits:
                tree.send_signal(-pid)
        while self._exits:
            _resolve(self._exits.popitem()[1], -signal.SIGKILL.value)
        while self._replies:
            _resolve(self._replies.popitem()[1], None)

    def _reap_keeper(self) -> "asyncio.Future[None]":
        """Waits for the keeper's exit on a thread, since one that is stuck in the kernel may never end."""
        pid = self._pid

        def wait() -> None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

        return in_thread(wait)

    def _reap_orphans(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _resolve(future: "asyncio.Future[Any] | None", value: object) -> None:
    if future and not future.cancelled():
        future.set_result(value)
