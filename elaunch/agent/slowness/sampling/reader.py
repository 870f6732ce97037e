"""Reads the Python stack of another process's main thread, while that thread goes on.

The memory may change between two reads. So every pointer is checked, and a stack that makes no sense is read again.
"""

import bisect
import contextlib
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from elaunch.agent.inspection.views import Frame
from elaunch.agent.processes import tree
from elaunch.agent.slowness.sampling.layouts import VERSIONS, layout_of
from elaunch.agent.slowness.sampling.symbols import find_symbols

MAX_DEPTH = 300  # Outer frames beyond it are left out.

_ATTEMPTS = 3
_MAX_THREADS = 2000
_MAX_OBJECT_BYTES = 2**20
_FRAME_BYTES = 80
_PAGE_BYTES = 4096
_OWNED_BY_C = 3  # From this owner on, a frame only marks an entry into the interpreter.
_TAG_BITS = 3  # Python 3.14 keeps flags in a reference's lowest bits.
_TYPE, _SIZE, _BYTES_DATA, _TEXT_STATE = 8, 16, 32, 32  # offsets in objects
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
_BOOTSTRAP = "/elaunch/worker/bootstrap.py"
_word_at = struct.Struct("<Q").unpack_from

Stack = tuple[Frame, ...]  # the innermost frame first


class Unreadable(Exception):
    """The process's stacks cannot be read. The message says why."""


class Sample(NamedTuple):
    stack: Stack  # It is empty if it kept changing while it was read.
    state: str  # the letter that ps shows
    is_collecting: bool


class _Code(NamedTuple):
    file: str
    name: str
    ends: Sequence[int]  # of each run of instructions, in bytes
    lines: Sequence[int]


