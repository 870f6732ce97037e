"""Whether a fresh interpreter would still import what the template holds."""

from __future__ import annotations

import os
import sys

from . import surroundings


class Freshness:
    def __init__(self) -> None:
        self._files: dict[str, object] = {}
        self._folders: dict[str, tuple[object, set[str]]] = {}
        for module in list(sys.modules.values()):  # `sitecustomize`, and what .pth files import
            self.note_file(surroundings.place_of(getattr(module, "__spec__", None)))

    def note_file(self, path: str) -> None:
        if os.path.isfile(path):
            self._files.setdefault(os.path.abspath(path), _stamp(path))

    def note_search_path(self) -> None:
        for folder in map(os.path.abspath, sys.path):
            if folder not in self._folders:
                self._folders[folder] = (_stamp(folder), _entries(folder))

    def outdated(self) -> str:
        """What has changed, or nothing."""
        for path, stamp in self._files.items():
            if _stamp(path) != stamp:
                return f"{path} has changed"
        for folder, (stamp, entries) in self._folders.items():
            if _stamp(folder) == stamp:
                continue
            for entry in sorted(_entries(folder) ^ entries):
                path = os.path.join(folder, entry)
                if surroundings.is_package(path):
                    return f"{path} was installed or removed"
                if _shadows_a_module(path):
                    return f"{path} now hides a preloaded module"
        return ""


def _shadows_a_module(path: str) -> bool:
    """The name is checked first, since a job may have put thousands of checkpoints beside its script."""
    if os.path.basename(path).partition(".")[0] not in sys.modules:
        return False
    return path.endswith((".py", ".pyc", ".so")) or os.path.exists(os.path.join(path, "__init__.py"))


def _stamp(path: str) -> object:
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
