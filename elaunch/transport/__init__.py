"""Authenticated ZeroMQ links and shared memory between workers. `Mesh` explains their use.

This package lies under `elaunch.rpc` and `elaunch.collectives` and is not public.
"""

from elaunch.transport.cards import Card, local_address
from elaunch.transport.errors import ForkedError, MeshClosed, PeerLost
from elaunch.transport.inbox import Message
from elaunch.transport.mesh import Mesh
from elaunch.transport.options import LinkOptions
from elaunch.transport.wire import CHUNK_BYTES, CHUNKS_AHEAD

__all__ = [
    "CHUNKS_AHEAD",
    "CHUNK_BYTES",
    "Card",
    "ForkedError",
    "LinkOptions",
    "Mesh",
    "MeshClosed",
    "Message",
    "PeerLost",
    "local_address",
]
