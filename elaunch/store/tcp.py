"""A store over TCP, and the round's store under the launcher."""

import os
import socket
import time
import weakref
from contextlib import suppress
from types import EllipsisType

from elaunch import codec
from elaunch.auth import refuse_open_listener, worker_key
from elaunch.endpoints import BACKLOG, Endpoint, is_loopback, listen, parse_endpoint
from elaunch.errors import ConfigError
from elaunch.store.base import (
    DEFAULT_TIMEOUT,
    MAX_MESSAGE_BYTES,
    StoreError,
    StoreTimeout,
    StoreUnavailable,
    Timeout,
    too_large,
)
from elaunch.store.connection import GRACE_S, Connection
from elaunch.store.requests import Join, Reply, Request
from elaunch.store.server import StoreServer
from elaunch.store.tablestore import TableStore
from elaunch.timing import backoff

STORE_VARIABLE = "ELAUNCH_STORE"
_DIAL_TIMEOUT_S = 30.0


class _HostedServer:
    """A server that lives as long as one of its masters holds it."""

    def __init__(self, listener: socket.socket, key: bytes | None) -> None:
        self.port: int = listener.getsockname()[1]
        self.masters: weakref.WeakSet[TCPStore] = weakref.WeakSet()
        # At exit too, so that answers under way reach the other ranks.
        self.close = weakref.finalize(self, StoreServer(listener, key).close)


_shared_servers: "weakref.WeakValueDictionary[int, _HostedServer]" = weakref.WeakValueDictionary()
_stores: "weakref.WeakSet[TCPStore]" = weakref.WeakSet()


