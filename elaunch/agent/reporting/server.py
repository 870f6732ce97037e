"""A small HTTP server on threads of its own, so that it answers while the agent's loop does not."""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

MAX_CLIENTS = 32
_CLIENT_TIMEOUT_S = 10.0
_RETRY_S = 0.1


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
        self._closed = False
        self._accepting = threading.Thread(target=self._accept, name="elaunch http", daemon=True)
        self._accepting.start()

    def close(self) -> None:
        self._closed = True
        for connection in (self._listener, *self._clients.copy()):
            _hang_up(connection)
        self._accepting.join(1)
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                client, _ = self._listener.accept()
            except OSError:  # we are closing, or out of descriptors for now
                time.sleep(0 if self._closed else _RETRY_S)
                continue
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
