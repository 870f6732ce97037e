"""One worker's links to its peers."""

import atexit
import os
import resource
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import zmq

from elaunch.codec import Buffer
from elaunch.errors import ConfigError
from elaunch.locks import Lock
from elaunch.transport.cards import Card, card_key, check_reachable, host_identity, local_address
from elaunch.transport.encryption import LinkKeys
from elaunch.transport.errors import ForkedError, MeshClosed, PeerLost
from elaunch.transport.event_loop import EventLoop
from elaunch.transport.inbox import Inbox, Message, listen
from elaunch.transport.link import ESTABLISHED, OutgoingLink
from elaunch.transport.options import LinkOptions
from elaunch.transport.peers import PeerTable
from elaunch.transport.poller import POLL_S
from elaunch.transport.security import Authenticator, Socket
from elaunch.transport.wire import CHUNK_BYTES, MAX_HEADER_BYTES, WINDOW_BYTES

if TYPE_CHECKING:
    from elaunch.store import Store

_DESCRIPTORS_PER_LINK = 12
_MAX_RANKS, _MAX_PEERS_AT_ONCE = 2**31, 1024  # without a world size
_open_meshes: set["Mesh"] = set()


class Mesh:
    """Ordered, reliable messages to and from the other ranks, on a few independent channels.

        mesh = Mesh(PrefixStore("mine", store), rank, world_size, key=worker_key())
        mesh.connect(peer, timeout_s=60)
        mesh.send(peer, 0, b"header", memoryview(array).cast("B"))
        match mesh.receive(0, timeout_s=10):
            case Message(peer, header, data): ...
            case PeerLost() as loss: ...
            case None: ...  # check your deadline, and go round again

    Sending and receiving happen on the calling thread. A channel that nobody reads costs nothing and holds
    up only its own senders, so one channel can serve a background thread and another the program's own.

    The first incarnation seen of each rank, through `connect` or because it wrote to us, is pinned and
    watched. Messages from any other are dropped.

    With `key=None` anyone who can reach the ports can join: never unpickle what such a mesh receives.
    """

    def __init__(
        self,
        store: "Store",
        rank: int,
        world_size: int | None,
        *,
        key: bytes | None,
        channels: int = 1,
        info: bytes = b"",
        address: str | None = None,
        options: LinkOptions | None = None,
        poll_s: float = POLL_S,
    ) -> None:
        """Listens, and publishes its card in `store`, which no other mesh may use. Waits for nobody.

        With no `world_size`, any rank may turn up. `poll_s` is how long `receive` may poll before it sleeps.
        """
        if world_size is not None and not 0 <= rank < world_size:
            raise ConfigError(f"rank {rank} is outside a world of {world_size}. Give 0 to world_size - 1.")
        self.rank = rank
        self.world_size = world_size or _MAX_RANKS
        self.options = options = options or LinkOptions()
        self._store = store
        self._key = key or b""
        self._refusal: Callable[[], Exception] | None = None
        self._closing = Lock()
        self._links: dict[tuple[int, int], OutgoingLink] = {}
        address = address or local_address()
        incarnation = secrets.randbits(63)
        encrypted = options.encrypt and key is not None
        network, processes = ("", "") if options.tcp_only else host_identity()

        num_peers = world_size or _MAX_PEERS_AT_ONCE
        _allow_descriptors(num_peers * (channels + 1) * _DESCRIPTORS_PER_LINK)
        _keep_freed_chunks()
        self._context: zmq.Context[Socket] = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, min(self._context.get(zmq.SOCKET_LIMIT), 1024 + 16 * num_peers))
        self._context.linger = 0
        self._authenticator = Authenticator(self._context, self._key, incarnation)
        bind = partial(listen, self._context, self._key, incarnation, unix=bool(network))
        try:
            bound = [bind(channel, address, curve=False) for channel in range(channels)]
            sockets, ports = zip(*bound, bind(channels, address, curve=encrypted), strict=True)
        except ConfigError:
            self._context.destroy()
            raise
        link_keys = LinkKeys(self._key)
        self.card = Card(
            rank,
            incarnation,
            info,
            address,
            ports,
            encrypted,
            network,
            processes,
            os.getpid(),
            link_keys.public,
        )

        self._loop = EventLoop()
        self._peers = peers = PeerTable(
            self._context, self._key, link_keys, self.card, options.heartbeat_timeout_s, self._loop
        )
        self._inboxes = peers.inboxes = [
            Inbox(
                socket,
                partial(peers.greet, channel),
                self._authenticator.rings,
                partial(peers.acknowledge, channel),
                peers.drop,
                poll_s,
            )
            for channel, socket in enumerate(sockets[:-1])
        ]
        self._signals = sockets[-1]
        self._loop.add_reader(self._authenticator.socket, self._authenticator.answer)
        self._loop.add_reader(self._signals, partial(peers.on_signal, self._signals))
        self._loop.start()
        _open_meshes.add(self)
        try:
            store.set(card_key(rank), self.card.sign(self._key))
        except BaseException:
            self.close()
            raise

    def lookup(self, peer: int, timeout_s: float) -> Card:
        """Returns the rank's latest card without pinning it, or raises TimeoutError if there is none in time."""
        self.check_usable()
        if not 0 <= peer < self.world_size:
            raise ValueError(f"rank {peer} is outside a world of {self.world_size}")
        name = card_key(peer)
        deadline = time.monotonic() + timeout_s
        try:
            self._store.wait([name], timedelta(seconds=max(timeout_s, 0.001)))
        except (TimeoutError, RuntimeError) as error:  # torch's stores raise the latter
            if isinstance(error, TimeoutError) or time.monotonic() >= deadline:
                raise TimeoutError(f"rank {peer} did not join within {timeout_s:.3g} s") from None
            raise
        card = Card.verify(self._key, self._store.get(name))
        if card is None or card.rank != peer:
            raise ConfigError(
                f"rank {peer} has another secret or another version of elaunch than rank {self.rank}. "
                "Give every node the same ELAUNCH_TOKEN and version."
            )
        check_reachable(self.card, card)
        return card

    def connect(self, peer: int, timeout_s: float) -> Card:
        """Pins the rank, waiting for its card, and starts to watch it. Returns the pinned card."""
        if (card := self.pinned(peer)) is not None:
            check_reachable(self.card, card)
            return card
        return self._peers.pin(self.card if peer == self.rank else self.lookup(peer, timeout_s)).card

    def pin(self, card: Card) -> None:
        """Does what `connect` does, with a card that `lookup` has given."""
        if self.pinned(card.rank) is None:
            self._peers.pin(card)

    def pinned(self, peer: int) -> Card | None:
        self.check_usable()
        known = self._peers.pinned.get(peer)
        return known.card if known else None

    def lost(self, peer: int) -> PeerLost | None:
        """Returns why the pinned peer is gone, if it is. Its last messages may still wait in a channel."""
        known = self._peers.pinned.get(peer)
        return PeerLost(*known.loss.args) if known and known.loss else None

    def drop(self, peer: int, reason: str) -> None:
        """Gives a pinned peer up, from any thread, as if its heartbeats had stopped."""
        if self._refusal is None:
            self._peers.drop(peer, reason)

    def probe(self, card: Card, timeout_s: float | None) -> bool:
        """Returns whether that very incarnation answers now. A dead one fails at once, a frozen one in time."""
        self.check_usable()
        link = OutgoingLink(self._context, self._key, self.card, card, len(self._inboxes), heartbeat_s=0)
        deadline = time.monotonic() + (float("inf") if timeout_s is None else timeout_s)
        try:
            # In slices, since `close` cannot finish while this link is open.
            while not link.monitor.poll(int(min(max(deadline - time.monotonic(), 0), 0.25) * 1000) + 1):
                self.check_usable()
                if time.monotonic() >= deadline:
                    return False
            return link.next_event() == ESTABLISHED
        except zmq.ContextTerminated:
            raise MeshClosed from None
        finally:
            link.close(MeshClosed)

    def send(
        self,
        peer: int,
        channel: int,
        header: bytes,
        data: Buffer = b"",
        timeout_s: float | None = None,
        lend: bool = False,
    ) -> None:
        """Copies one message to a connected peer, from any thread. `data` is flat bytes, one chunk at most.

        Waits only while the peer has more than CHUNKS_AHEAD chunks' worth of this channel left to read.
        Raises TimeoutError, having sent nothing, or PeerLost. With `lend` the copy may be made later, so
        `data` must not change until `wait_for_loans` has succeeded.
        """
        if self._refusal is not None:
            raise self._refusal()
        if len(data) > CHUNK_BYTES or len(header) > MAX_HEADER_BYTES:
            raise ValueError(f"a message holds {CHUNK_BYTES} bytes of data and {MAX_HEADER_BYTES} of header")
        if (link := self._links.get((peer, channel))) is None:
            link = self._links[peer, channel] = self._peers.link(self._peers.pinned[peer], channel)
        if not link.send(header, data, timeout_s, lend):
            raise TimeoutError(f"rank {peer} took no data for {timeout_s:.3g} s")

    def wait_for_room(self, peer: int, channel: int, timeout_s: float | None) -> bool:
        """Waits until a `send` of any size would not. Returns False if the time ran out."""
        self.check_usable()
        link = self._links.get((peer, channel))
        return link is None or link.wait_for_room(timeout_s)

    def wait_for_loans(self, peer: int, channel: int, timeout_s: float | None) -> bool:
        """Waits until the peer has read what was lent, or is lost. Returns False if the time ran out."""
        self.check_usable()
        return self._links[peer, channel].wait_for_loans(timeout_s)

    def receive(self, channel: int, timeout_s: float | None = None) -> Message | PeerLost | None:
        """Returns the channel's next message. Only one thread at a time may call it.

        Each channel returns each pinned peer's loss once, after that peer's last message. None means that
        the time ran out or the wait was woken, by `wake` or by the mesh itself: callers loop.
        """
        if self._refusal is not None:
            raise self._refusal()
        return self._inboxes[channel].receive(timeout_s)

    def wake(self, channel: int) -> None:
        """Makes the channel's current or next wait return None."""
        if self._refusal is None:
            self._inboxes[channel].wake()

    def check_usable(self) -> None:
        """Raises if the mesh is closed or is a parent's. Call it before taking a lock that a fork may have copied."""
        if self._refusal is not None:
            raise self._refusal()

    def close(self) -> None:
        """Delivers what was sent, tells the peers, and makes every call raise MeshClosed. Runs at exit."""
        if self not in _open_meshes:
            return
        with self._closing:
            if self._refusal is not None:
                return
            self._refusal = MeshClosed
            self._loop.stop()
            links = self._peers.close()
            for inbox in self._inboxes:
                inbox.close()
            self._signals.close()
            self._authenticator.socket.close()
            self._context.term()
            for link in links:
                link.release_ring()
            for ring in self._authenticator.rings.values():
                ring.close()
            _open_meshes.discard(self)


def _allow_descriptors(count: int) -> None:
    """Raises the soft limit, often 1,024, if this many more descriptors would crowd it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and count > soft // 4:
        wanted = soft + count
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _keep_freed_chunks() -> None:
    """Keeps glibc from handing each freed chunk back to the kernel, only to fault it in again for the next.

    After freeing one large block it keeps up to twice that much (mallopt(3), M_MMAP_THRESHOLD). The block is
    never touched, and a threshold that the user has set stays as it is.
    """
    bytes(WINDOW_BYTES)


def _close_all() -> None:
    for mesh in list(_open_meshes):
        mesh.close()


def _disown_all() -> None:
    for mesh in _open_meshes:
        mesh._refusal = partial(
            ForkedError,
            f"these links belong to process {mesh.card.pid} and cannot be used after fork. "
            "Make the call in that process.",
        )
    _open_meshes.clear()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
