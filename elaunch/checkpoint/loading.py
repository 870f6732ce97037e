"""Loads an object that `objects` has saved, from its rank's blobs and from those of the ranks that it borrows from."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from elaunch.checkpoint import arrays, objects
from elaunch.checkpoint.records import CHUNK_BYTES, in_chunks


class Stored(NamedTuple):
    name: str
    dtype: Any
    shape: tuple[int, ...]
    device: str  # where it was when it was saved
    size: int


# It gives for each array a contiguous tensor to fill, on any device, or None for a new one on the CPU.
Choose = Callable[[list[Stored]], list[Any]]
# It yields the buffers for a blob, one after another. Each must be full and read before the next is taken.
Targets = Callable[[], Iterator[memoryview]]


class _Preface:
    def __init__(self, file: io.BytesIO) -> None:
        self.header_size, self.table, self.views, *sharing = pickle.load(file)
        parts: tuple[list[Any], list[Any], dict[str, int]] = sharing[0] if sharing else ([], [], {})
        self.details, self.borrowed, self.lent = parts
        self.own = len(self.table) - len(self.borrowed)

    def stored(self) -> list[Stored]:
        return [
            Stored(name, dtype, shape, device, size)
            for (_, dtype, shape, _), (name, device, size) in zip(self.table, self.details, strict=True)
        ]

    def common(self) -> dict[str, int]:
        """Return the places of the arrays that the ranks store only once, by their names."""
        return self.lent | {name: place for place, (_, name) in enumerate(self.borrowed, self.own)}


def load(
    rank: int,
    read_pickle: Callable[[int], bytearray],
    read_arrays: Callable[[int, Targets], None],
    choose: Choose | None = None,
    common: dict[str, Any] | None = None,
) -> Any:
    """Return the saved object. Only what was saved with `Sharing` is shown to `choose`.

    `common` collects the arrays that the ranks store only once. One that it has already is used, and not read again.
    """
    preface = _Preface(file := io.BytesIO(read_pickle(rank)))
    chosen = choose(preface.stored()) if choose and preface.details else [None] * len(preface.table)
    known = {place: common[name] for name, place in preface.common().items() if common and name in common}
    used = {place for place, _ in preface.views} - known.keys()
    rooms = [
        _room(each, *preface.table[place][1:]) if place in used else None for place, each in enumerate(chosen)
    ]
    wanted = {rank: (preface, dict(enumerate(rooms[: preface.own])))}
    for room, (owner, name) in zip(rooms[preface.own :], preface.borrowed, strict=True):
        if room:
            if owner not in wanted:
                wanted[owner] = _Preface(io.BytesIO(read_pickle(owner))), {}
            theirs, places = wanted[owner]
            places[theirs.lent[name]] = room
    with arrays.populating([room.data for room in rooms if room and room.data is not None]):
        for owner, (theirs, places) in wanted.items():
            read_arrays(owner, partial(_targets, theirs, places))
    stored = known | {
        place: arrays.with_strides(room.array, strides) if strides else room.array
        for place, (room, (*_, strides)) in enumerate(zip(rooms, preface.table, strict=True))
        if room
    }
    if common is not None:
        common |= {name: stored[place] for name, place in preface.common().items() if place in stored}

    def array_at(number: int, requires_grad: bool) -> Any:
        place, view = preface.views[number]
        array = arrays.view_of(stored[place], *view) if view else stored[place]
        return array.requires_grad_() if requires_grad else array

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            ours = (module, name) == (objects.__name__, objects.stored_array.__name__)
            return array_at if ours else super().find_class(module, name)

    try:
        return Unpickler(file).load()
    finally:
        stored.clear()  # the class is in a cycle, which would keep the arrays until the next collection


class _Room(NamedTuple):
    array: Any
    data: memoryview | None  # None if the array is on a GPU


def _room(chosen: Any, dtype: Any, shape: tuple[int, ...], strides: Any) -> _Room:
    if chosen is None or strides:
        return _Room(*arrays.allocate(dtype, shape))
    return _Room(chosen, arrays.bytes_of(chosen) if chosen.is_cpu else None)


def _targets(preface: _Preface, rooms: dict[int, _Room | None]) -> Iterator[memoryview]:
    """A blob is checked as a whole, so what is not wanted of it is read too."""
    scratch = memoryview(bytearray(CHUNK_BYTES))

    def through_scratch(size: int) -> Iterator[memoryview]:
        return (scratch[: size - done] for done in range(0, size, CHUNK_BYTES))

    yield from through_scratch(preface.header_size)
    for place in range(preface.own):
        if not (room := rooms.get(place)):
            yield from through_scratch(preface.details[place][2])
        elif room.data is not None:
            yield from in_chunks(room.data)
        else:
            torch = sys.modules["torch"]
            parts = room.array.view(-1).view(torch.uint8).split(CHUNK_BYTES)
            for chunk, part in zip(through_scratch(room.array.nbytes), parts, strict=True):
                yield chunk
                part.copy_(torch.frombuffer(chunk, dtype=torch.uint8))
