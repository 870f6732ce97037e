"""Real worker processes that run what a test sends them, on their main thread."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
import threading
import traceback
from collections import defaultdict
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from elaunch import rpc
from tests.support.waiting import free_port, wait_until

ROOT = Path(__file__).parents[2]
TOKEN = "a secret for tests"
PATIENCE_S = 120


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ELAUNCH_")}
    quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    local = {"GLOO_SOCKET_IFNAME": "lo", "ELAUNCH_LOCAL_ADDR": "127.0.0.1"}
    return inherited | quiet | local | {"ELAUNCH_TOKEN": TOKEN} | variables


class World:
    def __init__(self, size=4):
        self.ranks = range(size)
        self.processes, self._pipes = [None] * size, [None] * size
        for rank in self.ranks:
            self._spawn(rank)

    def _spawn(self, rank):
        self._pipes[rank], theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", f"import {__name__} as world; world.serve({theirs.fileno()})"]
            self.processes[rank] = subprocess.Popen(command, env=environment(), pass_fds=[theirs.fileno()])

    def start(self, rank, function, *args, **kwargs):
        self._pipes[rank].send((function, args, kwargs))

    def is_done(self, rank, timeout_s=0):
        return self._pipes[rank].poll(timeout_s)

    def result(self, rank):
        assert self.is_done(rank, PATIENCE_S), f"rank {rank} did not answer"
        succeeded, value = self._pipes[rank].recv()
        assert succeeded, f"rank {rank} failed:\n{value}"
        return value

    def run(self, rank, function, *args, **kwargs):
        self.start(rank, function, *args, **kwargs)
        return self.result(rank)

    def run_on(self, ranks, function, *args, **kwargs):
        for rank in ranks:
            self.start(rank, function, *args, **kwargs)
        return [self.result(rank) for rank in ranks]

    def run_all(self, function, *args, **kwargs):
        return self.run_on(self.ranks, function, *args, **kwargs)

    def init(self, **options):
        options["init_method"] = f"tcp://127.0.0.1:{free_port()}"
        for rank in self.ranks:
            self.start(rank, init, rank, len(self.ranks), options)
        for rank in self.ranks:
            self.result(rank)
        return self

    def kill(self, rank):
        self.processes[rank].kill()
        self.processes[rank].wait()
        self._pipes[rank].close()

    def reset(self, ranks_in_doubt=()):
        """Leaves every process alive, outside RPC and ready for the next test."""
        for rank in self.ranks:
            if rank in ranks_in_doubt or self.processes[rank].poll() is not None:
                self.kill(rank)
                self._spawn(rank)
            else:
                self.run(rank, leave)

    def close(self):
        for rank in self.ranks:
            self.kill(rank)


def in_world(**options):
    """Makes a test of a function that runs on worker0 of four. Afterwards no call or RRef may be left."""

    def decorate(body):
        def test(world):
            world.init(**options).run(0, run_body, body.__module__, body.__name__)
            world.run_all(forget_everything)
            world.run_all(rpc.wait_all_workers, timeout=60)
            for info in world.run_all(rpc.get_debug_info):
                counted = (
                    "num_owner_rrefs",
                    "num_user_rrefs",
                    "num_pending_users",
                    "num_autograd_contexts",
                    "agent.num_pending_requests",
                )
                assert not any(info[name] for name in counted), info
            world.run_all(rpc.shutdown, timeout=60)

        test.body = body
        return test

    return decorate


# What follows runs in the workers.

kept = {}
gates = defaultdict(threading.Event)


def serve(fd):
    pipe = Connection(fd)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_outcome(*pipe.recv()))


def _outcome(function, args, kwargs):
    try:
        return True, function(*args, **kwargs)
    except BaseException:
        return False, traceback.format_exc()


def run_body(module, name):
    getattr(importlib.import_module(module), name).body()


def init(rank, world_size, options):
    faulty = options.keys() & {"messages_to_fail", "messages_to_delay"}
    options = (rpc.FaultyRpcBackendOptions if faulty else rpc.RpcBackendOptions)(**options)
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=world_size, rpc_backend_options=options)


def _open_gate():
    gate = threading.Event()
    gate.set()
    return gate


def forget_everything():
    kept.clear()
    gates.default_factory = _open_gate  # for calls that have timed out and not yet started
    for gate in list(gates.values()):
        gate.set()
    gc.collect()


def leave():
    with contextlib.suppress(RuntimeError):
        rpc.shutdown(graceful=False)
    forget_everything()
    gates.clear()
    gates.default_factory = threading.Event


def error_of(function, *args, **kwargs):
    """The type's name and the text of what the call raises."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError(f"{function} raised nothing")


def echo(value):
    return value


def my_name():
    return rpc.get_worker_info().name


def keep(name, value):
    kept[name] = value


def drop(name):
    del kept[name]


def get_kept(name):
    return kept.get(name)


def wait_at_gate(name, value=None):
    """Holds a pool thread until the test lets it go."""
    kept[f"at {name}"] = True
    assert gates[name].wait(PATIENCE_S)
    return value


def open_gate(name):
    gates[name].set()


def wait_for_arrival(name):
    wait_until(lambda: kept.get(f"at {name}"), f"a call at the gate {name}")


def fail(message="it went wrong"):
    raise ValueError(message)


def debug_value(name):
    return rpc.get_debug_info()[name]


def wait_for_value(name, expected):
    wait_until(lambda: debug_value(name) == expected, lambda: f"{name}={expected} in {rpc.get_debug_info()}")
