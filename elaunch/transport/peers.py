"""The peers that a mesh has pinned, their links, and the rules by which one is lost."""

import os
import threading
from dataclasses import dataclass, field
from functools import partial

import zmq

from elaunch import linux
from elaunch.transport import wire
from elaunch.transport.cards import Card
from elaunch.transport.encryption import Decryptor, LinkKeys
from elaunch.transport.errors import MeshClosed, PeerLost
from elaunch.transport.event_loop import EventLoop
from elaunch.transport.inbox import Inbox
from elaunch.transport.link import ESTABLISHED, REFUSED, OutgoingLink
from elaunch.transport.security import Socket

# A peer's goodbye and last messages travel on other connections than the one that we see break.
_LAST_MESSAGES_S = 0.15
_EXIT_POLL_S = 0.25


@dataclass
class Peer:
    card: Card
    links: dict[int, OutgoingLink] = field(default_factory=dict)  # by channel
    pidfd: int | None = None
    broken: bool = False  # a link has broken, so the peer is about to be declared lost
    loss: PeerLost | None = None


class PeerTable:
    """Pins and watches peers. Private methods run on the watch thread, and public ones on any.

    A rank is pinned to one incarnation for good. Its loss is final, and each inbox reports it once.
    """

    def __init__(
        self,
        context: zmq.Context[Socket],
        key: bytes,
        link_keys: LinkKeys,
        own: Card,
        heartbeat_s: float,
        loop: EventLoop,
    ) -> None:
        self._context = context
        self._key = key
        self._link_keys = link_keys
        self._own = own
        self._heartbeat_s = heartbeat_s
        self._loop = loop
        self._watch_channel = len(own.ports) - 1
        self._lock = threading.RLock()
        self._closed = False
        self._watchers: dict[int, Peer] = {}  # by the id of their link to our watch channel
        # By rank, and whether it is for the pinned incarnation.
        self._notices: dict[tuple[int, bool], OutgoingLink] = {}
        self.inboxes: list[Inbox] = []
        self.pinned: dict[int, Peer] = {}

    def pin(self, card: Card) -> Peer:
        """Returns the rank's peer, which is that of `card` unless another incarnation came first."""
        with self._lock:
            if self._closed:
                raise MeshClosed
            if (peer := self.pinned.get(card.rank)) is None:
                peer = Peer(card)
                self.link(peer, self._watch_channel)
                self.pinned[card.rank] = peer
                if self._own.shares_processes(card):
                    self._loop.call(partial(self._on_local_peer, peer))
            return peer

    def link(self, peer: Peer, channel: int) -> OutgoingLink:
        with self._lock:
            if (link := peer.links.get(channel)) is not None:
                return link
            if self._closed:
                raise MeshClosed
            if peer.loss is not None:
                raise PeerLost(*peer.loss.args)
            heartbeat_s = self._heartbeat_s if channel == self._watch_channel else None
            link = OutgoingLink(
                self._context, self._key, self._own, peer.card, channel, heartbeat_s, self._link_keys
            )
            link.introduce()
            peer.links[channel] = link
            self._loop.call(partial(self._on_new_link, peer, link))
            return link

    def greet(self, channel: int, hello: bytes) -> tuple[int, Decryptor | None] | None:
        """Returns the rank of a link's sender and the link's decryptor, or None if the link is to be ignored."""
        own, link_id, body = self._own, wire.PREFIX.unpack_from(hello)[0], hello[wire.PREFIX.size :]
        card = Card.verify(self._key, body, own.incarnation, channel, link_id)
        if card is None or len(card.ports) != len(own.ports) or self._closed:
            return None
        try:
            peer = self.pin(card)
        except MeshClosed:
            return None
        is_pinned = peer.card.incarnation == card.incarnation
        # A lost peer ignored its first notice if it did not know us yet.
        if not is_pinned or (peer.loss is not None and not peer.loss.orderly):
            self._loop.call(partial(self._tell_dropped, card))
        if not is_pinned:
            return None
        if channel == self._watch_channel or not own.encrypts_with(card):
            return card.rank, None
        return card.rank, Decryptor(self._link_keys.for_link(card, card, own, channel, link_id))

    def drop(self, rank: int, reason: str) -> None:
        self._loop.call(partial(self._give_up, self.pinned[rank], reason))

    def acknowledge(self, channel: int, rank: int, position: int) -> None:
        self.pinned[rank].links[self._watch_channel].signal(wire.ACK, position, channel)

    def on_signal(self, socket: Socket) -> None:
        frame = socket.recv()
        if len(frame) < wire.PREFIX.size:
            return
        link_id, position, number, kind = wire.PREFIX.unpack_from(frame)
        if kind == wire.HELLO:
            if (greeted := self.greet(self._watch_channel, frame)) is not None:
                self._watchers[link_id] = self.pinned[greeted[0]]
        elif kind == wire.DROPPED:
            with self._lock:  # the notice can come before the `pin` that provoked it has returned
                dropper = self.pinned.get(number)
            if dropper is not None and dropper.card.incarnation == position:
                self._lose(dropper, "it has given this worker up as frozen, cut off or restarted")
        elif (peer := self._watchers.get(link_id)) is None:
            return
        elif kind == wire.ACK and number in peer.links:
            peer.links[number].acknowledge(position)
        elif kind == wire.BYE:
            self._lose(peer, "it has shut down", ending_channels=position)

    def _on_local_peer(self, peer: Peer) -> None:
        # A forked child keeps its dead parent's connections open, so watch the process itself.
        if peer.loss is not None:
            return
        try:
            peer.pidfd = linux.pidfd_open(peer.card.pid)
        except OSError:  # an old kernel, a sandbox, or a process that is gone already
            self._loop.after(_EXIT_POLL_S, partial(self._on_exit_poll, peer))
        else:
            self._loop.add_reader(peer.pidfd, partial(self._on_exit, peer))

    def _on_exit_poll(self, peer: Peer) -> None:
        if peer.loss is not None:
            return
        if _has_exited(peer.card.pid):
            self._on_exit(peer)
        else:
            self._loop.after(_EXIT_POLL_S, partial(self._on_exit_poll, peer))

    def _on_exit(self, peer: Peer) -> None:
        self._close_pidfd(peer)
        peer.broken = True
        self._loop.after(_LAST_MESSAGES_S / 2, partial(self._lose, peer, "its process has ended"))

    def _on_new_link(self, peer: Peer, link: OutgoingLink) -> None:
        if not link.monitor.closed:
            self._loop.add_reader(link.monitor, partial(self._on_link_event, peer, link))

    def _on_link_event(self, peer: Peer, link: OutgoingLink) -> None:
        event = link.next_event()
        if event == ESTABLISHED:
            link.established = True
        elif not peer.broken:
            peer.broken = True
            if event & REFUSED:
                reason = "it refused the link, so it has another key or has restarted"
            elif link.established:
                reason = f"its connection closed, or it was silent for {self._heartbeat_s:g} s"
            else:
                reason = f"it cannot be reached at {peer.card.address}"
            self._loop.after(_LAST_MESSAGES_S, partial(self._give_up, peer, reason))

    def _give_up(self, peer: Peer, reason: str) -> None:
        if peer.loss is None:
            self._lose(peer, reason)
            self._tell_dropped(peer.card)

    def _lose(self, peer: Peer, reason: str, ending_channels: int | None = None) -> None:
        with self._lock:
            if peer.loss is not None:
                return
            peer.loss = loss = PeerLost(peer.card.rank, reason, orderly=ending_channels is not None)
        self._close_pidfd(peer)
        for link in peer.links.values():
            self._loop.remove_reader(link.monitor)
            link.close(partial(PeerLost, *loss.args))
            link.release_ring()
        for channel, inbox in enumerate(self.inboxes):
            if (ending_channels or 0) >> channel & 1:
                # The channel reports the loss itself on reading the link's END, unless that never comes.
                self._loop.after(self._heartbeat_s, partial(inbox.report, loss))
            else:
                inbox.report(loss)

    def _tell_dropped(self, card: Card) -> None:
        """Tells a peer that it was given up. If it is frozen, the notice waits in a new link until it runs again."""
        addressee = (card.rank, card.incarnation == self.pinned[card.rank].card.incarnation)
        self._close_notice(addressee)
        self._notices[addressee] = link = OutgoingLink(
            self._context, self._key, self._own, card, self._watch_channel, heartbeat_s=0
        )
        link.signal(wire.DROPPED, self._own.incarnation, self._own.rank)
        self._loop.add_reader(link.monitor, partial(self._on_notice_event, addressee))

    def _on_notice_event(self, addressee: tuple[int, bool]) -> None:
        if self._notices[addressee].next_event() != ESTABLISHED:  # nobody is left to tell
            self._close_notice(addressee)

    def _close_notice(self, addressee: tuple[int, bool]) -> None:
        if link := self._notices.pop(addressee, None):
            self._loop.remove_reader(link.monitor)
            link.close(MeshClosed)

    def _close_pidfd(self, peer: Peer) -> None:
        if peer.pidfd is not None:
            self._loop.remove_reader(peer.pidfd)
            os.close(peer.pidfd)
            peer.pidfd = None

    def close(self) -> list[OutgoingLink]:
        """Says goodbye, once the watch thread has stopped. Returns the links, which may still be flushing."""
        with self._lock:
            self._closed = True
        links = list(self._notices.values())
        for link in links:
            link.close(MeshClosed)
        for peer in self.pinned.values():
            self._close_pidfd(peer)
            flush = not peer.broken and peer.card is not self._own
            used = [channel for channel in peer.links if channel != self._watch_channel]
            peer.links[self._watch_channel].signal(wire.BYE, sum(1 << channel for channel in used))
            for channel, link in peer.links.items():
                link.close(MeshClosed, flush, end=channel in used)
                links.append(link)
        return links


def _has_exited(pid: int) -> bool:
    import psutil  # only kernels without pidfds need it

    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:  # /proc may hide a process that lives
        return not psutil.pid_exists(pid)
