"""What every store promises, and the checks on its arguments."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Self

from elaunch.errors import ConfigError

Timeout = timedelta | float
Value = str | bytes | bytearray | memoryview

DEFAULT_TIMEOUT = timedelta(minutes=5)
MAX_KEY_CHARS = 4096
MAX_KEYS_PER_CALL = 2**17
MAX_VALUE_BYTES = 32 * 2**20
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_STORE_BYTES = 2**30
INT64 = range(-(2**63), 2**63)
_NAMES_SHOWN = 100


class StoreError(RuntimeError):
    """The store refused a request, or could not answer it."""


class StoreTimeout(StoreError, TimeoutError):
    """A wait ran out of time. The message says what was missing."""


class StoreUnavailable(StoreError, ConnectionError):
    """The store is closed, gone or silent. A write that ends this way may have been applied."""


class Store(ABC):
    """A thread-safe map from text to bytes, whose reads wait for their keys.

    A time-out is a `timedelta` or seconds. As in torch, 0 means no limit.
    """

    def __init__(self, timeout: Timeout = DEFAULT_TIMEOUT) -> None:
        self._timeout_s = to_seconds(timeout)

    @property
    def timeout(self) -> timedelta:
        """Returns how long a call waits, unless it is given a time-out of its own."""
        return to_timedelta(self._timeout_s)

    def set_timeout(self, timeout: Timeout) -> None:
        self._timeout_s = to_seconds(timeout)

    @abstractmethod
    def set(self, key: str, value: Value) -> None:
        """Stores the value; text is stored as UTF-8."""

    @abstractmethod
    def get(self, key: str) -> bytes:
        """Waits for the key and returns its value."""

    @abstractmethod
    def add(self, key: str, amount: int) -> int:
        """Adds to a 64-bit counter, kept as decimal text, and returns its new value. A missing key is 0."""

    @abstractmethod
    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        """Sets the key if it holds `expected_value`, and returns what it holds afterwards.

        A missing key matches an empty `expected_value`; any other is returned as it is, as in torch.
        """

    @abstractmethod
    def wait(self, keys: Sequence[str], timeout: Timeout | None = None) -> None:
        """Waits until all the keys exist."""

    @abstractmethod
    def check(self, keys: Sequence[str]) -> bool:
        """Returns whether all the keys exist now."""

    @abstractmethod
    def delete_key(self, key: str) -> bool:
        """Deletes the key and says whether it existed."""

    @abstractmethod
    def append(self, key: str, value: Value) -> None:
        """Extends the key's value atomically. A missing key is empty."""

    @abstractmethod
    def list_keys(self) -> list[str]:
        """Returns all keys, in no particular order."""

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        """Waits for all the keys and returns their values in order."""
        self.wait(keys)
        return [self.get(key) for key in keys]

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        for key, value in zip(*to_pairs(keys, values), strict=True):
            self.set(key, value)

    def num_keys(self) -> int:
        return len(self.list_keys())

    def close(self) -> None:  # noqa: B027 - a store may hold nothing to release
        """Releases the store's connections. Calls that wait on them raise `StoreUnavailable`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def to_seconds(timeout: Timeout) -> float:
    """Returns the seconds to wait, which are infinite for a time-out of 0."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    try:
        if seconds >= 0:
            # Past a year, locks and `poll` overflow before anyone could tell the difference.
            return float(seconds) if 0 < seconds < 365 * 86400 else math.inf
    except TypeError:
        raise TypeError(f"a time-out is a timedelta or a number of seconds, not {timeout!r}") from None
    raise ConfigError(f"the time-out {timeout!r} is not valid. Give a positive one, or 0 for no limit.")


def to_timedelta(timeout_s: float) -> timedelta:
    return timedelta(seconds=0 if timeout_s == math.inf else max(timeout_s, 1e-3))


def to_key(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not {type(key).__name__}")
    if len(key) > MAX_KEY_CHARS:
        raise StoreError(f"a key has {len(key)} characters; the limit is {MAX_KEY_CHARS}. Use a shorter one.")
    return key


def to_keys(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str):
        raise TypeError(f"give a list of keys, such as [{keys!r}], not a single str")
    checked = [to_key(key) for key in keys]
    if len(checked) > MAX_KEYS_PER_CALL:
        raise StoreError(f"a call names {len(checked)} keys; the limit is {MAX_KEYS_PER_CALL}. Split it.")
    return checked


def to_bytes(value: Value) -> bytes:
    if type(value) is not bytes:
        if isinstance(value, str):
            value = value.encode()
        elif isinstance(value, bytes | bytearray | memoryview):
            value = bytes(value)
        else:
            raise TypeError(f"a value is str or bytes, not {type(value).__name__}")
    if len(value) > MAX_VALUE_BYTES:
        raise too_large("a value", len(value), MAX_VALUE_BYTES)
    return value


def to_pairs(keys: Sequence[str], values: Sequence[Value]) -> tuple[list[str], list[bytes]]:
    if isinstance(values, str | bytes):
        raise TypeError("give a list of values, one for each key")
    checked_keys, checked_values = to_keys(keys), [to_bytes(value) for value in values]
    if len(checked_keys) != len(checked_values):
        raise ConfigError(
            f"got {len(checked_keys)} keys and {len(checked_values)} values. Give one for each."
        )
    return checked_keys, checked_values


def to_int64(amount: int) -> int:
    if (number := operator.index(amount)) not in INT64:
        raise StoreError("cannot add an amount that does not fit in 64 bits")
    return number


def add_to_counter(key: str, value: bytes, amount: int) -> int:
    try:
        total = int(value) + amount
    except ValueError:
        raise StoreError(f"cannot add to {key!r}: it holds {value[:40]!r}, which is no integer") from None
    if total not in INT64:
        raise StoreError(f"cannot add {amount} to {key!r}: the sum does not fit in 64 bits")
    return total


def too_large(what: str, size_bytes: int, limit_bytes: int) -> StoreError:
    return StoreError(
        f"{what} of {size_bytes} bytes is over the limit of {limit_bytes / 2**20:g} MiB. "
        "Split it, or send arrays with elaunch.collectives.Group."
    )


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def wait_timeout(timeout_s: float, missing_keys: Sequence[str]) -> StoreTimeout:
    return StoreTimeout(f"Wait timeout after {timeout_s:g} s -- missing keys: {listed(missing_keys)}")
