"""A secret that the nodes of a job keep in a folder, readable by its owner alone.

Invariants:
- A file counts only if it is no link, is this user's, is closed to all others, and is the very file that elaunch
  made. A copy may have passed through other hands, so the file names its own inode.
- A file appears whole or not at all, and is never changed or removed. So nodes that start at the same moment agree.
- In place of a file that does not count, every node takes the next name.
"""

import errno
import os
import re
import stat

from elaunch import linux
from elaunch.auth import derive_key

__all__: list[str] = []

MAX_FILES = 16  # for one user

_TEXT = re.compile(rb"elaunch-secret-1 (\d+) [0-9a-f]{64}")  # the format's version, the inode and the secret
_MAX_BYTES = 256
# Most mounts of buckets have no hard links, and many other mounts have no permissions.
_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)
_NO_PERMISSIONS = "its file system cannot keep a file private"
_USED = "secret.used"  # It needs no protection, since it only makes nodes stricter.
# Types as statfs has them: NFS, SMB in two versions, CephFS, Lustre, GPFS, BeeGFS, GFS2 and OCFS2.
_NETWORKED = (
    0x6969,
    0xFF534D42,
    0xFE534D42,
    0xC36400,
    0xBD00BD0,
    0x47504653,
    0x19830326,
    0x1161970,
    0x7461636F,
)
_AFS = (0x5346414F, 0x6B414653)  # It stores a file's permissions for others, and ignores them.


class NotPrivate(Exception):
    """The folder cannot keep a secret."""


class Signs:
    """Empty files by which nodes that start at the same time learn that they share the folder.

    Only a sign that appears after this node's first look counts, since an older one may be that of a killed run.
    Like `note_use`, a forged one can only make nodes stricter.
    """

    def __init__(self, folder: str, secret: bytes, job_id: str, machine: str) -> None:
        self._folder = folder
        self._prefix = f"secret.here-1-{derive_key(secret, 'sign', job_id)[:8].hex()}-"
        self._own_prefix = f"{self._prefix}{derive_key(b'', machine)[:8].hex()}-"
        self._own: list[str] = []
        self._old = self._list()

    def leave(self) -> None:
        self._own.append(name := self._own_prefix + os.urandom(8).hex())
        _touch(os.path.join(self._folder, name))

    def look(self) -> tuple[bool, bool]:
        """Returns whether another node has left a sign, and whether one on another machine has."""
        new = self._list() - self._old - set(self._own)
        return bool(new), any(not name.startswith(self._own_prefix) for name in new)

    def remove(self) -> None:
        while self._own:
            os.unlink(os.path.join(self._folder, self._own.pop()))

    def _list(self) -> set[str]:
        return {name for name in os.listdir(self._folder) if name.startswith(self._prefix)}


def secret_in(folder: str, *, make: bool) -> bytes | None:
    """Returns the folder's secret, and makes one if `make`. Raises `NotPrivate` or `OSError`."""
    for number in range(MAX_FILES):
        path = _path(folder, number)
        if not os.path.lexists(path):
            if not make:
                return None
            _make(path)
        if secret := _read(path):
            return secret
    raise NotPrivate(f"none of its {MAX_FILES} files secret-{os.geteuid()}-* is private. Delete them")


def replaces_another(folder: str) -> bool:
    """Returns whether the folder's first secret no longer counts."""
    return _read(_path(folder, 0)) is None


def is_networked(folder: str) -> bool:
    """Returns whether the folder is on a kind of file system that exists to be shared between machines."""
    fd = os.open(folder, os.O_PATH)
    try:
        return linux.file_system_type(fd) in _NETWORKED
    finally:
        os.close(fd)


def note_use(folder: str) -> None:
    """Records that later runs are to keep the folder's secret from their start."""
    _touch(os.path.join(folder, _USED))


def was_used(folder: str) -> bool:
    return os.path.lexists(os.path.join(folder, _USED))


def _path(folder: str, number: int) -> str:
    return os.path.join(folder, f"secret-{os.geteuid()}-{number}")


def _touch(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def _read(path: str) -> bytes | None:
    if not _is_private(os.lstat(path)):
        return None
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        status, text = os.fstat(file.fileno()), file.read(_MAX_BYTES).strip()
    match = _TEXT.fullmatch(text)
    return text if match and int(match[1]) == status.st_ino and _is_private(status) else None


def _is_private(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _make(path: str) -> None:
    """Makes the file, unless another node is first. Unlike a rename, a hard link never replaces a file."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.urandom(8).hex()}"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "wb") as file:
            if linux.file_system_type(fd) in _AFS:
                raise NotPrivate(_NO_PERMISSIONS)
            # A mount that only pretends to have permissions shows the same ones whatever they are set to.
            for mode in (0o600, 0o400):
                os.fchmod(fd, mode)
                if not _is_private(status := os.fstat(fd)) or stat.S_IMODE(status.st_mode) != mode:
                    raise NotPrivate(_NO_PERMISSIONS)
            file.write(f"elaunch-secret-1 {status.st_ino} {os.urandom(32).hex()}\n".encode())
            file.flush()
            os.fsync(fd)
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise NotPrivate(_NO_PERMISSIONS) from None
        raise
    finally:
        os.unlink(draft)
