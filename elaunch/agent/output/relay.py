"""Carries the output of processes that outlive a successful job, which would otherwise die of SIGPIPE.

It runs under `python -I -S`, and ends when they have all closed their streams. Its argument is a list of `Route`s.
"""

import contextlib
import json
import os
import select
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

_READ_BYTES = 2**16
_HOLD_MS = 50


class Route(NamedTuple):
    source: int
    console: int | None  # a descriptor
    prefix: str  # of each line on the console
    log: str | None  # a path


def copy(route: Route) -> None:
    prefix, at_line_start = os.fsencode(route.prefix), True
    os.set_blocking(route.source, True)
    for data in _lines(route.source):
        if route.log:
            with contextlib.suppress(OSError), open(route.log, "ab") as file:
                file.write(data)
        if route.console is not None:
            lines = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
            _show(route.console, prefix + lines if at_line_start else lines)
            at_line_start = data.endswith(b"\n")
    if route.console is not None:
        os.close(route.console)


def _lines(fd: int) -> Iterator[bytes]:
    """Yields the stream in pieces that end with a line, unless its end is slow to come."""
    readable, held = select.poll(), b""
    readable.register(fd, select.POLLIN)
    with contextlib.suppress(OSError):  # A pseudo-terminal reports its end as EIO.
        while data := os.read(fd, _READ_BYTES):
            held += data
            if held.endswith(b"\n") or len(held) >= _READ_BYTES or not readable.poll(_HOLD_MS):
                yield held
                held = b""
    if held:
        yield held


def _show(fd: int, data: bytes) -> None:
    """Writes to the console. If that has been closed, the data is dropped, as the agent would drop it."""
    with contextlib.suppress(OSError):
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:
                writable = select.poll()
                writable.register(fd, select.POLLOUT)
                writable.poll()


if __name__ == "__main__" and not os.fork():  # The agent waits only for the parent.
    for fields in json.loads(sys.argv[1]):
        threading.Thread(target=copy, args=[Route(*fields)]).start()
