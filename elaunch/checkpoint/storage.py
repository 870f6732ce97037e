"""Defines the four calls that checkpoints need of storage, and a folder that offers them."""

import contextlib
import errno
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal, Protocol, TypeVar

from elaunch import linux

A = TypeVar("A")
T = TypeVar("T")
Chunks = Iterable[bytes | memoryview]
EntryKind = Literal["file", "folder", "link"]

_SYNC_EVERY_BYTES = 64 * 2**20  # one long fsync would look like a hung disk
_FUSE = 0x65735546
_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


class Storage(Protocol):
    """Stores bytes by key. Keys are paths with slashes, and one that ends in a slash is an empty folder.

    Any call may raise `OSError` or hang. None renames, and none needs to be atomic. `size` is left out only for a
    record, which comes in one chunk.
    """

    @property
    def concurrency(self) -> int:
        """Return how many reads are worth making at once."""

    @property
    def has_exclusive_put(self) -> bool:
        """Return whether, of two nodes that put one new key with `exclusive`, only one can succeed."""

    def put(
        self, key: str, chunks: Chunks, *, size: int = 0, exclusive: bool = False, executable: bool = False
    ) -> None:
        """Write the key durably. If `exclusive`, it may raise `FileExistsError` when the key is there already.

        A put that fails may leave the first part of its bytes. Putting the bytes that a key already has never
        harms it, even if that fails or another put runs at the same time.
        """

    def get(self, key: str, offset: int, size: int) -> bytes | memoryview:
        """Return that range, which is short only at the end. Raise `FileNotFoundError` if there is no such key."""

    def list(self, prefix: str) -> dict[str, EntryKind]:
        """Return all the names directly under the prefix. The result is empty only if there are none."""

    def delete(self, key: str, *, size: int = 0) -> None:
        """Remove the key if it is there, and what an unfinished put has left. A folder goes only if it is empty."""


class LocalFolder:
    """Stores in a mounted folder. Beneath the root it reads through links, and never writes or deletes through one."""

    concurrency = 1

    def __init__(self, root: str, private: bool = False) -> None:
        self._root, self._root_mode = root, 0o700 if private else 0o777

    @property
    def has_exclusive_put(self) -> bool:
        with self._opened((), create=True) as folder:
            return not _may_be_a_bucket(folder)

    def put(
        self, key: str, chunks: Chunks, *, size: int = 0, exclusive: bool = False, executable: bool = False
    ) -> None:
        *parents, name = key.split("/")
        # The file is not truncated first, since another node may have stored the same bytes here.
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (os.O_EXCL if exclusive else 0)
        mode = 0o777 if executable else 0o666
        with self._opened(parents, create=True) as folder:
            if not name:
                return
            is_bucket, rest = _may_be_a_bucket(folder), iter(chunks)
            first = next(rest, b"")
            try:
                file = _begin_file(os.open(name, flags, mode, dir_fd=folder), first)
            except OSError as error:
                if not is_bucket or error.errno not in (errno.EPERM, errno.ENOTSUP):
                    raise
                # A mounted bucket can only replace a whole file, so a record that is right is left alone.
                with contextlib.suppress(FileNotFoundError):
                    if not size and self.get(key, 0, len(first) + 1) == first:
                        return
                file = _begin_file(os.open(name, flags | os.O_TRUNC, mode, dir_fd=folder), first)
            with file:
                unsynced = 0
                for chunk in rest:
                    unsynced += file.write(chunk)
                    if unsynced >= _SYNC_EVERY_BYTES and not is_bucket:  # there a sync ends the upload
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

    def delete(self, key: str, *, size: int = 0) -> None:
        *parents, name = key.removesuffix("/").split("/")
        try:
            with self._opened(parents, create=False) as folder:
                (os.rmdir if key.endswith("/") else os.unlink)(name, dir_fd=folder)
        except OSError as error:
            # These say that the key is not there, or that what is there is not what elaunch wrote.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENOTEMPTY):
                raise

    def _make_root(self) -> None:
        """Make the root and the folders above it, durably."""
        missing = [
            path for path in (Path(self._root), *Path(self._root).parents) if not os.path.lexists(path)
        ]
        os.makedirs(self._root, self._root_mode, exist_ok=True)
        for path in missing:
            with contextlib.suppress(PermissionError):  # a folder may allow writing and not reading
                parent = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    _sync_folder(parent)
                finally:
                    os.close(parent)

    @contextlib.contextmanager
    def _opened(self, names: Iterable[str], create: bool) -> Iterator[int]:
        if create and not os.path.lexists(self._root):
            self._make_root()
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


def map_ahead(call: Callable[[A], T], arguments: Iterable[A], at_once: int) -> Iterator[T]:
    """Yield the results in order, with up to `at_once` calls under way.

    The threads are daemons, unlike a pool's, so that storage which hangs cannot keep Python from exiting.
    """
    if at_once == 1:
        yield from map(call, arguments)
        return
    under_way: deque[Future[T]] = deque()
    for argument in arguments:
        under_way.append(on_thread(partial(call, argument)))
        if len(under_way) == at_once:
            yield under_way.popleft().result()
    while under_way:
        yield under_way.popleft().result()


def on_thread(call: Callable[[], T]) -> "Future[T]":
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    try:
        threading.Thread(target=run, name="elaunch storage", daemon=True).start()
    except RuntimeError:  # Python is exiting, or `ulimit -u` is used up, and a save must still be made
        run()
    return result


def _begin_file(fd: int, first: bytes | memoryview) -> BinaryIO:
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open(fd, "wb"))
        file.write(first)
        file.flush()
        on_failure.pop_all()
    return file


def _may_be_a_bucket(folder: int) -> bool:
    return linux.file_system_type(folder) == _FUSE


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise
