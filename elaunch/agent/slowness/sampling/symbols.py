"""Finds where a process has CPython's global variables, from its mappings and their ELF files."""

import os
import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_NAMES = ("_PyRuntime", "Py_Version", "PyCode_Type")
_ELF_64_BITS_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<32xQQ8xH2xH2x")  # where the segments and the sections are, and how many
_SEGMENT = struct.Struct("<I4xQQ32x")  # type, offset in the file, address
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size, the section of its names
_SYMBOL = struct.Struct("<I2xHQ8x")  # name, section, address
_LOADED, _DYNAMIC_SYMBOLS = 1, 11
# The start of a file whose name says Python, such as python3.12 or libpython3.12.so.
_PYTHON_FILE = re.compile(rb"^(\w+)-\w+ r... 0+ \S+ (\d+) +(/(?:.*/)?(?:lib)?python[^/\n]*)$")


class Symbols(NamedTuple):
    runtime: int
    version: int
    code_type: int


def find_symbols(pid: int, maps: bytes) -> Symbols | None:
    """Returns the addresses, or None if the process is not CPython 3.11 or later. `maps` is its file in /proc."""
    for start, inode, name in _python_files(maps):
        # An interpreter that has been replaced on disk can still be read through the process.
        path = f"/proc/{pid}/exe" if name.endswith(" (deleted)") else name
        if offsets := _offsets_in(path, inode):
            return Symbols(*(start + offset for offset in offsets))
    return None


def _python_files(maps: bytes) -> Iterator[tuple[int, int, str]]:
    for line in maps.splitlines():
        if b"python" in line[line.rfind(b"/") :] and (match := _PYTHON_FILE.match(line)):
            yield int(match[1], 16), int(match[2]), os.fsdecode(match[3])


@lru_cache(maxsize=16)
def _offsets_in(path: str, inode: int) -> tuple[int, ...] | None:
    """Returns the symbols' distances from the file's first mapping. The inode only keeps the cache right.

    It raises `OSError`, so that a passing error is not cached.
    """
    try:
        with open(path, "rb", buffering=0) as file:

            def table(kind: struct.Struct, offset: int, size: int) -> list[tuple[int, ...]]:
                return list(kind.iter_unpack(os.pread(file.fileno(), size, offset)))

            header = file.read(_HEADER.size)
            if not header.startswith(_ELF_64_BITS_LITTLE_ENDIAN):
                return None
            segments_at, sections_at, segment_count, section_count = _HEADER.unpack(header)
            segments = table(_SEGMENT, segments_at, segment_count * _SEGMENT.size)
            base = min(address - offset for kind, offset, address in segments if kind == _LOADED)
            sections = table(_SECTION, sections_at, section_count * _SECTION.size)
            [(_, offset, size, link)] = [each for each in sections if each[0] == _DYNAMIC_SYMBOLS]
            names = os.pread(file.fileno(), sections[link][2], sections[link][1])
            places = {at: address for at, section, address in table(_SYMBOL, offset, size) if section}
    except (ValueError, IndexError, struct.error):
        return None
    offsets = []
    for name in _NAMES:
        # A linker may store one name as the end of another, so every match is tried.
        starts = (match.start() for match in re.finditer(name.encode() + b"\0", names))
        offsets += [places[start] - base for start in starts if start in places][:1]
    return tuple(offsets) if len(offsets) == len(_NAMES) else None
