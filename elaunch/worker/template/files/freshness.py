"""Tells whether a fresh interpreter would still import what the template holds."""

from __future__ import annotations

import marshal
import os
import posix
import sys
from _stat import S_ISREG

from ..process import resources, surroundings
from .file_stamps import FileStamps, pack_in_batches
from .named_files import has_kind


class Freshness:
    def __init__(self, stamps: dict[str, object] | None = None) -> None:
        self._names: set[str] = set()  # of the preloaded modules
        self.files: dict[str, object] = dict(stamps or {})  # the modules' files, each with its stamp
        self._packed: list[bytes] = []
        self.inputs = FileStamps()  # the other files and folders that imports have used
        self._folders: dict[str, tuple[object, set[str]]] = {}
        for name, module in list(sys.modules.items()):  # `sitecustomize`, and what .pth files import
            self.note_module(name, surroundings.place_of(getattr(module, "__spec__", None)))

    def note_module(self, name: str, path: str) -> None:
        self._names.add(name)
        if has_kind(path, S_ISREG):
            self.files.setdefault(os.path.abspath(path), stamp(path))
            self._packed = []

    def note_search_path(self) -> None:
        for folder in map(os.path.abspath, sys.path):
            if folder not in self._folders:
                self._folders[folder] = (stamp(folder), _entries(folder))

    def pack(self) -> list[bytes]:
        """Prepares the stamps for `outdated`."""
        folders: dict[str, dict[str, object]] = {}
        for path, known in self.files.items():
            folder, name = os.path.split(path)
            folders.setdefault(folder, {})[name] = known
        self._packed = pack_in_batches(list(folders.items()))
        self.inputs.drop_kinds_of(self.files)  # `inspect.getmodule` looks up every module's file.
        self.inputs.pack()
        return self._packed

    def outdated(self) -> str:
        """Returns what has changed, or nothing."""
        for batch in self._packed or self.pack():
            for folder, files in marshal.loads(batch):
                if name := _first_changed(folder, files):
                    return f"{os.path.join(folder, name)} has changed"
        for folder, (known, entries) in self._folders.items():
            if stamp(folder) == known:
                continue
            for entry in sorted(_entries(folder) ^ entries):
                path = os.path.join(folder, entry)
                if surroundings.is_package(path):
                    return f"{path} was installed or removed"
                if _shadows_a_module(path, self._names):
                    return f"{path} now hides a preloaded module"
        return self.outdated_input()

    def outdated_input(self, with_installed: bool = True) -> str:
        path = self.inputs.first_changed(with_installed)
        return path and f"{path}, which an import used, has changed"


def _shadows_a_module(path: str, names: set[str]) -> bool:
    # The name is checked first, since a job may have put thousands of checkpoints beside its script.
    if os.path.basename(path).partition(".")[0] not in names:
        return False
    return path.endswith((".py", ".pyc", ".so")) or os.path.exists(os.path.join(path, "__init__.py"))


def _first_changed(folder: str, files: dict[str, object]) -> str:
    """Returns the name of a file in the folder that has changed. The kernel walks the folder's path only once."""
    try:
        fd = os.open(folder, os.O_PATH)
    except OSError:
        return next(iter(files))
    try:
        return next((name for name, known in files.items() if stamp(name, fd) != known), "")
    finally:
        os.close(fd)


def stamp(path: str, folder_fd: int | None = None) -> object:
    try:
        status = posix.stat(path, dir_fd=folder_fd)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _entries(folder: str) -> set[str]:
    return resources.entries(folder) - {"__pycache__"}
