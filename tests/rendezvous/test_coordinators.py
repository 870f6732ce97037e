"""One contract, held by real etcd and by the embedded coordinator."""

import asyncio
import contextlib
import random
import uuid

import pytest

from elaunch.endpoints import Endpoint, parse_endpoints
from elaunch.etcd.gateway import Credentials
from elaunch.rendezvous.coordinators.contract import Compare, Put, Txn, Unreachable
from elaunch.rendezvous.coordinators.embedded import EmbeddedCoordinator
from elaunch.rendezvous.coordinators.etcd import EtcdCoordinator
from elaunch.rendezvous.coordinators.keyspace import HISTORY_REVISIONS

TIMEOUT_S = 30


class Subject:
    def __init__(self, coordinator, compact):
        self.coordinator, self.compact, self.prefix = coordinator, compact, f"/{uuid.uuid4().hex}/"

    async def commit(self, *parts):
        """Keys are relative to the test's prefix, which is always read back."""
        compares = tuple(
            Compare(self.prefix + p.key, p.test, p.revision) for p in parts if isinstance(p, Compare)
        )
        puts = tuple(Put(self.prefix + p.key, p.value, p.lease) for p in parts if isinstance(p, Put))
        result = await self.coordinator.commit(Txn(compares, puts, (self.prefix,)), TIMEOUT_S)
        self.revision, self.keys = (
            result.revision,
            {e.key.removeprefix(self.prefix): e for e in result.entries},
        )
        return result.succeeded

    async def lease(self, ttl_s=60):
        await self.coordinator.grant(lease := random.randrange(1, 2**63), ttl_s, TIMEOUT_S)
        return lease

    async def changes(self, after_revision, count):
        found = []
        async with contextlib.aclosing(self.coordinator.watch(self.prefix, after_revision)) as stream:
            async for batch in stream:
                found += [(entry.key.removeprefix(self.prefix), entry.value) for entry in batch]
                if len(found) >= count:
                    break
        return found


@pytest.fixture(params=["etcd", "embedded"])
def check(request):
    async def run(scenario):
        if request.param == "etcd":
            cluster = request.getfixturevalue("etcd")
            coordinator = EtcdCoordinator(parse_endpoints(cluster.endpoint), Credentials())

            async def compact(subject):
                cluster.members[0].compact()
        else:
            coordinator = EmbeddedCoordinator(Endpoint("127.0.0.1", 0), b"secret", True, print)

            async def compact(subject):
                for _ in range(HISTORY_REVISIONS):
                    await subject.commit(Put("filler", b""))

        try:
            await asyncio.wait_for(scenario(Subject(coordinator, compact)), 60)
            assert coordinator.local_address == "127.0.0.1"
        finally:
            await coordinator.close()

    return lambda scenario: asyncio.run(run(scenario))


def test_a_transaction_writes_all_or_nothing_and_reads_either_way(check):
    async def scenario(s):
        assert await s.commit(Compare("a", "created_at", 0), Put("a", b"\xff1"), Put("b", b""))
        created = s.keys["a"].created
        assert (s.keys["b"].value, s.keys["b"].created, s.revision) == (b"", created, created)
        assert not await s.commit(
            Compare("a", "created_at", created), Compare("b", "created_at", 0), Put("a", b"2")
        )
        assert s.keys["a"].value == b"\xff1"
        assert await s.commit(Compare("a", "modified_at", created), Put("a", b"3"), Put("b", None))
        assert list(s.keys) == ["a"] and s.keys["a"].created == created < s.keys["a"].modified
        assert not await s.commit(Compare("a", "modified_at", created))
        assert await s.commit(Compare("a", "created_at", created), Compare("b", "modified_at", 0))

    check(scenario)


def test_none_created_after_sees_new_keys_and_not_changed_ones(check):
    async def scenario(s):
        assert await s.commit(Compare("n/", "none_created_after", 1), Put("n/a", b"1"))
        since = Compare("n/", "none_created_after", s.revision)
        assert await s.commit(since, Put("n/a", b"2"), Put("other", b""))
        assert await s.commit(since, Put("n/b", b""))
        assert not await s.commit(since)

    check(scenario)


def test_keys_go_with_their_latest_lease(check):
    async def scenario(s):
        first, second = await s.lease(), await s.lease()
        await s.commit(Put("stays", b"", first), Put("goes", b"", first))
        await s.coordinator.grant(first, 60, TIMEOUT_S)
        await s.commit(Put("stays", b"", second))
        assert await s.coordinator.keep_alive(first, TIMEOUT_S)
        for _ in range(2):
            await s.coordinator.revoke(first, TIMEOUT_S)
        assert not await s.coordinator.keep_alive(first, TIMEOUT_S)
        with pytest.raises(Unreachable, match="lease not found"):
            await s.commit(Put("stays", b"changed"), Put("late", b"", first))
        await s.commit()
        assert {key: entry.value for key, entry in s.keys.items()} == {"stays": b""}

    check(scenario)


def test_a_watch_misses_nothing_and_sees_a_lease_expire(check):
    async def scenario(s):
        await s.commit(Put("before", b""))
        revision = s.revision
        await s.commit(Put("a", b"1"))
        await s.commit(Put("a", b"2", await s.lease(2)))
        assert await s.changes(revision, 3) == [("a", b"1"), ("a", b"2"), ("a", None)]

    check(scenario)


def test_a_watch_from_a_compacted_revision_ends_rather_than_skips(check):
    async def scenario(s):
        await s.commit(Put("a", b"1"))
        revision = s.revision
        for value in (b"2", b"3", b"4"):
            await s.commit(Put("a", value))
        await s.compact(s)
        assert await s.changes(revision, 1) == []

    check(scenario)
