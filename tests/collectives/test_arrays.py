"""Array collectives against numpy."""

import functools
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from elaunch.collectives import DeadlineExceeded, Mismatch, algorithms
from elaunch.errors import ConfigError
from elaunch.transport.wire import WINDOW_BYTES
from tests.collectives.groups import on_each, open_groups

OPS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}
DTYPES = [*"?bBhHiIlLefdgFDG", ">i4", ">f8"]
# Tiny limits take small arrays down the paths of large ones.
LIMITS = {
    "gathered": {},
    "tree": {"GATHERED_BYTES": -1},
    "ring": {"GATHERED_BYTES": -1, "TREE_BYTES": -1, "PIECE_BYTES": 64, "PIECES_AHEAD": 2},
}


@pytest.fixture(scope="module")
def world():
    with ExitStack() as stack:
        yield functools.cache(lambda size: stack.enter_context(open_groups(size)))


@pytest.fixture(params=LIMITS)
def path(request, monkeypatch):
    for name, value in LIMITS[request.param].items():
        monkeypatch.setattr(algorithms, name, value)


one_path_for_all_examples = settings(suppress_health_check=list(HealthCheck))


@st.composite
def inputs(draw, min_dims=0):
    """One array for each rank."""
    size, dtype = draw(st.sampled_from([3, 2, 1, 4, 7])), np.dtype(draw(st.sampled_from(DTYPES)))
    shape = (size, *draw(array_shapes(min_dims=min_dims, max_dims=3, min_side=0, max_side=7)))
    random = np.random.default_rng(draw(st.integers(0, 100)))
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = random.integers(info.min, info.max, shape, dtype.name, endpoint=True)
    elif dtype.kind == "b":
        values = random.random(shape) < 0.7
    else:
        values = random.uniform(0.5, 2, shape) + (
            1j * random.uniform(0, 1, shape) if dtype.kind == "c" else 0
        )
    order = draw(st.sampled_from("CF"))
    return [np.array(values[rank], dtype, order=order) for rank in range(size)]


def assert_reduced(result, arrays, op, share=lambda whole: whole):
    dtype, stack = arrays[0].dtype, np.stack(arrays)
    assert result.dtype == dtype
    if dtype.kind in "fc":
        expected = OPS[op].reduce(stack.astype(np.promote_types(dtype, "d"))) / (
            len(arrays) if op == "mean" else 1
        )
        np.testing.assert_allclose(result, share(expected), rtol=16 * float(np.finfo(dtype).eps))
    elif op == "mean":
        expected = np.array(stack.astype(object).sum(0) // len(arrays), dtype)
        np.testing.assert_array_equal(result, share(expected), strict=True)
    else:
        np.testing.assert_array_equal(result, share(OPS[op].reduce(stack, dtype=dtype.name)))
    assert result.shape == share(arrays[0]).shape


@one_path_for_all_examples
@given(inputs(), st.sampled_from(list(OPS)))
def test_all_reduce(world, path, arrays, op):
    copies = [array.copy("K") for array in arrays]
    results = on_each(world(len(arrays)), lambda group: group.all_reduce(copies[group.rank], op))
    assert_reduced(results[0], arrays, op)
    for result, copy in zip(results, copies, strict=True):
        assert result is copy
        np.testing.assert_array_equal(result, results[0], strict=True)


@one_path_for_all_examples
@given(inputs(min_dims=1), st.sampled_from(list(OPS)))
def test_reduce_scatter(world, path, arrays, op):
    for array in arrays:
        array.flags.writeable = False
    results = on_each(world(len(arrays)), lambda group: group.reduce_scatter(arrays[group.rank], op))
    for rank, result in enumerate(results):
        assert_reduced(result, arrays, op, lambda whole, rank=rank: np.array_split(whole, len(arrays))[rank])


@one_path_for_all_examples
@given(inputs(), st.integers(0, 6))
def test_all_gather_and_broadcast(world, path, arrays, root):
    root %= len(arrays)

    def work(group):
        return group.all_gather(arrays[group.rank]), group.broadcast(arrays[group.rank].copy("K"), root)

    for gathered, broadcast in on_each(world(len(arrays)), work):
        np.testing.assert_array_equal(gathered, np.array(arrays, arrays[0].dtype), strict=True)
        np.testing.assert_array_equal(broadcast, arrays[root], strict=True)


@pytest.mark.parametrize("op", OPS)
def test_the_same_bits_everywhere_with_special_values(world, path, op):
    choices = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 3e38, 1e-45, 0.1], np.float32)
    arrays = np.random.default_rng(0).choice(choices, (4, 200))

    def work(group):
        with np.errstate(all="raise"):
            return group.all_reduce(arrays[group.rank], op).tobytes()

    assert len(set(on_each(world(4), work))) == 1


def test_the_result_may_overlap_the_input(world, path):
    def work(group):
        rows = np.full((3, 50), group.rank)
        group.all_gather(rows[0], out=rows)
        return rows[:, 0].tolist(), group.reduce_scatter(rows, out=rows[:1])[0, -1]

    assert on_each(world(3), work) == [([0, 1, 2], 3 * rank) for rank in range(3)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64])
