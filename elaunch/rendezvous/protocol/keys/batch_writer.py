"""The lead's writes that are too large for one transaction."""

from collections.abc import Sequence

from elaunch.rendezvous.coordinators.contract import Compare, Put, Txn
from elaunch.rendezvous.protocol.messages import Commit, Replied, Slot, Turn

# etcd takes 128 operations and 1.5 MiB in a transaction.
_BATCH_PAGES = 120
_BATCH_BYTES = 2**19


class BatchWriter:
    """Writes in batches. Each compares and rewrites a marker, so one that timed out cannot land after a later one."""

    def __init__(self, marker: str, timeout_s: float) -> None:
        self.slot = Slot()
        self._marker, self._marker_modified = marker, 0
        self._timeout_s = timeout_s
        self._sending: list[Put] = []

    def unchanged_since_last_batch(self) -> Compare:
        return Compare(self._marker, "modified_at", self._marker_modified)

    def write(self, turn: Turn, unwritten: list[Put], compares: tuple[Compare, ...]) -> None:
        """Sends the first of `unwritten`. They are removed from that list once they are stored."""
        if unwritten and self.slot.ready(turn):
            puts = (Put(self._marker, b"{}", unwritten[0].lease), *_next_batch(unwritten))
            txn = Txn((self.unchanged_since_last_batch(), *compares), puts, (self._marker,))
            self._sending = unwritten
            self.slot.send(turn, Commit(txn, self._timeout_s))

    def take(self, reply: Replied) -> None:
        if self.slot.succeeded(reply) and isinstance(reply.request, Commit):
            modified = max((entry.modified for entry in reply.result.entries), default=0)
            if reply.result.succeeded:
                del self._sending[: len(reply.request.txn.puts) - 1]
            elif modified == self._marker_modified:
                # The lead or the job has changed, and a watch will say so.
                self.slot.pause(self.slot.sent_at)
            self._marker_modified = modified


def _next_batch(puts: Sequence[Put]) -> list[Put]:
    batch, size = [], 0
    for put in puts[:_BATCH_PAGES]:
        if size < _BATCH_BYTES:
            batch.append(put)
            size += len(put.value or b"")
    return batch
