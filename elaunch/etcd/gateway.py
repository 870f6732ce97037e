"""Blocking, thread-safe requests and watches, with fail-over between members and token renewal.

Bodies are the gateway's own JSON: keys and values in base64, int64 as strings, zero fields left out.
"""

import contextlib
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from elaunch.errors import ConfigError
from elaunch.etcd.endpoints import Endpoint

Json = dict[str, Any]

# gRPC status codes.
NOT_FOUND = 5
FAILED_PRECONDITION = 9
_PERMISSION_DENIED = 7
_UNAUTHENTICATED = 16
_PASSING = {1, 2, 4, 13, 14}  # cancelled, unknown, deadline exceeded, internal, unavailable

_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError, urllib3.connection.HTTPException)
_STALE_TOKEN_WORDS = ("invalid auth token", "revision of auth store is old")
_REFUSED_WORDS = ("authentication failed", "user name is empty", "permission denied", "CommonName")
_TLS_REFUSED_WORDS = ("CERTIFICATE_VERIFY_FAILED", "ALERT_", "WRONG_VERSION_NUMBER")


class EtcdUnavailable(ConnectionError):
    """No answer. A write may still have been committed."""


class EtcdRefused(ConfigError):
    """The credentials, the TLS settings or the endpoint are wrong."""


class EtcdError(RuntimeError):
    """etcd answered with an error, and changed nothing."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Credentials:
    tls: bool = False
    ca_cert: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password: str = field(default="", repr=False)

    def ssl_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_cert)
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            files = ", ".join(filter(None, (self.ca_cert, self.cert, self.key)))
            raise ConfigError(
                f"cannot load the TLS files {files}: {error}. Give readable PEM files, the key without a passphrase."
            ) from None
        return context


def prefix_end(prefix: bytes) -> bytes:
    """The `range_end` that selects every key under a prefix."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1]) if stem else b"\0"


