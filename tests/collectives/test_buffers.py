from concurrent.futures import Future

import numpy as np
import pytest
import torch

from elaunch.collectives import Cancelled, DeadlineExceeded, GroupError, Mismatch, Unavailable, transfers
from elaunch.errors import ConfigError
from elaunch.store import HashStore
from tests.collectives.groups import open_groups
from tests.support.waiting import wait_until


@pytest.fixture
def pair():
    with open_groups(2) as groups:
        yield groups


def wait_for_request(producer):
    wait_until(lambda: producer._producer._wants, "the consumer's request")


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300_000,)])
def test_either_side_may_come_first(pair, shape):
    producer, consumer = pair
    array = np.random.default_rng(0).random(shape)
    first, second = np.zeros(shape), np.zeros(shape, order="F")
    provided = producer.provide("early", array)
    received = consumer.receive(0, "late", second)
    wait_for_request(producer)
    assert not provided.done() and not received.done()
    assert consumer.receive(0, "early", first).result() is first
    assert provided.result() is None
    assert producer.provide("late", array).result() is None
    assert received.result() is second
    assert np.array_equal(first, array) and np.array_equal(second, array)


def test_the_consumer_may_ask_before_the_producer_has_joined():
    store = HashStore()
    with open_groups(2, store, [1]) as (consumer,):
        received = consumer.receive(0, "key", torch.zeros(2, dtype=torch.bfloat16))
        with pytest.raises(DeadlineExceeded, match="rank 0 did not join"):
            consumer.receive(0, "other", np.zeros(1), timeout=0.05).result()
        with open_groups(2, store, [0]) as (producer,):
            producer.provide("key", torch.tensor([1, 2], dtype=torch.bfloat16)).result()
        assert received.result().tolist() == [1, 2]


def test_uses_of_one_key_match_in_order_also_on_one_rank(pair):
    producer, consumer = pair
    for group in (consumer, producer):
        received = [group.receive(0, "key", np.array(-1)) for _ in range(100)]
        provided = [producer.provide("key", np.array(index)) for index in range(100)]
        assert [future.result() for future in received] == list(range(100))
        assert [future.result() for future in provided] == [None] * 100


@pytest.mark.parametrize(
    ("out", "words"), [(np.full(3, 7.0), "Tensor Size Mismatch"), (np.full(4, 7), "Tensor Type Mismatch")]
)
def test_a_mismatch_leaves_the_destination_and_completes_the_producer(pair, out, words):
    provided = pair[0].provide("key", np.ones(4))
    with pytest.raises(Mismatch, match=words):
        pair[1].receive(0, "key", out).result()
    assert (out == 7).all()
    assert provided.result() is None


def test_abort_cancels_every_transfer_with_its_cause(pair):
    group, peer = pair
    cause = ValueError("the loss is NaN")
    own = [group.provide("a", np.ones(1)), group.receive(1, "b", np.zeros(1))]
    theirs = peer.receive(0, "c", np.zeros(1))
    wait_for_request(group)
    group.abort(cause)
    assert all(future.done() for future in own)
    for future in (*own, group.provide("d", np.ones(1)), group.receive(1, "e", np.zeros(1))):
        assert isinstance(future.exception(), Cancelled)
        assert future.exception().__cause__ is cause
    for future in (theirs, peer.receive(0, "a", np.zeros(1))):
        with pytest.raises(Cancelled, match=r"rank 0 aborted the group: .*the loss is NaN"):
            future.result()


def test_closing_cancels_own_transfers_and_fails_the_peers(pair):
    group, peer = pair
    provided, theirs = group.provide("a", np.ones(1)), peer.receive(0, "b", np.zeros(1))
    wait_for_request(group)
    group.close()
    for future in (provided, group.receive(1, "c", np.zeros(1))):
        assert isinstance(future.exception(), Cancelled)
    with pytest.raises(Unavailable, match="rank 0 is gone"):
        theirs.result()


def test_a_timeout_ends_one_side_and_consumes_nothing(pair):
    producer, consumer = pair
    with pytest.raises(TimeoutError, match="no rank received 'key'"):
        producer.provide("key", np.array(1), timeout=0.02).result()
    abandoned = np.array(0)
    with pytest.raises(DeadlineExceeded, match="receiving 'key' from rank 0"):
        consumer.receive(0, "key", abandoned, timeout=0.05).result()
    producer.provide("key", np.array(2))
    assert consumer.receive(0, "key", np.array(0)).result() == 2
    assert abandoned == 0


def test_a_callback_may_start_the_next_transfer(pair):
    producer, consumer = pair
    second = Future()
    first = consumer.receive(0, "a", np.array(0))
    first.add_done_callback(lambda _: second.set_result(consumer.receive(0, "b", np.array(0))))
    producer.provide("a", np.array(1))
    producer.provide("b", np.array(2))
    assert second.result(60).result() == 2


def test_bad_calls_are_refused_at_once(pair, monkeypatch):
    group = pair[0]
    with pytest.raises(ConfigError, match="peer 2 is outside"):
        group.receive(2, "key", np.zeros(1))
    with pytest.raises(TypeError, match="a key is a str"):
        group.provide(1, np.zeros(1))
    monkeypatch.setattr(transfers, "MAX_PENDING", 1)
    group.provide("key", np.ones(1))
    with pytest.raises(GroupError, match="the limit"):
        group.provide("key", np.ones(1))
    assert pair[1].receive(0, "key", np.zeros(1)).result() == 1
