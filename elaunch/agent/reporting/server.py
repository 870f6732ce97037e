"""A small HTTP server on threads of its own, so that it answers while the agent's loop does not."""

import asyncio
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from elaunch.net.listener import accept_forever

MAX_CLIENTS = 32
_CLIENT_TIMEOUT_S = 10.0


class HttpReply(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


class HttpServer:
    def __init__(self, host: str, port: int, pages: Mapping[str, Callable[[], HttpReply]]) -> None:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._listener = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
        self.port: int = self._listener.getsockname()[1]
        self.pages = pages
        self._clients: dict[socket.socket, None] = {}  # oldest first
        self._loop = asyncio.new_event_loop()
        self._accepting = self._loop.create_task(accept_forever(self._listener, self._take))
        self._thread = threading.Thread(target=self._run, name="elaunch http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with suppress(RuntimeError):  # it is closed already
            self._loop.call_soon_threadsafe(self._accepting.cancel)
        for connection in (self._listener, *self._clients.copy()):
            _hang_up(connection)
        self._thread.join(1)

    def _run(self) -> None:
        with self._listener, closing(self._loop), suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._accepting)

    def _take(self, client: socket.socket) -> None:
        self._clients[client] = None
        for oldest in list(self._clients.copy())[:-MAX_CLIENTS]:  # idle clients must not lock out a probe
            _hang_up(oldest)
        try:
            threading.Thread(target=self._serve, args=[client], name="elaunch http", daemon=True).start()
        except RuntimeError:
            self._forget(client)

    def _serve(self, client: socket.socket) -> None:
        try:
            with suppress(OSError, RuntimeError):  # the client has gone, or the agent's loop has closed
                _Handler(client, ("", 0), self)  # type: ignore[arg-type]
        finally:
            self._forget(client)

    def _forget(self, client: socket.socket) -> None:
        del self._clients[client]
        client.close()


class _Handler(BaseHTTPRequestHandler):
    timeout = _CLIENT_TIMEOUT_S
    server: Any

    def do_GET(self) -> None:
        pages = self.server.pages
        page = pages.get(self.path.partition("?")[0].rstrip("/"))
        reply = page() if page else HttpReply(404, f"elaunch serves {' and '.join(pages)}\n".encode())
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "elaunch"

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
