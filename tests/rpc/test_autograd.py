"""Distributed autograd. Every gradient is compared with what one process computes."""

import random
import threading
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from elaunch import rpc
from elaunch.rpc import autograd
from tests.rpc.world import (
    debug_value,
    echo,
    error_of,
    in_world,
    kept,
    open_gate,
    wait_at_gate,
    wait_for_arrival,
    wait_for_value,
)

pytestmark = pytest.mark.slow  # four workers import torch

WAYS = {
    "sync": rpc.rpc_sync,
    "async": lambda *call: rpc.rpc_async(*call).wait(),
    "remote": lambda *call: rpc.remote(*call).to_here(),
}


def leaf(*shape):
    return torch.rand(shape or (3,), dtype=torch.float64, requires_grad=True)


def gradient_of(rref, context_id):
    return autograd.get_gradients(context_id).get(rref.local_value())


def locally(_, function, args):
    return function(*args)


def nested(way, hops, x, y):
    call = WAYS.get(way, locally)
    return x * y if not hops else call(hops[0], nested, (way, hops[1:], x * y, x + y)).sin() * x


@in_world()
def test_gradients_cross_every_kind_of_call_and_nested_calls():
    x, y = leaf(), leaf()
    hops = [1, 2, 2, 0, 3]
    expected = torch.autograd.grad(nested("local", hops, x, y).sum(), [x, y])
    for way in WAYS:
        with autograd.context() as context_id:
            autograd.backward(context_id, [nested(way, hops, x, y).sum()])
            gradients = autograd.get_gradients(context_id)
        assert len(gradients) == 2 and x.grad is None
        assert_close((gradients[x], gradients[y]), expected)


node_runs = Counter()


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(node, name, x, y):
        node.label = name
        node.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(node, gradient):
        node_runs[node.label] += 1
        x, y = node.saved_tensors
        return None, gradient * y, gradient * x


def two_results(name, x, y):
    return Counted.apply(name, x, y).tanh(), x - y / 2


def random_graph(seed, call, values):
    chance = random.Random(seed)
    for step in range(25):
        worker, x, y = chance.randrange(-1, 4), *chance.choices(values[-6:], k=2)
        values = [*values, *(locally if worker < 0 else call)(worker, two_results, ((seed, step), x, y))]
    return sum(chance.sample(values[-8:], 2)).sum()


def most_runs_of_a_node():
    return max(node_runs.values(), default=0)


@in_world()
def test_random_graphs_with_shared_and_unused_results_run_each_node_once():
    for seed in range(12):
        leaves = [leaf() for _ in range(4)]
        expected = torch.autograd.grad(random_graph(seed, locally, leaves), leaves, allow_unused=True)
        node_runs.clear()
        with autograd.context() as context_id:
            autograd.backward(context_id, [random_graph(seed, list(WAYS.values())[seed % 3], leaves)])
            assert_close([autograd.get_gradients(context_id).get(each) for each in leaves], list(expected))
        assert max(rpc.rpc_sync(rank, most_runs_of_a_node) for rank in range(4)) == 1


@in_world(max_blocked_handlers=4, num_worker_threads=1)
def test_a_long_chain_of_calls_needs_few_threads():
    x = value = leaf()
    with autograd.context() as context_id:
        for step in range(300):
            value = rpc.rpc_sync(1 + step % 2, torch.add, (value, value)) / 2
        autograd.backward(context_id, [value.sum()])
        assert_close(autograd.get_gradients(context_id)[x], torch.ones_like(x))


Pair = namedtuple("Pair", "first second")


class Box:
    def __init__(self, content):
        self.content = content


def unpack(box, *, extra):
    pair = box.content["pair"]
    assert pair.first is box.content["again"][0] and not pair.second.requires_grad
    return {"out": [Box(pair.first * pair.second * extra)], "weight": box.content["module"].weight}


