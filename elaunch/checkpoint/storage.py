"""Defines the four calls that checkpoints need of storage, and a folder that offers them."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from typing import Literal, Protocol

Chunks = Iterable[bytes | memoryview]
EntryKind = Literal["file", "folder", "link"]

_SYNC_EVERY_BYTES = 64 * 2**20  # one long fsync would look like a hung disk
_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


class Storage(Protocol):
    """Stores bytes by key. Keys are paths with slashes, and one that ends in a slash is an empty folder.

    Any call may raise `OSError` or hang. None renames, and none needs to be atomic.
    """

    def put(self, key: str, chunks: Chunks, *, exclusive: bool = False, executable: bool = False) -> None:
        """Write the key durably. If `exclusive`, raise `FileExistsError` when it is there already.

        A put that fails may leave the first part of its bytes. Putting the bytes that a key already has never
        harms it, even if that fails or another put runs at the same time.
        """

    def get(self, key: str, offset: int, size: int) -> bytes:
        """Return that range, which is short only at the end. Raise `FileNotFoundError` if there is no such key."""

    def list(self, prefix: str) -> dict[str, EntryKind]:
        """Return all the names directly under the prefix. The result is empty only if there are none."""

    def delete(self, key: str) -> None:
        """Remove the key if it is there. A folder goes only if it is empty."""


class LocalFolder:
    """Stores in a mounted folder. Beneath the root it reads through links, and never writes or deletes through one."""

    def __init__(self, root: str, private: bool = False) -> None:
        self._root, self._root_mode = root, 0o700 if private else 0o777

    def put(self, key: str, chunks: Chunks, *, exclusive: bool = False, executable: bool = False) -> None:
        *parents, name = key.split("/")
        with self._opened(parents, create=True) as folder:
            if name:
                # The file is not truncated first, since another node may have stored the same bytes here.
                flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (os.O_EXCL if exclusive else 0)
                with open(os.open(name, flags, 0o777 if executable else 0o666, dir_fd=folder), "wb") as file:
                    unsynced = 0
                    for chunk in chunks:
                        unsynced += file.write(chunk)
                        if unsynced >= _SYNC_EVERY_BYTES:
                            os.fdatasync(file.fileno())
                            unsynced = 0
                    file.flush()
                    if os.fstat(file.fileno()).st_size > file.tell():
                        file.truncate()
                    os.fsync(file.fileno())
                _sync_folder(folder)

    def get(self, key: str, offset: int, size: int) -> bytes:
        with open(os.path.join(self._root, key), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def list(self, prefix: str) -> dict[str, EntryKind]:
        path = os.path.normpath(os.path.join(self._root, prefix))
        try:
            entries = os.scandir(path)
        except FileNotFoundError:
            while not os.path.lexists(path):
                path = os.path.dirname(path)
            if not os.path.exists(path):
                raise OSError(errno.ENOLINK, f"{path} is a link to nowhere") from None
            return {}
        with entries:
            return {
                entry.name: "link" if entry.is_symlink() else "folder" if entry.is_dir() else "file"
                for entry in entries
            }

    def delete(self, key: str) -> None:
        *parents, name = key.removesuffix("/").split("/")
        try:
            with self._opened(parents, create=False) as folder:
                (os.rmdir if key.endswith("/") else os.unlink)(name, dir_fd=folder)
        except OSError as error:
            # These say that the key is not there, or that what is there is not what elaunch wrote.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENOTEMPTY):
                raise

    @contextlib.contextmanager
    def _opened(self, names: Iterable[str], create: bool) -> Iterator[int]:
        if create and not os.path.lexists(self._root):
            os.makedirs(self._root, self._root_mode, exist_ok=True)
        folder = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in names:
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                        _sync_folder(folder)
                parent, folder = folder, os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                os.close(parent)
            yield folder
        finally:
            os.close(folder)


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise
