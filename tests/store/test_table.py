"""The table's rules: against torch's store, and at its capacity."""

import pytest
import torch.distributed
from hypothesis import given
from hypothesis import strategies as st

from elaunch.collectives import StoreCollectives
from elaunch.store import HashStore, StoreError
from elaunch.store.clients import Client
from elaunch.store.requests import Delete, Get, Set
from elaunch.store.table import Table

keys = st.sampled_from("abc")
digits = st.sampled_from(["1", "2", "12"])
calls = st.one_of(
    st.tuples(st.just("set"), keys, digits),
    st.tuples(st.just("add"), keys, st.integers(-20, 20)),
    st.tuples(st.just("append"), keys, digits),
    st.tuples(st.just("compare_set"), keys, digits | st.just(""), digits),
    st.tuples(st.just("delete_key"), keys),
    st.tuples(st.just("check"), st.lists(keys, max_size=3)),
    st.tuples(st.just("num_keys")),
)


@given(st.lists(calls, max_size=8))
def test_answers_equal_torchs(script):
    ours, theirs = HashStore(), torch.distributed.HashStore()
    for name, *arguments in script:
        assert getattr(ours, name)(*arguments) == getattr(theirs, name)(*arguments)
    assert ours.multi_get(ours.list_keys()) == theirs.multi_get(ours.list_keys())


def test_a_full_store_refuses_writes_until_there_is_room():
    store = HashStore()
    store._table = Table(capacity_bytes=10_000)
    for _ in range(3):
        store.set("a", bytes(6000))
    with pytest.raises(StoreError, match="the store is full"):
        store.multi_set(["small", "b"], ["x", bytes(6000)])
    with pytest.raises(StoreError, match="the store is full"):
        StoreCollectives(store, 0, 2).broadcast_send("foo", bytes(6000))
    assert store.list_keys() == ["a"]
    store.delete_key("a")
    for _ in range(3):
        assert StoreCollectives(store, 0, 1).all_gather("foo", bytes(6000)) == [bytes(6000)]


class Recorder(Client):
    def __init__(self):
        self.replies = []

    def deliver(self, reply):
        self.replies.append(reply)


def test_a_wait_needs_all_its_keys_at_once_and_is_answered_once():
    table, reader, writer = Table(), Recorder(), Recorder()
    table.apply(Get(["a", "b"]), reader)
    for request in (Set(["b"], [b"gone"]), Delete("b"), Set(["a"], [b"1"])):
        table.apply(request, writer)
    assert reader.replies == []
    table.apply(Set(["b"], [b"2"]), writer)
    reader.give_up()
    assert [reply.values for reply in reader.replies] == [[b"1", b"2"]]
