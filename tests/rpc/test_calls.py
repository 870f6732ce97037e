import functools
import math
import operator
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import cloudpickle
import psutil
import pytest

from elaunch import rpc
from tests.rpc.world import (
    debug_value,
    echo,
    fail,
    gates,
    get_kept,
    in_world,
    keep,
    kept,
    my_name,
    open_gate,
    wait_at_gate,
    wait_for_value,
)
from tests.support.waiting import wait_until


class Counter:
    def __init__(self, start=0):
        self.value = start

    def plus(self, amount):
        return self.value + amount

    @classmethod
    def named(cls):
        return cls.__name__

    @staticmethod
    def double(number):
        return 2 * number

    def __call__(self):
        return self.value


def each_mode(to, func, *args, **kwargs):
    """One function for each way to make the call and get its result."""
    return [
        lambda: rpc.rpc_sync(to, func, args, **kwargs),
        lambda: rpc.rpc_async(to, func, args, **kwargs).wait(),
        lambda: rpc.remote(to, func, args, **kwargs).to_here(),
    ]


@in_world()
def test_any_picklable_callable_in_every_mode():
    for func, args, expected in [
        (math.hypot, (3, 4), 5),
        (echo, (None,), None),
        (Counter(3).plus, (4,), 7),
        (Counter.named, (), "Counter"),
        (Counter.double, (4,), 8),
        (Counter(9), (), 9),
        (functools.partial(max, 5), (2,), 5),
    ]:
        for to in ("worker1", "worker0"):
            assert [call() for call in each_mode(to, func, *args)] == [expected] * 3
    assert [call().value for call in each_mode(2, Counter, 6)] == [6] * 3
    assert rpc.rpc_sync(3, sorted, [[1, 2]], {"reverse": True}) == [2, 1]


def gather(*args):
    return args


@in_world()
def test_plain_values_keep_their_value_and_type():
    word = "twice"
    edges = [sign * (1 << bits) + step for sign in (1, -1) for bits in (63, 64) for step in (-1, 0, 1)]
    values = [None, True, 0, -0.0, math.inf, math.nan, "", "\udc80", word, word, b"", *edges]
    for value in values:
        assert [repr(call()) for call in each_mode(1, echo, value)] == [repr(value)] * 3
    assert repr(rpc.rpc_sync(1, gather, values)) == repr(tuple(values))
    assert rpc.rpc_sync(1, gather, (word, 1, word)) == (word, 1, word) and rpc.rpc_sync(1, gather) == ()


@in_world()
def test_destinations():
    infos = rpc.get_worker_infos()
    assert infos == [rpc.WorkerInfo(f"worker{rank}", rank) for rank in range(4)]
    assert rpc.get_worker_info() == infos[0] and rpc.get_worker_info("worker2") == infos[2]
    assert {rpc.rpc_sync(to, my_name) for to in ("worker2", 2, infos[2])} == {"worker2"}
    assert rpc.rpc_sync(1, rpc.get_worker_info) == infos[1]
    for unknown in ("worker4", 4, -1, rpc.WorkerInfo("worker1", 2)):
        for call in [*each_mode(unknown, my_name), functools.partial(rpc.get_worker_info, unknown)]:
            with pytest.raises(RuntimeError, match="Unknown destination worker"):
                call()
    with pytest.raises(RuntimeError, match="a name, a rank or a WorkerInfo"):
        rpc.rpc_sync([1], my_name)
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        rpc.rpc_sync(1, echo, "text")
    with pytest.raises(TypeError, match="must be callable"):
        rpc.rpc_sync(1, "echo")


def relay(hops):
    if hops == 0:
        return [my_name()]
    return [my_name(), *rpc.rpc_sync((rpc.get_worker_info().id + 1) % 4, relay, (hops - 1,))]


@in_world(num_worker_threads=1)
def test_calls_nest_far_deeper_than_the_pool():
    assert rpc.rpc_sync(1, relay, (100,)) == [f"worker{(1 + hop) % 4}" for hop in range(101)]


def wait_for_shared_future():
    return kept.setdefault("future", rpc.Future()).wait()


def complete_shared_future():
    kept["future"].set_result("released")


@in_world(num_worker_threads=2)
def test_over_a_thousand_handlers_may_block():
    futures = [rpc.rpc_async(1, wait_for_shared_future) for _ in range(1100)]
    wait_until(lambda: rpc.rpc_sync(1, debug_value, ("agent.num_blocked_handlers",)) == 1100)
    rpc.rpc_sync(1, complete_shared_future)
    assert rpc.wait_all(futures) == ["released"] * 1100


@in_world(max_blocked_handlers=3)
def test_blocking_past_the_cap_is_a_clear_error():
    with pytest.raises(RuntimeError, match=r"3 RPC handlers are already blocked.*max_blocked_handlers"):
        rpc.rpc_sync(1, relay, (100,))
    assert len(rpc.rpc_sync(1, relay, (12,))) == 13


def meet(parties):
    return kept.setdefault("barrier", threading.Barrier(parties)).wait(60)


