"""One ssh process, and the remote agent at its far end."""

import asyncio
import contextlib
import errno
import json
import math
import os
import shlex
import signal
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from subprocess import PIPE
from typing import Any, BinaryIO

import elaunch
from elaunch import codec
from elaunch.agent.output import Console
from elaunch.agent.output.console import Destination
from elaunch.auth import TOKEN_VARIABLE
from elaunch.errors import ConfigError
from elaunch.launcher.ssh import frames
from elaunch.launcher.ssh.frames import Kind
from elaunch.launcher.ssh.hosts import SshHost
from elaunch.parsing import parse_seconds
from elaunch.threads import on_this_loop, within

SSH_FAILED = 255
_MAX_LINE_BYTES = 1 << 16
_STDERR_PATIENCE_S = 1.0
_START_UP_S = 60.0  # for the login shell and Python, perhaps from a cold network disk


@dataclass(frozen=True)
class Ssh:
    command: list[str]
    python: str
    timeout_s: float

    @classmethod
    def from_environment(cls) -> "Ssh":
        try:
            command = shlex.split(os.environ.get("ELAUNCH_SSH", "")) or ["ssh"]
        except ValueError as error:
            raise ConfigError(f"ELAUNCH_SSH is no command ({error}). Quote it as for a shell.") from None
        timeout = os.environ.get("ELAUNCH_SSH_TIMEOUT", "").strip() or "60"
        timeout_s = parse_seconds(timeout, "ELAUNCH_SSH_TIMEOUT", 60, least=1, most=1e6)
        return cls(command, os.environ.get("ELAUNCH_SSH_PYTHON", "").strip() or sys.executable, timeout_s)

    def command_for(self, host: SshHost) -> list[str]:
        """Returns the command line. ssh keeps the first value of an option, so those in ELAUNCH_SSH win."""
        options = [
            "BatchMode=yes",
            f"ConnectTimeout={math.ceil(self.timeout_s)}",
            f"ServerAliveInterval={math.ceil(self.timeout_s / 4)}",
            "ServerAliveCountMax=3",
        ]
        # The remote shell is left to expand a leading ~/.
        python = (
            "~/" + shlex.quote(self.python[2:]) if self.python.startswith("~/") else shlex.quote(self.python)
        )
        remote = f"exec {python} -P -m elaunch.launcher.ssh.remote {self.timeout_s:g}"
        return [*self.command, "-T", *(f"-o{option}" for option in options), "--", host.name, remote]


