"""Finds the arrays in a file as its bytes go by: in safetensors' format, or in one or more of `torch.save`'s."""

import contextlib
import io
import itertools
import json
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from elaunch.checkpoint.contents import inert, types
from elaunch.checkpoint.storage import Chunks

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)  # what a bad file can raise

_ZIP_ENTRY = b"PK\x03\x04"
_SEARCH_BYTES = 4096
_MAX_HEADER_BYTES = 100 * 2**20  # as safetensors allows
_MAX_PICKLE_BYTES = 16 * 2**20


class Entry(NamedTuple):
    """Describes one array in a safetensors file. `start` counts from the end of the header."""

    name: str
    type_name: str
    shape: tuple[int, ...]
    start: int
    size: int


class Stream:
    """Reads forwards through chunks, and copies as little as it can."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self._chunk = iter(chunks), memoryview(b"")

    def peek(self, size: int) -> memoryview:
        """Return at least so many of the next bytes, or all that are left."""
        while len(self._chunk) < size and (more := next(self._chunks, None)) is not None:
            self._chunk = memoryview(b"".join((self._chunk, more)) if self._chunk else more)
        return self._chunk

    def views(self, size: int, item_size: int = 1) -> Iterator[memoryview]:
        """Yield the next bytes in pieces of whole items."""
        while size > 0:
            if not (length := min(size, len(self.peek(item_size))) // item_size * item_size):
                raise ValueError("the file is cut short")
            view, self._chunk, size = self._chunk[:length], self._chunk[length:], size - length
            yield view

    def read(self, size: int) -> bytes:
        return b"".join(self.views(size))

    def until(self, mark: bytes) -> Iterator[bytes]:
        """Yield the bytes before the mark, or before the end, in pieces."""
        while (found := (ahead := bytes(self.peek(2 * len(mark))[:_SEARCH_BYTES])).find(mark)) and ahead:
            yield self.read(found if found > 0 else max(1, len(ahead) - len(mark)))


def arrays_in(name: str, chunks: Chunks) -> Iterator[tuple[str, types.ItemType, int, Iterator[memoryview]]]:
    """Yield each array's name, type, count of items and bytes. Those of `torch.save` have their file's name.

    A file in another format has none, and one that is malformed ends early.
    """
    stream = Stream(chunks)
    try:
        if name.endswith(".safetensors"):
            found = ((e.name, types.TYPES.get(e.type_name), e.size) for e in read_header(stream)[1])
        else:
            found = ((name, kind, size) for kind, size in _storages(stream))
        for array, kind, size in found:
            views = _until_cut_short(stream.views(size, kind.size if kind else 1))
            if kind:
                yield array, kind, size // kind.size, views
            for _ in views:
                pass
    except MALFORMED:
        return


def read_header(stream: Stream | io.BufferedReader) -> tuple[int, list[Entry]]:
    """Return where the data of a safetensors file begins, and its arrays in their order there."""
    if (size := int.from_bytes(stream.read(8), "little")) > _MAX_HEADER_BYTES:
        raise ValueError("the header is too long")
    entries = [
        Entry(name, each["dtype"], tuple(each["shape"]), start, stop - start)
        for name, each in json.loads(stream.read(size)).items()
        if name != "__metadata__"
        for start, stop in [map(int, each["data_offsets"])]
    ]
    return 8 + size, sorted(entries, key=lambda entry: (entry.start, entry.size))


def header_for(arrays: Iterable[tuple[str, str, tuple[int, ...], int]]) -> bytes:
    """Return the start of a safetensors file, from each array's name, type, shape and size."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for number, (name, type_name, shape, size) in enumerate(arrays):
        name = name.encode(errors="replace").decode()
        while name in entries:
            name += f"#{number}"
        entries[name] = {"dtype": type_name, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text


def _until_cut_short(views: Iterator[memoryview]) -> Iterator[memoryview]:
    with contextlib.suppress(ValueError):
        yield from views


def _storages(stream: Stream) -> Iterator[tuple[types.ItemType, int]]:
    """Yield the type and the size of each storage when the stream is at its first byte.

    torch leaves the sizes out of the entries' headers, so they come from the pickle, which is the first entry.
    """
    references: dict[str, Any] = {}
    while stream.peek(4)[:4] == _ZIP_ENTRY:
        name_size, extra_size = struct.unpack("<26xHH", stream.read(30))
        *_, folder, name = stream.read(name_size + extra_size)[:name_size].decode().split("/")
        if name == "data.pkl":
            pieces = itertools.islice(stream.until(_ZIP_ENTRY), _MAX_PICKLE_BYTES // _SEARCH_BYTES)
            found = inert.load(io.BytesIO(b"".join(pieces)))[1]
            references = {key: (kind.name, count) for _, kind, key, _, count in found}
        elif folder == "data" and name in references:
            kind = types.of_torch(references[name][0]) or types.TYPES["U8"]
            yield kind, kind.size * references[name][1]
        for _ in stream.until(_ZIP_ENTRY):
            pass
