"""A store in etcd, which outlives every process of the job."""

import base64
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from elaunch.endpoints import ETCD_PORT, parse_endpoints
from elaunch.errors import ConfigError
from elaunch.etcd.blocking import BlockingGateway
from elaunch.etcd.gateway import NOT_FOUND, Credentials, EtcdError, EtcdUnavailable, Json, prefix_end
from elaunch.store.base import (
    DEFAULT_TIMEOUT,
    Store,
    StoreError,
    StoreUnavailable,
    Timeout,
    Value,
    add_to_counter,
    to_bytes,
    to_int64,
    to_key,
    to_keys,
    to_pairs,
    to_seconds,
    too_large,
    wait_timeout,
)
from elaunch.timing import backoff

# etcd's default limits are 1.5 MiB a request and 128 operations a transaction; one is the receipt.
MAX_VALUE_BYTES = 2**20
_BATCH_BYTES = 5 * 2**18
_BATCH_KEYS = 127
_ATTEMPT_S = 5.0
_RETRY_PAUSE_S = 0.05
# A receipt must outlast the retries of its write, however late in its lease's use it was made.
_LEASE_USE_S = 30.0
_WRITE_RETRY_S = 60.0
_LEASE_TTL_S = 120


class EtcdStore(Store):
    """The keys under `prefix` in the cluster at `endpoints` (`host:port`, or several split by commas).

    Requests fail over between members. Each write leaves a short-lived receipt in the same transaction,
    so a write that is sent again after a lost answer is applied once.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str],
        prefix: str = "/elaunch/store",
        timeout: Timeout = DEFAULT_TIMEOUT,
        *,
        ca_cert: str | None = None,
        cert: str | None = None,
        cert_key: str | None = None,
        user: str | None = None,
        password: str = "",
    ) -> None:
        super().__init__(timeout)
        text = endpoints if isinstance(endpoints, str) else ",".join(endpoints)
        self._endpoints = parse_endpoints(text, ETCD_PORT)
        self._credentials = Credentials(bool(ca_cert or cert), ca_cert, cert, cert_key, user, password)
        self._credentials.check_password_is_safe(self._endpoints)
        if "\0" in to_key(prefix):
            raise ConfigError(f"the prefix {prefix!r} holds a NUL character. Leave it out.")
        # The NUL keeps the stores /a and /a/b apart; the 1 is the format's version.
        self._values = f"{prefix.rstrip('/')}/\0v1/values/".encode()
        self._receipts = f"{prefix.rstrip('/')}/\0v1/receipts/".encode()
        self._gateway, self._pid = BlockingGateway(self._endpoints, self._credentials), os.getpid()
        self._lease, self._lease_used_until = "", 0.0
        self._closed = threading.Event()

    @property
    def host(self) -> str:
        """Returns the first member's host. A `Group` publishes the address that reaches it."""
        return self._endpoints[0].host

    def set(self, key: str, value: Value) -> None:
        self.multi_set([key], [value])

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        """Sets the keys, atomically as far as one transaction of etcd reaches: 127 keys and 1.25 MiB."""
        pairs = dict(zip(*to_pairs(keys, values), strict=True))
        for batch in _batches([self._put(key, value) for key, value in pairs.items()]):
            self._write([], batch)

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [_value(entry) for entry in self._await(to_keys(keys), self._timeout_s, keys_only=False)]

    def wait(self, keys: Sequence[str], timeout: Timeout | None = None) -> None:
        self._await(
            to_keys(keys), self._timeout_s if timeout is None else to_seconds(timeout), keys_only=True
        )

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._read(to_keys(keys), self._deadline(), keys_only=True)[0])

    def add(self, key: str, amount: int) -> int:
        amount = to_int64(amount)
        total = self._update(
            key, lambda old: b"%d" % add_to_counter(key, b"0" if old is None else old, amount)
        )
        return int(total or 0)

    def append(self, key: str, value: Value) -> None:
        tail = to_bytes(value)
        self._update(key, lambda old: (old or b"") + tail)

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        expected, desired = to_bytes(expected_value), to_bytes(desired_value)
        value = self._update(key, lambda old: desired if (old or b"") == expected else None)
        return expected if value is None else value

    def delete_key(self, key: str) -> bool:
        name = self._name(to_key(key))
        exists = {"key": name, "target": "VERSION", "result": "GREATER", "version": 0}
        return self._write([exists], [{"request_delete_range": {"key": name}}])

    def num_keys(self) -> int:
        return int(self._scan("count_only").get("count", 0))

    def list_keys(self) -> list[str]:
        entries = self._scan("keys_only").get("kvs", [])
        return [base64.b64decode(entry["key"])[len(self._values) :].decode() for entry in entries]

    def close(self) -> None:
        self._closed.set()
        self._own_gateway().close()

    def _name(self, key: str) -> bytes:
        return self._values + key.encode()

    def _put(self, key: str, value: bytes) -> Json:
        if len(value) > MAX_VALUE_BYTES:
            raise too_large("a value", len(value), MAX_VALUE_BYTES)
        return {"request_put": {"key": self._name(key), "value": value}}

    def _scan(self, only: str) -> Json:
        body = {"key": self._values, "range_end": prefix_end(self._values), only: True}
        return self._post("kv/range", body, self._deadline())

    def _read(self, keys: list[str], deadline: float, keys_only: bool) -> tuple[list[Json], int]:
        """Returns each key's entry at one revision, and that revision. A missing key's entry is empty."""
        entries: list[Json] = []
        revision = 0
        for start in range(0, len(keys), _BATCH_KEYS):
            ranges = [
                {"request_range": {"key": self._name(key), "keys_only": keys_only, "revision": revision}}
                for key in keys[start : start + _BATCH_KEYS]
            ]
            reply = self._post("kv/txn", {"success": ranges}, deadline)
            revision = revision or int(reply["header"]["revision"])
            entries += [part["response_range"].get("kvs", [{}])[0] for part in reply["responses"]]
        return entries, revision

    def _await(self, keys: list[str], timeout_s: float, keys_only: bool) -> list[Json]:
        deadline = time.monotonic() + timeout_s
        while True:
            entries, revision = self._read(keys, deadline, keys_only)
            missing = [key for key, entry in zip(keys, entries, strict=True) if not entry]
            if not missing:
                return entries
            if time.monotonic() >= deadline:
                raise wait_timeout(timeout_s, missing)
            self._watch(missing, revision, deadline)

    def _watch(self, keys: list[str], revision: int, deadline: float) -> None:
        """Returns when the keys have been written, or when it is time to read them again."""
        missing = {self._name(key) for key in keys}
        request = {
            "key": min(missing),
            "range_end": max(missing) + b"\0",
            "start_revision": revision + 1,
            "filters": ["NODELETE"],
        }
        started = time.monotonic()
        silence_s = min(max(deadline - started, 1e-3), _ATTEMPT_S)
        for events in self._own_gateway().watch(request, silence_s):
            missing -= {base64.b64decode(event["kv"]["key"]) for event in events}
            if not missing or time.monotonic() + silence_s > deadline:
                return
        # A watch that breaks at once must not turn the wait into a busy loop.
        self._closed.wait(min(started + _RETRY_PAUSE_S, deadline) - time.monotonic())

    def _update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Replaces the value with `change(value)`, unless that is None. Returns the value afterwards."""
        deadline, pauses = self._deadline(), backoff(0.002, 0.5)
        while True:
            (entry,), _ = self._read([to_key(key)], deadline, keys_only=False)
            old = _value(entry) if entry else None
            if (new := change(old)) is None:
                return old
            unchanged = {
                "key": self._name(key),
                "target": "MOD",
                "mod_revision": entry.get("mod_revision", 0),
            }
            if self._write([unchanged], [self._put(key, new)]):
                return new
            if time.monotonic() > deadline:
                raise StoreError(f"too many clients write {key!r} at once. Raise the store's time-out.")
            self._closed.wait(random.SystemRandom().uniform(0, next(pauses)))  # ranks often share a seed

    def _write(self, conditions: list[Json], operations: list[Json]) -> bool:
        """Applies the operations exactly once if the conditions hold, and says whether they did."""
        deadline = min(self._deadline(), time.monotonic() + _WRITE_RETRY_S)
        if time.monotonic() >= self._lease_used_until:
            asked_at = time.monotonic()
            self._lease = self._post("lease/grant", {"TTL": _LEASE_TTL_S}, deadline)["ID"]
            self._lease_used_until = asked_at + _LEASE_USE_S
        receipt = self._receipts + os.urandom(16).hex().encode()
        body = {
            "compare": [{"key": receipt, "target": "VERSION", "version": 0}, *conditions],
            "success": [{"request_put": {"key": receipt, "lease": self._lease}}, *operations],
            "failure": [{"request_range": {"key": receipt}}],
        }
        reply = self._post("kv/txn", body, deadline)
        return bool(reply.get("succeeded") or reply["responses"][0]["response_range"].get("kvs"))

    def _post(self, path: str, body: Json, deadline: float) -> Json:
        # However short the time-out, each member gets one try.
        tries_owed = len(self._endpoints)
        while not self._closed.is_set():
            try:
                return self._own_gateway().post(path, body, _ATTEMPT_S)
            except EtcdUnavailable as error:
                tries_owed -= 1
                if tries_owed <= 0 and time.monotonic() >= deadline:
                    raise StoreUnavailable(f"etcd is unavailable: {error}") from error
            except EtcdError as error:
                if error.code == NOT_FOUND:  # the lease is gone; the next write takes another
                    self._lease_used_until = 0.0
                raise StoreError(f"etcd refused the request: {error}") from error
            self._closed.wait(_RETRY_PAUSE_S)
        raise StoreUnavailable("the etcd store was closed")

    def _deadline(self) -> float:
        return time.monotonic() + self._timeout_s

    def _own_gateway(self) -> BlockingGateway:
        if self._pid != os.getpid():  # a forked child must not read its parent's connections
            self._gateway, self._pid = BlockingGateway(self._endpoints, self._credentials), os.getpid()
        return self._gateway


def _value(entry: Json) -> bytes:
    return base64.b64decode(entry.get("value", ""))


def _batches(puts: list[Json]) -> Iterator[list[Json]]:
    batch: list[Json] = []
    batch_bytes = 0
    for put in puts:
        size_bytes = sum(map(len, put["request_put"].values()))
        if batch and (len(batch) == _BATCH_KEYS or batch_bytes + size_bytes > _BATCH_BYTES):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(put)
        batch_bytes += size_bytes
    if batch:
        yield batch