@in_world()
def test_tensors_in_containers_parameters_views_and_sparse_tensors():
    x, constant, parameter = leaf(300, 300), torch.rand(300), torch.nn.Parameter(leaf(300))
    module = torch.nn.Linear(2, 2)
    with autograd.context() as context_id:
        view = x[::2].t()[:, 0]
        box = Box({"pair": Pair(view, constant), "again": [view], "module": module})
        result = rpc.rpc_sync(1, unpack, (box,), {"extra": parameter})
        autograd.backward(context_id, [result["out"][0].content.sum(), result["weight"].sum()])
        gradients = autograd.get_gradients(context_id)
    assert gradients.keys() == {x, parameter}  # a module travels as a copy
    expected = torch.autograd.grad((x[0] * constant * parameter).sum(), [x, parameter])
    assert_close((gradients[x], gradients[parameter]), expected)

    sparse = torch.eye(3).to_sparse().requires_grad_()
    with autograd.context() as context_id:
        autograd.backward(context_id, [torch.sparse.sum(rpc.rpc_sync(1, torch.mul, (sparse, 2)))])
        assert_close(autograd.get_gradients(context_id)[sparse].to_dense(), 2 * torch.eye(3))


@rpc.functions.async_execution
def square_then_double(x):
    return rpc.rpc_async(2, torch.square, (x,)).then(
        lambda done: rpc.rpc_sync(3, torch.mul, (done.wait(), 2))
    )


@in_world()
def test_callbacks_and_deferred_replies_stay_in_the_context():
    x = leaf()
    with autograd.context() as context_id:
        with torch.no_grad():
            future = rpc.rpc_async(1, square_then_double, (x,))
        with torch.inference_mode():
            result = future.wait()
        autograd.backward(context_id, [result.sum()])
        assert_close(autograd.get_gradients(context_id)[x], 4 * x)


def own_gradient(rref):
    return rref.local_value().grad


def weighted(weight, x):
    return (weight.local_value() * x).sum()


@in_world()
def test_contexts_on_different_threads_stay_apart():
    weight, together = rpc.remote(1, leaf), threading.Barrier(6, timeout=60)

    def train(number):
        for _ in range(10):
            with autograd.context() as context_id:
                x = torch.full((3,), float(number), dtype=torch.float64)
                loss = rpc.rpc_sync(1, weighted, (weight, x))
                together.wait()
                autograd.backward(context_id, [loss])
                assert_close(rpc.rpc_sync(1, gradient_of, (weight, context_id)), x)

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(train, range(6)))
    assert rpc.rpc_sync(1, own_gradient, (weight,)) is None


@in_world()
def test_backward_again_adds_up_or_fails_as_one_process_would():
    x = leaf()
    x.register_hook(lambda gradient: gradient.clamp(max=1))
    with autograd.context() as context_id:
        loss = (rpc.rpc_sync(1, torch.exp, (x,)) + rpc.rpc_sync(2, torch.exp, (x,))).sum()
        autograd.backward(context_id, [loss], retain_graph=True)
        autograd.backward(context_id, [loss])
        assert_close(autograd.get_gradients(context_id)[x], torch.full_like(x, 2))
        with pytest.raises(RuntimeError, match=r"Error on Node [12]: Trying to backward through the graph"):
            autograd.backward(context_id, [loss])
        autograd.backward(context_id, [rpc.rpc_sync(1, torch.neg, (x,)).sum()])
        assert_close(autograd.get_gradients(context_id)[x], torch.ones_like(x))


@in_world()
def test_gradients_can_be_changed_in_place():
    x, y, z, buffer = leaf(), leaf(), leaf(), torch.ones(3, dtype=torch.float64)
    held = z * 1
    z.register_hook(lambda _: buffer)
    with autograd.context() as context_id:
        autograd.backward(context_id, [((x + y) * 2).sum(), held.sum()])
        gradients = autograd.get_gradients(context_id)
    gradients[x].zero_()
    gradients[z].zero_()
    assert gradients[y].tolist() == [2, 2, 2] and buffer.tolist() == [1, 1, 1]


@in_world()
def test_backward_from_an_rref():
    x = leaf()
    with autograd.context() as context_id:
        loss = rpc.remote(1, torch.dot, (x, x))
        loss.backward(context_id, retain_graph=True)
        rpc.RRef(loss.to_here() * 2).backward(context_id)
        assert_close(autograd.get_gradients(context_id)[x], 6 * x)
        assert "require 'dist_autograd_ctx_id'" in error_of(loss.backward)
        assert "should contain a tensor" in error_of(rpc.remote(1, str).backward, context_id)
    rpc.RRef(x.sum()).backward()
    assert x.grad.tolist() == [1, 1, 1]


class WithCode(rpc.Pickler):
    def serialize(self, value):
        return cloudpickle.dumps(value), []


