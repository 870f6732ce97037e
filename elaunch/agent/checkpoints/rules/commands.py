"""Defines what the rules have the holder do, besides the folder's commands and the notices to the agent.

Each command ends by itself, with its result or a `CheckpointError`.
"""

from typing import Any

from msgspec import Struct

from elaunch.agent.checkpoints.rules.messages import HolderNode, PeerRequest
from elaunch.checkpoint.layout import ShareRecord
from elaunch.checkpoint.records import CheckpointId, WritingRun
from elaunch.checkpoint.rules.folder import Place


class Buffer(Struct, frozen=True, array_like=True):
    id: int
    capacity: int


class ShareIn(Struct, frozen=True):
    """Names a share and its buffer. A command fails with `Unavailable` if the buffer has been used again."""

    buffer: Buffer
    checkpoint: CheckpointId
    rank: int


class Call(Struct, frozen=True):
    """Ask another holder. It may work for long, but `silence_s` without a sign of life gives `Unanswered`."""

    peer: HolderNode
    request: PeerRequest
    reply_type: Any
    silence_s: float


class FindHolder(Struct, frozen=True):
    """Ask an agent for its holder's port. The result is 0 if it has none, and is not to start one."""

    agent: HolderNode
    start: bool
    silence_s: float


class ReadOthers(Struct, frozen=True):
    """Have the agent list the job's other nodes."""


class Allocate(Struct, frozen=True):
    """Reserve a buffer. The result is None if the node cannot spare it."""

    size: int
    to_load: bool = False  # `Load` comes next, and takes the pages as it goes


class Free(Struct, frozen=True):
    buffer: Buffer


class Check(Struct, frozen=True):
    """Fail with `Damaged` unless the share matches its digests."""

    share: ShareIn


class Inspect(Struct, frozen=True):
    """Compute the share's digests, and look for new values that are not finite. The result is its `ShareInfo`."""

    share: ShareIn


class Load(Struct, frozen=True):
    """Fill the buffer from storage, and check it."""

    share: ShareIn
    place: Place
    record: ShareRecord


class Download(Struct, frozen=True):
    """Fill the buffer from another holder, and check it."""

    share: ShareIn
    source: HolderNode


class Write(Struct, frozen=True):
    """Check the share, and then write it to storage."""

    share: ShareIn
    place: Place
    run: WritingRun
    stall_s: float
    again: bool = False
    apart: bool = False  # as in `Repository.write`
