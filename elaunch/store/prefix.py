"""A name space inside another store."""

from collections.abc import Sequence
from datetime import timedelta

from elaunch.store.base import Store, Timeout, Value, to_key, to_keys


class PrefixStore(Store):
    """The keys of `store` that begin with `prefix/`. It shares that store's time-out, and never closes it."""

    def __init__(self, prefix: str, store: Store) -> None:
        self._prefix = to_key(prefix) + "/"
        self._store = store

    @property
    def underlying_store(self) -> Store:
        return self._store

    @property
    def timeout(self) -> timedelta:
        return self._store.timeout

    def set_timeout(self, timeout: Timeout) -> None:
        self._store.set_timeout(timeout)

    def set(self, key: str, value: Value) -> None:
        self._store.set(self._key(key), value)

    def get(self, key: str) -> bytes:
        return self._store.get(self._key(key))

    def add(self, key: str, amount: int) -> int:
        return self._store.add(self._key(key), amount)

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        return self._store.compare_set(self._key(key), expected_value, desired_value)

    def wait(self, keys: Sequence[str], timeout: Timeout | None = None) -> None:
        self._store.wait(self._keys(keys), self.timeout if timeout is None else timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return self._store.check(self._keys(keys))

    def delete_key(self, key: str) -> bool:
        return self._store.delete_key(self._key(key))

    def append(self, key: str, value: Value) -> None:
        self._store.append(self._key(key), value)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._store.multi_get(self._keys(keys))

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        self._store.multi_set(self._keys(keys), values)

    def list_keys(self) -> list[str]:
        return [key[len(self._prefix) :] for key in self._store.list_keys() if key.startswith(self._prefix)]

    def _key(self, key: str) -> str:
        return self._prefix + to_key(key)

    def _keys(self, keys: Sequence[str]) -> list[str]:
        return [self._prefix + key for key in to_keys(keys)]


def unwrap(store: Store) -> tuple[Store, str]:
    """Returns the store beneath every `PrefixStore`, and their prefixes joined."""
    prefix = ""
    while isinstance(store, PrefixStore):
        prefix = store._prefix + prefix
        store = store._store
    return store, prefix
