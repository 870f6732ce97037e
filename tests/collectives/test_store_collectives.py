import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from elaunch.collectives import ControlCollectives, StoreCollectives
from elaunch.errors import ConfigError
from elaunch.store import HashStore, PrefixStore, StoreError, StoreTimeout
from tests.store.stores import KINDS, open_store


@pytest.fixture(params=[*KINDS, "torch"])
def store(request):
    with open_store(request) as store:
        yield store


def on_ranks(store, world_size, work):
    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(work, [StoreCollectives(store, rank, world_size) for rank in range(world_size)]))


@pytest.mark.parametrize(("world_size", "root"), [(1, 0), (3, 2)])
def test_every_collective_and_nothing_left_behind(store, world_size, root):
    names = [f"rank {rank}".encode() for rank in range(world_size)]

    def work(ranks):
        name = names[ranks.rank]
        ranks.barrier("barrier")
        if ranks.rank == root:
            ranks.broadcast_send("broadcast", "größe", timedelta(seconds=60))
            assert ranks.gather_recv("gather", name, 60) == names
            assert ranks.scatter_send("scatter", names) == name
        else:
            assert ranks.broadcast_recv("broadcast") == "größe".encode()
            ranks.gather_send("gather", name.decode())
            assert ranks.scatter_recv("scatter") == name
        assert ranks.all_gather("all_gather", name) == names
        assert ranks.all_gather("empty", "") == [b""] * world_size
        return ranks.all_sum("sum", -(2**70) + ranks.rank)

    assert on_ranks(store, world_size, work) == [-(2**70) * world_size + sum(range(world_size))] * world_size
    assert store.num_keys() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ranks: ranks.gather_recv("foo", "x", 0.001), "^gather failed -- missing ranks: 0, 2, 3$"),
        (lambda ranks: ranks.all_gather("foo", "x", 0.001), "^all_gather failed -- missing ranks: 0, 2, 3$"),
        (lambda ranks: ranks.barrier("foo", 0.001), "^barrier failed -- missing ranks: 0, 2, 3$"),
        (lambda ranks: ranks.all_sum("foo", 1, 0.001), "^barrier failed -- missing ranks: 0, 2, 3$"),
        (lambda ranks: ranks.broadcast_recv("foo", timedelta(milliseconds=1)), "Wait timeout"),
        (lambda ranks: ranks.scatter_recv("foo", 0.001), "Wait timeout"),
    ],
)
def test_a_timeout_says_who_is_missing(store, call, message):
    with pytest.raises(StoreTimeout) as caught:
        call(StoreCollectives(store, 1, 4))
    assert re.search(message, str(caught.value))


def test_a_barrier_that_does_not_block_still_counts(store):
    StoreCollectives(store, 0, 3).barrier("foo", block=False)
    with pytest.raises(StoreTimeout, match="missing ranks: 2\n"):
        StoreCollectives(store, 1, 3).barrier("foo", 0.01)
    StoreCollectives(store, 2, 3).barrier("foo")


def test_a_new_instance_can_try_again_after_a_timeout(store):
    with pytest.raises(StoreTimeout):
        StoreCollectives(store, 0, 3).broadcast_recv("baz", 0.01)
    StoreCollectives(store, 1, 3).broadcast_send("baz", "late")
    assert StoreCollectives(store, 0, 3).broadcast_recv("baz") == b"late"


def test_the_data_of_a_rank_that_tries_again_counts_once(monkeypatch):
    monkeypatch.setattr("elaunch.store.collectives.MAX_MESSAGE_BYTES", 25)
    store = HashStore()
    for _ in range(3):
        with pytest.raises(StoreTimeout):
            StoreCollectives(store, 0, 2).all_gather("baz", b"0" * 10, 0.01)
    assert StoreCollectives(store, 1, 2).all_gather("baz", b"1" * 10) == [b"0" * 10, b"1" * 10]


def test_instances_that_reuse_a_key_never_see_stale_values(store):
    def work(first):
        seen = []
        for use in range(4):
            ranks = StoreCollectives(store, first.rank, 3)
            if ranks.rank == 0:
                ranks.broadcast_send("foo", str(use))
            else:
                assert ranks.broadcast_recv("foo") == b"%d" % use
            seen.append(ranks.all_sum("bar", use))
        return seen

    assert on_ranks(store, 3, work) == [[0, 3, 6, 9]] * 3


