"""Finds NaN and infinity in a share, where there was none before.

What an array holds when it is first saved is its baseline, so a mask's infinities are no alarm. Single values are
passed over: a best loss starts at infinity, and one overflowed gradient norm is no divergence.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from elaunch.checkpoint.contents import stream
from elaunch.checkpoint.contents.types import ItemType
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import FILES, RankShare, ShareInfo, arrays_name
from elaunch.checkpoint.repository import BlobContent

_MAX_BASELINE = 32  # beyond this, a kind of value is allowed in every array
_MAX_SEEN = 1024
_MAX_NAME_CHARACTERS = 120
_NUMBER = re.compile(r"\d+")
_OWN_RECORDS = "elaunch"  # They hold gradients, which overflow now and then under a GradScaler.


class _Array(NamedTuple):
    name: str
    pattern: str  # It stands for the array and its like in a baseline.
    key: str  # It stands for this array alone.
    type: ItemType
    views: Iterator[memoryview]


class Baseline:
    """Gives each of a process's saves its baseline. Only an array that it has not seen before is read at once.

    It also tells the user of files that cannot be checked, once for each name.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._unchecked = say, set[str]()
        self._allowed: set[str] = set()
        self._seen: set[int] = set()  # the checksums of the arrays' patterns
        self._layout: object = None
        self._knows_past = True  # an array that is not in `_seen` has never been saved
        self._moved: set[str] = set()

    def resume(self, shares: Sequence[ShareInfo], rank: int, world_size: int) -> None:
        """Go on with the baseline of the checkpoint that the process starts from.

        On another rank or at another size, an array that looks new may be an old one. It then gets no right to NaN.
        """
        if self._layout is None:
            self._allowed = {each for share in shares for each in share.baseline or ()}
            self._seen = set(shares[0].seen)
            is_alike = not rank and len(shares) == world_size and len(self._seen) < _MAX_SEEN
            is_finite = not any(share.non_finite for share in shares)
            self._knows_past = (is_alike and is_finite) or all(share.baseline is None for share in shares)

    def note_moved(self, names: Iterable[str]) -> None:
        """Note arrays that another rank may have saved so far. They look new here, and get no right to NaN."""
        self._moved.update(names)

    def attach(self, payload: Payload, content: BlobContent) -> None:
        share = payload.share
        if not share.blobs:
            return
        if self._layout != (layout := payload.header or share.blobs):
            self._layout, present, new = layout, set[int](), dict[str, list[tuple[str, list[str]]]]()
            for array in _arrays_in(share, content, self._say_unchecked):
                present.add(checksum := zlib.crc32(array.pattern.encode()))
                if checksum not in self._seen:
                    found = [e for e in _kinds_of(array) if e != "NaN" or array.name not in self._moved]
                    new.setdefault(array.pattern, []).append((array.key, found))
            kinds, self._knows_past = ("infinity", "NaN") if self._knows_past else ("infinity",), True
            for pattern, arrays in new.items():
                self._allowed.update(_baseline_of(pattern, arrays, kinds))
            self._seen = present | (self._seen if len(self._seen) < _MAX_SEEN else set())
            self._shorten()
        # Every node is told of every share, so only rank 0's says what has been seen.
        seen = () if share.rank else tuple(sorted(self._seen)[:_MAX_SEEN])
        payload.share = replace(share, baseline=tuple(sorted(self._allowed)), seen=seen)

    def _shorten(self) -> None:
        """Allow a kind of value everywhere if too many arrays have it. Infinity goes first, since masks have it."""
        for kind in ("infinity", "NaN"):
            entries = {each for each in self._allowed if each.startswith(f"{kind} in ")}
            if len(self._allowed) > _MAX_BASELINE and entries:
                self._allowed = self._allowed - entries | {kind}
                if kind == "NaN":
                    self._say(f"{len(entries)} arrays have NaN when first saved, so none is checked for it.")

    def _say_unchecked(self, file: str, why: str) -> None:
        if (pattern := _NUMBER.sub("*", file)) not in self._unchecked:
            self._unchecked.add(pattern)
            self._say(f"{file} is saved, but not checked for NaN, since {why}.")


def _baseline_of(
    pattern: str, arrays: Sequence[tuple[str, list[str]]], allowed: Sequence[str]
) -> Iterator[str]:
    """Allow a kind of value in all arrays of a pattern if each has it, and otherwise only in those that have it."""
    for kind in allowed:
        keys = [key for key, kinds in arrays if kind in kinds]
        yield from (f"{kind} in {each}" for each in ([pattern] if len(keys) == len(arrays) else keys))


def first_new(share: RankShare, content: BlobContent) -> str:
    """Return the first kind of value that the share's baseline lacks and its array, or nothing."""
    # `Baseline` has told of the files that cannot be read.
    for array in _arrays_in(share, content, lambda *_: None) if share.baseline is not None else ():
        for kind in _kinds_of(array):
            if {kind, f"{kind} in {array.pattern}", f"{kind} in {array.key}"}.isdisjoint(
                share.baseline or ()
            ):
                return f"{kind} in {array.name[:_MAX_NAME_CHARACTERS]}"
    return ""


def judge(payload: Payload, baseline: Baseline) -> None:
    """Check a share that goes straight to storage, which no holder does for it."""
    baseline.attach(payload, payload.chunks)
    payload.share = replace(payload.share, non_finite=first_new(payload.share, payload.chunks))


def _arrays_in(
    share: RankShare, content: BlobContent, on_problem: Callable[[str, str], None]
) -> Iterator[_Array]:
    """Yield the arrays that can diverge. A pattern has no numbers, so it is the same for all layers and ranks."""
    for blob in share.blobs:
        if blob.name.startswith(FILES) or blob.name == arrays_name(share.rank):
            file = blob.name.removeprefix(FILES)
            for name, kind, count, views in stream.arrays_in(file, content(blob), partial(on_problem, file)):
                if kind.infinity and count > 1 and not name.startswith(_OWN_RECORDS):
                    size = f"[{count}]" * (name == file)  # it tells apart the arrays that have no names
                    pattern = _NUMBER.sub("*", name)[:_MAX_NAME_CHARACTERS] + size
                    yield _Array(name, pattern, pattern if size else name[:_MAX_NAME_CHARACTERS], kind, views)


def _kinds_of(array: _Array) -> list[str]:
    return sorted({kind for view in array.views for kind in _kinds_in(view, array.type)})


def _kinds_in(view: memoryview, kind: ItemType) -> Iterator[str]:
    """Compare the bits as whole numbers, which works for every type and is faster than `isfinite`."""
    import numpy as np

    sign, bits = 1 << 8 * kind.size - 1, np.frombuffer(view, f"<u{kind.size}")
    if int(bits.view(f"<i{kind.size}").max()) >= kind.infinity or int(bits.max()) >= sign + kind.infinity:
        sizes, infinity = bits & bits.dtype.type(sign - 1), bits.dtype.type(kind.infinity)
        if (sizes > infinity).any():
            yield "NaN"
        if (sizes == infinity).any():
            yield "infinity"
