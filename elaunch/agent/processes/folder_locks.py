"""Marks an agent's private folder as in use, and removes those whose agents were killed along with their keepers."""

import contextlib
import fcntl
import os
import shutil

from elaunch.agent.processes import tree

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def name_prefix() -> str:
    """Returns how this machine's folders begin. TMPDIR may be shared with hosts that do not see our locks."""
    return f"elaunch-{tree.read('/proc/sys/kernel/random/boot_id').decode()[:8]}-"


def make_locked(path: str) -> int:
    """Makes the folder if it is missing, and returns a descriptor that keeps it from `remove_abandoned`."""
    while True:
        os.makedirs(path, 0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another agent has removed it before we had the lock.
            fd = os.open(path, _OPEN_FOLDER)
            with contextlib.suppress(OSError):  # On a file system without locks, nobody removes it either.
                fcntl.flock(fd, fcntl.LOCK_SH)
            if os.path.lexists(path):
                return fd
            os.close(fd)


def remove_abandoned(base: str) -> None:
    """Removes this user's private folders under `base` that no agent holds."""
    prefix = name_prefix()
    with contextlib.suppress(OSError), os.scandir(base) as entries:
        for entry in entries:
            if entry.name.startswith(prefix):
                with contextlib.suppress(OSError):
                    _remove_unless_locked(entry.path)


def _remove_unless_locked(path: str) -> None:
    fd = os.open(path, _OPEN_FOLDER)
    try:
        if os.fstat(fd).st_uid == os.geteuid():
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)
    finally:
        os.close(fd)