@in_world(num_worker_threads=8)
def test_handlers_run_side_by_side_and_a_fast_call_passes_slow_ones():
    assert sorted(rpc.wait_all([rpc.rpc_async(1, meet, (8,)) for _ in range(8)])) == list(range(8))
    slow = [rpc.rpc_async(1, wait_at_gate, ("slow", number)) for number in range(7)]
    assert rpc.rpc_async(1, echo, ("fast",)).wait() == "fast"
    assert not any(future.done() for future in slow)
    rpc.rpc_sync(1, open_gate, ("slow",))
    assert rpc.wait_all(slow) == list(range(7))


def call_everyone_from_threads():
    def work(thread):
        for number in range(100):
            value = (thread, number, bytes(100_000 if number % 25 == 0 else 0))
            assert each_mode(number % 4, echo, value)[number % 3]() == value
        return thread

    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(work, range(6)))


@pytest.mark.parametrize("options", [{}, {"tcp_only": True}, {"tcp_only": True, "encrypt": False}], ids=str)
def test_every_thread_of_every_worker_gets_its_own_replies(world, options):
    assert world.init(**options).run_all(call_everyone_from_threads) == [list(range(6))] * 4
    world.run_all(rpc.shutdown)


class Unusual(Exception):
    pass


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Terse(Exception):
    def __str__(self):
        return "always the same"


def raise_new(kind, *args):
    raise kind(*args)


def raise_local():
    class Local(Exception):
        pass

    raise Local("only here")


