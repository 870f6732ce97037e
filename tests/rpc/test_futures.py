import asyncio
import operator
import pickle
import threading

import pytest

from elaunch import rpc
from elaunch.rpc.messages import protocol
from elaunch.rpc.replies.call import Call
from tests.rpc.world import (
    debug_value,
    echo,
    fail,
    get_kept,
    in_world,
    kept,
    my_name,
    open_gate,
    wait_at_gate,
)
from tests.support.waiting import wait_until


def test_a_future_completes_once_and_can_be_waited_for_often():
    future = rpc.Future()
    assert not future.done()
    with pytest.raises(RuntimeError, match="not done yet"):
        future.value()
    with pytest.raises(rpc.RpcTimeout):
        future.wait(0.01)
    threading.Thread(target=future.set_result, args=(5,)).start()
    assert (future.wait(), future.wait(), future.value(), future.done()) == (5, 5, 5, True)
    for again in (lambda: future.set_result(6), lambda: future.set_exception(ValueError())):
        with pytest.raises(RuntimeError, match="Future can only be marked completed once"):
            again()


def test_set_exception():
    future = rpc.Future()
    with pytest.raises(TypeError):
        future.set_exception("text")
    future.set_exception(KeyError("lost"))
    for read in (future.wait, future.value, future.wait):
        with pytest.raises(KeyError, match="lost"):
            read()


def test_callbacks_chain_past_the_recursion_limit_and_fan_out_in_order():
    root, order = rpc.Future(), []
    last = root
    for _ in range(5000):
        last = last.then(lambda done: done.value() + 1)
    for number in range(3):
        root.add_done_callback(lambda done, number=number: order.append((number, done is root)))
    root.set_result(0)
    assert last.wait() == 5000 and order == [(0, True), (1, True), (2, True)]
    assert root.then(lambda done: "at once").value() == "at once"


