"""Accepts connections, and keeps those that have yet to prove the secret from using up the agent's descriptors."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from elaunch.endpoints import BACKLOG
from elaunch.net.channel import Channel, OtherVersion, WrongSecret, WrongService
from elaunch.net.handshake import MAX_STRANGERS

HANDSHAKE_TIMEOUT_S = 10.0

_ACCEPT_PAUSE_S = 0.02
# At the limit, a stranger this old makes room. Younger ones may be a large job's nodes, all calling at once.
# Age is counted in pauses, so that no caller is blamed for the time that this process stood still.
_STRANGER_GRACE_PAUSES = 25


class Listener:
    """Serves each authenticated connection with `serve`. A bad one is dropped, and the first is reported."""

    def __init__(
        self,
        service: str,
        secret: bytes | None,
        serve: Callable[[Channel], Awaitable[None]],
        say: Callable[[str], None],
    ) -> None:
        self._service, self._secret, self._serve, self._say = service, secret, serve, say
        self._socket: socket.socket | None = None
        self._resume: asyncio.TimerHandle | None = None
        self._connections: dict[asyncio.Task[None], socket.socket] = {}
        self._strangers: dict[socket.socket, tuple[int, asyncio.Task[None]]] = {}  # oldest first
        self._pauses = 0
        self._warned = False

    async def start(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.listen(BACKLOG)
        self._socket = sock
        asyncio.get_running_loop().add_reader(sock, self._accept, sock)

    async def close(self, linger_s: float = 0) -> None:
        """Gives clients `linger_s` to hang up first."""
        if self._resume:
            self._resume.cancel()
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self._socket = None
        if self._connections and linger_s:
            await asyncio.wait(self._connections, timeout=linger_s)
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        if len(self._strangers) >= MAX_STRANGERS:
            accepted_at, oldest = next(iter(self._strangers.values()))
            if self._pauses - accepted_at < _STRANGER_GRACE_PAUSES:
                self._pause(listening)
            else:
                oldest.cancel()
            return
        while len(self._strangers) < MAX_STRANGERS:
            try:
                sock, peer = listening.accept()
            except BlockingIOError:
                return
            except OSError:  # out of descriptors, and the socket stays readable
                self._pause(listening)
                return
            task = loop.create_task(self._run(sock, peer))
            self._connections[task], self._strangers[sock] = sock, (self._pauses, task)
            task.add_done_callback(self._forget)

    def _pause(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(listening)
        self._pauses += 1
        self._resume = loop.call_later(_ACCEPT_PAUSE_S, loop.add_reader, listening, self._accept, listening)

    def _forget(self, task: asyncio.Task[None]) -> None:
        sock = self._connections.pop(task)
        if self._strangers.pop(sock, None):
            # A task that is cancelled before it starts never closes its socket. Any transport has closed by then.
            asyncio.get_running_loop().call_soon(sock.close)

    async def _run(self, sock: socket.socket, peer: Any) -> None:
        try:
            if sock.family != socket.AF_UNIX:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.closing(Channel(*await asyncio.open_connection(sock=sock))) as channel:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                    await channel.shake_hands(self._service, self._secret, dialled=False)
                del self._strangers[sock]
                await self._serve(channel)
        except OSError as error:
            if type(error) in (ConnectionError, WrongService, WrongSecret, OtherVersion) and not self._warned:
                self._warned = True
                self._say(
                    f"dropped a connection from {peer[0] if peer else 'this host'} to the {self._service} "
                    f"port: {error}. The job is not affected; further ones are dropped silently."
                )
