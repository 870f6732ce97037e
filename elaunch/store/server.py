"""Serves one table on a listening socket."""

import errno
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from msgspec import DecodeError, msgpack

from elaunch import codec
from elaunch.endpoints import leaves_host
from elaunch.net.handshake import HELLO, MAX_STRANGERS, NONCE_BYTES, REFUSAL, Handshake
from elaunch.store import wire
from elaunch.store.base import MAX_MESSAGE_BYTES
from elaunch.store.clients import Client
from elaunch.store.requests import DONE, GiveUp, Reply, Request
from elaunch.store.table import Table

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_ACCEPT_PAUSE_S = 0.1

_decode = msgpack.Decoder(Request | GiveUp).decode


class _Connection(Client):
    def __init__(self, sock: socket.socket, server: "StoreServer") -> None:
        self.sock = sock
        self.server = server
        self.handshake = Handshake(wire.MAGIC, server._key, leaves_host(sock))
        self.encryption: wire.Encryption | None = None
        self.inbox = bytearray()
        self.unsent: memoryview | None = None
        self._pieces: Iterator[bytes] = iter(())  # what follows `unsent` of an encrypted reply

    def deliver(self, reply: Reply) -> None:
        server = self.server
        # A collective gives every rank the same reply, which is then encoded and held only once.
        if reply is not server._last_reply:
            server._last_reply, server._last_frame = reply, codec.frame(reply)
        if self.encryption:
            self._pieces = self.encryption.pieces(server._last_frame)
            self.send_pieces()
        else:
            self.send(server._last_frame)

    def send_pieces(self) -> None:
        while self.unsent is None and (piece := next(self._pieces, None)):
            self.send(piece)

    def send(self, data: bytes | memoryview) -> None:
        try:
            sent = self.sock.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        except OSError:
            # The next read finds the connection broken, outside the table's call.
            sent = len(data)
            self.inbox.clear()
        if sent < len(data):
            # Nothing is read until this has gone, so a client that does not read cannot fill memory.
            self.unsent = memoryview(data)[sent:]
            self.server._epoll.modify(self.sock, select.EPOLLOUT)
        elif self.unsent is not None:
            self.unsent = None
            self.server._epoll.modify(self.sock, select.EPOLLIN)


