"""Connections between voters, whose end can prove that an agent has ended.

A reset or a refusal may come from a firewall, and a close from a proxy. So a lifeline proves an end only if:
- It was closed in order. An agent does not do that while it lives, and a kernel does it for a process that has died.
  Its holder sends nothing, since unread data would turn that close into a reset.
- Both ends saw the same addresses and ports, so nothing between them ends connections of its own.
- The agent's port refuses just after that, or belongs to another program or agent.

Any other fault is only a missing proof. The holder dials again, and the rules wait for the node's lease instead.
"""

import asyncio
import contextlib
import math
import socket
import struct
from collections.abc import Callable, Iterator

from elaunch.endpoints import probe_when_idle
from elaunch.net.calls import SERVICE, PeerError, Peers, decode_body, exchange
from elaunch.net.channel import Channel, Closed, WrongSecret, WrongService
from elaunch.rendezvous.protocol.messages import Message
from elaunch.rendezvous.protocol.records import Member, peer_endpoint
from elaunch.rendezvous.protocol.succession.messages import Died, Heard, Standing
from elaunch.timing import backoff, boot_time

_VERB = "lifeline"
_MAX_HELD = 1024
_CONNECT_TIMEOUT_S = 3.0
_REFUSAL_WITHIN_S = 3.0
_LONGEST_PAUSE_S = 2.0
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

_Ends = tuple[str, int, str, int]  # the address and port of the agent, and those of the holder


class Lifelines:
    def __init__(self, peers: Peers, post: Callable[[Message], None]) -> None:
        self.standing: Standing | None = None
        self._peers, self._post = peers, post
        self._held: set[Channel] = set()  # by other nodes
        peers.offer_channel(_VERB, str, self._serve)

    def send_standing(self) -> None:
        for channel in list(self._held):
            self._send(channel)

    async def keep(self, member: Member) -> None:
        """Dials that node again after each break, until it has ended or this is cancelled."""
        pauses = _pauses()
        last: Standing | None = None
        closed_at = -math.inf
        while not (last and last.role == "ended"):
            try:
                channel, is_direct = await self._dial(member)
            except (ConnectionRefusedError, WrongService, WrongSecret, PeerError):
                if last and boot_time() - closed_at < _REFUSAL_WITHIN_S:
                    self._post(Died(last))
                    return
            except OSError:
                pass  # A dying agent's port resets before it refuses, so `last` is kept for the next try.
            else:
                last, closed_at, opened_at = None, -math.inf, boot_time()
                with contextlib.closing(channel), contextlib.suppress(OSError):
                    try:
                        while True:
                            last = await channel.receive(Standing)
                            self._post(Heard(last))
                    except Closed:
                        closed_at = boot_time() if is_direct else -math.inf
                # One that keeps breaking at once, as with a standing too large to send, is not dialled at full speed.
                if closed_at > -math.inf or boot_time() - opened_at > _LONGEST_PAUSE_S:
                    pauses = _pauses()
            await asyncio.sleep(next(pauses))

    async def _dial(self, member: Member) -> tuple[Channel, bool]:
        """Returns a lifeline from the member, and whether nothing translates or relays it."""
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            channel = await Channel.connect(peer_endpoint(member), SERVICE, self._peers.secret)
            try:
                sock = channel.socket
                ends = _ends(sock.getpeername(), sock.getsockname())
                _keep_open(sock)
                error, body = await exchange(channel, _VERB, member.id)
                if error:
                    raise PeerError(error)
                return channel, decode_body(body, _Ends) == ends
            except BaseException:
                channel.close()
                raise

    async def _serve(self, node: str, channel: Channel) -> None:
        if not self.standing or node != self.standing.node:
            raise PeerError("it is gone, and another agent has its port")
        if len(self._held) >= _MAX_HELD:
            return
        sock = channel.socket
        _keep_open(sock)
        channel.send(("", _ends(sock.getsockname(), sock.getpeername())))
        self._held.add(channel)
        try:
            self._send(channel)
            await channel.receive(None)
        finally:
            self._held.discard(channel)

    def _send(self, channel: Channel) -> None:
        channel.send(self.standing)
        # If this process died now, the holder would take an older standing for its last.
        if channel.unsent_bytes:
            channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._held.discard(channel)
            channel.close()


def _pauses() -> Iterator[float]:
    return backoff(0.002, _LONGEST_PAUSE_S, factor=4)


def _ends(agent: tuple[str, int], holder: tuple[str, int]) -> _Ends:
    """Returns the ends of a connection. A socket of both families shows IPv4 addresses with a prefix."""
    return agent[0].removeprefix("::ffff:"), agent[1], holder[0].removeprefix("::ffff:"), holder[1]


def _keep_open(sock: socket.socket) -> None:
    probe_when_idle(sock, after_s=60, every_s=10, probes=6)
