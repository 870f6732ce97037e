"""What the launcher and a remote agent send each other through ssh's standard input and output.

Arguments and the secret travel here, so no login shell reads them and no process list shows them.
"""

import json
import struct
from enum import IntEnum
from typing import Any

import elaunch

# The remote's first line. Whatever comes before it is from the login shell.
GREETING_START = b"\x00elaunch-remote "
GREETING = GREETING_START + elaunch.__version__.encode() + b"\n"
HEADER = struct.Struct("!BI")
MAX_PAYLOAD_BYTES = 1 << 24


class Kind(IntEnum):
    # To the remote.
    PREPARE = 1
    START = 2
    SIGNAL = 3
    HEARTBEAT = 4
    # From it. The first two hold raw bytes, where all others hold JSON.
    STDOUT = 5
    STDERR = 6
    READY = 7
    MESSAGE = 8
    VERDICT = 9
    STORING = 10  # it has a last checkpoint to store, which may outlast the workers' grace


def frame(kind: Kind, payload: bytes) -> bytes:
    return HEADER.pack(kind, len(payload)) + payload


def record(kind: Kind, value: Any = None) -> bytes:
    """The standard library's JSON keeps the surrogates that stand for an argument's undecodable bytes."""
    return frame(kind, json.dumps(value).encode())


def parse_header(header: bytes) -> tuple[Kind, int]:
    """Raises `ValueError` when something else has written to the stream."""
    kind, size = HEADER.unpack(header)
    if size > MAX_PAYLOAD_BYTES:
        raise ValueError(f"a frame of {size} bytes")
    return Kind(kind), size
