"""Host names with ranges, as Slurm and pdsh write them: `gpu[01-04,09],login`."""

import re
from collections.abc import Iterator

from elaunch.errors import ConfigError

# The search for a closing bracket stops at the next opening one, or unclosed ones would take quadratic time.
_ENTRY = re.compile(r"(?:\[[^\[\]]*\]|[^,;\s])+")
_RANGES = re.compile(r"\[([0-9,\s-]+)\]")
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")
MAX_ENTRY_BRACKETS = 8
MAX_NAME_CHARACTERS = 1024  # This includes a user's name.


def split_hosts(text: str) -> list[str]:
    """Splits a list at commas, semicolons and white space outside brackets."""
    return _ENTRY.findall(text)


def expand_hosts(entry: str) -> Iterator[str]:
    """Yields the names one by one, since a short entry can stand for billions."""
    if entry.count("[") > MAX_ENTRY_BRACKETS:
        raise ConfigError(f"{entry[:80]!r} has too many ranges. Use up to {MAX_ENTRY_BRACKETS} in a name.")
    pieces = _RANGES.split(entry)
    texts = pieces[::2]
    if sum(map(len, texts)) > MAX_NAME_CHARACTERS:
        raise ConfigError(f"{entry[:80]!r} is too long for a host. Put commas between hosts.")
    return _names(texts, [[_range(part, entry) for part in piece.split(",")] for piece in pieces[1::2]])


def _range(text: str, entry: str) -> tuple[range, int]:
    """Returns the numbers, and the width to which they are padded."""
    match = _RANGE.fullmatch(text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ConfigError(f"{entry[:80]!r} has a bad range. Write it as node[01-04,09].")
    return range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])


def _names(texts: list[str], brackets: list[list[tuple[range, int]]]) -> Iterator[str]:
    if not brackets:
        yield texts[0]
        return
    for numbers, width in brackets[0]:
        for number in numbers:
            for tail in _names(texts[1:], brackets[1:]):
                yield f"{texts[0]}{number:0{width}}{tail}"
