"""RPC's messages on the mesh: small ones travel in batches, large ones as streams of chunks."""

import itertools
import math
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import msgspec
import numpy as np

from elaunch.locks import Lock
from elaunch.rpc.messages.protocol import ABORT, Packet
from elaunch.transport import CHUNK_BYTES, CHUNKS_AHEAD, Mesh, MeshClosed, Message, PeerLost

BATCH_BYTES = 64 << 10
_BATCH_AGE_S = 0.0005
# A part this large waits for its reader anyway, so it may as well wait a little longer and save a copy.
_LEND_BYTES = 2 * CHUNKS_AHEAD * CHUNK_BYTES
_CHUNK = struct.Struct("<QQQ??")  # stream id, the part's size, offset, whether the stream begins, and ends
# A batch's header: how many batched packets came before. Ctrl-C can make a sender repeat a batch.
_BATCH = struct.Struct("<Q")
_ARRAY = struct.Struct(">BI")  # MessagePack's "array 32", to join packets that are encoded already
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder().decode
# With tuples for lists, the garbage collector has nothing to look after in a plain packet.
_decode_batch = msgspec.msgpack.Decoder(list[tuple[int, int, bytes, tuple[Any, ...], Any, tuple[()]]]).decode


class _Batch:
    __slots__ = ("lock", "num_sent", "packets", "sent_at", "size_bytes")

    def __init__(self) -> None:
        self.lock = Lock()
        self.packets: list[bytes] = []
        self.size_bytes = self.num_sent = 0
        self.sent_at = 0.0


