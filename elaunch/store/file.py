"""A store in a file that all its users can lock, for RPC's `file://`.

The file is a version line and then a log of changes. Each user holds a shared lock on one byte for as long as it
lives, so whoever finds itself alone knows that the content is left over from an earlier run, and discards it.
These locks belong to a process: it may have only one store open on a file.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from elaunch.errors import ConfigError
from elaunch.locks import Lock
from elaunch.store.base import (
    DEFAULT_TIMEOUT,
    Store,
    StoreUnavailable,
    Timeout,
    Value,
    add_to_counter,
    to_bytes,
    to_int64,
    to_key,
    to_keys,
    to_seconds,
    wait_timeout,
)
from elaunch.timing import backoff

_NAME = b"elaunch file store "
_HEADER = _NAME + b"1\n"
_RECORD = struct.Struct("<Ii")  # the sizes of the key and the value, which is -1 for a deletion
_TURN_BYTE, _USERS_BYTE = 0, 1


class FileStore(Store):
    def __init__(self, path: str, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
        super().__init__(timeout)
        self.path = os.path.abspath(path)
        self._lock = Lock()
        self._entries: dict[str, bytes] = {}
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

    @contextmanager
    def _turn(self) -> Iterator[dict[str, bytes]]:
        with self._lock:
            if self._fd < 0:
                raise StoreUnavailable(f"the store in {self.path} is closed")
            try:
                fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, _TURN_BYTE)
                try:
                    self._catch_up()
                    yield self._entries
                finally:
                    fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _TURN_BYTE)
            except OSError as error:
                raise StoreUnavailable(f"cannot use the store in {self.path}: {error.strerror}") from None

    def _catch_up(self) -> None:
        data = os.pread(self._fd, max(os.fstat(self._fd).st_size - self._position, 0), self._position)
        start = 0
        while (key_start := start + _RECORD.size) <= len(data):
            key_bytes, value_bytes = _RECORD.unpack_from(data, start)
            value_start = key_start + key_bytes
            if (end := value_start + max(value_bytes, 0)) > len(data):
                break
            key = data[key_start:value_start].decode()
            if value_bytes < 0:
                self._entries.pop(key, None)
            else:
                self._entries[key] = data[value_start:end]
            start = end
        self._position += start
        if start < len(data):  # a writer died halfway
            os.ftruncate(self._fd, self._position)

    def _write(self, key: str, value: bytes | None) -> None:
        name = to_key(key).encode()
        record = _RECORD.pack(len(name), -1 if value is None else len(value)) + name + (value or b"")
        written = 0
        while written < len(record):
            written += os.pwrite(self._fd, record[written:], self._position + written)

    def set(self, key: str, value: Value) -> None:
        with self._turn():
            self._write(key, to_bytes(value))

    def get(self, key: str) -> bytes:
        return self._wait([to_key(key)], self._timeout_s)[0]

    def add(self, key: str, amount: int) -> int:
        with self._turn() as entries:
            total = add_to_counter(key, entries.get(key, b"0"), to_int64(amount))
            self._write(key, b"%d" % total)
        return total

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        expected, desired = to_bytes(expected_value), to_bytes(desired_value)
        with self._turn() as entries:
            if entries.get(key, b"") != expected:
                return entries.get(key, expected)
            self._write(key, desired)
        return desired

    def wait(self, keys: Sequence[str], timeout: Timeout | None = None) -> None:
        self._wait(to_keys(keys), self._timeout_s if timeout is None else to_seconds(timeout))

    def _wait(self, keys: list[str], timeout_s: float) -> list[bytes]:
        deadline, pauses = time.monotonic() + timeout_s, backoff(0.002, 0.1)
        while True:
            with self._turn() as entries:
                if not (missing := [key for key in keys if key not in entries]):
                    return [entries[key] for key in keys]
            if (left_s := deadline - time.monotonic()) <= 0:
                raise wait_timeout(timeout_s, missing)
            time.sleep(min(next(pauses), left_s))

    def check(self, keys: Sequence[str]) -> bool:
        with self._turn() as entries:
            return all(key in entries for key in to_keys(keys))

    def delete_key(self, key: str) -> bool:
        with self._turn() as entries:
            if existed := to_key(key) in entries:
                self._write(key, None)
        return existed

    def append(self, key: str, value: Value) -> None:
        with self._turn() as entries:
            self._write(key, to_bytes(entries.get(key, b"") + to_bytes(value)))

    def list_keys(self) -> list[str]:
        with self._turn() as entries:
            return list(entries)

    def close(self) -> None:
        """Closes the file, and removes it if this was its last user."""
        with self._lock:
            if self._fd < 0:
                return
            with suppress(OSError):
                fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, _TURN_BYTE)
                if self._is_alone() and os.path.samestat(os.fstat(self._fd), os.stat(self.path)):
                    os.unlink(self.path)
            os.close(self._fd)
            self._fd = -1