def test_ranks_that_disagree_all_get_an_error(store):
    def work(ranks):
        with pytest.raises(StoreError, match=r"disagree on key \S*foo: rank . called"):
            ranks.barrier("foo") if ranks.rank else ranks.all_gather("foo", "x")

    on_ranks(store, 3, work)


def test_two_roots_are_an_error(store):
    StoreCollectives(store, 0, 3).broadcast_send("foo", "x")
    with pytest.raises(StoreError, match="ranks 0 and 2 are both the root"):
        StoreCollectives(store, 2, 3).broadcast_send("foo", "y")


def test_a_used_key_is_refused_before_the_other_arguments():
    ranks = StoreCollectives(HashStore(), 1, 4)
    ranks.broadcast_send("foo", "bar")
    for name in ControlCollectives.__abstractmethods__:
        with pytest.raises(RuntimeError, match=r"^Key foo has already been used$"):
            getattr(ranks, name)("foo", object())


def test_numbered_keys_are_told_apart():
    ranks = StoreCollectives(HashStore(), 0, 1)
    keys = ["s5", "s6", "s8", "s7", "s4", "s9", "s", "s05", "s0", "s00", "5", "", "t6", "s" + "9" * 30]
    for count, key in enumerate(keys, 1):
        ranks.barrier(key)
        for used in keys[:count]:
            with pytest.raises(StoreError, match="already been used"):
                ranks.barrier(used)


def test_bad_arguments_do_not_use_up_the_key():
    ranks = StoreCollectives(HashStore(), 0, 2)
    for shares in (["one"], "ab"):
        with pytest.raises(ConfigError, match="list of 2 values"):
            ranks.scatter_send("foo", shares)
    with pytest.raises(TypeError):
        ranks.all_sum("foo", 1.5)
    assert ranks.scatter_send("foo", ["a", "b"]) == b"a"


def test_prefixes_keep_collectives_apart():
    store = HashStore()
    StoreCollectives(PrefixStore("a", store), 0, 2).broadcast_send("foo", "x")
    with pytest.raises(StoreTimeout):
        StoreCollectives(PrefixStore("b", store), 1, 2).broadcast_recv("foo", 0.01)


def test_bad_ranks_are_refused(monkeypatch):
    for rank, world_size in [(2, 2), (-1, 2), (0, 0)]:
        with pytest.raises(ConfigError, match="Give"):
            StoreCollectives(HashStore(), rank, world_size).barrier("foo")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ConfigError, match="Start this program with elaunch"):
        StoreCollectives.from_env()


@pytest.mark.parametrize("store", ["tcp"], indirect=True)
def test_finished_collectives_hold_no_memory(store):
    first, second = StoreCollectives(store, 0, 2), StoreCollectives(store, 1, 2)

    def traced_bytes_after(steps):
        for step in steps:
            first.barrier(f"barrier{step}", block=False)
            second.barrier(f"barrier{step}")
            first.gather_send(f"gather{step}", "x")
            second.gather_recv(f"gather{step}", "y")
            first.scatter_send(f"scatter{step}", ["x", "y"])
            second.scatter_recv(f"scatter{step}")
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/elaunch/*")])
        return sum(trace.size for trace in snapshot.traces)

    tracemalloc.start()
    try:
        before = traced_bytes_after(range(50))
        assert traced_bytes_after(range(60, 1060)) - before < 10_000  # after a gap in the keys' numbers
    finally:
        tracemalloc.stop()


def test_a_rank_outside_the_world_is_refused_by_each_collective_that_uses_it():
    outsider = StoreCollectives(HashStore(), rank=1, world_size=1)
    for name in ControlCollectives.__abstractmethods__ - {"broadcast_send", "broadcast_recv"}:
        with pytest.raises(ConfigError, match="rank 1 is outside a world of 1"):
            getattr(outsider, name)("foo", 1)


@pytest.mark.parametrize(("rank", "world_size"), [(1, 1), (5, 2), (-1, 2)])
def test_a_broadcast_from_outside_the_world_reaches_every_rank(store, rank, world_size):
    outsider = StoreCollectives(store, rank, world_size)
    for key in ("foo", "bar"):
        outsider.broadcast_send(key, key)
        with pytest.raises(RuntimeError, match=f"Key {key} has already been used"):
            outsider.broadcast_send(key, key)
        for receiver in (9, *range(world_size)):
            assert StoreCollectives(store, receiver, world_size).broadcast_recv(key, 10) == key.encode()
