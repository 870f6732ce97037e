"""Gets memory ready for later saves, on a thread: the holder's buffers, and huge pages under the watched tensors."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future

from elaunch import linux
from elaunch.checkpoint import CheckpointError
from elaunch.checkpoint.arrays import Array
from elaunch.checkpoint.client import HolderClient
from elaunch.checkpoint.page_watch import Span, joined, page_watch, whole_pages
from elaunch.checkpoint.schedule import STALL_SHARE
from elaunch.checkpoint.storage import on_thread

_PREPARED_FROM_BYTES = 32 * 2**20  # a smaller buffer is made inside the save that needs it
_NEW_MEMORY_BYTES_PER_S = 1e9
_MAX_BUFFERS = 4
_HUGE_PAGE_BYTES = 2 * 2**20
_HUGE_PAGE_TRIES = 3  # one fails where it meets a save


class Readiness:
    def __init__(self, client: HolderClient) -> None:
        self._client = client
        self._thread: Future[None] | None = None
        self._size, self._huge_page_tries = 0, _HUGE_PAGE_TRIES
        self.is_short_of_memory = False
        self.saved_at = time.monotonic()  # of the last save that counted

    def may_skip(self, size: int) -> bool:
        """Return whether a save had better be skipped than wait for a new buffer."""
        is_costly = size / _NEW_MEMORY_BYTES_PER_S > STALL_SHARE * (time.monotonic() - self.saved_at)
        return size >= _PREPARED_FROM_BYTES and is_costly and not self.is_short_of_memory

    def reuse_buffers(self, devices: Iterable[str]) -> None:
        """Get the last round's buffers ready for this round's first save."""
        gpu = next((each for each in devices if each.startswith("cuda")), None)
        self._thread = on_thread(functools.partial(self._get_buffers, None, gpu))

    def follow_save(
        self,
        size: int,
        gpu: str | None,
        watched: Iterable[Array],
        was_skipped: bool,
        is_over: threading.Event,
    ) -> None:
        if (
            size < _PREPARED_FROM_BYTES
            or self.is_short_of_memory
            or (self._thread and not self._thread.done())
        ):
            return
        if was_skipped or abs(size - self._size) > size / 100:
            self._size, self._thread = size, on_thread(functools.partial(self._get_buffers, size, gpu))
        elif self._huge_page_tries and page_watch():
            self._huge_page_tries -= 1
            spans = joined((each.address, each.size) for each in watched if not each.is_on_gpu)
            self._thread = on_thread(functools.partial(_use_huge_pages, spans, is_over))

    def _get_buffers(self, size: int | None, gpu: str | None) -> None:
        with contextlib.suppress(CheckpointError):  # The next save meets the same, and reports it.
            for _ in range(_MAX_BUFFERS):
                if not self._client.prepare(size, gpu):
                    break
            self.is_short_of_memory |= size is not None and self._client.ready_buffers < 2


def _use_huge_pages(spans: list[Span], is_over: threading.Event) -> None:
    """Watching costs time for each page. Memory cannot move while it is watched, so this waits for the copy to end."""
    is_over.wait()
    for span in spans:
        linux.make_huge_pages(*whole_pages(*span, _HUGE_PAGE_BYTES))
