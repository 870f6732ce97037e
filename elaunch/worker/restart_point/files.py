"""The open files and temporary folders that a paused fork shares with the workers of every round."""

import _io
import contextlib
import fcntl
import os
import shutil
import stat
import sys
import weakref
from typing import Any

from elaunch.worker import teardown
from elaunch.worker.template.files.file_probes import only_appends
from elaunch.worker.template.files.file_stamps import CONTENTS, IDENTITY, FileStamps
from elaunch.worker.template.process import resources, surroundings

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT | os.O_NOATIME


class SharedFiles:
    """Records them just before the fork, and adds to `stamps` whatever a later round must find unchanged."""

    def __init__(self, stamps: FileStamps) -> None:
        files = teardown.flush_files()  # or every round would write what is buffered
        binary = _descriptors_of(files, _io.FileIO) - _descriptors_of(files, _io.TextIOWrapper)
        self._offsets: dict[int, int] = {}
        for fd, path in resources.descriptors():
            has_an_offset = stat.S_IFMT(os.fstat(fd).st_mode) in (stat.S_IFREG, stat.S_IFDIR)
            if fd > 2 and has_an_offset and not surroundings.is_in_worker_folder(path):
                self._note_open_file(stamps, fd, path, is_binary=fd in binary)
        self._duplicates = _group_duplicates(self._offsets)
        self._finalizers = _temporary_folders()
        self.temporary_folders = list(self._finalizers)
        self._entries = {path for top in self.temporary_folders for path in _walk(top)}
        for path in self._entries:
            stamps.note_written(path, IDENTITY if os.path.isdir(path) else CONTENTS)

    def keep_temporary_folders(self) -> None:
        """Has the folders outlive this process and its forks. The agent removes them once no round can start here."""
        for finalizer in self._finalizers.values():
            finalizer.atexit = False

    def remove_additions(self) -> None:
        """Removes what the last round put into the temporary folders, since a new process would have new ones."""
        for path in {path for top in self.temporary_folders for path in _walk(top)} - self._entries:
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def reopen(self) -> None:
        """Stops sharing the open files with the parent, since a `flock` lasts while any process has the same one."""
        for fds in self._duplicates:
            flags = fcntl.fcntl(fds[0], fcntl.F_GETFL) & _KEPT_FLAGS
            with contextlib.suppress(OSError):  # One that has been made read-only stays shared.
                own = os.open(f"/proc/self/fd/{fds[0]}", flags)
                for fd in fds:
                    os.dup2(own, fd, inheritable=os.get_inheritable(fd))
                os.close(own)

    def rewind(self) -> None:
        """Puts each offset back. A log's goes to its end, where a new process would find it."""
        for fd, offset in self._offsets.items():
            if only_appends(fcntl.fcntl(fd, fcntl.F_GETFL)):
                os.lseek(fd, 0, os.SEEK_END)
            else:
                os.lseek(fd, offset, os.SEEK_SET)

    def _note_open_file(self, stamps: FileStamps, fd: int, path: str, is_binary: bool) -> None:
        # Rounds may append to one log in turn. Any other writer has state that fits only the file as it is now.
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        if flags & os.O_PATH:
            return
        self._offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
        if flags & os.O_ACCMODE != os.O_RDONLY:
            is_log = only_appends(flags) and not is_binary
            name = path if os.fstat(fd).st_nlink else f"/proc/self/fd/{fd}"
            stamps.note_written(name, IDENTITY if is_log else CONTENTS)


def _group_duplicates(offsets: dict[int, int]) -> list[list[int]]:
    """Groups the descriptors of regular files by the offset that they share, as after `dup`."""
    by_file: dict[tuple[int, int, int], list[int]] = {}
    for fd, offset in offsets.items():
        if stat.S_ISREG((status := os.fstat(fd)).st_mode):
            by_file.setdefault((status.st_dev, status.st_ino, offset), []).append(fd)
    groups = []
    for (*_, offset), fds in by_file.items():
        while fds:
            first, *others = fds
            os.lseek(first, offset + bool(others), os.SEEK_SET)
            fds = [fd for fd in others if os.lseek(fd, 0, os.SEEK_CUR) == offset]
            os.lseek(first, offset, os.SEEK_SET)
            groups.append([first, *set(others).difference(fds)])
    return groups


def _descriptors_of(files: list[Any], kind: Any) -> set[int]:
    """Returns the descriptors of the files of one kind. A text file that writes through a compressor does not count."""
    found = set()
    for file in files:
        with contextlib.suppress(ValueError, OSError):  # it is closed, or has no descriptor
            if isinstance(file, kind) and type(getattr(file, "buffer", file)).__module__ == "_io":
                found.add(file.fileno())
    return found


def _temporary_folders() -> dict[str, Any]:
    """Returns the finalizer of each `TemporaryDirectory` that would be removed at exit, by its path."""
    kind = getattr(sys.modules.get("tempfile"), "TemporaryDirectory", ())
    found = {}
    for finalizer, entry in list(vars(weakref.finalize)["_registry"].items()):
        if isinstance(entry.weakref(), kind) and entry.atexit and (entry.kwargs or {}).get("delete", True):
            found[os.path.abspath(os.fsdecode(entry.weakref().name))] = finalizer
    return found


def _walk(top: str) -> list[str]:
    walked = os.walk(top)
    return [
        top,
        *(os.path.join(parent, name) for parent, folders, files in walked for name in folders + files),
    ]