class BatchSender:
    """Sends on one channel, in order. Packets to a lost peer vanish: the channels report the loss."""

    def __init__(
        self,
        mesh: Mesh,
        channel: int,
        arm: Callable[[], None],
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        # `arm` asks for a `flush` soon. `waiting()` goes around each wait for a full window.
        self._mesh = mesh
        self._channel = channel
        self._arm = arm
        self._waiting = waiting
        self._batches: dict[int, _Batch] = {}  # by rank
        self._streams = itertools.count()
        self.unsent: set[int] = set()  # ranks

    def add_peer(self, peer: int) -> None:
        self._batches[peer] = _Batch()

    def send(self, peer: int, packet: Packet, urgent: bool, deadline: float = math.inf) -> None:
        """Sends or queues the packet, which is copied by the time it returns. If it raises, the peer gets nothing."""
        if packet[5] or len(packet[2]) > BATCH_BYTES or len(encoded := _encode(packet)) > BATCH_BYTES:
            self._stream(peer, packet, deadline)
            return
        if self._batches[peer].size_bytes >= BATCH_BYTES:
            self._drain(peer, deadline)
        self._add(peer, encoded, urgent)

    def post(self, peer: int, kind: int, number: int, detail: object = None, urgent: bool = True) -> None:
        """Sends one of RPC's own small packets, without ever waiting."""
        self._add(peer, _encode((kind, number, b"", (), detail, ())), urgent)

    def flush(self) -> None:
        """Sends what the peers' windows have room for."""
        for peer in list(self.unsent):
            self._flush_to(peer)

    def _add(self, peer: int, encoded: bytes, urgent: bool) -> None:
        batch = self._batches[peer]
        with batch.lock:
            if not batch.packets:
                if urgent and self._try_send(peer, b"", b"\x91" + encoded):
                    return
                self.unsent.add(peer)
                self._arm()
            batch.packets.append(encoded)
            batch.size_bytes += len(encoded)
        if urgent or time.monotonic() - batch.sent_at > _BATCH_AGE_S:
            self._flush_to(peer)

    def _flush_to(self, peer: int) -> bool:
        batch = self._batches[peer]
        with batch.lock:
            batch.sent_at = time.monotonic()
            while packets := batch.packets:
                count, size = len(packets), batch.size_bytes
                while size > CHUNK_BYTES - _ARRAY.size:
                    count //= 2
                    size = sum(map(len, packets[:count]))
                data = b"".join([_ARRAY.pack(0xDD, count), *packets[:count]])
                if not self._try_send(peer, _BATCH.pack(batch.num_sent), data):
                    return False
                del packets[:count]
                batch.size_bytes -= size
                batch.num_sent += count
            self.unsent.discard(peer)
        return True

    def _try_send(self, peer: int, header: bytes, data: bytes) -> bool:
        try:
            self._mesh.send(peer, self._channel, header, data, 0)
        except TimeoutError:
            return False
        except (PeerLost, MeshClosed):
            pass
        return True

    def _drain(self, peer: int, deadline: float) -> None:
        while not self._flush_to(peer):
            self._wait(self._mesh.wait_for_room, peer, deadline)

    def _wait(self, until: Callable[[int, int, float | None], bool], peer: int, deadline: float) -> None:
        left_s = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
        with self._waiting():
            if not until(peer, self._channel, left_s):
                raise TimeoutError

    def _stream(self, peer: int, packet: Packet, deadline: float) -> None:
        kind, number, body, forks, detail, buffers = packet
        parts = [memoryview(part) for part in (_encode((kind, number, forks, detail)), body, *buffers)]
        stream = next(self._streams)
        self._drain(peer, deadline)
        try:
            for index, part in enumerate(parts, 1):
                self._send_part(peer, stream, part, index == 1, index == len(parts), deadline)
        except BaseException:
            self.post(peer, ABORT, stream)
            raise

    def _send_part(
        self, peer: int, stream: int, part: memoryview, begins: bool, ends: bool, deadline: float
    ) -> None:
        size = len(part)
        lend = size > _LEND_BYTES
        for start in range(0, size or 1, CHUNK_BYTES):
            last = start + CHUNK_BYTES >= size
            if last and lend:  # before the last chunk: after a time-out the peer must not take the packet
                self._wait(self._mesh.wait_for_loans, peer, deadline)
            header = _CHUNK.pack(stream, size, start, begins and not start, last and ends)
            self._send_chunk(peer, header, part[start : start + CHUNK_BYTES], lend and not last, deadline)

    def _send_chunk(self, peer: int, header: bytes, chunk: memoryview, lend: bool, deadline: float) -> None:
        while True:
            with suppress(TimeoutError):
                return self._mesh.send(peer, self._channel, header, chunk, 0, lend)
            self._wait(self._mesh.wait_for_room, peer, deadline)


class Reassembler:
    """Turns one channel's messages back into packets. Only one thread at a time may use it."""

    def __init__(self) -> None:
        self._streams: dict[tuple[int, int], list[Any]] = {}
        self._num_batched: dict[int, int] = {}  # by rank

    def packets(self, message: Message) -> Sequence[Packet]:
        peer, header, data = message
        if not header:
            return _decode_batch(data)
        if len(header) == _BATCH.size:
            (first,), packets = _BATCH.unpack(header), _decode_batch(data)
            seen = self._num_batched.get(peer, 0)
            self._num_batched[peer] = max(seen, first + len(packets))
            return packets[seen - first :] if seen > first else packets
        stream, size, start, begins, last = _CHUNK.unpack(header)
        if begins:
            self._streams[peer, stream] = []
        if (parts := self._streams.get((peer, stream))) is None:  # forgotten halfway
            return ()
        if start == 0:
            try:
                # numpy's allocator aligns, leaves the memory untouched, and asks for huge pages.
                parts.append(np.empty(size, np.uint8))
            except MemoryError:
                parts.append(None)
        if parts[-1] is not None:
            parts[-1].data[start : start + len(data)] = data
        if not last:
            return ()
        envelope, body, *buffers = self._streams.pop((peer, stream))
        kind, number, forks, detail = _decode(envelope)
        if any(part is None for part in parts):
            return [(kind, number, None, forks, detail, ())]
        return [(kind, number, body.tobytes(), forks, detail, buffers)]

    def abort(self, peer: int, stream: int) -> None:
        self._streams.pop((peer, stream), None)

    def forget(self, peer: int) -> None:
        self._streams = {key: parts for key, parts in self._streams.items() if key[0] != peer}
