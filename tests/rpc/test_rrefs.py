import copy
import pickle
import re
import weakref

import pytest

from elaunch import rpc
from tests.rpc.world import (
    debug_value,
    drop,
    echo,
    error_of,
    fail,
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

NOTES = ["RREF_FORK_REQUEST", "RREF_USER_ACCEPT", "RREF_CHILD_ACCEPT", "RREF_USER_DELETE"]
living = weakref.WeakSet()


class Value:
    def __init__(self, number=0):
        self.number = number
        living.add(self)

    def add(self, amount=1):
        self.number += amount
        return self.number

    def wait(self):
        wait_at_gate("method")


def num_living():
    return len(living)


def fetch(rref):
    return rref.to_here()


@in_world()
def test_what_a_reference_says_about_itself():
    local = rpc.RRef([1])
    assert local.is_owner() and local.confirmed_by_owner() and local.owner() == rpc.get_worker_info()
    assert local.local_value() is local.to_here() and local.future().wait() is None
    assert str(local) == "OwnerRRef(GloballyUniqueId(created_on=0, local_id=0))"

    rref = rpc.remote(1, wait_at_gate, ("create", "made"))
    first, second = (f"GloballyUniqueId(created_on=0, local_id={number})" for number in (1, 2))
    assert str(rref) == f"UserRRef(RRefId = {first}, ForkId = {second})"
    assert (rref.is_owner(), rref.owner_name(), rref.owner().id) == (False, "worker1", 1)
    assert not rref.confirmed_by_owner() and not rref.future().done()
    with pytest.raises(RuntimeError, match="Call it on worker1"):
        rref.local_value()
    with pytest.raises(RuntimeError, match=r"RPC ran for more than.*0\.02 s"):
        rref.to_here(0.02)
    rpc.rpc_sync(1, open_gate, ("create",))
    assert rref.future().wait() is None and rref.confirmed_by_owner() and rref.to_here() == "made"
    assert rpc.rpc_sync(1, str, (rref,)) == "OwnerRRef(GloballyUniqueId(created_on=0, local_id=1))"
    assert rpc.rpc_sync(1, rpc.RRef.local_value, (rref,)) == "made"
    assert re.fullmatch(
        r"UserRRef\(RRefId = GloballyUniqueId\(created_on=0, local_id=1\), ForkId = .*\)",
        rpc.rpc_sync(2, str, (rref,)),
    )
    for reference in (local, rref):
        for copier in (pickle.dumps, copy.deepcopy):
            with pytest.raises(RuntimeError, match="Can not pickle rref in python pickler"):
                copier(reference)


def wait_for_creation(rref):
    return rref.future().wait()


@in_world()
def test_every_holder_sees_what_creation_raised():
    for owner in (0, 1):
        rref = rpc.remote(owner, fail)
        uses = [rref.to_here, rref.to_here, rref.future().wait, lambda r=rref: r.rpc_sync().anything()]
        uses += [
            lambda to=to, f=f, r=rref: rpc.rpc_sync(to, f, (r,))
            for to in (1, 2)
            for f in (fetch, wait_for_creation)
        ]
        for use in uses:
            with pytest.raises(ValueError, match="it went wrong"):
                use()
    assert rpc.rpc_sync(2, wait_for_creation, (rpc.remote(1, Value),)) is None


@in_world()
def test_proxies():
    for rref in (rpc.remote(1, Value, (10,)), rpc.remote(0, Value, (10,)), rpc.RRef(Value(10))):
        assert rref.rpc_sync().add(amount=2) == 12
        assert rref.rpc_async().add().wait() == 13
        result = rref.remote().add(7)
        assert result.owner() == rref.owner() and result.to_here() == 20 == rref.to_here().number
        with pytest.raises(AttributeError, match="no attribute 'missing'"):
            rref.rpc_sync().missing()
        with pytest.raises(rpc.RpcTimeout):
            rref.rpc_sync(timeout=0.02).wait()


def pass_along(nest, route):
    rref = nest["refs"][0]
    assert rref.confirmed_by_owner()
    return rpc.rpc_sync(route[0], pass_along, (nest, route[1:])) if route else [rref]


def make_nested():
    return rpc.remote(2, rpc.remote, (3, echo, ("deep",))), rpc.RRef("own")


def travel():
    pending = rpc.remote(1, wait_at_gate, ("travel", "arrived"))
    (back,) = pass_along({"refs": [rpc.RRef(0)]}, [1, 0])
    assert back.is_owner()
    (back,) = rpc.rpc_sync(2, pass_along, ({"refs": [pending]}, [3, 3, 1, 1, 0, 2]))
    del pending
    fetching = rpc.rpc_async(3, fetch, (back,))
    rpc.rpc_sync(1, open_gate, ("travel",))
    assert back.to_here() == fetching.wait() == "arrived"
    nested, own = rpc.rpc_sync(1, make_nested)
    assert (nested.owner_name(), nested.to_here().owner_name(), own.owner_name()) == (
        "worker2",
        "worker3",
        "worker1",
    )
    assert (nested.to_here().to_here(), own.to_here()) == ("deep", "own")
    assert rpc.rpc_sync(2, sum_of, ([rpc.RRef(1) for _ in range(20)],)) == 20


def sum_of(rrefs):
    return sum(map(fetch, rrefs))


@in_world()
def test_references_travel_anywhere_before_their_value_exists():
    travel()


@in_world(messages_to_fail=NOTES, num_fail_sends=2)
def test_lost_reference_count_messages_are_retried():
    travel()
    assert rpc.rpc_sync(2, debug_value, ("agent.num_failed_sends",)) >= 2


@in_world(messages_to_delay={"PYTHON_REMOTE_CALL": 0.2, "RREF_FORK_REQUEST": 0.03})
def test_references_survive_messages_that_overtake_each_other():
    travel()
    rpc.remote(1, Value)  # its deletion arrives before its creation


@in_world()
def test_the_owner_keeps_a_value_until_its_last_holder_goes():
    rref = rpc.remote(1, Value, (4,))
    rpc.rpc_sync(2, keep, ("rref", rref))
    rpc.rpc_sync(2, hand_over, (3,))
    del rref
    for rank in (0, 2):
        rpc.rpc_sync(rank, wait_for_value, ("num_user_rrefs", 0))
    assert rpc.rpc_sync(3, fetch_kept).number == 4 and rpc.rpc_sync(1, num_living) == 1
    rpc.rpc_sync(3, drop, ("rref",))
    wait_until(lambda: rpc.rpc_sync(1, num_living) == 0, "the value to be freed")


def hand_over(to):
    rpc.rpc_sync(to, keep, ("rref", kept.pop("rref")))


def fetch_kept():
    return kept["rref"].to_here()


@in_world()
def test_a_local_reference_is_registered_only_while_shared():
    rref = rpc.RRef(Value(3))
    for _ in range(2):
        wait_for_value("num_owner_rrefs", 0)
        rpc.rpc_sync(1, keep, ("rref", rref))
        assert debug_value("num_owner_rrefs") == 1 and rpc.rpc_sync(1, fetch_kept).number == 3
        rpc.rpc_sync(1, drop, ("rref",))
    assert rref.local_value().number == 3


def wait_for_kept_future():
    return kept.setdefault("future", rpc.Future()).wait()


def complete_kept_future():
    kept.setdefault("future", rpc.Future()).set_result(1)


@in_world(num_worker_threads=1)
def test_twenty_pending_references_with_a_pool_of_one():
    source = rpc.remote(2, wait_for_kept_future)
    rrefs = [rpc.remote(1, fetch, (source,)) for _ in range(20)]
    uses = [rpc.rpc_async(1, rpc.RRef.local_value, (rref,)) for rref in rrefs]
    wait_until(lambda: rpc.rpc_sync(1, debug_value, ("agent.num_blocked_handlers",)) == 40)
    rpc.rpc_sync(2, complete_kept_future)
    assert rpc.wait_all(uses) == [rref.to_here() for rref in rrefs] == [1] * 20


class Unloadable:
    def __reduce__(self):
        return fail, ()


def make_late():
    return wait_at_gate("late", rpc.RRef(Value()))


@in_world()
def test_references_in_messages_that_go_wrong_are_released():
    rref = rpc.remote(1, Value)
    with pytest.raises(ValueError, match="it went wrong"):
        rpc.rpc_sync(2, echo, ([Unloadable(), rref],))
    with pytest.raises(RuntimeError, match="Can not pickle"):
        rpc.rpc_sync(2, echo, ([rref, rpc.Future()],))
    with pytest.raises(rpc.RpcTimeout):
        rpc.rpc_sync(2, make_late, timeout=0.02)
    rpc.rpc_async(3, rpc.RRef, (0,))  # a result that nobody reads


def count_run():
    kept["runs"] = kept.get("runs", 0) + 1


@in_world(messages_to_fail=["PYTHON_CALL", "PYTHON_REMOTE_CALL", "PYTHON_RREF_FETCH_CALL"], num_fail_sends=1)
def test_failed_user_calls_are_not_retried():
    failure = "Send attempt failed intentionally"
    assert failure in error_of(rpc.rpc_sync, 1, keep, ("sent", rpc.RRef(1)))
    never = rpc.remote(1, count_run)
    assert failure in error_of(never.to_here) and not never.confirmed_by_owner()
    assert "has no value" in error_of(rpc.rpc_sync, 1, fetch, (never,))
    rref = rpc.remote(1, count_run)
    assert failure in error_of(rref.to_here)
    assert rref.to_here() is None
    assert [rpc.rpc_sync(1, get_kept, (name,)) for name in ("runs", "sent")] == [1, None]


@in_world(messages_to_delay={"PYTHON_CALL": 0.3, "PYTHON_REMOTE_CALL": 0.3})
def test_delayed_calls_time_out_and_still_run_once():
    with pytest.raises(rpc.RpcTimeout):
        rpc.rpc_sync(1, count_run, timeout=0.01)
    with pytest.raises(rpc.RpcTimeout):
        rpc.remote(1, my_name, timeout=0.01).to_here()
    wait_until(lambda: rpc.rpc_sync(1, get_kept, ("runs",)) == 1)


@in_world()
def test_a_missing_method_is_an_error_at_the_remote_call():
    for rref in (rpc.remote(1, list), rpc.remote(0, list), rpc.RRef([])):
        with pytest.raises(AttributeError, match="'list' object has no attribute 'no_such_method'"):
            rref.remote().no_such_method()
        assert rref.remote().copy().to_here() == []