class TCPStore(TableStore):
    """A client of a store server; with `is_master`, also the server, on a thread of this process.

    The arguments are torch's, and `use_libuv` has no effect. `key` authenticates both sides. It defaults to
    the round's key, or one derived from ELAUNCH_TOKEN; None turns authentication off.
    """

    _waits_for_server = True
    _tcp_only = False  # as on another host than the server's

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: Timeout = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
        *,
        key: bytes | EllipsisType | None = ...,
    ) -> None:
        super().__init__(timeout)
        if not isinstance(port, int) or not (0 if is_master else 1) <= port <= 65535:
            raise ConfigError(
                f"the port {port!r} is not valid. Give 1 to 65535, or 0 for a master to choose."
            )
        self._key = worker_key() if key is ... else key
        name = host_name.strip().strip("[]")
        if name.count(":") == 1:
            raise ConfigError(f"{host_name!r} is not a host name. Give the host and the port separately.")
        self._host_name, self._port, _ = parse_endpoint(str(Endpoint(name, port)))
        if is_master and key is ... and not self._key and not is_loopback(self._host_name):
            refuse_open_listener("the store")
        self._closed = False
        # A call takes a connection for itself, so one thread's wait never holds up another's write.
        self._idle: list[Connection] = []
        self._open: set[Connection] = set()
        weakref.finalize(self, _close_all, self._open).atexit = False
        _stores.add(self)
        self._server = self._host_server(multi_tenant, master_listen_fd) if is_master else None
        try:
            self._idle.append(self._dial(self._timeout_s, retry_refusal=self._waits_for_server))
            awaited = world_size if is_master and wait_for_workers and world_size else 0
            reply = self._call(Join(awaited), self._timeout_s)
            if reply.missing is not None:
                raise StoreTimeout(
                    f"Timed out after {self._timeout_s:g} s waiting for clients. "
                    f"{reply.number}/{world_size} clients joined."
                )
        except BaseException:
            self.close()
            raise

    @property
    def host(self) -> str:
        return self._host_name

    @property
    def port(self) -> int:
        return self._port

    def close(self) -> None:
        self._closed = True
        for connection in list(self._open):
            with suppress(OSError):
                connection.sock.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on it
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop())
        if self._server is not None:
            self._server.masters.discard(self)
            if not self._server.masters:
                self._server.close()
            self._server = None

    def __repr__(self) -> str:
        return f"TCPStore({self._host_name!r}, {self._port})"

    def _call(self, request: Request, timeout_s: float) -> Reply:
        frame = codec.frame(request)
        if len(frame) > MAX_MESSAGE_BYTES:
            raise too_large("a request", len(frame), MAX_MESSAGE_BYTES)
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._dial(timeout_s, retry_refusal=False)
        try:
            reply = connection.call(frame, timeout_s)
        except BaseException as error:
            # After an interrupt too: its answer would be taken for the next call's.
            self._discard(connection)
            if isinstance(error, OSError):
                raise self._unavailable(error) from error
            raise
        self._idle.append(connection)
        if reply.error:
            raise StoreError(reply.error)
        return reply

    def _host_server(self, multi_tenant: bool, listen_fd: int | None) -> _HostedServer:
        server = _shared_servers.get(self._port) if multi_tenant else None
        if server is None or not server.close.alive:
            listener = _listen(self._host_name, self._port) if listen_fd is None else _adopt(listen_fd)
            server = _HostedServer(listener, self._key)
            if multi_tenant:
                _shared_servers[server.port] = server
        server.masters.add(self)
        self._port = server.port
        return server

    def _dial(self, timeout_s: float, retry_refusal: bool) -> Connection:
        deadline = time.monotonic() + timeout_s
        pauses = backoff(0.005, 0.5)
        while not self._closed:
            pause_s = next(pauses)
            try:
                return self._dial_once(deadline + GRACE_S)
            except OSError as error:
                gone = isinstance(error, ConnectionRefusedError | socket.gaierror) and not retry_refusal
                if gone or time.monotonic() + pause_s > deadline:
                    raise self._unavailable(error) from error
            time.sleep(pause_s)  # nothing announces a server that has yet to listen
        raise self._unavailable(None)

    def _dial_once(self, deadline: float) -> Connection:
        timeout_s = min(max(deadline - time.monotonic(), GRACE_S), _DIAL_TIMEOUT_S)
        connection = Connection(socket.create_connection((self._host_name, self._port), timeout_s))
        self._open.add(connection)
        try:
            # With no listener, TCP can connect a socket to itself, and would keep the server off its port.
            if self._closed or connection.sock.getsockname() == connection.sock.getpeername():
                raise ConnectionRefusedError("nothing listens there")
            connection.authenticate(
                self._key, str(Endpoint(self._host_name, self._port)), deadline, self._tcp_only
            )
        except BaseException:
            self._discard(connection)
            raise
        return connection

    def _discard(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.sock.close()

    def _unavailable(self, error: OSError | None) -> StoreUnavailable:
        store = f"the store at {Endpoint(self._host_name, self._port)}"
        return StoreUnavailable(f"{store} was closed" if self._closed else f"{store} is unavailable: {error}")


class AgentStore(TCPStore):
    # The agent listens before it starts workers, so a refusal means that the round is over.
    _waits_for_server = False


def connect(timeout: Timeout = DEFAULT_TIMEOUT) -> TCPStore:
    """Connects a worker to the store of its round, which an agent hosts."""
    endpoint = os.environ.get(STORE_VARIABLE, "").strip()
    if not endpoint:
        raise ConfigError(
            f"{STORE_VARIABLE} is not set, so this process is no worker. "
            "Start it with elaunch, or make a TCPStore yourself."
        )
    host, port, _ = parse_endpoint(endpoint)
    return AgentStore(host, port, timeout=timeout)


def _listen(host_name: str, port: int) -> socket.socket:
    """Listens on loopback if the name says so, and else everywhere, since names resolve differently."""
    try:
        return listen(host_name if is_loopback(host_name) else "", port)
    except OSError as error:
        raise ConfigError(
            f"cannot host a store on port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another port, or 0 for any free one."
        ) from None


def _adopt(listen_fd: int) -> socket.socket:
    listener = socket.socket(fileno=listen_fd)
    listener.listen(BACKLOG)
    return listener


def _close_all(connections: set[Connection]) -> None:
    while connections:
        connections.pop().sock.close()


def _after_fork() -> None:
    """Drops the parent's connections, so that the child never reads its parent's answers."""
    _shared_servers.clear()
    for store in _stores:
        store._idle.clear()
        _close_all(store._open)


os.register_at_fork(after_in_child=_after_fork)
