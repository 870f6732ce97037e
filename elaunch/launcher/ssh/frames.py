"""What the launcher and a remote agent send each other through ssh's standard input and output.

Arguments and the secret travel here, so no login shell reads them and no process list shows them.
"""

import json
from enum import IntEnum
from typing import Any

import elaunch
from elaunch import codec

# The remote's first line. Whatever comes before it is from the login shell.
GREETING_START = b"\x00elaunch-remote "
GREETING = GREETING_START + elaunch.__version__.encode() + b"\n"
MAX_FRAME_BYTES = 1 << 24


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
    NO_ROUND = (
        11  # it ends before the job's first round, so no other node can take a coordinator over from it
    )


Frame = tuple[Kind, bytes]


def record(kind: Kind, value: Any = None) -> bytes:
    """Frames the value as JSON, since MessagePack refuses the surrogates that stand for undecodable bytes."""
    return codec.frame((kind, json.dumps(value).encode()))