@in_world()
def test_exceptions_keep_their_type_traceback_and_worker():
    for call in each_mode(1, fail, "line one\nlíne two"):
        with pytest.raises(ValueError, match=r"(?s)name=worker1.*in fail.*line one\nlíne two"):
            call()
    for kind in (Unusual, Terse, KeyError, StopIteration, FileNotFoundError):
        with pytest.raises(kind, match="worker2"):
            rpc.rpc_sync(2, raise_new, (kind, "x"))
    for func, args, text in [
        (raise_new, (NeedsTwo, "salt", "pepper"), "NeedsTwo: salt and pepper"),
        (raise_local, (), "Local: only here"),
        (sys.exit, (3,), "SystemExit: 3"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            rpc.rpc_sync(1, func, args)
    with pytest.raises(ValueError, match=r"(?s)worker1.*worker2.*it went wrong"):
        rpc.rpc_sync(1, rpc.rpc_sync, (2, fail))
    with pytest.raises(ValueError, match=r"\[\.\.\.\]") as caught:
        rpc.rpc_sync(1, fail, ("x" * 10**6,))
    assert len(str(caught.value)) < 40_000
    with pytest.raises(TypeError, match=r"(?s)worker1.*cannot pickle"):
        rpc.rpc_sync(1, threading.Lock)
    with pytest.raises(TypeError, match="cannot pickle"):
        rpc.remote(1, echo, (threading.Lock(),))


def make_instance_of_a_new_class():
    globals()["OnlyThere"] = kind = type("OnlyThere", (), {})
    return kind()


@in_world()
def test_code_that_the_other_side_lacks():
    def only_here():
        pass

    only_here.__qualname__ = "only_here"
    globals()["only_here"] = only_here
    for call in [*each_mode(1, only_here), *each_mode(1, make_instance_of_a_new_class)]:
        with pytest.raises(AttributeError, match="RPC pickler does not serialize"):
            call()
    assert rpc.rpc_sync(1, my_name) == "worker1"


@in_world()
def test_time_outs():
    assert rpc.get_rpc_timeout() == 60
    for call in each_mode(1, wait_at_gate, "late", timeout=0.05):
        with pytest.raises(RuntimeError, match=r"RPC ran for more than.*0\.05 s.*wait_at_gate on worker1"):
            call()
    earlier = rpc.rpc_async(1, wait_at_gate, ("late", "earlier"))
    rpc.set_rpc_timeout(0.05)
    assert rpc.get_rpc_timeout() == 0.05
    unlimited = [rpc.rpc_async(1, wait_at_gate, ("late", "no limit"), timeout=t) for t in (0, math.inf)]
    unwatched = rpc.rpc_async(1, wait_at_gate, ("late",))
    wait_until(unwatched.done, "a time-out that nobody waits for")
    with pytest.raises(TimeoutError, match="RPC ran for more than"):
        unwatched.wait()
    rpc.set_rpc_timeout(0)
    rpc.rpc_sync(1, open_gate, ("late",))
    assert rpc.wait_all([earlier, *unlimited]) == ["earlier", "no limit", "no limit"]
    with pytest.raises(TypeError, match="number of seconds"):
        rpc.rpc_sync(1, my_name, timeout=timedelta(seconds=1))
    for bad in (-2, math.nan):
        with pytest.raises(RuntimeError, match="0 for no limit"):
            rpc.rpc_sync(1, my_name, timeout=bad)


@in_world(rpc_timeout=0.05)
def test_the_default_time_out_is_an_option():
    with pytest.raises(rpc.RpcTimeout, match="50 ms"):
        rpc.rpc_sync(1, wait_at_gate, ("late",))


def count_call(_=None):
    assert gates["count"].wait(120)
    kept["calls"] = kept.get("calls", 0) + 1


def flood(count, payload_bytes):
    payload = bytes(payload_bytes)
    for kept["sent"] in range(1, count + 1):
        rpc.rpc_async(1, count_call, (payload,), timeout=0)


def resident_mib():
    return psutil.Process().memory_info().rss >> 20


def wait_for_the_flood_to_stall():
    def stalled():
        sent = kept.get("sent")
        time.sleep(0.3)
        return sent == kept.get("sent") and sent

    return wait_until(stalled, "back-pressure")


@pytest.mark.parametrize(
    ("count", "payload_bytes", "most_in_flight"),
    [(60_000, 0, 10_001), (600, 1 << 20, 100), pytest.param(10**6, 0, 10_001, marks=pytest.mark.optin)],
)
def test_a_flood_meets_back_pressure_and_loses_nothing(world, count, payload_bytes, most_in_flight):
    before = world.init(num_worker_threads=1).run_on([0, 1], resident_mib)
    world.start(0, flood, count, payload_bytes)
    assert world.run(2, rpc.rpc_sync, 0, wait_for_the_flood_to_stall) <= most_in_flight
    world.run(1, open_gate, "count")
    world.result(0)
    world.run_all(rpc.wait_all_workers)
    assert world.run(1, get_kept, "calls") == count
    assert max(map(operator.sub, world.run_on([0, 1], resident_mib), before)) < 250


@in_world(max_pending_calls=2)
def test_a_call_that_finds_no_room_times_out_unsent():
    held = [rpc.rpc_async(1, wait_at_gate, ("full",)) for _ in range(2)]
    with pytest.raises(rpc.RpcTimeout):
        rpc.rpc_async(1, keep, ("ran", True), timeout=0.05).wait()
    with pytest.raises(rpc.RpcTimeout):
        rpc.remote(1, keep, ("ran", True), timeout=0.05).to_here()
    rpc.rpc_sync(1, open_gate, ("full",))
    rpc.wait_all(held)
    assert rpc.rpc_sync(1, get_kept, ("ran",)) is None


@in_world(max_message_bytes=10_000)
def test_the_size_limit_holds_in_both_directions():
    for func, argument in [(len, bytes(10_001)), (echo, "x" * 10_001), (bytes, 10_001)]:
        with pytest.raises(RuntimeError, match=r"the limit is 10,000.*max_message_bytes"):
            rpc.rpc_sync(1, func, (argument,))
    assert rpc.rpc_sync(1, len, (bytes(9000),)) == 9000


class WithCode(rpc.Pickler):
    def serialize(self, value):
        return cloudpickle.dumps(value), []


class Nested:
    def __init__(self, rref):
        self.rref = rref

    def __getstate__(self):
        inner = rpc.Pickler().serialize({"inner": [1, 2]})
        return inner[0], rpc.rpc_sync(2, rpc.RRef.to_here, (rpc.RRef("from a nested call"),)), self.rref

    def __setstate__(self, state):
        self.seen = [pickle.loads(state[0]), state[1], rpc.rpc_sync(3, my_name), state[2].to_here()]


@in_world()
def test_the_pickler_can_be_swapped_and_is_reentrant():
    rref = rpc.RRef(20)
    with rpc.use_pickler(WithCode()):
        assert rpc.rpc_sync(1, lambda: rref.to_here() + 1) == 21
    with pytest.raises((AttributeError, pickle.PicklingError)):
        rpc.rpc_sync(1, lambda: 1)
    expected = [{"inner": [1, 2]}, "from a nested call", "worker3", 20]
    assert rpc.rpc_sync(1, getattr, (Nested(rref), "seen")) == expected
    assert rpc.rpc_sync(1, Nested, (rref,)).seen == expected


@in_world(num_send_recv_threads=3)
def test_debug_info():
    idle = {"num_owner_rrefs": 0, "num_pending_users": 0, "agent.num_pending_requests": 0}
    assert rpc.get_debug_info().items() >= (idle | {"agent.thread_pool_size": 3}).items()
    wait_for_value("agent.num_idle_threads", 3)
    future, rref = rpc.rpc_async(1, wait_at_gate, ("busy",)), rpc.remote(0, wait_at_gate, ("busy",))
    wait_for_value("agent.num_idle_threads", 2)
    assert [debug_value(name) for name in idle] == [0, 1, 2]
    rpc.rpc_sync(1, open_gate, ("busy",))
    open_gate("busy")
    rpc.wait_all([future, rref.future()])
    assert debug_value("agent.num_pending_requests") == 0

    name = "agent.gil_average_wait_time_us"
    assert name not in rpc.get_debug_info()
    rpc.enable_gil_profiling(True)
    rpc.rpc_sync(0, os.getpid)
    assert debug_value(name) > 0
    rpc.enable_gil_profiling(False)
    assert name not in rpc.get_debug_info()
