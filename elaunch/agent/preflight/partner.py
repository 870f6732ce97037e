"""One node's calls to the other node of its pair."""

import asyncio
import contextlib
import os
import time
from typing import Any

from msgspec import Struct

from elaunch.endpoints import describe_network_error
from elaunch.net.calls import PeerError, Peers
from elaunch.rendezvous.protocol.records import Member, peer_endpoint

MEET, DATA, FAILED = "preflight-meet", "preflight-data", "preflight-failed"
REACH_TIMEOUT_S = 3.0
BEGIN_TIMEOUT_S = 30.0  # for a partner that answers, but has yet to hear of the pass from the coordinator
TRANSFER_BYTES = 32 * 2**20
TRANSFER_TIMEOUT_S = 2.0

_CHUNK_BYTES = 256 * 1024
_RETRY_S = 0.05


class LinkError(Exception):
    """The partner cannot be reached. The text completes "node … failed preflight: "."""


class Ports(Struct):
    """The ports on which a pair's first node serves the command's job."""

    master: int = 0
    store: int = 0


class Partner:
    def __init__(self, peers: Peers, member: Member, pass_id: int) -> None:
        self.name, self._endpoint = member.name, peer_endpoint(member)
        self._peers, self._pass_id = peers, pass_id

    async def meet(self) -> Ports:
        """Returns once the partner is in this pass too."""
        began_at = answered_at = time.monotonic()
        while time.monotonic() - began_at < BEGIN_TIMEOUT_S:
            try:
                ports: Ports | None = await self._call(MEET, self._pass_id, Ports | None)
            except (OSError, PeerError) as error:
                if time.monotonic() - answered_at >= REACH_TIMEOUT_S:
                    raise LinkError(
                        f"it cannot reach {self.name} at {self._endpoint} ({describe_network_error(error)})"
                    ) from None
            else:
                if ports:
                    return ports
                answered_at = time.monotonic()
            await asyncio.sleep(_RETRY_S)
        raise LinkError(f"its partner {self.name} did not begin within {BEGIN_TIMEOUT_S:g} s")

    async def time_transfer(self) -> float:
        """Returns the seconds that `TRANSFER_BYTES` take. On a slow link they are worked out from the first part."""
        chunk, sent, began_at = os.urandom(_CHUNK_BYTES), 0, time.monotonic()
        try:
            while sent < TRANSFER_BYTES and time.monotonic() - began_at < TRANSFER_TIMEOUT_S:
                await self._call(DATA, chunk, None)
                sent += len(chunk)
        except (OSError, PeerError) as error:
            raise LinkError(
                f"it reaches {self.name}, but a transfer broke off after {sent:,} bytes "
                f"({describe_network_error(error)})"
            ) from None
        return (time.monotonic() - began_at) * TRANSFER_BYTES / sent

    async def tell_failure(self) -> None:
        """Tells the partner that our command failed, so that its own does not wait for ours until the time-out."""
        with contextlib.suppress(OSError, PeerError):
            await self._call(FAILED, self._pass_id, None)

    async def _call(self, verb: str, request: object, reply_type: Any) -> Any:
        return await self._peers.call(self._endpoint, verb, request, reply_type, REACH_TIMEOUT_S)
