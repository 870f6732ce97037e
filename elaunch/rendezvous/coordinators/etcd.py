"""etcd as a coordinator."""

import contextlib
from binascii import a2b_base64
from collections.abc import AsyncGenerator, Sequence

from elaunch.endpoints import Endpoint
from elaunch.etcd.gateway import (
    FAILED_PRECONDITION,
    NOT_FOUND,
    Credentials,
    EtcdError,
    EtcdUnavailable,
    Gateway,
    Json,
    prefix_end,
)
from elaunch.rendezvous.coordinators.contract import (
    Compare,
    Entry,
    OverQuota,
    Put,
    Txn,
    TxnResult,
    Unreachable,
)
from elaunch.rendezvous.coordinators.private_fields import PrivateFields

# etcd sends nothing on an idle watch, so a fault beyond a proxy shows only as silence.
WATCH_SILENCE_S = 60.0


class EtcdCoordinator:
    hosted_here = False
    endpoint = None

    def __init__(
        self, endpoints: Sequence[Endpoint], credentials: Credentials, secret: bytes | None = None
    ) -> None:
        self._private = PrivateFields(secret)
        self._gateway = Gateway(endpoints, credentials)

    @property
    def local_address(self) -> str | None:
        return self._gateway.local_address

    async def grant(self, lease: int, ttl_s: int, timeout_s: float) -> None:
        await self._post("lease/grant", {"ID": lease, "TTL": ttl_s}, timeout_s, harmless=FAILED_PRECONDITION)

    async def keep_alive(self, lease: int, timeout_s: float) -> bool:
        return int((await self._post("lease/keepalive", {"ID": lease}, timeout_s)).get("TTL", 0)) > 0

    async def revoke(self, lease: int, timeout_s: float) -> None:
        await self._post("lease/revoke", {"ID": lease}, timeout_s, harmless=NOT_FOUND)

    async def commit(self, txn: Txn, timeout_s: float) -> TxnResult:
        reads = [{"request_range": _under(prefix)} for prefix in txn.reads]
        body = {"success": [await self._write(put) for put in txn.puts] + reads}
        if txn.compares:  # decoding a request is a fifth of etcd's work, so none says more than it must
            body |= {"compare": [_compare(compare) for compare in txn.compares], "failure": reads}
        reply = await self._post("kv/txn", body, timeout_s)
        ranges = [response.get("response_range", {}) for response in reply.get("responses", ())]
        entries = tuple([await self._entry(kv) for found in ranges for kv in found.get("kvs", ())])
        return TxnResult(reply.get("succeeded", False), int(reply["header"]["revision"]), entries)

    async def watch(self, prefix: str, after_revision: int) -> AsyncGenerator[list[Entry], None]:
        request = _under(prefix) | {"start_revision": after_revision + 1}
        async with contextlib.aclosing(self._gateway.watch(request, WATCH_SILENCE_S)) as stream:
            async for events in stream:
                yield [await self._entry(event["kv"], event.get("type") == "DELETE") for event in events]

    async def close(self, linger_s: float = 0) -> None:
        self._gateway.close()

    async def _post(self, path: str, body: Json, timeout_s: float, harmless: int | None = None) -> Json:
        try:
            return await self._gateway.post(path, body, timeout_s)
        except EtcdError as error:
            if error.code == harmless:
                return {}
            raise (OverQuota if error.is_over_quota else Unreachable)(str(error)) from None
        except EtcdUnavailable as error:
            raise Unreachable(str(error)) from None

    async def _write(self, put: Put) -> Json:
        if put.value is None:
            return {"request_delete_range": {"key": put.key.encode()}}
        value = await self._private.encrypt(put.value)
        return {"request_put": {"key": put.key.encode(), "value": value, "lease": put.lease}}

    async def _entry(self, kv: Json, deleted: bool = False) -> Entry:
        value = None if deleted else await self._private.decrypt(a2b_base64(kv.get("value", "")))
        key = a2b_base64(kv["key"]).decode(errors="replace")
        return Entry(key, value, int(kv.get("create_revision", 0)), int(kv["mod_revision"]))


def _under(prefix: str) -> Json:
    return {"key": prefix.encode(), "range_end": prefix_end(prefix.encode())}


def _compare(compare: Compare) -> Json:
    key, revision = compare.key, compare.revision
    if compare.test == "none_created_after":
        return _under(key) | {"target": "CREATE", "result": "LESS", "create_revision": revision + 1}
    if compare.test == "created_at":
        return {"key": key.encode(), "target": "CREATE", "result": "EQUAL", "create_revision": revision}
    return {"key": key.encode(), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
