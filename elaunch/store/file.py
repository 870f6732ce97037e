"""A store in a file that all its users can lock, for RPC's `file://`.

The file is a version line and then a log of the requests that wrote, which each user applies to a table of its own.
Each user holds a shared lock on one byte for as long as it lives, so whoever finds itself alone knows that the
content is left over from an earlier run, and discards it.
These locks belong to a process: it may have only one store open on a file.
"""

import fcntl
import os
import time
from contextlib import suppress

from elaunch import codec
from elaunch.errors import ConfigError
from elaunch.locks import Lock
from elaunch.store.base import DEFAULT_TIMEOUT, StoreError, StoreUnavailable, Timeout
from elaunch.store.local import HashStore
from elaunch.store.requests import Add, Append, CompareSet, Delete, Reply, Request, Set
from elaunch.store.table import Table
from elaunch.timing import backoff

_NAME = b"elaunch file store "
_HEADER = _NAME + b"2\n"
_Write = Set | Add | Append | CompareSet | Delete
_TURN_BYTE, _USERS_BYTE = 0, 1


class FileStore(HashStore):
    """Shares keys between processes. It does not run collectives, whose waits are not in the log."""

    def __init__(self, path: str, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
        super().__init__(timeout)
        self.path = os.path.abspath(path)
        self._turn = Lock()
        self._position = len(_HEADER)
        self._fd = -1
        try:
            while not self._open():
                os.close(self._fd)
        except BaseException as error:
            if self._fd >= 0:
                os.close(self._fd)
            if not isinstance(error, OSError):
                raise
            raise ConfigError(
                f"cannot use {self.path}: {error.strerror}. "
                "Choose a folder that every worker can write to, on a file system with locks."
            ) from None

    def _open(self) -> bool:
        """Opens and locks the file, or returns False if its last user removed it meanwhile."""
        self._fd = -1
        self._fd = fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        fcntl.lockf(fd, fcntl.LOCK_EX, 1, _TURN_BYTE)
        try:
            if not os.path.samestat(os.fstat(fd), os.stat(self.path)):
                return False
        except FileNotFoundError:
            return False
        header = os.pread(fd, len(_HEADER), 0)
        if self._is_alone() and (not header or header.startswith(_NAME)):
            os.ftruncate(fd, 0)
            os.pwrite(fd, _HEADER, 0)
        elif header != _HEADER:
            raise ConfigError(f"{self.path} is not a store of this version of elaunch. Choose another path.")
        fcntl.lockf(fd, fcntl.LOCK_SH, 1, _USERS_BYTE)
        fcntl.lockf(fd, fcntl.LOCK_UN, 1, _TURN_BYTE)
        return True

    def _is_alone(self) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _USERS_BYTE)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _call(self, request: Request, timeout_s: float) -> Reply:
        deadline, pauses = time.monotonic() + timeout_s, backoff(0.002, 0.1)
        while (reply := self._take_turn(request)).missing and (left_s := deadline - time.monotonic()) > 0:
            time.sleep(min(next(pauses), left_s))
        return reply

    def _take_turn(self, request: Request) -> Reply:
        with self._turn:
            if self._fd < 0:
                raise StoreUnavailable(f"the store in {self.path} is closed")
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, _TURN_BYTE)
                try:
                    self._catch_up()
                    unwritten = codec.frame(request) if isinstance(request, _Write) else b""
                    while unwritten:
                        count = os.pwrite(self._fd, unwritten, self._position)
                        unwritten, self._position = unwritten[count:], self._position + count
                    return super()._call(request, 0)
                except BaseException:  # The table may be out of step with the log, so it starts over.
                    self._table, self._position = Table(), len(_HEADER)
                    raise
                finally:
                    fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _TURN_BYTE)
            except OSError as error:
                why = error.strerror or error
                raise StoreUnavailable(f"cannot use the store in {self.path}: {why}") from None

    def _catch_up(self) -> None:
        size_bytes = max(os.fstat(self._fd).st_size - self._position, 0)
        unread = bytearray(os.pread(self._fd, size_bytes, self._position))
        self._position += len(unread)
        for request in codec.take_frames(unread, _Write, 2**32):
            with suppress(StoreError):  # Its writer got the same error.
                super()._call(request, 0)
        if unread:  # A writer died halfway.
            self._position -= len(unread)
            os.ftruncate(self._fd, self._position)

    def close(self) -> None:
        """Closes the file, and removes it if this was its last user."""
        with self._turn:
            if self._fd < 0:
                return
            with suppress(OSError):
                fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, _TURN_BYTE)
                if self._is_alone() and os.path.samestat(os.fstat(self._fd), os.stat(self.path)):
                    os.unlink(self.path)
            os.close(self._fd)
            self._fd = -1
