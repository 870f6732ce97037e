"""Requests and watches, with fail-over between members and token renewal.

Bodies are the gateway's own JSON: keys and values in base64, int64 as strings, zero fields left out.
"""

import asyncio
import contextlib
import os
import random
import ssl
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from elaunch.endpoints import Endpoint, describe_network_error, is_loopback
from elaunch.errors import ConfigError
from elaunch.etcd.http import HttpConnection, NotHttp
from elaunch.threads import FileCalls

Json = dict[str, Any]

# gRPC status codes.
NOT_FOUND = 5
FAILED_PRECONDITION = 9
_PERMISSION_DENIED = 7
_UNAUTHENTICATED = 16
_PASSING = {1, 2, 4, 13, 14}  # cancelled, unknown, deadline exceeded, internal, unavailable

_MAX_IDLE_CONNECTIONS = 4
_LOGIN_TIMEOUT_S = 3.0  # hashing a password is slow on purpose
_STALE_TOKEN_WORDS = ("invalid auth token", "revision of auth store is old")
_REFUSED_WORDS = ("authentication failed", "user name is empty", "permission denied", "CommonName")
_TLS_REFUSED_WORDS = ("CERTIFICATE_VERIFY_FAILED", "ALERT_", "WRONG_VERSION_NUMBER")


class EtcdUnavailable(ConnectionError):
    """etcd gave no answer. A write may still have been committed."""


class EtcdRefused(ConfigError):
    """The credentials, the TLS settings or the endpoint are wrong."""


class EtcdError(RuntimeError):
    """etcd answered with an error, and changed nothing."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_over_quota(self) -> bool:
        return "database space exceeded" in str(self)  # its code is also that of "too many requests"


@dataclass(frozen=True)
class Credentials:
    tls: bool = False
    ca_cert: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password: str = field(default="", repr=False)

    def check_password_is_safe(self, endpoints: Sequence[Endpoint]) -> None:
        """Raises if the password would cross a network in the clear, and no `http://` says that this is meant."""
        if not self.user or self.tls or any(endpoint.scheme == "https" for endpoint in endpoints):
            return
        for endpoint in endpoints:
            if endpoint.scheme != "http" and not is_loopback(endpoint.host):
                raise ConfigError(
                    f"the etcd password would travel to {endpoint} unencrypted. Use TLS, "
                    f"or write the endpoint as http://{endpoint} if you trust the network."
                )

    def ssl_context(self) -> ssl.SSLContext:
        ca_cert, cert, key = paths = [
            os.path.expanduser(path) if path else None for path in (self.ca_cert, self.cert, self.key)
        ]
        try:
            context = ssl.create_default_context(cafile=ca_cert)
            if cert:
                context.load_cert_chain(cert, key, password="")
        except OSError as error:
            files = ", ".join(filter(None, paths))
            raise ConfigError(
                f"cannot load the TLS files {files}: {error}. Give readable PEM files, the key without a passphrase."
            ) from None
        return context


def prefix_end(prefix: bytes) -> bytes:
    """Returns the `range_end` that selects every key under a prefix."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1]) if stem else b"\0"