@in_world()
def test_mistakes_are_named():
    x = leaf()
    outside = rpc.rpc_sync(1, torch.exp, (x,))
    assert outside.requires_grad and outside.is_leaf
    with autograd.context() as earlier:
        stale = rpc.rpc_sync(1, torch.exp, (x,))
        assert "Call elaunch.rpc.autograd.backward" in error_of(stale.sum().backward)
        assert "Contexts do not nest" in error_of(autograd.context().__enter__)
        with rpc.use_pickler(WithCode()):
            assert "cannot carry gradients" in error_of(rpc.rpc_sync, 1, echo, (x,))
    assert f"Could not find autograd context with id: {earlier}" in error_of(autograd.get_gradients, earlier)
    with autograd.context() as context_id:
        for roots, words in [
            ([stale.sum()], "another autograd context"),
            (x.sum(), "roots is a list"),
            ([], "No tensors provided"),
            ([x * 2], "not a scalar"),
            ([torch.ones(())], "requires_grad not set"),
            ([checkpoint(torch.sum, x, use_reentrant=True)], "use_reentrant=False"),
        ]:
            assert words in error_of(autograd.backward, context_id, roots)
        autograd.backward(context_id, [checkpoint(torch.exp, x, use_reentrant=False).sum()])
        assert_close(autograd.get_gradients(context_id)[x], x.exp())


def with_hook(hook, x):
    y = x * 2
    y.register_hook(hook)
    return y


def break_down(_):
    raise ValueError("a bad gradient")


def stall(_):
    wait_at_gate("backward")


def through_three(hook, timeout=60):
    """A backward pass whose middle part, on worker2, runs the hook."""
    rpc.set_rpc_timeout(60)
    with autograd.context() as context_id:
        value = rpc.rpc_sync(2, with_hook, (hook, rpc.rpc_sync(1, torch.exp, (leaf(),))))
        loss = rpc.rpc_sync(3, torch.sum, (value,))
        rpc.set_rpc_timeout(timeout)
        return error_of(autograd.backward, context_id, [loss])


def assert_all_released(world, ranks):
    world.run_on(ranks, wait_for_value, "num_autograd_contexts", 0)
    world.run_on(ranks, wait_for_value, "agent.num_blocked_handlers", 0)


def test_an_error_or_a_time_out_in_backward_ends_it_everywhere(world):
    world.init()
    error = world.run(0, through_three, break_down)
    assert error.startswith("RuntimeError") and "Error on Node 2: a bad gradient" in error
    assert world.run(0, through_three, stall, timeout=0.5).startswith("RpcTimeout")
    assert_all_released(world, world.ranks)


@pytest.mark.parametrize("victim", [2, 0])
def test_a_death_during_backward_ends_it_everywhere(world, victim):
    world.init().start(0, through_three, stall)
    world.run(2, wait_for_arrival, "backward")
    world.kill(victim)
    if victim:
        assert world.result(0).startswith("WorkerLost: Worker worker2")
    assert_all_released(world, set(world.ranks) - {victim})


def open_context_through(hops):
    kept["context"] = autograd.context()
    kept["context"].__enter__()
    nested("sync", hops, leaf(), leaf())


def close_context():
    kept.pop("context").__exit__(None, None, None)


def test_a_context_is_released_beyond_a_worker_that_died(world):
    world.init().run(0, open_context_through, [1, 3])
    assert world.run_all(debug_value, "num_autograd_contexts") == [1, 1, 0, 1]
    world.kill(1)
    world.run(0, close_context)
    assert_all_released(world, [0, 2, 3])


def call_later():
    wait_at_gate("late")
    return rpc.rpc_sync(2, torch.exp, (leaf(),))


def outlive_the_context():
    with autograd.context():
        calls = [rpc.rpc_async(1, call_later), rpc.rpc_async(3, torch.exp, (leaf(),))]
    rpc.rpc_sync(1, open_gate, ("late",))
    rpc.wait_all(calls)


@pytest.mark.parametrize("delays", [{"PYTHON_CALL": 0.1}, {"CLEANUP_AUTOGRAD_CONTEXT_REQ": 0.1}])
def test_calls_that_outlive_their_context_leave_nothing_behind(world, delays):
    world.init(messages_to_delay=delays).run(0, outlive_the_context)
    assert_all_released(world, world.ranks)
