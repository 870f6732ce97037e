"""The embedded coordinator: the agent that can bind the endpoint serves it, and every agent is its client."""

import asyncio
import contextlib
import errno
import itertools
import math
import socket
import time
from collections.abc import AsyncGenerator, Callable

from msgspec import Struct

from elaunch.endpoints import Endpoint, describe_network_error, is_address, is_loopback, listen
from elaunch.errors import ConfigError
from elaunch.net.channel import Channel, OtherVersion, WrongSecret, WrongService
from elaunch.net.handshake import FoundSecret
from elaunch.net.listener import Listener
from elaunch.rendezvous.coordinators.contract import Entry, Txn, TxnResult, Unreachable
from elaunch.rendezvous.coordinators.keyspace import Keyspace, Watcher

SERVICE = "coordinator"
MAX_WATCHES = 16  # for one connection
_STALL_S = 0.5  # a timer this late means that the host itself was frozen
_SWEEP_S = 1.0
_CONNECT_TIMEOUT_S = 3.0
_SILENT_STRANGER_S = 20.0


class _Grant(Struct, tag=True, array_like=True):
    lease: int
    ttl_s: int


class _KeepAlive(Struct, tag=True, array_like=True):
    lease: int


class _Revoke(Struct, tag=True, array_like=True):
    lease: int


class _Commit(Struct, tag=True, array_like=True):
    txn: Txn


class _Watch(Struct, tag=True, array_like=True):
    prefix: str
    after_revision: int


class _Unwatch(Struct, tag=True, array_like=True):
    pass


class Greeting(Struct, tag=True, array_like=True):
    """The first request of a node whose coordinator can move. Only that job's own nodes answer with a `greeting`."""

    job_id: str
    body: bytes


Request = _Grant | _KeepAlive | _Revoke | _Commit | _Watch | _Unwatch | Greeting


class Reply(Struct, array_like=True):
    number: int
    error: str = ""
    alive: bool = False
    result: TxnResult | None = None
    changes: list[Entry] = []
    greeting: bytes = b""


