"""What ssh runs on each host: an agent that takes its orders from the launcher, and ends with the connection."""

import contextlib
import json
import os
import queue
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import click

from elaunch import codec
from elaunch.agent.local import FLUSH_TIMEOUT_S
from elaunch.agent.output import Console
from elaunch.agent.output.console import CONSOLE_ENDS_VARIABLE
from elaunch.agent.output.writer import Writer
from elaunch.agent.signals import FORWARDED
from elaunch.errors import ConfigError
from elaunch.launcher.cli import CommandAgent, agent_of
from elaunch.launcher.exits import run_command
from elaunch.launcher.ssh import frames
from elaunch.launcher.ssh.frames import Kind
from elaunch.rendezvous.ports import PortClaim

_CLEAN_UP_S = 15.0  # beyond the workers' grace
_STORING_S = 3600.0  # beyond that, for a last checkpoint
_PIPE_BYTES = 1 << 20


class _Link:
    """Takes the standard streams for itself, so that nothing else reads an order or writes into a frame."""

    def __init__(self, silence_s: float) -> None:
        self.orders: queue.SimpleQueue[Any] = queue.SimpleQueue()  # two in all
        self.grace_s = 0.0
        self.is_storing = False
        self._silence_s = silence_s
        self._in, self._out, self._errors = map(os.dup, (0, 1, 2))
        self._lock = threading.Lock()
        self._records = Writer("elaunch records", 0)
        with open(os.devnull, "r+b") as null:
            os.dup2(null.fileno(), 0)
            os.dup2(null.fileno(), 1)
        self._write(frames.GREETING)
        threading.Thread(target=self._obey, daemon=True).start()

    def send(self, kind: Kind, value: Any) -> None:
        """Queues a record for the launcher, without blocking."""
        self._records.submit(partial(self._write, frames.record(kind, value)))

    def flush(self) -> None:
        self._records.drain(self._silence_s)

    @contextlib.contextmanager
    def relaying_output(self) -> Iterator[None]:
        pipes = {}
        for fd, kind in ((1, Kind.STDOUT), (2, Kind.STDERR)):
            readable, writable = os.pipe()
            os.dup2(writable, fd)
            os.close(writable)
            pipes[readable] = kind
        relay = threading.Thread(target=self._relay, args=[pipes], daemon=True)
        relay.start()
        try:
            yield
        finally:
            os.dup2(self._errors, 1)
            os.dup2(self._errors, 2)
            relay.join(FLUSH_TIMEOUT_S + self._silence_s)

    def _relay(self, pipes: dict[int, Kind]) -> None:
        while pipes:
            for fd in select.select(list(pipes), [], [])[0]:
                # All that the pipe holds, so that a frame ends where one of the console's writes did.
                if data := os.read(fd, _PIPE_BYTES):
                    self._write(codec.frame((pipes[fd], data)))
                else:
                    del pipes[fd]

    def _write(self, data: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):  # `_obey` sees a broken connection too
            while data:
                data = data[os.write(self._out, data) :]

    def _obey(self) -> None:
        with contextlib.suppress(OSError, EOFError, ValueError):
            while True:
                size = codec.body_size(self._read(codec.HEADER.size), frames.MAX_FRAME_BYTES)
                kind, payload = codec.decode(self._read(size), frames.Frame)
                value = json.loads(payload)
                if kind == Kind.SIGNAL:
                    os.kill(os.getpid(), value)
                elif kind != Kind.HEARTBEAT:
                    self.orders.put(value)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(self.grace_s + _CLEAN_UP_S)
        time.sleep(_STORING_S if self.is_storing else 0)
        os.kill(os.getpid(), signal.SIGKILL)  # the keeper then ends the workers

    def _read(self, size: int) -> bytes:
        """Reads that many bytes. Silence counts as the end, since sshd may take hours to notice a lost network."""
        data = b""
        while len(data) < size:
            heard = select.select([self._in], [], [], self._silence_s)[0]
            if not heard or not (more := os.read(self._in, size - len(data))):
                raise EOFError
            data += more
        return data


def _serve(link: _Link) -> int:
    class RelayedAgent(CommandAgent):
        def _end_by_signal(self, signum: int) -> None:
            if self._session and any(self._session.state.statuses.values()):
                link.is_storing = True
                link.send(Kind.STORING, None)
            super()._end_by_signal(signum)

        def _make_console(self) -> Console:
            agent = self

            class RelayedConsole(Console):
                def say(self, text: str) -> None:
                    if text != agent._last_words:  # those travel with the verdict
                        link.send(Kind.MESSAGE, text)

            return RelayedConsole()

    preparation = link.orders.get()
    try:
        os.chdir(preparation["folder"])
    except OSError as error:
        raise ConfigError(
            f"cannot enter {preparation['folder']} ({error.strerror}). Launch from a folder that every host has."
        ) from None
    claim = PortClaim.take(range(*preparation["ports"]))
    address = "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3])
    link.send(Kind.READY, {"address": address, "hostname": socket.gethostname(), "port": claim.port})
    order = link.orders.get()
    # As if the environment were activated, which a shell program that calls `python` relies on.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    os.environ.update({"PATH": path, "PWD": preparation["folder"]} | order["variables"])
    os.environ[CONSOLE_ENDS_VARIABLE] = "1"
    link.grace_s = order["flags"]["shutdown_timeout"]
    agent = agent_of(RelayedAgent, order["flags"], order["script"], order["args"])
    try:
        with link.relaying_output():
            status = agent.run_to_status()
    finally:
        if not (agent._session and (job := agent._session.state.job) and job.node_count):
            link.send(Kind.NO_ROUND, None)
    link.send(Kind.VERDICT, {"status": status, "last_words": agent._last_words})
    return status


def main() -> None:
    for signum in FORWARDED:  # one that comes before there are workers must not end us
        signal.signal(signum, lambda *_: None)
    link = _Link(float(sys.argv.pop()))
    try:
        run_command(click.Command("remote", callback=partial(_serve, link)), "elaunch")
    finally:
        link.flush()


if __name__ == "__main__":
    main()