class StackReader:
    """Reads one process. It remembers every code object that it meets, so it must not be kept for long."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._codes: dict[tuple[int, ...], _Code] = {}
        try:
            with contextlib.ExitStack() as files:
                self._memory, self._stat, maps_fd = (
                    files.enter_context(open(f"/proc/{pid}/{name}", "rb", buffering=0))
                    for name in ("mem", f"task/{pid}/stat", "maps")
                )
                self._find_interpreter(maps_fd.read())
                self._files = files.pop_all()
        except PermissionError:
            raise Unreadable("this machine does not let the agent read its memory") from None
        except (ProcessLookupError, FileNotFoundError, ValueError):
            raise Unreadable("it is starting or exiting") from None
        except OSError as error:
            raise Unreadable(f"its memory cannot be read just now ({error.strerror})") from None

    def _find_interpreter(self, maps: bytes) -> None:
        symbols = find_symbols(self.pid, maps)
        layout = symbols and layout_of(
            self._word(symbols.version), lambda at: self._word(symbols.runtime + at)
        )
        if not symbols or not layout:
            raise Unreadable(f"it is not an ordinary build of CPython {VERSIONS}")
        self._layout, self._code_type = layout, symbols.code_type
        self._interpreter = self._word(symbols.runtime + layout.interpreters + 8)
        self._thread = self._oldest_thread()

    def close(self) -> None:
        self._files.close()

    def sample(self) -> Sample | None:
        """Returns None once the process is gone."""
        try:
            state = os.pread(self._stat.fileno(), 128, 0).rpartition(b") ")[2][:1].decode()
            is_collecting = (
                self._read(self._interpreter + self._layout.gc + self._layout.collecting, 1) != b"\0"
            )
        except (OSError, ValueError):
            return None
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(OSError, ValueError):
                return Sample(tuple(self._walk()), state, is_collecting)
        return Sample((), state, is_collecting)

    def _oldest_thread(self) -> int:
        thread = self._word(self._interpreter + self._layout.threads)
        for _ in range(_MAX_THREADS):
            if not (older := self._word(thread + self._layout.next_thread)):
                return thread
            thread = older
        raise ValueError("the list of threads has no end")

    def _walk(self) -> Iterator[Frame]:
        layout = self._layout
        address = self._word(self._thread + layout.frame)
        if layout.cframe_frame is not None:
            address = self._word(address + layout.cframe_frame)
        start, page = 0, b""
        for _ in range(MAX_DEPTH):
            if not address:
                return
            if not start <= address <= start + len(page) - _FRAME_BYTES:
                # Outer frames mostly lie just below, so one read gets many as they were at one moment.
                start = address - address % _PAGE_BYTES
                page = self._read(start, address - start + _FRAME_BYTES)
            at = address - start
            if page[at + layout.owner] < _OWNED_BY_C:
                code = _word_at(page, at + layout.code)[0] & ~_TAG_BITS
                frame = self._frame(code, _word_at(page, at + layout.instruction)[0] - code - layout.bytecode)
                if frame.file.endswith(_BOOTSTRAP):
                    return
                yield frame
            address = _word_at(page, at + layout.previous)[0]

    def _frame(self, address: int, offset: int) -> Frame:
        layout = self._layout
        fields = self._read(address, layout.bytecode)
        if _word_at(fields, _TYPE)[0] != self._code_type:
            raise ValueError("it is not a code object")
        file, name, table, size = (
            _word_at(fields, at)[0] for at in (layout.filename, layout.name, layout.line_table, _SIZE)
        )
        first_line = struct.unpack_from("<i", fields, layout.first_line)[0]
        key = address, file, name, table, size, first_line
        # Freed code leaves its addresses to other code. A module's is freed as soon as it has run, so it is read anew.
        if (code := self._codes.get(key)) is None or code.name == "<module>":
            lines = _lines_of(self._read(table + _BYTES_DATA, self._word(table + _SIZE)), first_line)
            code = _Code(self._text(file), self._text(name), *lines)
            # If the code was freed meanwhile, those texts may be the worker's data.
            again = self._read(address, layout.bytecode)
            pointers = slice(layout.filename, layout.line_table + 8)
            if not (_is_alive(fields) and _is_alive(again) and again[pointers] == fields[pointers]):
                raise ValueError("the code has been freed")
            if (self._text(file), self._text(name)) != (code.file, code.name):
                raise ValueError("other code has taken its place")
            self._codes[key] = code
        run = bisect.bisect_right(code.ends, offset)
        if offset < -2 or run == len(code.ends):  # A frame that has not begun is one instruction early.
            del self._codes[key]  # It may have been freed while it was read.
            raise ValueError("the instruction is outside its code")
        return Frame(code.file, code.lines[run], code.name)

    def _text(self, address: int) -> str:
        header = self._read(address, _TEXT_STATE + 1)
        state = header[_TEXT_STATE]
        width, is_compact, is_ascii = state >> 2 & 7, state >> 5 & 1, state >> 6 & 1
        if not is_compact or width not in _ENCODINGS:  # A subclass of str keeps its characters elsewhere.
            return "?"
        data_at = address + (self._layout.ascii_text if is_ascii else self._layout.other_text)
        return self._read(data_at, _word_at(header, _SIZE)[0] * width).decode(_ENCODINGS[width], "replace")

    def _word(self, address: int) -> int:
        return int.from_bytes(self._read(address, 8), "little")

    def _read(self, address: int, size: int) -> bytes:
        if size > _MAX_OBJECT_BYTES or address >= 2**62:
            raise ValueError("no object is there")
        if len(data := os.pread(self._memory.fileno(), size, address)) < size:
            raise ValueError("the memory is gone")
        return data


def _is_alive(header: bytes) -> bool:
    """Returns whether an object begins with a count of references. Freeing it leaves 0 or a pointer there."""
    return 0 < int.from_bytes(header[:6], "little") < 2**32


def open_python(pid: int) -> StackReader:
    """Opens the process, or if it is a wrapper such as a shell, the first Python beneath it."""
    try:
        return StackReader(pid)
    except Unreadable:
        if not tree.read(f"/proc/{pid}/comm").startswith(b"python"):
            for child in tree.children(pid)[:4]:
                with contextlib.suppress(Unreadable):
                    return open_python(child)
        raise


@lru_cache(maxsize=512)
def _lines_of(table: bytes, first_line: int) -> tuple[Sequence[int], Sequence[int]]:
    runs = list(line_runs(table, first_line))
    return array("q", [end for end, _ in runs]), array("q", [line for _, line in runs])


def line_runs(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    """Yields the end and the line of each run of instructions in a `co_linetable`. One without gets the last line."""
    end = 0
    for at, byte in enumerate(table):
        if byte & 0x80:  # Only an entry's first byte has this bit.
            form = byte >> 3 & 15
            if form in (13, 14):
                line += _signed_varint(table[at + 1 : at + 7])
            elif 10 <= form <= 12:
                line += form - 10
            end += 2 * ((byte & 7) + 1)
            yield end, line


def _signed_varint(data: bytes) -> int:
    value = 0
    for place, byte in enumerate(data):
        value |= (byte & 63) << 6 * place
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1