class Server:
    """Serves a keyspace to the channels that it is given."""

    def __init__(self) -> None:
        self._keys = self._new_keyspace()
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_SWEEP_S, self._expire)

    def close(self) -> None:
        self._timer.cancel()

    async def serve(self, channel: Channel) -> None:
        watchers: dict[int, Watcher] = {}
        try:
            while True:
                number, request = await channel.receive(tuple[int, Request])
                try:
                    self._answer(channel, number, request, watchers)
                except Unreachable as error:
                    channel.send(Reply(number, error=str(error)))
        finally:
            for watcher in watchers.values():
                self._keys.unwatch(watcher)

    def _new_keyspace(self) -> Keyspace:
        # Revisions keep rising when a host comes back empty, so that no old compare can hold by chance.
        return Keyspace(revision=time.time_ns() // 1000)

    def _expire(self) -> None:
        now = self._loop.time()
        if now - self._timer.when() > _STALL_S:
            self._keys.renew_all(now)
        self._timer = self._loop.call_at(min(self._keys.expire(now), now + _SWEEP_S), self._expire)

    def _answer(self, channel: Channel, number: int, request: Request, watchers: dict[int, Watcher]) -> None:
        keys, reply = self._keys, Reply(number)
        match request:
            case _Grant(lease, ttl_s):
                keys.grant(lease, ttl_s, self._loop.time())
            case _KeepAlive(lease):
                reply.alive = keys.keep_alive(lease, self._loop.time())
            case _Revoke(lease):
                keys.revoke(lease)
            case _Commit(txn):
                reply.result = keys.commit(txn)
                self._show(channel, reply)
                return
            case _Watch(prefix, after_revision):

                def watcher(changes: list[Entry]) -> None:
                    self._show(channel, Reply(number, changes=changes))

                if number in watchers or len(watchers) >= MAX_WATCHES:
                    raise Unreachable("too many watches")
                if not keys.watch(prefix, after_revision, watcher):
                    raise Unreachable("compacted")
                watchers[number] = watcher
                return
            case _Unwatch():
                if number in watchers:
                    keys.unwatch(watchers.pop(number))
                return
        channel.send(reply)

    def _show(self, channel: Channel, reply: Reply) -> None:
        """Sends a reply that has keys in it."""
        channel.send(reply)


class EmbeddedCoordinator:
    """The client, which also hosts: always if `is_host`, never if that is False, and if None at its own address."""

    def __init__(
        self, endpoint: Endpoint, secret: bytes | None, is_host: bool | None, say: Callable[[str], None]
    ) -> None:
        self.endpoint = endpoint
        self.local_address: str | None = None
        self._secret, self._is_host, self._say = secret, is_host, say
        self._server: Server | None = None
        self._listener: Listener | None = None
        self._connecting: asyncio.Task[Channel] | None = None
        self._reading: asyncio.Task[None] | None = None
        self._inboxes: dict[int, asyncio.Queue[Reply]] = {}
        self._numbers = itertools.count(1)
        self._heard_at = -math.inf

    @property
    def hosted_here(self) -> bool:
        return self._server is not None

    @property
    def _where(self) -> Endpoint:
        """Where requests go."""
        return self.endpoint

    async def grant(self, lease: int, ttl_s: int, timeout_s: float) -> None:
        await self._call(_Grant(lease, ttl_s), timeout_s)

    async def keep_alive(self, lease: int, timeout_s: float) -> bool:
        return (await self._call(_KeepAlive(lease), timeout_s)).alive

    async def revoke(self, lease: int, timeout_s: float) -> None:
        await self._call(_Revoke(lease), timeout_s)

    async def commit(self, txn: Txn, timeout_s: float) -> TxnResult:
        result = (await self._call(_Commit(txn), timeout_s)).result
        assert result is not None
        return result

    async def watch(self, prefix: str, after_revision: int) -> AsyncGenerator[list[Entry], None]:
        try:
            channel = await self._channel()
        except (OSError, ConfigError):
            return
        number = next(self._numbers)
        inbox = self._inboxes[number] = asyncio.Queue()
        try:
            channel.send((number, _Watch(prefix, after_revision)))
            while not (reply := await inbox.get()).error:
                yield reply.changes
        finally:
            del self._inboxes[number]
            channel.send((number, _Unwatch()))

    async def close(self, linger_s: float = 0) -> None:
        tasks = [task for task in (self._connecting, self._reading) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._listener:
            await self._listener.close(linger_s)
        if self._server:
            self._server.close()

    async def _call(self, request: Request, timeout_s: float) -> Reply:
        number, asked_at = next(self._numbers), time.monotonic()
        try:
            async with asyncio.timeout(timeout_s):
                channel = await self._channel()
                inbox = self._inboxes[number] = asyncio.Queue()
                channel.send((number, request))
                reply = await inbox.get()
        except OSError as error:
            if self._reading and self._heard_at < asked_at and not self.hosted_here:
                self._reading.cancel()  # after a partition, TCP would back off for minutes
            raise Unreachable(f"{self._where}: {describe_network_error(error)}") from None
        finally:
            self._inboxes.pop(number, None)
        if reply.error:
            raise Unreachable(f"{self._where}: {reply.error}")
        return reply

    async def _channel(self) -> Channel:
        if self._connecting is None or (self._connecting.done() and not self._connected()):
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        connecting = self._connecting
        if not connecting.done():
            await asyncio.wait([connecting])
        if connecting.cancelled() or not (connecting.exception() or self._connected()):
            raise ConnectionResetError("the connection was closed")
        return connecting.result()

    def _connected(self) -> bool:
        return self._reading is not None and not self._reading.done()

    async def _connect(self) -> Channel:
        channel = await self._dial()
        self.local_address = self._address_to_publish(channel.socket.getsockname()[0])
        self._reading = asyncio.create_task(self._read(channel))
        self._reading.add_done_callback(lambda _: self._disconnect(channel))
        return channel

    async def _dial(self) -> Channel:
        await self._try_hosting()
        return await self._dial_endpoint()

    async def _dial_endpoint(self) -> Channel:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            channel = Channel(*await asyncio.open_connection(self.endpoint.host, self.endpoint.port))
        remedy = "Choose a free port in --rdzv-endpoint or --master-port."
        try:
            async with asyncio.timeout(_SILENT_STRANGER_S):
                await channel.shake_hands(SERVICE, self._secret, dialled=True)
        except (WrongService, TimeoutError):
            raise ConfigError(
                f"{self.endpoint} is busy, and not with an elaunch coordinator. {remedy}"
            ) from None
        except OtherVersion as error:
            raise ConfigError(
                f"the coordinator at {self.endpoint} is of another release: {error}. Install the same elaunch on "
                f"every node of the job. If the coordinator is another job's: {remedy}"
            ) from None
        except WrongSecret:
            if isinstance(self._secret, FoundSecret) and self._secret.dispute():
                raise
            raise ConfigError(
                f"the coordinator at {self.endpoint} has another token than this node. Give every node of the "
                f"job the same ELAUNCH_TOKEN or --token-file. If the coordinator is another job's: {remedy}"
            ) from None
        return channel

    async def _try_hosting(self) -> None:
        if self._listener or self._is_host is False:
            return
        host, port, _ = self.endpoint
        try:
            sock = listen(await self._address_to_bind(host), port)
        except OSError as error:
            if error.errno == errno.EACCES and self._is_host:
                raise ConfigError(f"may not listen on port {port}. Choose a port above 1023.") from None
            return  # another host's address, or another agent was first
        self.endpoint = self.endpoint._replace(port=sock.getsockname()[1])
        await self._host(sock)

    async def _host(self, sock: socket.socket) -> None:
        self._server = self._server or Server()
        self._listener = Listener(SERVICE, self._secret, self._server.serve, self._say)
        await self._listener.start(sock)

    async def _address_to_bind(self, host: str) -> str:
        """Returns the address to listen on, or raises `OSError` for the name of another machine."""
        if is_loopback(host) or (is_address(host) and not self._is_host):
            return host
        if not self._is_host:
            found = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_STREAM)
            with socket.socket(found[0][0]) as probe:
                probe.bind(found[0][4])
        return ""  # our own name may mean 127.0.1.1 here and something else on other nodes

    def _address_to_publish(self, reached_from: str) -> str:
        host = self.endpoint.host
        return host if is_loopback(reached_from) and not is_loopback(host) else reached_from

    async def _read(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):
            while True:
                reply: Reply = await channel.receive(Reply)
                self._heard_at = time.monotonic()
                if inbox := self._inboxes.get(reply.number):
                    inbox.put_nowait(reply)

    def _disconnect(self, channel: Channel) -> None:
        channel.close()
        for number, inbox in self._inboxes.items():
            inbox.put_nowait(Reply(number, error="the connection was closed"))
