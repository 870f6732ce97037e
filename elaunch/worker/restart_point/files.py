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

    def rewind(self) -> None:
        for fd, offset in self._offsets.items():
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
