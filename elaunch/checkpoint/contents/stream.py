"""Finds the arrays in a file as its bytes go by: in safetensors' format, or in one or more of `torch.save`'s."""

import io
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from elaunch.checkpoint.contents import inert, types
from elaunch.checkpoint.storage import Chunks

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)  # what a bad file can raise

_CANNOT_PARSE = "it cannot be parsed. Check that it loads, and that it is closed before the block ends"
_ZIP_ENTRY = b"PK\x03\x04"
_SEARCH_BYTES = 4096
_MAX_HEADER_BYTES = 100 * 2**20  # as safetensors allows
_MAX_PICKLE_BYTES = 128 * 2**20  # its values take several times as much memory
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # in the file's first, short pickle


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


class _PickleSource:
    """Gives an unpickler the bytes of a stream, and takes none beyond the pickle's end."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.size = stream, 0

    def peek(self, size: int) -> bytes:
        return bytes(self._stream.peek(1)[:size])

    def read(self, size: int) -> bytes:
        self.size += size
        if self.size > _MAX_PICKLE_BYTES:
            raise ValueError("the pickle is too long")
        return self._stream.read(size)

    def readline(self) -> bytes:
        line = bytearray()
        while not line.endswith(b"\n"):
            ahead = self.peek(_SEARCH_BYTES)
            line += self.read(ahead.find(b"\n") + 1 or len(ahead) or 1)
        return bytes(line)


class _Unsupported(ValueError):
    """The file may be sound, but its arrays cannot be found. The message says why, and what to do."""


def arrays_in(
    name: str, chunks: Chunks, on_problem: Callable[[str], object]
) -> Iterator[tuple[str, types.ItemType, int, Iterator[memoryview]]]:
    """Yield each array's name, type, count of items and bytes. Those of `torch.save` have their file's name.

    A file in another format has none, and one that cannot be read ends early, after `on_problem` is told why.
    """
    stream = Stream(chunks)
    try:
        if name.endswith(".safetensors"):
            found = ((e.name, types.TYPES.get(e.type_name), e.size) for e in read_header(stream)[1])
        else:
            found = ((name, kind, size) for kind, size in _storages(stream))
        for array, kind, size in found:
            views = _until_cut_short(stream.views(size, kind.size if kind else 1), on_problem)
            if kind:
                yield array, kind, size // kind.size, views
            for _ in views:
                pass
    except _Unsupported as error:
        on_problem(str(error))
    except MALFORMED:
        on_problem(_CANNOT_PARSE)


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


def _until_cut_short(
    views: Iterator[memoryview], on_problem: Callable[[str], object]
) -> Iterator[memoryview]:
    try:
        yield from views
    except ValueError:
        on_problem(_CANNOT_PARSE)


def _storages(stream: Stream) -> Iterator[tuple[types.ItemType, int]]:
    """Yield the type and the size of each storage when the stream is at its first byte.

    torch leaves the sizes out of the entries' headers, so they come from the pickle, which is the first entry.
    """
    if _OLD_TORCH_MAGIC in bytes(stream.peek(32)[:32]):
        raise _Unsupported("it has torch.save's old format. Leave out _use_new_zipfile_serialization=False")
    awaited: dict[str, Any] | None = None  # the storages that are still to come
    while stream.peek(4)[:4] == _ZIP_ENTRY:
        name_size, extra_size = struct.unpack("<26xHH", stream.read(30))
        name = stream.read(name_size + extra_size)[:name_size].decode(errors="replace").partition("/")[2]
        folder, _, key = name.partition("/")
        if name == "data.pkl" and not awaited:
            awaited = _references(stream)
        elif awaited is None:  # it is some other archive
            return
        elif folder == "data" and key in awaited:
            type_name, count = awaited.pop(key)
            kind = types.of_torch(type_name) or types.TYPES["U8"]
            yield kind, kind.size * count
        for _ in stream.until(_ZIP_ENTRY):
            pass
    if awaited:
        raise ValueError("a storage is missing")


def _references(stream: Stream) -> dict[str, tuple[str, int]]:
    """Read a pickle of `torch.save`, and return each storage's type and count of items by its key."""
    source = _PickleSource(stream)
    try:
        return {key: (kind.name, count) for _, kind, key, _, count in inert.load(source)[1]}
    except ValueError:
        if source.size <= _MAX_PICKLE_BYTES:
            raise
        raise _Unsupported(
            f"its pickle takes over {_MAX_PICKLE_BYTES // 2**20} MiB. Put the large values that are no tensors "
            "in a file of their own"
        ) from None
