import pickle
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from elaunch import rpc
from tests.rpc.world import echo, in_world, open_gate, wait_at_gate


def round_trip(value):
    data, buffers = rpc.Pickler().serialize(value)
    return rpc.Pickler().deserialize(data, [np.array(pickle.PickleBuffer(b).raw()) for b in buffers])


def assert_alike(received, sent):
    assert (type(received), received.dtype, received.shape) == (type(sent), sent.dtype, sent.shape)
    assert (
        received.tolist() == sent.tolist() if sent.dtype.hasobject else received.tobytes() == sent.tobytes()
    )
    assert received.flags.writeable and received.flags.aligned
    assert received.flags.c_contiguous == sent.flags.c_contiguous
    assert received.flags.f_contiguous == sent.flags.f_contiguous


@given(st.data(), npst.arrays(npst.scalar_dtypes(), npst.array_shapes(min_dims=0, max_dims=4, min_side=0)))
def test_any_view_of_any_array_keeps_its_values_and_contiguity(data, array):
    view = array[data.draw(npst.basic_indices(array.shape))]
    if isinstance(view, np.ndarray):
        array = view.transpose(data.draw(st.permutations(range(view.ndim))))
    assert_alike(round_trip(array), array)


def samples(side):
    square = np.arange(side * side, dtype=np.float64).reshape(side, side)
    frozen = square.copy()
    frozen.flags.writeable = False
    misaligned = np.frombuffer(bytes(8 * side * side + 1), np.float64, offset=1)
    records = np.zeros(side * side, [("a", "u1"), ("b", ">f8")])
    objects = np.array([{"a": 1}, None, "x", 2], object)
    views = [
        square.T,
        square[::2],
        square[:, 1:],
        square[:, 0],
        square[::-1],
        np.broadcast_to(square[0], (9, side)),
    ]
    return [square, frozen, misaligned, records, square.astype("M8[s]"), objects, objects[::2], *views]


def check_samples(arrays, side):
    for received, sent in zip(arrays, samples(side), strict=True):
        assert_alike(received, sent)
    return samples(side)


def check_arrays():
    for side in (4, 500):  # inside the pickle, and beside it
        check_samples(rpc.rpc_sync(1, check_samples, (samples(side), side)), side)
        shared = np.ones(side * side)
        nest = rpc.rpc_sync(1, echo, ({"list": [shared], "tuple": (shared, np.empty((0, 3)))},))
        assert nest["list"][0] is nest["tuple"][0] and nest["tuple"][1].shape == (0, 3)
    masked = rpc.rpc_sync(1, echo, (np.ma.masked_less([1, 2], 2),))
    assert masked.tolist() == [None, 2]
    many = [np.full(5000, number) for number in range(300)]
    return [array[-1] for array in rpc.rpc_sync(1, echo, (many,))] == list(range(300))


@pytest.mark.parametrize("tcp_only", [False, True])
def test_arrays_travel_in_any_container(world, tcp_only):
    assert world.init(tcp_only=tcp_only).run(0, check_arrays)


def sum_later(array):
    return wait_at_gate("later", array).sum()


def change_arguments_after_sending():
    futures, sizes = [], [10, 10, 1 << 20, 5 << 20]  # the last is sent without a copy of its own
    for size in sizes:
        array = np.ones(size)
        futures.append(rpc.rpc_async(1, sum_later, (array,)))
        array[::-1][: 1 << 19] = array[:] = 0  # first what was sent last
    rpc.rpc_sync(1, open_gate, ("later",))
    return rpc.wait_all(futures) == sizes


@pytest.mark.parametrize("tcp_only", [False, True])
def test_changing_an_argument_after_the_call_returns_changes_nothing(world, tcp_only):
    assert world.init(tcp_only=tcp_only).run(0, change_arguments_after_sending)


@in_world(tcp_only=True, encrypt=False)
def test_large_arrays_of_several_threads_and_of_a_late_reply_do_not_mix():
    def exchange(number):
        array = np.arange(2_200_000) + number  # sent without a copy of its own
        return np.array_equal(rpc.rpc_sync(1, echo, (array,)), array)

    with pytest.raises(rpc.RpcTimeout):
        rpc.rpc_sync(1, make_array_later, timeout=0.02)
    rpc.rpc_sync(1, open_gate, ("later",))
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(exchange, range(3)))


def make_array_later():
    return wait_at_gate("later", np.ones(2_200_000))


def marks(array):
    return len(array), np.flatnonzero(array).tolist()


@pytest.mark.slow
@in_world()
def test_an_array_over_2_gib():
    array = np.zeros((2 << 30) + 4099, np.uint8)  # untouched pages take no memory on this side
    places = [0, (1 << 31) - 1, 1 << 31, len(array) - 1]
    array[places] = 1
    assert rpc.rpc_sync(1, marks, (array,), timeout=0) == (len(array), places)


def limit_memory(extra_bytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    soft = limits[1] if extra_bytes is None else psutil.Process().memory_info().vms + extra_bytes
    resource.setrlimit(resource.RLIMIT_AS, (soft, limits[1]))


@in_world()
def test_an_array_that_does_not_fit_fails_only_its_call():
    rpc.rpc_sync(1, limit_memory, (300 << 20,))
    with pytest.raises(MemoryError, match="no memory to receive"):
        rpc.rpc_sync(1, len, (np.zeros(400 << 20, np.uint8),))
    rpc.rpc_sync(1, limit_memory, (None,))
