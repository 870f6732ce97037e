"""One HTTP connection on asyncio. A blocking client on a thread costs far more CPU for each request."""

import asyncio
import ssl

import httptools

from elaunch.endpoints import Endpoint, probe_when_idle

MAX_UNREAD_BYTES = 256 * 2**20


class NotHttp(ConnectionError):
    """Something answers on that port, but not in HTTP/1."""


class HttpConnection(asyncio.Protocol):
    """Carries one request at a time. Any fault is an `OSError`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.status = 0
        self._endpoint = endpoint
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._complete = False
        self._error: OSError | None = None
        self._news = asyncio.Event()

    @classmethod
    async def open(cls, endpoint: Endpoint, tls: ssl.SSLContext | None) -> "HttpConnection":
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: cls(endpoint), endpoint.host, endpoint.port, ssl=tls))[1]

    @property
    def usable(self) -> bool:
        return self._error is None

    @property
    def local_address(self) -> str:
        return str(self._transport.get_extra_info("sockname")[0])

    def post(self, path: str, headers: dict[str, str], body: bytes) -> None:
        fields = {"Host": self._endpoint, "Content-Length": len(body), **headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self._complete = False
        self._transport.write(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + body)

    async def read(self, *, line: bool = False) -> bytes:
        """Returns the rest of the reply's body, or its next line. At the end it returns nothing."""
        while not (end := line and self._body.find(b"\n") + 1) and not self._complete:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        data = bytes(self._body[: end or None])
        del self._body[: len(data)]
        return data

    def close(self, why: str = "the connection was closed") -> None:
        self._error = self._error or ConnectionResetError(why)
        self._transport.abort()
        self._news.set()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        # A watch only listens, so nothing else tells it that the member behind a load balancer lost power.
        probe_when_idle(transport.get_extra_info("socket"), after_s=3, every_s=1, probes=3)

    def connection_lost(self, error: Exception | None) -> None:
        self._error = self._error or (error if isinstance(error, OSError) else None)
        self.close()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._error = self._error or NotHttp("its answer is not HTTP/1")
            self.close()
        if len(self._body) > MAX_UNREAD_BYTES:
            self.close(f"its answer is over the limit of {MAX_UNREAD_BYTES} bytes")
        self._news.set()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        self._complete = True
        if not self._parser.should_keep_alive():
            self.close()
