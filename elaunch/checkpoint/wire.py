"""What a worker says to its node's holder. Each call has a connection of its own, so threads and forks share none."""

import os
import socket
import struct

from msgspec import Struct

from elaunch.checkpoint.records import CheckpointId, RankShare, WritingRun

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_RANGE_BYTES = 16 * 2**20


class Request(Struct, tag=True, array_like=True):
    round: int


class Latest(Request):
    saves: int


class Chosen(Struct):
    checkpoint: CheckpointId
    shares: list[RankShare]
    folder: bytes | None


class Save(Request):
    """Answered with `BufferGrant`. The buffer is the worker's until it sends `CommitSave` or hangs up."""

    serial: int
    step: int
    share: RankShare


class BufferGrant(Struct):
    """It comes with a buffer's descriptor, unless the share is empty or must go to `storage`."""

    checkpoint: CheckpointId
    run: WritingRun
    buffers: list[int]  # the inodes of all that the worker may be given again
    storage: bytes | None = None
    reserving_s: float = 0.0


class CommitSave(Struct):
    cost_s: float
    wait_until_whole: bool


class Due(Request):
    call: int
    saves: int


class Locate(Request):
    """Answered with `Location`, or None when there is no further copy."""

    checkpoint: CheckpointId
    rank: int
    whole: bool  # so it is worth fetching the share to this node
    failed: list[str]  # the kinds of location that did not serve


class Location(Struct):
    kind: str  # "memory" comes with a descriptor, "peer" is read with `ReadRange`, and "storage" has `root`
    root: bytes = b""


class ReadRange(Request):
    """Answered with the descriptor of a file that holds just these bytes of the share."""

    checkpoint: CheckpointId
    rank: int
    offset: int
    size: int


class HasRoom(Request):
    size: int


AnyRequest = Latest | Save | Due | Locate | ReadRange | HasRoom


def is_own_user(sock: socket.socket) -> bool:
    """An abstract socket has no permissions, and pickles pass through this one."""
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return uid in (os.geteuid(), 0)
