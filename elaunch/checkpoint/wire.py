"""Defines what a worker says to its holder. Each call has a connection of its own, so threads and forks share none."""

import os
import socket
from typing import Literal

from msgspec import Struct

from elaunch.auth import peer_of
from elaunch.checkpoint.records import CheckpointId, RankShare, ShareInfo, WritingRun
from elaunch.checkpoint.rules.folder import Place

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_RANGE_BYTES = 16 * 2**20

LocationKind = Literal["memory", "peer", "storage"]


class Request(Struct, tag=True, array_like=True):
    round: int
    rank: int


class Latest(Request):
    pass


class Chosen(Struct):
    checkpoint: CheckpointId
    shares: list[ShareInfo]
    folder: bytes | None
    was_chosen: bool


class Save(Request):
    """Asks for a `BufferGrant`. The buffer is the worker's until it sends `CommitSave` or hangs up."""

    ticket: int  # the same when the call is made again, so that the save counts once
    step: int
    share: RankShare
    at_sigterm: bool = False  # the script's handler makes it, so it is meant as the last
    # With these inodes, it wants one of those buffers. If none is free, the answer is None and the save is skipped.
    ready: list[int] | None = None


class Prepare(Request):
    """Asks for a buffer that later saves will get, as its capacity and descriptor, or None if all are known."""

    size: int | None  # with None, no new one is made
    known: list[int]


class SkipSave(Request):
    ticket: int


class Spill(Struct):
    """Has the worker write its share to storage itself."""

    place: Place
    run: WritingRun
    is_claimed: bool
    spared: list[CheckpointId]
    in_use: list[CheckpointId]


class BufferGrant(Struct):
    """Lets a save begin. It comes with a buffer's descriptor, unless the share is empty or is spilled."""

    checkpoint: CheckpointId
    spill: Spill | None
    capacity: int
    buffers: list[int]  # the inodes of all that the worker may be given again
    reserving_s: float


class CommitSave(Struct):
    cost_s: float
    wait_until_whole: bool
    share: RankShare | None  # with its baseline, or None if the copy must not be used
    is_tentative: bool = False  # another rank may give this save up, and that is no failure


class Due(Request):
    ticket: int
    calls: int


class Locate(Request):
    """Asks for the `Location` of a copy. The answer is None when there is no further one."""

    checkpoint: CheckpointId
    owner: int  # the rank that saved the share
    failed: list[LocationKind]


class Location(Struct):
    """Says where a copy is. One in memory comes with a descriptor, and one on a peer is read with `ReadRange`."""

    kind: LocationKind
    share: RankShare | None = None
    place: Place | None = None
    stamp: tuple[int, bytes] = (0, b"")  # the buffer has these bytes at this offset until it is used again


class ReadRange(Request):
    """Asks for the descriptor of a file that holds just these bytes of the share."""

    checkpoint: CheckpointId
    owner: int
    offset: int
    size: int


class Unreadable(Request):
    pass


class HasRoom(Request):
    size: int


AnyRequest = Latest | Save | Prepare | SkipSave | Due | Locate | ReadRange | Unreadable | HasRoom


def is_own_user(sock: socket.socket) -> bool:
    """Check the other end's user, since an abstract socket has no permissions and pickles pass through this one."""
    return peer_of(sock).uid in (os.geteuid(), 0)