def test_tensors_come_back_as_tensors(world, dtype):
    def work(group):
        base = (torch.arange(6).reshape(2, 3) + group.rank).to(dtype).requires_grad_(dtype.is_floating_point)
        return (
            group.all_gather(base.T),
            group.reduce_scatter(base, "max"),
            group.broadcast(base.clone(), 1),
            group.all_reduce(base.T).T,
        )

    first = torch.arange(6).reshape(2, 3).to(dtype)
    for rank, results in enumerate(on_each(world(2), work)):
        expected = torch.stack([first.T, first.T + 1]), first[rank : rank + 1] + 1, first + 1, 2 * first + 1
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


class RemoteTensor(torch.Tensor):
    """Stands in for a tensor on a GPU: it names another device, and only torch's operators reach its data."""

    def __new__(cls, data):
        tensor = torch.Tensor._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device="meta")
        tensor.hidden = data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        result = operator(*(getattr(arg, "hidden", arg) for arg in args), **kwargs or {})
        return cls(result) if isinstance(args[0], cls) else result


def test_tensors_on_another_device_are_staged_through_the_host(world):
    def work(group):
        tensor, out = RemoteTensor(torch.full((3,), group.rank + 1.0)), RemoteTensor(torch.zeros(3))
        provided = group.provide("staged", tensor)
        group.receive(1 - group.rank, "staged", out).result()
        provided.result()
        return [
            result.hidden.tolist() for result in (out, group.all_gather(tensor), group.all_reduce(tensor))
        ]

    assert on_each(world(2), work) == [[[2.0 - rank] * 3, [[1] * 3, [2] * 3], [3] * 3] for rank in range(2)]


def test_half_precision_does_not_overflow_on_the_way_to_a_mean(world):
    assert (
        on_each(world(3), lambda group: group.all_reduce(np.array(60000, np.float16), "Mean")) == [60000] * 3
    )


def test_contiguous_arrays_and_tensors_are_not_copied(world):
    arrays = [np.ones(2**22, np.float32), torch.ones(2**22)]
    groups = world(2)
    on_each(groups, lambda group: group.barrier())
    tracemalloc.start()
    try:
        on_each(groups, lambda group: group.all_reduce(arrays[group.rank]))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert all(array.min() == array.max() == 2 for array in arrays)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda group: group.all_reduce(np.ones((3, 2))), r"float64\[3, 2\]"),
        (lambda group: group.all_reduce(np.ones(10**6)), r"float64\[1000000\]"),
        (lambda group: group.all_reduce(np.ones((2, 3), np.int64)), "int64"),
        (lambda group: group.all_reduce(np.ones((2, 3)), "max"), "max"),
        (lambda group: group.broadcast(np.ones((2, 3))), "broadcast"),
        (lambda group: group.barrier(), "barrier"),
    ],
)
def test_ranks_that_disagree_all_get_an_error_and_can_go_on(world, call, words):
    def work(group):
        array = np.ones((2, 3))
        with pytest.raises(Mismatch, match=f"ranks disagree: .*rank 5 called .*{words}|{words}.*rank 5"):
            call(group) if group.rank == 5 else group.all_reduce(array)
        return group.all_reduce(array).tolist()

    assert on_each(world(7), work) == [[[7] * 3] * 2] * 7


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda group: group.all_reduce([1.0]), TypeError, "not list"),
        (lambda group: group.all_reduce(np.array(["a"])), TypeError, "array of numbers"),
        (lambda group: group.all_reduce(np.array([None])), TypeError, "array of numbers"),
        (lambda group: group.all_reduce(torch.eye(2).to_sparse()), TypeError, "dense"),
        (lambda group: group.all_reduce(np.float32(1)), ConfigError, "read-only"),
        (lambda group: group.all_reduce(np.frombuffer(bytes(8))), ConfigError, "read-only"),
        (lambda group: group.all_reduce(torch.ones(1).expand(3)), ConfigError, "expanded"),
        (lambda group: group.all_reduce(np.ones(1), "median"), ConfigError, "one of: sum, mean"),
        (lambda group: group.broadcast(np.ones(1), 3), ConfigError, "root 3 is outside"),
        (lambda group: group.all_gather(np.ones(1), np.ones(3)), ConfigError, r"float64\[3, 1\]"),
        (lambda group: group.reduce_scatter(np.array(1)), ConfigError, "scalar"),
    ],
)
def test_a_wrong_call_on_one_rank_fails_all_and_they_can_go_on(world, call, error, words):
    def work(group):
        with pytest.raises(error if group.rank == 1 else Mismatch, match=words):
            call(group) if group.rank == 1 else group.all_reduce(np.ones(1))
        return group.all_reduce(np.array(1))

    assert on_each(world(3), work) == [3] * 3


def test_a_wrong_first_call_waits_for_nobody():
    with open_groups(2) as (first, second):
        with pytest.raises(TypeError):
            first.all_reduce("text")
        with pytest.raises(Mismatch, match="rank 0 called all_reduce wrongly"):
            second.barrier()
        assert on_each([first, second], lambda group: group.all_reduce(np.array(1))) == [2, 2]


def test_wrong_calls_that_a_peer_never_hears_of_end_the_group():
    with open_groups(2) as (first, second):
        on_each([first, second], lambda group: group.barrier())
        for _ in range(WINDOW_BYTES // 2000):  # more than the link holds
            with pytest.raises(ConfigError):
                first.all_reduce(np.ones(1), "x" * 2000)
        with pytest.raises(DeadlineExceeded, match="rank 0 waited 1 s for rank 1"):
            first.barrier()
