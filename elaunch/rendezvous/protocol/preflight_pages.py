"""How a node learns of its partner. Each watches the one page that its id hashes to, whatever the job's size."""

import zlib
from collections.abc import Iterable

import msgspec

from elaunch.rendezvous.coordinators.contract import Compare, Put
from elaunch.rendezvous.protocol.keys.batch_writer import BatchWriter
from elaunch.rendezvous.protocol.keys.view import View
from elaunch.rendezvous.protocol.messages import Changed, Replied, RunPairTest, Slot, Turn, Watch
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Node, Pair, PairPage
from elaunch.rendezvous.protocol.settings import Settings


def _page_key(settings: Settings, node: str) -> str:
    pages = -(-settings.size.max_nodes // settings.page_nodes)
    return f"{settings.keys.preflight}{zlib.crc32(node.encode()) % pages:05}"


class PairWriter:
    """The lead's end."""

    def __init__(self, settings: Settings) -> None:
        self.unwritten: list[Put] = []
        self._settings = settings
        self._batches = BatchWriter(f"{settings.keys.preflight}last", settings.write_timeout_s)

    def begin(self, pass_id: int, pairs: Iterable[Pair], run: int) -> None:
        pages: dict[str, list[Pair]] = {}
        for pair in pairs:
            for key in dict.fromkeys(_page_key(self._settings, node.id) for node in pair):
                pages.setdefault(key, []).append(pair)
        self._batches.slot = Slot()
        self.unwritten = [
            Put(key, msgspec.json.encode(PairPage(FORMAT_VERSION, pass_id, tuple(page))), run)
            for key, page in pages.items()
        ]

    def advance(self, turn: Turn, still_leading: Compare) -> None:
        self._batches.write(turn, self.unwritten, (still_leading,))

    def take(self, reply: Replied) -> None:
        self._batches.take(reply)


class PairWatcher:
    """A node's end."""

    def __init__(self, settings: Settings, node: str) -> None:
        self._timeout_s = settings.snapshot_timeout_s
        self._key = _page_key(settings, node)
        self._view: View | None = None
        self._registered_at = 0
        self._last_pass_id: int | None = None

    def take(self, change: Changed, now: float) -> None:
        if self._view:
            self._view.take(change, now)

    def advance(self, turn: Turn, record: Node, registered_at: int) -> None:
        """Like all views, this one lasts for one registration."""
        if self._view and (registered_at != self._registered_at or self._view.contradicted):
            self._view.close(turn)
            self._view = None
        if not self._view and registered_at:
            self._view = View(turn, Watch(self._key, self._timeout_s), lambda _: PairPage)
            self._registered_at = registered_at
        page: PairPage | None = self._view.records.get(self._key) if self._view else None
        if page and page.pass_id != self._last_pass_id and record.free:
            self._last_pass_id = page.pass_id
            for pair in page.pairs:
                if any(node.id == record.id for node in pair):
                    turn.do(RunPairTest(page.pass_id, pair))
