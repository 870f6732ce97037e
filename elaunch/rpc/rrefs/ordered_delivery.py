"""Delivers reference-counting notes once each and in order, whatever is dropped, repeated or delayed. No I/O.

Notes to one peer are numbered from 1, and each is kept until that peer has acknowledged it. The receiver has handed
on exactly those up to `received`, and holds later ones in `early`.
"""

import itertools
from collections import defaultdict, deque
from dataclasses import dataclass, field

from elaunch.rpc.rrefs.refcounts import Note

_RETRY_BURST = 64


@dataclass
class _Pair:
    sent: int = 0
    unacknowledged: deque[tuple[int, Note]] = field(default_factory=deque)
    oldest_at_last_retry: int = 0
    received: int = 0
    early: dict[int, Note] = field(default_factory=dict)


class OrderedDelivery:
    def __init__(self) -> None:
        self.num_sent = 0
        self.awaited: set[int] = set()  # peers that have yet to acknowledge something
        self.owed: set[int] = set()  # peers that are due an acknowledgement
        self._pairs: defaultdict[int, _Pair] = defaultdict(_Pair)

    def send(self, peer: int, note: Note) -> int:
        """Records the note as unacknowledged, and returns the sequence number to send it with."""
        pair = self._pairs[peer]
        pair.sent += 1
        pair.unacknowledged.append((pair.sent, note))
        self.num_sent += 1
        self.awaited.add(peer)
        return pair.sent

    def receive(self, peer: int, sequence: int, note: Note) -> list[Note]:
        """Takes a note, and returns those that are now due, in order."""
        pair = self._pairs[peer]
        self.owed.add(peer)
        if sequence > pair.received:
            pair.early[sequence] = note
        due = []
        while pair.received + 1 in pair.early:
            pair.received += 1
            due.append(pair.early.pop(pair.received))
        return due

    def take_acknowledgements(self) -> list[tuple[int, int]]:
        owed, self.owed = self.owed, set()
        return [(peer, self._pairs[peer].received) for peer in sorted(owed)]

    def acknowledged(self, peer: int, sequence: int) -> None:
        waiting = self._pairs[peer].unacknowledged
        while waiting and waiting[0][0] <= sequence:
            waiting.popleft()
        if not waiting:
            self.awaited.discard(peer)

    def retries(self) -> list[tuple[int, int, Note]]:
        """Returns the oldest notes for each peer that has made no progress since the last call."""
        again = []
        for peer in sorted(self.awaited):
            pair = self._pairs[peer]
            oldest = pair.unacknowledged[0][0]
            if oldest == pair.oldest_at_last_retry:
                again += [(peer, *entry) for entry in itertools.islice(pair.unacknowledged, _RETRY_BURST)]
            pair.oldest_at_last_retry = oldest
        return again

    def forget(self, peer: int) -> None:
        self._pairs.pop(peer, None)
        self.awaited.discard(peer)
        self.owed.discard(peer)
