"""The folders in the user's cache, which hold saved stacks, learned imports and the ids of ended runs."""

import contextlib
import os

KEPT_FILES = 50

_ALWAYS_KEPT_S = 3600


def folder(name: str) -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "elaunch", name)


def make_private(path: str) -> None:
    """Makes one of these folders, closed to other users, since stacks quote source code and name files."""
    os.makedirs(path, 0o700, exist_ok=True)
    if os.stat(path).st_mode & 0o077:  # An earlier release has made it.
        os.chmod(path, 0o700)


def remove_oldest(path: str) -> None:
    """Removes all but the newest files. Those of the last hour stay, since a job's nodes may share the folder."""
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        files = sorted((entry.stat().st_mtime, entry.path) for entry in entries)
        for written_at, file in files[:-KEPT_FILES]:
            if written_at < files[-1][0] - _ALWAYS_KEPT_S:
                os.unlink(file)