class Gateway:
    """The client of one cluster. Bodies may hold `bytes`, which go out as base64."""

    def __init__(self, endpoints: Sequence[Endpoint], credentials: Credentials) -> None:
        self.local_address: str | None = None  # the address from which we reached a member
        self._endpoints, self._credentials = list(endpoints), credentials
        tls = credentials.tls or any(endpoint.scheme == "https" for endpoint in endpoints)
        self._tls = credentials.ssl_context() if tls else None
        self._tls_files = FileCalls()
        # So that a job's nodes spread over the members. Programs often share a seed, hence the system's source.
        self._current = random.SystemRandom().randrange(len(endpoints))
        self._token: str | None = None
        self._idle: list[HttpConnection] = []  # these and the watches are to the current member
        self._watches: set[HttpConnection] = set()

    async def post(self, path: str, body: Json, timeout_s: float) -> Json:
        """Makes one attempt on the current member. After `EtcdUnavailable`, the next call tries the next member."""
        member = self._current
        try:
            return await self._send(member, path, body, await self._headers(member, timeout_s), timeout_s)
        except EtcdError as error:
            if error.code != _UNAUTHENTICATED:
                raise
        self._token = None
        return await self._send(member, path, body, await self._headers(member, timeout_s), timeout_s)

    async def watch(self, create_request: Json, silence_s: float) -> AsyncGenerator[list[Json], None]:
        """Yields lists of events. It ends when it breaks, is compacted or stays silent: read, then watch anew."""
        member, connection = self._current, None
        try:
            async with asyncio.timeout(silence_s):
                headers = await self._headers(member, silence_s)
                connection = await self._connection(member)
            self._watches.add(connection)
            connection.post("/v3/watch", headers, msgspec.json.encode({"create_request": create_request}))
            while member == self._current:
                async with asyncio.timeout(silence_s):
                    line = await connection.read(line=True)
                if not line:
                    return
                result = self._decode(member, line, connection.status)
                if result.get("canceled"):
                    if not result.get("compact_revision"):  # an expired token arrives this way
                        self._token = None
                    return
                if events := result.get("events"):
                    yield events
        except (OSError, EtcdError, EtcdRefused):
            return  # the read that follows meets the same fault, and reports it
        finally:
            if connection:
                self._watches.discard(connection)
                connection.close()

    def close(self) -> None:
        """Ends the watches, and hangs up."""
        for connection in self._watches:
            connection.close()
        self._close_idle()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _headers(self, member: int, timeout_s: float) -> dict[str, str]:
        # Without this header, a member that lost its quorum leaves requests and watches hanging.
        headers = {"Grpc-Metadata-hasleader": "true"}
        token = self._token
        if token is None and self._credentials.user:
            login = {"name": self._credentials.user, "password": self._credentials.password}
            try:
                reply = await self._send(
                    member, "auth/authenticate", login, headers, max(timeout_s, _LOGIN_TIMEOUT_S)
                )
            except EtcdError as error:
                if error.code != FAILED_PRECONDITION:  # which says that authentication is off
                    raise
                reply = {}
            token = self._token = reply.get("token", "")
        return headers | {"Authorization": token} if token else headers

    async def _connection(self, member: int) -> HttpConnection:
        while self._idle and member == self._current:
            if (connection := self._idle.pop()).usable:
                return connection
        connection = await HttpConnection.open(self._endpoints[member], self._tls)
        self.local_address = self.local_address or connection.local_address
        return connection

    async def _send(
        self, member: int, path: str, body: Json, headers: dict[str, str], timeout_s: float
    ) -> Json:
        connection = None
        try:
            async with asyncio.timeout(timeout_s):
                connection = await self._connection(member)
                connection.post(f"/v3/{path}", headers, msgspec.json.encode(body))
                data, status = await connection.read(), connection.status
            if member == self._current and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append(connection)
                connection = None
        except OSError as error:
            raise await self._network_failure(member, error) from None
        finally:
            if connection:
                connection.close()
        return self._decode(member, data, status)

    def _decode(self, member: int, data: bytes, status: int) -> Json:
        try:
            reply = msgspec.json.decode(data, type=Json)
        except msgspec.DecodeError:
            text = data[:200].decode(errors="replace").strip()
            if status >= 500:  # a proxy with no member behind it
                raise self._unavailable(member, f"HTTP {status}") from None
            if status == 404:
                raise self._no_gateway(member, "HTTP 404") from None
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

    def _no_gateway(self, member: int, why: str) -> EtcdRefused:
        self._unavailable(member, why)
        return EtcdRefused(
            f"{self._endpoints[member]} does not serve etcd's JSON gateway ({why}). Start etcd with "
            "--enable-grpc-gateway=true, and give a member's client port, or the port of its "
            "--listen-client-http-urls if it has that flag. A gRPC proxy serves no gateway."
        )

    async def _network_failure(self, member: int, error: OSError) -> Exception:
        if isinstance(error, NotHttp):
            return self._no_gateway(member, str(error))
        unavailable = self._unavailable(member, describe_network_error(error))
        if any(words in str(error) for words in _TLS_REFUSED_WORDS):
            # A long job outlasts certificates: look for renewed ones.
            with contextlib.suppress(ConfigError, TimeoutError):
                self._tls = await self._tls_files.run(self._credentials.ssl_context)
            return EtcdRefused(
                f"TLS with etcd at {self._endpoints[member]} failed ({error}). "
                "Check the protocol, the CA certificate, and the client certificate and key."
            )
        return unavailable

    def _unavailable(self, member: int, why: str) -> EtcdUnavailable:
        if self._current == member:
            self._close_idle()  # they may be as dead, and each would cost a time-out to find that out
            if len(self._endpoints) > 1:
                self._current = (member + 1) % len(self._endpoints)
                self.close()  # a frozen member would leave its watches silent
        return EtcdUnavailable(f"{self._endpoints[member]}: {why}")
