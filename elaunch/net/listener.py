"""Accepts connections, and keeps those that have yet to prove the secret from using up the agent's descriptors."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from elaunch.codec import Malformed
from elaunch.endpoints import BACKLOG
from elaunch.net.channel import Channel, OtherVersion, WrongSecret, WrongService
from elaunch.net.handshake import MAX_STRANGERS, FoundSecret
from elaunch.timing import AwakeClock

HANDSHAKE_TIMEOUT_S = 10.0

_ACCEPT_PAUSE_S = 0.02
_ACCEPTS_PER_PASS = 256
# At the limit, a stranger this old makes room. Younger ones may be a large job's nodes, all calling at once.
_STRANGER_GRACE_S = 0.5


async def accept_forever(
    listening: socket.socket,
    take: Callable[[socket.socket], object],
    make_room: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Hands each new connection to `take`, which owns it. Awaits `make_room` before each accept."""
    listening.setblocking(False)
    while True:
        await _readable(listening)
        for _ in range(_ACCEPTS_PER_PASS):
            if make_room:
                await make_room()
            try:
                sock, _ = listening.accept()
            except BlockingIOError:
                break
            except OSError:  # There is no free descriptor, so the caller waits in the backlog.
                await asyncio.sleep(_ACCEPT_PAUSE_S)
                break
            sock.setblocking(False)
            take(sock)


async def _readable(sock: socket.socket) -> None:
    """Waits for a caller. `loop.sock_accept` would drop a connection that arrives as its task is cancelled."""
    loop, ready, fd = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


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
        self._accepting: asyncio.Task[None] | None = None
        self._connections: dict[asyncio.Task[None], socket.socket] = {}
        self._strangers: dict[socket.socket, tuple[float, asyncio.Task[None]]] = {}  # oldest first
        self._crowded = AwakeClock(_ACCEPT_PAUSE_S)  # It runs only while there is no room.
        self._warned = False

    async def start(self, sock: socket.socket) -> None:
        sock.listen(BACKLOG)
        self._accepting = asyncio.create_task(accept_forever(sock, self._take, self._make_room))
        self._accepting.add_done_callback(lambda _: sock.close())

    async def close(self, linger_s: float = 0) -> None:
        """Stops listening, gives clients `linger_s` to hang up, and ends the connections that are left."""
        if self._accepting and self._accepting.cancel():
            await asyncio.wait([self._accepting])
        if self._connections and linger_s:
            await asyncio.wait(self._connections, timeout=linger_s)
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _make_room(self) -> None:
        while len(self._strangers) >= MAX_STRANGERS:
            accepted_at, oldest = next(iter(self._strangers.values()))
            if self._crowded.elapsed_s - accepted_at < _STRANGER_GRACE_S:
                await asyncio.sleep(self._crowded.step_s)
                self._crowded.tick()
            else:
                oldest.cancel()
                await asyncio.wait([oldest])

    def _take(self, sock: socket.socket) -> None:
        task = asyncio.create_task(self._run(sock))
        self._connections[task], self._strangers[sock] = sock, (self._crowded.elapsed_s, task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        sock = self._connections.pop(task)
        if self._strangers.pop(sock, None):
            # A task that is cancelled before it starts never closes its socket. Any transport has closed by then.
            asyncio.get_running_loop().call_soon(sock.close)

    async def _run(self, sock: socket.socket) -> None:
        origin = "this host"
        try:
            if sock.family != socket.AF_UNIX:
                origin = sock.getpeername()[0]
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.closing(Channel(*await asyncio.open_connection(sock=sock))) as channel:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                    await channel.shake_hands(self._service, self._secret, dialled=False)
                del self._strangers[sock]
                await self._serve(channel)
        except (Malformed, WrongService, WrongSecret, OtherVersion) as error:
            # Until a found secret is final, a caller with another may be a node that does not share the folder.
            is_expected = isinstance(self._secret, FoundSecret) and not self._secret.is_final
            if not self._warned and not (is_expected and isinstance(error, WrongSecret)):
                self._warned = True
                self._say(
                    f"dropped a connection from {origin} to the {self._service} port: {error}. "
                    "The job is not affected; further ones are dropped silently."
                )
        except OSError:
            pass
