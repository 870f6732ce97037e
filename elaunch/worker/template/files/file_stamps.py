"""Records what code has found in the file system, and tells whether a new process would still find the same."""

from __future__ import annotations

import _imp
import marshal
import posix
from _stat import S_IFMT, S_IFREG, S_ISDIR, S_ISLNK, S_ISREG

from ..hints import Any, Iterable
from ..process import surroundings

# What the code depends on: what kind of thing has the name, which file that is, or all that it holds.
KIND, IDENTITY, CONTENTS = range(3)

_MAX_HASHED_BYTES = 2**20
_BATCH = 100


def pack_in_batches(rows: list[Any]) -> list[bytes]:
    """Marshals the rows, since a forked process copies a page for each scattered object that it uses.

    Small batches are unpacked into the same few pages, one after the other.
    """
    return [marshal.dumps(rows[start : start + _BATCH]) for start in range(0, len(rows), _BATCH)]


class FileStamps:
    def __init__(self) -> None:
        self._stamps: dict[tuple[str, int], tuple[Any, Any]] = {}  # each has a quick part and a thorough one
        self.may_read_files = True  # Closing any descriptor of a file drops the process's `lockf` lock on it.
        self._packed: tuple[list[bytes], list[bytes]] | None = None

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

    def drop_kinds_of(self, paths: Iterable[str]) -> None:
        """Forgets that these installed paths are plain files, for a caller that watches them more closely."""
        for path in filter(surroundings.is_installed, paths):
            if self._stamps.get((path, KIND)) == ((S_IFREG, False), None):
                del self._stamps[path, KIND]
        self._packed = None

    def pack(self) -> tuple[list[bytes], list[bytes]]:
        """Prepares the stamps for `first_changed`: the user's own, and those of installed files."""
        own: list[Any] = []
        installed: list[Any] = []
        for key, stamp in self._stamps.items():
            (installed if surroundings.is_installed(key[0]) else own).append((*key, *stamp))
        self._packed = pack_in_batches(own), pack_in_batches(installed)
        return self._packed

    def first_changed(self, with_installed: bool = True) -> str:
        """Returns a path that is no longer as it was, or nothing."""
        own, installed = self._packed or self.pack()
        for batch in own + installed if with_installed else own:
            for path, aspect, quick, thorough in marshal.loads(batch):
                if (now := _quick_stamp(path, aspect)) != quick and (
                    thorough is None or thorough != _thorough_stamp(path, now)
                ):
                    return str(path)
        return ""

    def _take(self, path: str, aspect: int, hashed: bool) -> None:
        quick = _quick_stamp(path, aspect)
        is_thorough = aspect == CONTENTS and quick and ((hashed and self.may_read_files) or S_ISDIR(quick[0]))
        self._stamps[path, aspect] = quick, _thorough_stamp(path, quick) if is_thorough else None
        self._packed = None


def _quick_stamp(path: str, aspect: int) -> Any:
    try:
        if aspect == KIND:
            mode = posix.lstat(path).st_mode
            link = S_ISLNK(mode) and posix.readlink(path)
            return S_IFMT(posix.stat(path).st_mode if link else mode), link
        status = posix.stat(path)
    except (OSError, ValueError):
        return None
    if aspect == IDENTITY:
        return status.st_mode, status.st_ino
    # conda and uv link a package's files into each environment, and every new link sets their change time.
    changed_ns = 0 if status.st_nlink > 1 and surroundings.is_package(path) else status.st_ctime_ns
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, changed_ns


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
