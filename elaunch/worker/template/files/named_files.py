"""Finds the files that C or Rust code may have read, such as h5py's or a tokenizer's.

Such a read raises no audit event. But its path nearly always comes from Python, whole or in parts. So this joins
the strings that the Python code has, in each way that leads to a file.
"""

from __future__ import annotations

import os
import posix
import time
from _stat import S_ISDIR, S_ISREG

from ..hints import Callable, CodeType, Iterable, Iterator
from ..process import resources

_MAX_PATH, _MAX_ITEMS, _MAX_INNER_ITEMS, _MAX_FOLDERS = 4096, 1000, 64, 200
KERNEL_FOLDERS = ("/proc/", "/sys/", "/dev/")
_WATCHED_ELSEWHERE = (".py", ".pyc")
_LOGS = (".log", ".out", ".err")
_KEEP_ACCESS_TIMES = (b"ext4", b"xfs", b"btrfs", b"tmpfs")


def constants(code: CodeType, with_words: bool, is_nested: bool = False) -> Iterator[str]:
    """Yields the code's strings. Without `with_words`, a function's count only if they look like a path's part."""
    for value in code.co_consts:
        if type(value) is str:
            if with_words or not is_nested or "." in value or "/" in value or value.isupper():
                yield value
        elif type(value) is type(code):
            yield from constants(value, with_words, is_nested=True)
        elif with_words:
            yield from strings(value, depth=1)
        elif type(value) is bytes:
            yield from strings(value, depth=0)


def strings(value: object, depth: int, limit: int = _MAX_ITEMS) -> Iterator[str]:
    """Yields the strings and paths in a value, down through `depth` containers or objects."""
    kind = type(value)
    if kind is str or kind is bytes:
        if len(value) < _MAX_PATH:  # type: ignore[arg-type]
            yield os.fsdecode(value)  # type: ignore[arg-type]
    elif kind.__name__ == "PosixPath":
        yield str(value)
    elif depth and not issubclass(kind, (type, type(os))):
        if kind not in (dict, list, tuple):
            try:
                value = object.__getattribute__(value, "__dict__")
            except Exception:
                return  # it has no attributes of its own
        items = list(value.values()) if type(value) is dict else value
        if type(items) in (list, tuple):
            for item in items[:limit]:  # type: ignore[index]
                yield from strings(item, depth - 1, _MAX_INNER_ITEMS)


def held_files() -> set[str]:
    """Returns the files that the process has mapped or opened for reading, libraries among them."""
    rows = [line.split(maxsplit=5) for line in resources.read("/proc/self/maps").splitlines()]
    found = {os.fsdecode(row[5]) for row in rows if len(row) == 6 and row[1] != b"rw-s"}
    for fd, path in resources.descriptors():
        flags = resources.read(f"/proc/self/fdinfo/{fd}").partition(b"flags:")[2].split()
        if fd > 2 and flags and int(flags[0], 8) & os.O_ACCMODE == os.O_RDONLY:
            found.add(path)
    return {path for path in found if path.startswith("/") and has_kind(path, S_ISREG)}


class NamedFiles:
    """Searches for the files that strings name. It remembers listings, so make a new one for each batch."""

    def __init__(self) -> None:
        self._listings: dict[str, set[str]] = {}
        self._devices = _devices_with_access_times()
        self._proc_device = posix.stat("/proc/self").st_dev

    def find(self, texts: Iterable[str], folders: list[str], by_extension: bool) -> set[str]:
        """Searches from `folders`. With `by_extension`, "*.h5" names each such file in a folder that is reached."""
        names = {
            text for text in texts if 0 < len(text) < _MAX_PATH and "\n" not in text and "\0" not in text
        }
        variables = vars(os.environ)["_data"]  # a read through `os.environ` would count as the script's
        keys = variables.keys() & {name.encode(errors="replace") for name in names}
        names |= {os.fsdecode(variables[key]) for key in keys}
        home = os.fsdecode(variables.get(b"HOME", b"/"))
        names = {home + name[1:] if name.startswith("~/") else name for name in names}
        parts: dict[str, list[str]] = {}
        for name in names:
            part = name.strip("/")
            parts.setdefault(part.partition("/")[0], []).append(part)
        extensions = {name[name.rfind(".") :] for name in names if by_extension and _is_pattern(name)}
        pending = [name for name in names if name.startswith(("/", "./", "../"))]
        pending += [name.rpartition("/")[0] or "/" for name in names if by_extension and _is_pattern(name)]
        pending += [home, *folders]
        found, seen, visits = set(), set(), 0
        while pending:
            path = os.path.abspath(pending.pop())
            if path in seen or path == "/" or (path + "/").startswith(KERNEL_FOLDERS):
                continue
            seen.add(path)
            if path in self._listings or has_kind(path, S_ISDIR):
                if (visits := visits + 1) <= _MAX_FOLDERS:
                    pending[:0] = self._children(path, parts, tuple(extensions.difference(_LOGS)))
            elif self.may_have_been_read(path):
                found.add(path)
        return found

    def _children(self, folder: str, parts: dict[str, list[str]], extensions: tuple[str, ...]) -> list[str]:
        if folder not in self._listings:
            self._listings[folder] = resources.entries(folder)
        entries = self._listings[folder]
        names = [part for first in entries.intersection(parts) for part in parts[first]]
        if extensions and len(entries) <= _MAX_ITEMS:
            names += [entry for entry in entries if entry.endswith(extensions)]
        return [f"{folder}/{name}" for name in names]

    def may_have_been_read(self, path: str) -> bool:
        """Returns whether this is a file that may have been an input. A script also names its outputs."""
        # Even under `relatime`, the first read after a write sets the access time.
        if path.endswith(_WATCHED_ELSEWHERE):
            return False
        try:
            status = posix.stat(path)
        except (OSError, ValueError):
            return False
        is_unread = (
            status.st_atime_ns < status.st_mtime_ns < time.time_ns() and status.st_dev in self._devices
        )
        is_the_kernels = status.st_dev == self._proc_device  # /etc/mtab is a link to such a file.
        return S_ISREG(status.st_mode) and not is_unread and not is_the_kernels


def _is_pattern(name: str) -> bool:
    """Recognises "data/*.h5", "part{}.h5", and the ".h5" that ends an f-string."""
    stem, dot, extension = name.rpartition("/")[2].rpartition(".")
    return bool(dot) and extension.isalnum() and (not stem or any(sign in stem for sign in "*{%"))


def has_kind(path: str, test: Callable[[int], bool]) -> bool:
    try:
        return test(posix.stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _devices_with_access_times() -> set[int]:
    kept: set[int] = set()
    others: set[int] = set()
    for line in resources.read("/proc/self/mountinfo").splitlines():
        fields = line.split()
        device = os.makedev(*map(int, fields[2].split(b":")))
        options = fields[5].split(b",")
        kind = fields[fields.index(b"-") + 1]
        is_kept = kind in _KEEP_ACCESS_TIMES and {b"noatime", b"ro"}.isdisjoint(options)
        (kept if is_kept else others).add(device)
    return kept - others
