"""The store's methods as requests to a table, wherever that table is."""

from abc import abstractmethod
from collections.abc import Sequence

from elaunch.store import requests
from elaunch.store.base import (
    Store,
    Timeout,
    Value,
    to_bytes,
    to_int64,
    to_key,
    to_keys,
    to_pairs,
    to_seconds,
    wait_timeout,
)
from elaunch.store.requests import Reply


class TableStore(Store):
    @abstractmethod
    def _call(self, request: requests.Request, timeout_s: float) -> Reply:
        """Gives up the wait after `timeout_s`. Raises StoreError for a reply that is an error."""

    def set(self, key: str, value: Value) -> None:
        self._call(requests.Set([to_key(key)], [to_bytes(value)]), self._timeout_s)

    def get(self, key: str) -> bytes:
        return self._read(requests.Get([to_key(key)]), self._timeout_s)[0]

    def add(self, key: str, amount: int) -> int:
        return self._call(requests.Add(to_key(key), to_int64(amount)), self._timeout_s).number

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        request = requests.CompareSet(to_key(key), to_bytes(expected_value), to_bytes(desired_value))
        return self._call(request, self._timeout_s).values[0]

    def wait(self, keys: Sequence[str], timeout: Timeout | None = None) -> None:
        self._read(requests.Wait(to_keys(keys)), self._timeout_s if timeout is None else to_seconds(timeout))

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._call(requests.Check(to_keys(keys)), self._timeout_s).number)

    def delete_key(self, key: str) -> bool:
        return bool(self._call(requests.Delete(to_key(key)), self._timeout_s).number)

    def append(self, key: str, value: Value) -> None:
        self._call(requests.Append(to_key(key), to_bytes(value)), self._timeout_s)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._read(requests.Get(to_keys(keys)), self._timeout_s)

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        self._call(requests.Set(*to_pairs(keys, values)), self._timeout_s)

    def num_keys(self) -> int:
        return self._call(requests.Count(), self._timeout_s).number

    def list_keys(self) -> list[str]:
        return [key.decode() for key in self._call(requests.ListKeys(), self._timeout_s).values]

    def _read(self, request: requests.Get | requests.Wait, timeout_s: float) -> list[bytes]:
        reply = self._call(request, timeout_s)
        if reply.missing is not None:
            raise wait_timeout(timeout_s, [request.keys[index] for index in reply.missing])
        return reply.values