def test_a_callbacks_exception_reaches_only_its_own_future(caplog):
    root = rpc.Future()
    failed, sibling = root.then(lambda _: fail("bad callback")), root.then(lambda _: "fine")
    wrong_signature, passed_on = root.then(lambda: 0), failed.then(rpc.Future.wait)
    root.add_done_callback(lambda _: fail("nobody's"))
    root.set_result(1)
    for future, text in [
        (failed, "bad callback"),
        (passed_on, "bad callback"),
        (wrong_signature, "0 positional"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            future.wait()
    assert (root.wait(), sibling.wait()) == (1, "fine") and "nobody's" in caplog.text
    for add in (root.then, root.add_done_callback):
        with pytest.raises(TypeError):
            add(None)


def test_collect_all_and_wait_all():
    futures = [rpc.Future() for _ in range(3)]
    collected = rpc.collect_all(futures)
    for number in (2, 0, 1):
        assert not collected.done()
        futures[number].set_result(number)
    assert collected.wait() == futures and rpc.wait_all(iter(futures)) == [0, 1, 2]
    assert rpc.collect_all([]).wait() == rpc.wait_all([]) == []
    failed = futures[0].then(lambda _: fail())
    for wait in (rpc.wait_all, lambda members: rpc.collect_all(members).wait()):
        with pytest.raises(RuntimeError, match="it went wrong"):
            wait([*futures, failed])
        with pytest.raises(RuntimeError, match="Expected a future"):
            wait([None])


def kept_future():
    return kept.setdefault("future", rpc.Future())


def complete_kept_future(value):
    kept_future().set_result(value)


@in_world(num_worker_threads=1)
def test_callbacks_may_block_on_further_calls():
    def ask_next(done):
        return [*done.wait(), rpc.rpc_sync(len(done.value()) % 4, my_name)]

    root = rpc.rpc_async(1, return_as_is, (kept_future,))
    branches = [root.then(ask_next).then(ask_next).then(ask_next) for _ in range(5)]
    assert not any(branch.done() for branch in branches)
    rpc.rpc_sync(1, complete_kept_future, ([],))
    assert rpc.wait_all(branches) == [["worker0", "worker1", "worker2"]] * 5


@in_world()
def test_await():
    async def main():
        slow = asyncio.ensure_future(rpc.rpc_async(1, wait_at_gate, ("await", "slow")))
        assert await asyncio.gather(*(rpc.rpc_async(to, my_name) for to in (2, 3))) == ["worker2", "worker3"]
        with pytest.raises(ValueError, match="it went wrong"):
            await rpc.rpc_async(1, fail)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(rpc.rpc_async(1, wait_at_gate, ("await",)), 0.01)
        await rpc.rpc_async(1, open_gate, ("await",))
        return await slow

    assert asyncio.run(main()) == "slow"


@in_world()
def test_futures_do_not_travel():
    for func, args in [(echo, (rpc.Future(),)), (rpc.Future, ()), (rpc.rpc_async, (2, my_name))]:
        with pytest.raises(RuntimeError, match="Can not pickle"):
            rpc.rpc_sync(1, func, args)


@rpc.functions.async_execution
def add_elsewhere(a, b):
    return rpc.rpc_async(2, operator.add, (a, b)).then(lambda done: done.wait() * 10)


@rpc.functions.async_execution
def return_as_is(func):
    return func()


class Batcher:
    def __init__(self):
        self.batch = rpc.Future()

    @rpc.functions.async_execution
    def join(self, number):
        kept["joined"] = kept.get("joined", 0) + 1
        return self.batch.then(lambda done: done.value() + number)

    def finish(self):
        self.batch.set_result(1000)

    @staticmethod
    @rpc.functions.async_execution
    def static(number):
        return add_elsewhere(number, 0)

    @classmethod
    @rpc.functions.async_execution
    def of_class(cls, number):
        return cls.static(number)


def failed_future():
    return rpc.rpc_async(2, fail)


@in_world()
def test_async_execution():
    assert rpc.rpc_sync(1, add_elsewhere, (1, 2)) == rpc.remote(1, add_elsewhere, (1, 2)).to_here() == 30
    assert rpc.rpc_sync(1, Batcher.static, (4,)) == rpc.rpc_sync(1, Batcher.of_class, (4,)) == 40
    for func in (fail, failed_future):
        with pytest.raises(ValueError, match="it went wrong"):
            rpc.rpc_sync(1, return_as_is, (func,))
    for func in (my_name, print):
        with pytest.raises(RuntimeError, match=r"return_as_is.*must return a future"):
            rpc.rpc_sync(1, return_as_is, (func,))
    with pytest.raises(rpc.RpcTimeout):
        rpc.rpc_sync(1, return_as_is, (rpc.Future,), timeout=0.05)


@in_world(num_worker_threads=1)
def test_async_execution_holds_no_thread():
    batcher = rpc.remote(1, Batcher)
    batcher.future().wait()
    futures = [batcher.rpc_async().join(number) for number in range(200)]
    later = batcher.remote().join(-1)
    wait_until(lambda: rpc.rpc_sync(1, get_kept, ("joined",)) == 201)
    assert rpc.rpc_sync(1, debug_value, ("agent.num_blocked_handlers",)) == 0
    batcher.rpc_sync().finish()
    assert rpc.wait_all(futures) == list(range(1000, 1200)) and later.to_here() == 999


def test_asking_for_a_value_too_early_does_not_lose_the_reply():
    call = Call(None, protocol.CALL, None, 0, 0)
    call._reply = (pickle.dumps("the reply"), (), ())  # the reader has got this far
    with pytest.raises(RuntimeError, match="not done yet"):
        call.value()
    call._settle(None, None)
    assert call.value() == "the reply"


@in_world()
def test_waiting_for_all_ends_with_the_first_failure():
    slow = rpc.rpc_async(1, wait_at_gate, ("slow", 1))
    for wait in (rpc.wait_all, lambda futures: rpc.collect_all(futures).wait()):
        with pytest.raises(ValueError, match="it went wrong"):
            wait([slow, rpc.rpc_async(2, fail), rpc.Future()])
    assert not slow.done()
    rpc.rpc_sync(1, open_gate, ("slow",))
    assert rpc.wait_all([slow, slow]) == [1, 1]
