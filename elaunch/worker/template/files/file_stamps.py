"""Records what code has found in the file system, and tells whether a new process would still find the same."""

from __future__ import annotations

import _imp
import marshal
import posix
from _stat import S_IFMT, S_ISDIR, S_ISREG

from ..hints import Any
from ..process import surroundings

# What the code depends on: what kind of thing has the name, which file that is, or all that it holds.
KIND, IDENTITY, CONTENTS = range(3)

_MAX_HASHED_BYTES = 2**20


class FileStamps:
    def __init__(self) -> None:
        self._stamps: dict[tuple[str, int], tuple[Any, Any]] = {}  # each has a quick part and a thorough one
        self._packed: list[bytes] = []

    def note(self, path: str, aspect: int, again: bool = False) -> None:
        """Records a path as it is now. Without `again`, an earlier record stands."""
        if again or (path, aspect) not in self._stamps:
            self._take(path, aspect, hashed=False)

    def note_written(self, path: str, aspect: int) -> None:
        """Records a path that the code has changed by itself. Another rank may write the same bytes again."""
        folder = path.rpartition("/")[0]
        for key in [(path, KIND), (path, IDENTITY), (path, CONTENTS), (folder, CONTENTS)]:
            if key in self._stamps or key == (path, aspect):
                self._take(*key, hashed=True)

    def pack(self) -> list[bytes]:
        """Marshals the stamps, since a fork that used thousands of scattered objects would copy a page for each."""
        own = {key: stamp for key, stamp in self._stamps.items() if not surroundings.is_installed(key[0])}
        installed = {key: stamp for key, stamp in self._stamps.items() if key not in own}
        self._packed = [marshal.dumps(own), marshal.dumps(installed)]
        return self._packed

    def first_changed(self, with_installed: bool = True) -> str:
        """Returns a path that is no longer as it was, or nothing."""
        own, installed = self._packed or self.pack()
        stamps = {**marshal.loads(own), **(marshal.loads(installed) if with_installed else {})}
        for (path, aspect), (quick, thorough) in stamps.items():
            if (now := _quick_stamp(path, aspect)) != quick and (
                thorough is None or thorough != _thorough_stamp(path, now)
            ):
                return str(path)
        return ""

    def _take(self, path: str, aspect: int, hashed: bool) -> None:
        quick = _quick_stamp(path, aspect)
        is_thorough = aspect == CONTENTS and quick and (hashed or S_ISDIR(quick[0]))
        self._stamps[path, aspect] = quick, _thorough_stamp(path, quick) if is_thorough else None
        self._packed = []


def _quick_stamp(path: str, aspect: int) -> Any:
    try:
        status = posix.stat(path)
        if aspect == KIND:
            link = posix.lstat(path).st_ino != status.st_ino and posix.readlink(path)
            return S_IFMT(status.st_mode), link
    except (OSError, ValueError):
        return None
    if aspect == IDENTITY:
        return status.st_mode, status.st_ino
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _thorough_stamp(path: str, quick: Any) -> bytes | None:
    """Returns a hash of a folder's names or of a small file."""
    try:
        if quick and S_ISDIR(quick[0]):
            names = sorted(set(posix.listdir(path.encode(errors="surrogateescape"))) - {b"__pycache__"})
            return _imp.source_hash(0, b"/".join(names))
        if quick and S_ISREG(quick[0]) and quick[2] <= _MAX_HASHED_BYTES:
            with open(path, "rb", buffering=0) as file:
                return _imp.source_hash(1, file.read())
    except OSError:
        pass
    return None