class Gateway:
    """One cluster. Bodies may hold `bytes`, which go out as base64."""

    def __init__(self, endpoints: Sequence[Endpoint], credentials: Credentials | None = None) -> None:
        self._endpoints = list(endpoints)
        self._credentials = credentials = credentials or Credentials()
        tls = credentials.tls or any(endpoint.scheme == "https" for endpoint in endpoints)
        self._tls: dict[str, Any] = {"ssl_context": credentials.ssl_context()} if tls else {}
        pool = urllib3.HTTPSConnectionPool if tls else urllib3.HTTPConnectionPool
        self._pools = [pool(host, port, maxsize=8, **self._tls) for host, port, _ in endpoints]
        self._current = 0
        self._token: str | None = None
        self._watches: set[Watch] = set()
        self._lock = threading.Lock()
        self.local_address: str | None = None  # the address from which we last reached a member

    def post(self, path: str, body: Json, timeout_s: float) -> Json:
        """One attempt on the current member. After `EtcdUnavailable`, the next call tries the next member."""
        member = self._current
        try:
            return self._send(member, path, body, self._headers(member, timeout_s), timeout_s)
        except EtcdError as error:
            if error.code != _UNAUTHENTICATED:
                raise
        self._token = None
        return self._send(member, path, body, self._headers(member, timeout_s), timeout_s)

    def watch(self, create_request: Json, timeout_s: float) -> "Watch":
        """A watch that breaks after `timeout_s` of silence. It connects when iterated."""
        return Watch(self, create_request, timeout_s)

    def close(self) -> None:
        self._break_watches()
        for pool in self._pools:
            pool.close()

    def _headers(self, member: int, timeout_s: float) -> dict[str, str]:
        # Without this header, a member that lost its quorum leaves requests and watches hanging.
        headers = {"Grpc-Metadata-hasleader": "true"}
        token = self._token
        if token is None and self._credentials.user:
            login = {"name": self._credentials.user, "password": self._credentials.password}
            try:
                token = self._send(member, "auth/authenticate", login, headers, max(timeout_s, 3))["token"]
            except EtcdError as error:
                if error.code != FAILED_PRECONDITION:  # which says that authentication is off
                    raise
                token = ""
            self._token = token
        return headers | {"Authorization": token} if token else headers

    def _send(self, member: int, path: str, body: Json, headers: dict[str, str], timeout_s: float) -> Json:
        try:
            reply = self._pools[member].urlopen(
                "POST",
                f"/v3/{path}",
                msgspec.json.encode(body),
                headers,
                retries=False,
                timeout=timeout_s,
                preload_content=False,
            )
            if self.local_address is None and (sock := getattr(reply.connection, "sock", None)):
                self.local_address = sock.getsockname()[0]
            data = reply.read()
        except _NETWORK_ERRORS as error:
            raise self._network_failure(member, error) from None
        return self._decode(member, data, reply.status)

    def _decode(self, member: int, data: bytes, status: int) -> Json:
        try:
            reply = msgspec.json.decode(data, type=Json)
        except msgspec.DecodeError:
            text = data[:200].decode(errors="replace").strip()
            if status >= 500:  # a proxy with no member behind it
                raise self._unavailable(member, f"HTTP {status}") from None
            raise self._failure(member, _PERMISSION_DENIED, f"HTTP {status}, {text!r}") from None
        error = reply.get("error")
        if status != 200 or error:
            detail = error if isinstance(error, dict) else reply  # streams nest their errors
            code = detail.get("code") or detail.get("grpc_code") or 2
            raise self._failure(member, code, str(detail.get("message", error)))
        result: Json = reply.get("result", reply)
        return result

    def _failure(self, member: int, code: int, message: str) -> Exception:
        if any(words in message for words in _STALE_TOKEN_WORDS):
            self._token = None
            return EtcdError(_UNAUTHENTICATED, message)
        if code == _PERMISSION_DENIED or any(words in message for words in _REFUSED_WORDS):
            self._token = None
            return EtcdRefused(
                f"etcd at {self._endpoints[member]} refused the request ({message}). Check the endpoint, "
                "the protocol, the user and password, and the user's right to read and write the key prefix."
            )
        return self._unavailable(member, message) if code in _PASSING else EtcdError(code, message)

    def _network_failure(self, member: int, error: BaseException) -> Exception:
        while cause := error.__cause__ or next((a for a in error.args if isinstance(a, Exception)), None):
            error = cause
        unavailable = self._unavailable(member, getattr(error, "strerror", None) or str(error))
        if any(words in str(error) for words in _TLS_REFUSED_WORDS):
            return EtcdRefused(
                f"TLS with etcd at {self._endpoints[member]} failed ({error}). "
                "Check the protocol, the CA certificate, and the client certificate and key."
            )
        return unavailable

    def _unavailable(self, member: int, why: str) -> EtcdUnavailable:
        with self._lock:
            moved = self._current == member and len(self._endpoints) > 1
            if moved:
                self._current = (member + 1) % len(self._endpoints)
        if moved:  # a frozen member would leave its watches silent
            self._break_watches()
        return EtcdUnavailable(f"{self._endpoints[member]}: {why}")

    def _break_watches(self) -> None:
        for watch in list(self._watches):
            watch.close()


class Watch:
    """Yields lists of events, and ends when it breaks, times out or is compacted: read again, then watch anew."""

    def __init__(self, gateway: Gateway, create_request: Json, timeout_s: float) -> None:
        self._gateway = gateway
        self._request = msgspec.json.encode({"create_request": create_request})
        self._timeout_s = timeout_s
        self._socket: socket.socket | None = None
        self._closed = False

    def __iter__(self) -> Iterator[list[Json]]:
        gateway, member = self._gateway, self._gateway._current
        host, port, _ = gateway._endpoints[member]
        kind = HTTPSConnection if gateway._tls else HTTPConnection
        connection = kind(host, port, timeout=self._timeout_s, **gateway._tls)
        gateway._watches.add(self)
        try:
            headers = gateway._headers(member, self._timeout_s)
            connection.request("POST", "/v3/watch", self._request, headers, preload_content=False)
            self._socket = connection.sock
            if self._closed:
                return
            reply = connection.getresponse()
            for line in reply:
                result = gateway._decode(member, line, reply.status)
                if result.get("canceled"):
                    if not result.get("compact_revision"):  # an expired token arrives this way
                        gateway._token = None
                    return
                if events := result.get("events"):
                    yield events
        except (*_NETWORK_ERRORS, EtcdError, EtcdRefused):
            return  # the read that follows meets the same fault, and reports it
        finally:
            gateway._watches.discard(self)
            connection.close()

    def close(self) -> None:
        """Ends the iteration, from any thread."""
        self._closed = True
        if self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(
                    self._socket, socket.SHUT_RDWR
                )  # beneath TLS, which is not thread-safe