class SshConnection:
    def __init__(
        self, host: SshHost, ssh: Ssh, console: Console, say: Callable[[SshHost, str], None]
    ) -> None:
        self.host = host
        self.offer: dict[str, Any] | None = None  # the address, host name and port that the remote has
        self.verdict: dict[str, Any] | None = None
        self.status: int | None = None
        self.is_storing = self.saw_no_round = False
        self.answered = asyncio.Event()  # with an offer, or by ending
        self._ssh, self._say = ssh, say
        self._destinations = {Kind.STDOUT: console.stdout, Kind.STDERR: console.stderr}
        self._process: asyncio.subprocess.Process | None = None

    def send(self, kind: Kind, value: Any = None) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(frames.record(kind, value))

    def abandon(self) -> None:
        """Kills ssh and its process group, which holds any ProxyCommand."""
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def run(self, preparation: dict[str, Any]) -> None:
        # A pipe of our own, since asyncio waits for the end of its own, and a shared connection's
        # ProxyCommand (ControlPersist) keeps this one open long after ssh has gone.
        with contextlib.ExitStack() as stack:
            try:
                ours, theirs = os.pipe()
                pipe = stack.enter_context(open(ours, "rb", buffering=0))
                with open(theirs, "wb"):
                    self._process = await self._start_ssh(theirs)
            except OSError as error:
                remedy = "Raise ulimit -n." if error.errno == errno.EMFILE else "Check PATH and ELAUNCH_SSH."
                raise ConfigError(f"cannot run {self._ssh.command[0]} ({error.strerror}). {remedy}") from None
            await self._converse(self._process, preparation, pipe)

    async def _start_ssh(self, stderr_fd: int) -> asyncio.subprocess.Process:
        """Starts ssh in a session of its own, so that Ctrl-C reaches the workers and does not kill ssh."""
        return await asyncio.create_subprocess_exec(
            *self._ssh.command_for(self.host),
            stdin=PIPE,
            stdout=PIPE,
            stderr=stderr_fd,
            start_new_session=True,
            limit=_MAX_LINE_BYTES,
            env={name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE},
        )

    async def _converse(
        self, process: asyncio.subprocess.Process, preparation: dict[str, Any], stderr: BinaryIO
    ) -> None:
        assert process.stdin and process.stdout
        self.send(Kind.PREPARE, preparation)
        heartbeats = asyncio.create_task(self._send_heartbeats())
        complaints = asyncio.create_task(self._relay_complaints(stderr))
        try:
            await self._follow(process.stdout)
            with contextlib.suppress(TimeoutError):
                await within(process.wait(), self._ssh.timeout_s)
            await asyncio.wait([complaints], timeout=_STDERR_PATIENCE_S)
        finally:
            self.abandon()
            for task in (heartbeats, complaints):
                task.cancel()
            await asyncio.wait([heartbeats, complaints])
            process.stdin.close()
            with contextlib.suppress(TimeoutError):
                await within(process.wait(), _STDERR_PATIENCE_S)
            status = process.returncode
            self.status = SSH_FAILED if status is None or status < 0 else status
            self.answered.set()

    async def _follow(self, stream: asyncio.StreamReader) -> None:
        mid_line = dict.fromkeys(self._destinations, False)
        sources = {kind: object() for kind in self._destinations}
        try:
            async with asyncio.timeout(self._ssh.timeout_s + _START_UP_S) as deadline:
                if not await self._greeted(stream):
                    return
                while True:
                    size = codec.body_size(
                        await stream.readexactly(codec.HEADER.size), frames.MAX_FRAME_BYTES
                    )
                    kind, payload = codec.decode(await stream.readexactly(size), frames.Frame)
                    if destination := self._destinations.get(kind):
                        destination.show(sources[kind], payload, b"", mid_line[kind])
                        mid_line[kind] = not payload.endswith(b"\n")
                        await _room_in(destination)
                    elif kind == Kind.READY:
                        deadline.reschedule(None)
                        self.offer = json.loads(payload)
                        self.answered.set()
                    elif kind == Kind.STORING:
                        self.is_storing = True
                    elif kind == Kind.NO_ROUND:
                        self.saw_no_round = True
                    elif kind == Kind.VERDICT:
                        self.verdict = json.loads(payload)
                    else:
                        self._say(self.host, json.loads(payload))
        except asyncio.IncompleteReadError:
            return
        except TimeoutError:
            self._say(
                self.host, "elaunch did not start in time; raise ELAUNCH_SSH_TIMEOUT if the host is slow"
            )
        except (codec.Malformed, ValueError):
            self._say(self.host, "another program writes to this connection; quiet the login shell's files")
        self.abandon()

    async def _greeted(self, stream: asyncio.StreamReader) -> bool:
        async for line in _lines(stream):
            _, start, version = line.partition(frames.GREETING_START)
            if start + version == frames.GREETING:
                return True
            if start:
                theirs = version.decode(errors="replace").strip()
                self._say(self.host, f"has elaunch {theirs}; install {elaunch.__version__} there")
                self.abandon()
                break
        return False

    async def _relay_complaints(self, pipe: BinaryIO) -> None:
        """Shows the stderr of ssh, of the login shell, and of an agent that ends without a verdict."""
        stream, loop = asyncio.StreamReader(_MAX_LINE_BYTES), asyncio.get_running_loop()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stream), pipe)
        console = self._destinations[Kind.STDERR]
        with contextlib.closing(transport):
            async for line in _lines(stream):
                await _room_in(console)
                if console.writer.overflowing:  # A message would wait in memory, however many there are.
                    console.show(self, line, f"[{self.host.name}] ".encode(), False)
                elif text := line.decode(errors="replace").rstrip():
                    self._say(self.host, text.removeprefix("elaunch: "))

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._ssh.timeout_s / 6)
            self.send(Kind.HEARTBEAT)


async def _lines(stream: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while not stream.at_eof():
        with contextlib.suppress(ValueError):  # an endless line is dropped
            yield await stream.readline()


async def _room_in(destination: Destination) -> None:
    """Waits for room in the console. A slow terminal holds the remote back, and so does a full overflow folder."""
    room = asyncio.Event()
    on_room = on_this_loop(room.set)
    while not room.is_set() and (pause_s := destination.writer.pause_s(on_room)):
        with contextlib.suppress(TimeoutError):
            await within(room.wait(), pause_s)
