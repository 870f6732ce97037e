"""The store's state and rules, free of sockets, threads and clocks."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from elaunch.store import requests
from elaunch.store.base import (
    MAX_MESSAGE_BYTES,
    MAX_STORE_BYTES,
    MAX_VALUE_BYTES,
    StoreError,
    add_to_counter,
    too_large,
)
from elaunch.store.clients import ENTRY_BYTES, ByteBudget, Client
from elaunch.store.collectives import OpenCollectives
from elaunch.store.requests import DONE, Reply


class Table:
    """Answers each request exactly once, now or later. A client has one request open at a time."""

    def __init__(self, capacity_bytes: int = MAX_STORE_BYTES) -> None:
        self._values: dict[str, bytes] = {}
        self._waits: dict[str, dict[Client, _KeyWait]] = {}
        self._joined = 0
        self._join_waits: dict[Client, int] = {}
        self._budget = ByteBudget(capacity_bytes)
        self._handlers: dict[type, Callable[[Any, Client], Reply | None]] = {
            requests.Get: self._read,
            requests.Wait: self._read,
            requests.Check: self._check,
            requests.Set: self._set,
            requests.Add: self._add,
            requests.Append: self._append,
            requests.CompareSet: self._compare_set,
            requests.Delete: self._delete,
            requests.Count: self._count,
            requests.ListKeys: self._list_keys,
            requests.Join: self._join,
            requests.CollectiveCall: OpenCollectives(self._budget).arrive,
        }

    def apply(self, request: requests.Request, client: Client) -> None:
        try:
            reply = self._handlers[type(request)](request, client)
        except StoreError as error:
            reply = Reply(error=str(error))
        if reply is not None:
            client.answer(reply)

    def contents(self) -> dict[str, bytes]:
        return dict(self._values)

    def replace_contents(self, values: dict[str, bytes]) -> None:
        """Keeps only these values, and answers those who wait for them."""
        for key in list(self._values):
            self.delete(key)
        self._write(values)

    def delete(self, key: str) -> bool:
        value = self._values.pop(key, None)
        if value is not None:
            self._budget.give_back(len(key) + len(value) + ENTRY_BYTES)
        return value is not None

    def _read(self, request: requests.Get | requests.Wait, client: Client) -> Reply | None:
        values = self._values
        try:
            found = [values[key] for key in request.keys]
        except KeyError:
            self._park(client, _KeyWait(request, [key for key in request.keys if key not in values]))
            return None
        return _sized_reply(found) if type(request) is requests.Get else DONE

    def _park(self, client: Client, wait: "_KeyWait") -> None:
        key = wait.missing[-1]
        self._waits.setdefault(key, {})[client] = wait

        def withdraw() -> Reply:
            del self._waits[key][client]
            if not self._waits[key]:
                del self._waits[key]
            return Reply(missing=[i for i, name in enumerate(wait.request.keys) if name not in self._values])

        client.withdraw = withdraw

    def _write(self, new_values: dict[str, bytes]) -> None:
        """Stores all of the values or none, and answers those who wait for them."""
        growth_bytes = 0
        for key, value in new_values.items():
            old = self._values.get(key)
            growth_bytes += len(value) + (len(key) + ENTRY_BYTES if old is None else -len(old))
        self._budget.take(growth_bytes)
        self._values.update(new_values)
        for key in new_values:
            if key in self._waits:
                self._wake(self._waits.pop(key))

    def _wake(self, waits: "dict[Client, _KeyWait]") -> None:
        for client, wait in waits.items():
            # Each key is looked at once, not once per write; the last look catches deleted ones.
            while wait.missing and wait.missing[-1] in self._values:
                wait.missing.pop()
            if wait.missing:
                self._park(client, wait)
            else:
                self.apply(wait.request, client)

    def _check(self, request: requests.Check, _: Client) -> Reply:
        return Reply(number=int(all(key in self._values for key in request.keys)))

    def _set(self, request: requests.Set, _: Client) -> Reply:
        if len(request.keys) != len(request.values):
            raise StoreError("the numbers of keys and values differ")
        self._write(dict(zip(request.keys, request.values, strict=True)))
        return DONE

    def _add(self, request: requests.Add, _: Client) -> Reply:
        total = add_to_counter(request.key, self._values.get(request.key, b"0"), request.amount)
        self._write({request.key: b"%d" % total})
        return Reply(number=total)

    def _append(self, request: requests.Append, _: Client) -> Reply:
        old = self._values.get(request.key, b"")
        if (size_bytes := len(old) + len(request.value)) > MAX_VALUE_BYTES:
            raise too_large("a value", size_bytes, MAX_VALUE_BYTES)
        self._write({request.key: old + request.value})
        return DONE

    def _compare_set(self, request: requests.CompareSet, _: Client) -> Reply:
        if self._values.get(request.key, b"") == request.expected:
            self._write({request.key: request.desired})
        return Reply([self._values.get(request.key, request.expected)])

    def _delete(self, request: requests.Delete, _: Client) -> Reply:
        return Reply(number=int(self.delete(request.key)))

    def _count(self, _request: requests.Count, _: Client) -> Reply:
        return Reply(number=len(self._values))

    def _list_keys(self, _request: requests.ListKeys, _: Client) -> Reply:
        return _sized_reply([key.encode() for key in self._values])

    def _join(self, request: requests.Join, client: Client) -> Reply | None:
        self._joined += 1
        for other in [other for other, size in self._join_waits.items() if size <= self._joined]:
            del self._join_waits[other]
            other.answer(DONE)
        if request.world_size <= self._joined:
            return DONE

        def withdraw() -> Reply:
            del self._join_waits[client]
            return Reply(number=self._joined, missing=[])

        self._join_waits[client] = request.world_size
        client.withdraw = withdraw
        return None


class _KeyWait(Struct):
    request: requests.Get | requests.Wait
    missing: list[str]


def _sized_reply(values: list[bytes]) -> Reply:
    if (size_bytes := sum(map(len, values))) > MAX_MESSAGE_BYTES:
        raise too_large("an answer", size_bytes, MAX_MESSAGE_BYTES)
    return Reply(values)
