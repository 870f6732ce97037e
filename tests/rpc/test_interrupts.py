"""Ctrl-C, and signal handlers that raise or make calls, can strike the main thread anywhere."""

import contextlib
import itertools
import random
import signal
import threading
import time

import numpy as np
import pytest

from elaunch import rpc
from tests.rpc.world import echo, error_of, get_kept, in_world, kept, my_name, open_gate, wait_at_gate


@contextlib.contextmanager
def signal_after(delay_s, handler=signal.default_int_handler):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay_s)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def note_run(number, size):
    kept.setdefault("runs", []).append(number)
    return np.full(size, number) if size else number


def interrupt_often(rounds):
    draw, numbers = random.Random(1), itertools.count()
    for _ in range(rounds):
        size, width = draw.choice([0, 0, 300_000]), draw.choice([0, 0, 5])
        futures = {}
        with contextlib.suppress(KeyboardInterrupt), signal_after(draw.uniform(0.0002, 0.002)):
            give_up_at = time.monotonic() + 0.1  # Python drops an exception that strikes a finalizer
            while time.monotonic() < give_up_at:
                for number in itertools.islice(numbers, width):
                    futures[number] = rpc.rpc_async(1, note_run, (number, size))
                rpc.rpc_sync(1, echo, (np.ones(size) if size else 0,))
        assert rpc.rpc_sync(1, my_name, timeout=20) == "worker1"
        for number, future in futures.items():
            try:
                assert np.all(future.wait(20) == number)
            except RuntimeError as error:
                assert "interrupted" in str(error)


@pytest.mark.parametrize("tcp_only", [False, True])
def test_ctrl_c_at_any_moment_leaves_no_call_hanging_wrong_or_run_twice(world, tcp_only):
    world.init(tcp_only=tcp_only, encrypt=False, rpc_timeout=0).run(0, interrupt_often, 200)
    world.run_all(rpc.shutdown, timeout=20)
    runs = world.run(1, get_kept, "runs")
    assert len(runs) == len(set(runs))


@in_world(rpc_timeout=0)
def test_a_signal_during_a_long_wait_harms_no_call_and_may_make_one():
    def when_asleep(handler):
        def handle(*args):
            if rpc.runtime.current.agent.calls.reader._sleepers:
                handler(*args)
            else:
                signal.setitimer(signal.ITIMER_REAL, 0.01)

        return signal_after(0.01, handle)

    future = rpc.rpc_async(1, wait_at_gate, ("slow", "value"))
    with pytest.raises(KeyboardInterrupt), when_asleep(signal.default_int_handler):
        future.wait()
    with when_asleep(lambda *_: rpc.rpc_sync(1, open_gate, ("slow",))):
        assert future.wait() == "value"


@in_world(rpc_timeout=0)
def test_a_signal_handler_that_would_wait_for_its_own_thread_gets_an_error():
    errors = []

    def handle(*_):
        if rpc.runtime.current.agent.calls.reader._turn.get(None) != threading.get_ident():
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            return
        errors.extend([error_of(rpc.shutdown, graceful=False), error_of(rpc.wait_all_workers)])
        errors.append(error_of(rpc.rpc_sync, 2, wait_at_gate, ("never",)))

    with signal_after(0.001, handle):
        while not errors:
            assert rpc.rpc_sync(1, my_name) == "worker1"
    assert ["A signal handler cannot wait for RPC" in error for error in errors] == [True] * 3
