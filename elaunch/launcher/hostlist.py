"""Host names with ranges, as Slurm and pdsh write them: `gpu[01-04,09],login`."""

import re
from collections.abc import Iterator

from elaunch.errors import ConfigError

_ENTRY = re.compile(r"(?:\[[^\]]*\]|[^,;\s])+")
_RANGES = re.compile(r"\[([0-9,\s-]+)\]")
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")
MAX_ENTRY_BRACKETS = 8


def split_hosts(text: str) -> list[str]:
    """At commas, semicolons and white space outside brackets."""
    return _ENTRY.findall(text)


def expand_hosts(entry: str) -> Iterator[str]:
    """Lazily, since a short entry can stand for billions of names."""
    if entry.count("[") > MAX_ENTRY_BRACKETS:
        raise ConfigError(f"{entry[:80]!r} has too many ranges. Use up to {MAX_ENTRY_BRACKETS} in a name.")
    brackets = _RANGES.search(entry)
    if not brackets:
        yield entry
        return
    for part in brackets[1].split(","):
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ConfigError(f"{entry[:80]!r} has a bad range. Write it as node[01-04,09].")
        for number in range(int(match[1]), int(match[2] or match[1]) + 1):
            for tail in expand_hosts(entry[brackets.end() :]):
                yield f"{entry[: brackets.start()]}{number:0{len(match[1])}}{tail}"
