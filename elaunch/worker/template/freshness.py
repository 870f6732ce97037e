"""Whether a fresh interpreter would still import what the template holds."""

from __future__ import annotations

import os
import sys

from . import surroundings


class Freshness:
    def __init__(self, stamps: dict[str, object] | None = None) -> None:
        self._names: set[str] = set()  # of the preloaded modules
        self._files: dict[str, object] = dict(stamps or {})
        self._folders: dict[str, tuple[object, set[str]]] = {}
        for name, module in list(sys.modules.items()):  # `sitecustomize`, and what .pth files import
            self.note_module(name, surroundings.place_of(getattr(module, "__spec__", None)))

    def note_module(self, name: str, path: str) -> None:
        self._names.add(name)
        if os.path.isfile(path):
            self._files.setdefault(os.path.abspath(path), stamp(path))

    def note_search_path(self) -> None:
        for folder in map(os.path.abspath, sys.path):
            if folder not in self._folders:
                self._folders[folder] = (stamp(folder), _entries(folder))

    def outdated(self) -> str:
        """What has changed, or nothing."""
        for path, known in self._files.items():
            if stamp(path) != known:
                return f"{path} has changed"
        for folder, (known, entries) in self._folders.items():
            if stamp(folder) == known:
                continue
            for entry in sorted(_entries(folder) ^ entries):
                path = os.path.join(folder, entry)
                if surroundings.is_package(path):
                    return f"{path} was installed or removed"
                if _shadows_a_module(path, self._names):
                    return f"{path} now hides a preloaded module"
        return ""


def _shadows_a_module(path: str, names: set[str]) -> bool:
    """The name is checked first, since a job may have put thousands of checkpoints beside its script."""
    if os.path.basename(path).partition(".")[0] not in names:
        return False
    return path.endswith((".py", ".pyc", ".so")) or os.path.exists(os.path.join(path, "__init__.py"))


def stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _entries(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder)) - {"__pycache__"}
    except OSError:
        return set()