class StoreServer:
    """Takes over a listening socket and serves a fresh store on a daemon thread, until `close()`.

    With `apply`, that answers the requests, and there is no thread: call `serve` whenever `fileno` is readable.
    """

    def __init__(
        self,
        listener: socket.socket,
        key: bytes | None,
        apply: Callable[[Request, Client], None] | None = None,
    ) -> None:
        self._unix_name = os.urandom(NONCE_BYTES)
        self._key = key
        self._table = Table()
        self._apply = apply or self._table.apply
        self._connections: dict[int, _Connection] = {}
        self._strangers: dict[_Connection, None] = {}
        self._last_reply, self._last_frame = DONE, codec.frame(DONE)
        self._accept_resumes_at: float | None = None
        self._pid = os.getpid()
        with ExitStack() as opened:  # not the listener, with which the caller may try again
            address = wire.unix_address(self._unix_name)
            unix = opened.enter_context(socket.create_server(address, family=socket.AF_UNIX, backlog=1024))
            self._listeners = {sock.fileno(): sock for sock in (listener, unix)}
            self._stop_reader, self._stop_writer = (opened.enter_context(end) for end in socket.socketpair())
            self._epoll = opened.enter_context(select.epoll())
            for sock in (listener, unix, self._stop_reader):
                sock.setblocking(False)
                self._epoll.register(sock, select.EPOLLIN)
            self._thread = (
                None if apply else threading.Thread(target=self._run, name="elaunch-store", daemon=True)
            )
            if self._thread:
                self._thread.start()
            opened.pop_all()

    def close(self) -> None:
        """Closes the listener and every connection. A second call, or one in a forked child, does nothing."""
        if os.getpid() == self._pid:
            _hang_up(self._stop_writer)
            if self._thread is None:
                self._hang_up_all()
            elif threading.current_thread() is not self._thread:
                self._thread.join()

    def fileno(self) -> int:
        return self._epoll.fileno()

    def serve(self, timeout_s: float | None = 0) -> bool:
        """Serves the sockets that are ready within that time. Returns False once the server has been closed."""
        for fd, _ in self._epoll.poll(timeout_s, 256):
            if connection := self._connections.get(fd):
                if not self._advance(connection):
                    self._drop(connection)
            elif listener := self._listeners.get(fd):
                self._accept(listener)
            elif fd == self._stop_reader.fileno():
                return False
        if self._accept_resumes_at is not None and time.monotonic() >= self._accept_resumes_at:
            self._accept_resumes_at = None
            for fd in self._listeners:
                self._epoll.modify(fd, select.EPOLLIN)
        return True

    def _run(self) -> None:
        try:
            while self.serve(None if self._accept_resumes_at is None else _ACCEPT_PAUSE_S):
                pass
        finally:
            self._hang_up_all()
            del self._table, self._apply, self._last_reply, self._last_frame

    def _hang_up_all(self) -> None:
        for sock in (*self._listeners.values(), self._stop_reader):
            _hang_up(sock)
        for connection in self._connections.values():
            _hang_up(connection.sock)
        self._epoll.close()
        self._connections.clear()
        self._strangers.clear()

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError as error:
            if error.errno in _OUT_OF_RESOURCES:
                # The listener stays readable, and would keep this thread spinning.
                self._epoll.modify(listener, 0)
                self._accept_resumes_at = time.monotonic() + _ACCEPT_PAUSE_S
            return
        try:
            wire.tune(sock)
            connection = _Connection(sock, self)
            self._epoll.register(sock, select.EPOLLIN)
        except OSError:
            sock.close()
            return
        if len(self._strangers) >= MAX_STRANGERS:  # a real client dials again
            self._drop(next(iter(self._strangers)))
        self._connections[sock.fileno()] = connection
        self._strangers[connection] = None
        connection.send(connection.handshake.greet(self._unix_name))

    def _advance(self, connection: _Connection) -> bool:
        """Does what the socket is ready for. Returns False if the connection has ended or broke the protocol."""
        inbox = connection.inbox
        if connection.unsent is not None:
            connection.send(connection.unsent)
            connection.send_pieces()
        else:
            try:
                data = connection.sock.recv(wire.READ_BYTES)
                inbox += connection.encryption.decrypt(data) if connection.encryption else data
            except BlockingIOError:
                return True
            except OSError:
                return False
            if not data:
                return False
        if connection in self._strangers:
            return self._check_hello(connection)
        while len(inbox) >= 4 and connection.unsent is None:
            (size_bytes,) = codec.HEADER.unpack_from(inbox)
            if size_bytes > MAX_MESSAGE_BYTES:
                return False
            if len(inbox) < 4 + size_bytes:
                break
            try:
                request = _decode(inbox[4 : 4 + size_bytes])
            except (DecodeError, UnicodeError, MemoryError):
                return False
            del inbox[: 4 + size_bytes]
            if type(request) is GiveUp:
                connection.give_up()
            elif connection.withdraw is None:
                self._apply(request, connection)
            else:
                return False
        return True

    def _check_hello(self, connection: _Connection) -> bool:
        inbox = connection.inbox
        if len(inbox) > HELLO.size or not wire.MAGIC.startswith(inbox[: len(wire.MAGIC)]):
            return False
        if len(inbox) < HELLO.size:
            return True
        answer = connection.handshake.answer_hello(inbox)
        connection.send(answer)
        if answer == REFUSAL:
            return False
        if connection.handshake.encrypts:
            try:
                connection.encryption = wire.Encryption(*connection.handshake.keys(dialled=False))
            except OSError:
                # No descriptor is free to import the cipher with, and the client is told by the reset.
                return False
        inbox.clear()
        del self._strangers[connection]
        return True

    def _drop(self, connection: _Connection) -> None:
        if connection.withdraw is not None:
            connection.withdraw()
            connection.withdraw = None
        self._strangers.pop(connection, None)
        del self._connections[connection.sock.fileno()]
        self._epoll.unregister(connection.sock)
        _hang_up(connection.sock)


def _hang_up(sock: socket.socket) -> None:
    # Closing alone would leave the socket open in a forked child.
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()
