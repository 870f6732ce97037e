import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from datetime import timedelta

import msgspec
import numpy as np
import psutil
import pytest
import zmq

from elaunch import rpc
from elaunch.auth import derive_key
from elaunch.rpc import backend_registry
from elaunch.rpc.messages import protocol
from elaunch.transport import MeshClosed
from elaunch.transport.link import OutgoingLink
from tests.rpc.world import (
    TOKEN,
    debug_value,
    echo,
    environment,
    error_of,
    get_kept,
    init,
    keep,
    kept,
    my_name,
    open_gate,
    wait_at_gate,
    wait_for_arrival,
    wait_for_value,
)
from tests.support.waiting import free_port, freeze, wait_until


def tcp():
    return f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture
def alone(monkeypatch):
    """Lets the test's own process start RPC."""
    for name in ("ELAUNCH_STORE", "ELAUNCH_ROUND_KEY", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ELAUNCH_TOKEN", TOKEN)
    yield monkeypatch
    if rpc.runtime.current.agent is not None:
        rpc.shutdown(graceful=False)


def test_worker_info():
    info = rpc.WorkerInfo("a-B_1:c", 3)
    assert {info, rpc.WorkerInfo("a-B_1:c", 3)} == {info} and info != rpc.WorkerInfo("a-B_1:c", 4)
    assert rpc.WorkerInfo("x" * 127, 0).id == 0
    bad = {"a b": "Worker name must match", "é": "Worker name must match", "a\n": "Worker name must match"}
    for name, text in (bad | {"": "must be non-empty", "x" * 128: "shorter than 128"}).items():
        for make in (rpc.init_rpc, lambda name: rpc.WorkerInfo(name, 0)):
            with pytest.raises(RuntimeError, match=text):
                make(name)


def test_options():
    assert rpc.TensorPipeRpcBackendOptions is rpc.ProcessGroupRpcBackendOptions is rpc.RpcBackendOptions
    options = rpc.RpcBackendOptions()
    assert (options.rpc_timeout, options.init_method, options.num_worker_threads) == (60, "env://", 16)
    assert options.max_blocked_handlers >= 1024
    options.num_send_recv_threads = 3
    assert (
        options.num_worker_threads == rpc.RpcBackendOptions(num_send_recv_threads=3).num_worker_threads == 3
    )
    with pytest.raises(TypeError, match="number of seconds"):
        rpc.RpcBackendOptions(rpc_timeout=timedelta(seconds=1))
    with pytest.raises(TypeError, match="number of seconds"):
        options.rpc_timeout = timedelta(seconds=1)
    for bad, text in [
        ({"num_worker_threads": 0}, "1 or more"),
        ({"device_maps": {"worker1": {0: 0}}}, "only supports CPU tensors"),
        ({"messages_to_fail": ["RREF_FORK"]}, "Choose from"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            rpc.FaultyRpcBackendOptions(**bad)


def test_a_world_of_one_from_start_to_restart(alone):
    for name, value in {
        "RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": free_port(),
    }.items():
        alone.setenv(name, str(value))
    descriptors = []
    for graceful in (True, False, True):
        rpc.init_rpc("solo")
        with pytest.raises(RuntimeError, match="is already initialized"):
            rpc.init_rpc("solo")
        assert rpc.rpc_sync("solo", my_name) == rpc.remote(0, my_name).local_value() == "solo"
        assert "cannot wait for all calls" in error_of(rpc.rpc_sync, 0, rpc.shutdown)
        rpc.shutdown(graceful)
        descriptors.append(psutil.Process().num_fds())
        calls = [lambda call=call: call(0, my_name) for call in (rpc.rpc_sync, rpc.rpc_async, rpc.remote)]
        for use in (*calls, rpc.get_worker_info, rpc.get_debug_info, rpc.shutdown, lambda: rpc.RRef(1)):
            with pytest.raises(RuntimeError, match="RPC has not been initialized"):
                use()
    wait_until(lambda: psutil.Process().num_fds() <= descriptors[0], "descriptors to be closed")


def test_bad_set_up_names_its_remedy(alone):
    def start(init_method="env://", **kwargs):
        options = rpc.RpcBackendOptions(init_method=init_method, init_timeout=0.2)
        with pytest.raises(RuntimeError) as caught:
            rpc.init_rpc("w", rpc_backend_options=options, **kwargs)
        return str(caught.value)

    assert "RANK is not set. Start the program with elaunch" in start()
    assert "MASTER_ADDR is not set" in start(rank=0, world_size=1)
    for method in ("file://", "tcp://localhost", "tcp://localhost:port", "localhost:1", None):
        assert "Give env://, tcp://HOST:PORT or file://" in start(method)
    assert "outside a world of 2" in start(tcp(), rank=2, world_size=2)
    assert "Give a whole number" in start(tcp(), rank=0.5, world_size=2)
    assert "Unknown RPC backend" in start(backend="carrier pigeon")
    assert "waiting for rank 1" in start(f"{tcp()}?rank=0&world_size=2")
    alone.setenv("ELAUNCH_LINK_ENCRYPT", "perhaps")
    assert "Set it to 1 or 0" in start(tcp(), rank=0, world_size=1)
    alone.delenv("ELAUNCH_TOKEN")
    assert "Set ELAUNCH_TOKEN" in start(tcp(), rank=0, world_size=1)


def test_the_backend_registry(alone):
    seen = []

    def make_options(rpc_timeout, init_method, **kwargs):
        return rpc.RpcBackendOptions(rpc_timeout=7, init_method=tcp(), **kwargs)

    def init_backend(**kwargs):
        seen.append((kwargs["name"], kwargs["rank"], kwargs["world_size"]))
        return backend_registry.init_backend(rpc.BackendType.TENSORPIPE, **kwargs)

    assert not backend_registry.backend_registered("MINE")
    backend = backend_registry.register_backend("MINE", make_options, init_backend)
    assert backend is rpc.BackendType.MINE is rpc.BackendType["MINE"]
    with pytest.raises(RuntimeError, match=r"^RPC backend MINE: already registered$"):
        backend_registry.register_backend("MINE", make_options, init_backend)
    rpc.init_rpc("solo", backend, 0, 1)
    assert seen == [("solo", 0, 1)] and rpc.get_rpc_timeout() == 7 and rpc.rpc_sync(0, my_name) == "solo"
    faulty = backend_registry.construct_rpc_backend_options(rpc.BackendType.FAULTY, 5, num_fail_sends=3)
    assert (faulty.rpc_timeout, faulty.num_fail_sends) == (5, 3)


class InProcessAgent:
    stopped = False

    def rpc_sync(self, to, func, args, kwargs, timeout):
        return to, func(*args)

    def get_worker_infos(self):
        return {rpc.WorkerInfo("solo", 0)}

    def shutdown(self, graceful, timeout):
        self.stopped = graceful


def test_a_backend_may_bring_an_agent_of_its_own(alone):
    agent = InProcessAgent()
    backend = backend_registry.register_backend("OWN", rpc.RpcBackendOptions, lambda **_: agent)
    rpc.init_rpc("solo", backend, 0, 1, rpc.RpcBackendOptions(init_method=tcp()))
    assert rpc.get_worker_infos() == [rpc.get_worker_info()] == [rpc.WorkerInfo("solo", 0)]
    assert rpc.rpc_sync("solo", abs, (-1,)) == ("solo", 1)
    assert "OWN has no method rpc_async()" in error_of(rpc.rpc_async, "solo", abs)
    assert "needs a built-in one" in error_of(rpc.RRef, 1)
    rpc.shutdown()
    assert agent.stopped


def test_failures_that_nobody_waits_for_are_logged_at_a_bounded_rate(alone, caplog):
    rpc.init_rpc("solo", None, 0, 1, rpc.RpcBackendOptions(init_method=tcp()))
    for _ in range(500):
        rpc.rpc_async(0, int, ("no number",))
    rpc.shutdown()
    tracebacks = [text for text in caplog.messages if "Traceback" in text]
    assert 10 <= len(tracebacks) < 30 and "from solo" in tracebacks[0] and "no number" in tracebacks[0]
    skipped = [int(text.split()[0]) for text in caplog.messages if "more calls failed" in text]
    assert len(tracebacks) + sum(skipped) == 500


def test_every_worker_hears_of_a_clash_of_names(world):
    options = rpc.RpcBackendOptions(init_method=tcp())
    for rank, name in enumerate(["a", "b", "twin", "twin"]):
        world.start(rank, error_of, rpc.init_rpc, name, None, rank, 4, options)
    assert all("twin is not unique: ranks 2 and 3" in world.result(rank) for rank in world.ranks)


def init_with_token(token, *args):
    os.environ["ELAUNCH_TOKEN"] = token
    try:
        init(*args)
    finally:
        os.environ["ELAUNCH_TOKEN"] = TOKEN


def test_a_worker_with_another_secret_is_refused_and_the_others_go_on(world):
    options = {"init_method": tcp()}
    for rank in (0, 1, 2):
        world.start(rank, init, rank, 4, options)
    assert "ELAUNCH_TOKEN" in world.run(3, error_of, init_with_token, "another", 3, 4, options)
    world.run(3, init, 3, 4, options)
    for rank in (0, 1, 2):
        world.result(rank)
    assert world.run(3, rpc.rpc_sync, 0, my_name) == "worker0"


def call_with_each_key():
    mesh, key = rpc.runtime.current.agent.mesh, rpc.backend.startup.require_key()
    sender, receiver = msgspec.structs.replace(mesh.card, processes=""), mesh.pinned(1)
    with zmq.Context() as context:
        # The same packet with the right key does run, so the test would notice.
        for name, link_key in [("stale", derive_key(key, "an earlier round")), ("current", key)]:
            packet = (protocol.CALL, 0, pickle.dumps((keep, (name, True), None)), (), None, ())
            link = OutgoingLink(
                context, link_key, sender, receiver, protocol.REQUESTS, None, mesh._peers._link_keys
            )
            link.introduce()
            link.send(b"", msgspec.msgpack.encode([packet]), 0)
            assert link.monitor.poll(60_000)
            link.close(MeshClosed, flush=link.next_event() == zmq.EVENT_HANDSHAKE_SUCCEEDED)


@pytest.mark.parametrize("options", [{}, {"tcp_only": True}, {"tcp_only": True, "encrypt": False}], ids=str)
def test_a_call_with_another_rounds_key_is_never_run(world, options):
    world.init(**options).run(0, call_with_each_key)
    wait_until(lambda: world.run(0, rpc.rpc_sync, 1, get_kept, ("current",)))
    assert world.run(0, rpc.rpc_sync, 1, get_kept, ("stale",)) is None


def restart_often(rank, options):
    for graceful in (True, False, True, True):
        init(rank, 4, options)
        assert not graceful or rpc.rpc_sync((rank + 1) % 4, echo, (rank,)) == rank
        rpc.shutdown(graceful)
    return True


def test_init_works_again_on_the_same_port(world):
    options = {"init_method": tcp()}
    for rank in world.ranks:
        world.start(rank, restart_often, rank, options)
    assert all(world.result(rank) for rank in world.ranks)


def spread(depth):
    kept.setdefault("runs", []).append(depth)
    time.sleep(0.005)
    if depth:
        after = rpc.get_worker_info().id + 1
        rpc.rpc_async(after % 4, spread, (depth - 1,))
        rpc.rpc_async(after % 4, my_name).then(lambda _: rpc.remote((after + 1) % 4, spread, (depth - 1,)))


def spread_and_leave(leave):
    rpc.rpc_async(1, spread, (5,))
    leave()
    return len(kept.pop("runs", ()))


def test_waits_cover_chains_of_calls_that_nobody_awaits(world):
    world.init()
    for _ in range(2):
        world.run_all(rpc.wait_all_workers)
    assert sum(world.run_all(spread_and_leave, rpc.wait_all_workers)) == 4 * 63
    assert sum(world.run_all(spread_and_leave, rpc.shutdown)) == 4 * 63


def test_shutdown_waits_for_a_slow_worker_and_serves_it_meanwhile(world):
    world.init(heartbeat_timeout=3600)
    assert "RpcTimeout" in world.run(0, error_of, rpc.rpc_sync, 3, wait_at_gate, ("slow",), timeout=0.01)
    assert "waiting for worker1, worker2, worker3" in world.run(
        0, error_of, rpc.wait_all_workers, timeout=0.2
    )
    for rank in (0, 1, 2):
        world.start(rank, rpc.shutdown)
    assert [world.run(3, rpc.rpc_sync, rank, my_name) for rank in range(3)] == [
        "worker0",
        "worker1",
        "worker2",
    ]
    world.start(3, rpc.shutdown)
    assert not world.is_done(0, 0.3)  # the call that timed out is still running
    os.kill(world.processes[3].pid, signal.SIGKILL)
    assert [world.result(rank) for rank in range(3)] == [None] * 3
    world.kill(3)


def start_call(to):
    kept["call"] = rpc.rpc_async(to, wait_at_gate, ("never",), timeout=0)
    kept["rref"] = rpc.remote(to, wait_at_gate, ("never",), timeout=0)
    rpc.rpc_sync(to, wait_for_arrival, ("never",))


def errors_of_calls_to(to):
    uses = [kept["call"].wait, kept["rref"].to_here, rpc.rpc_async(to, my_name).wait]
    uses += [lambda: rpc.rpc_sync(to, len, (np.zeros(8 << 20),)), lambda: rpc.remote(to, my_name).to_here()]
    return [error_of(use) for use in uses]


def test_leaving_at_once_fails_calls_on_both_sides(world):
    world.init().run(0, start_call, 1)
    world.run(1, start_call, 2)
    world.run(1, rpc.shutdown, graceful=False)
    assert all("WorkerLost: Worker worker1" in error for error in world.run(0, errors_of_calls_to, 1))
    assert "shut down before the call was answered" in world.run(1, wait_for_kept_call)
    assert "timed out waiting for" in world.run(0, error_of, rpc.shutdown, timeout=0.05)
    assert "has not been initialized" in world.run(0, error_of, rpc.get_worker_info)
    world.run(2, open_gate, "never")
    world.run_on([2, 3], rpc.shutdown)


def wait_for_kept_call():
    return error_of(kept["call"].wait)


def hold_and_pass_on():
    kept["own"] = rpc.remote(1, echo, ("only mine",))
    rpc.rpc_sync(2, keep, ("passed", rpc.remote(1, echo, ("passed on",))))
    rpc.rpc_sync(2, keep, ("local", rpc.RRef(0)))
    kept["own"].to_here()


def fetch_kept(name):
    return kept[name].to_here()


@pytest.mark.parametrize("tcp_only", [False, True])
def test_a_killed_worker_fails_its_calls_and_its_references_are_released(world, tcp_only):
    world.init(tcp_only=tcp_only, heartbeat_timeout=3600).run(0, hold_and_pass_on)
    world.run(3, start_call, 0)
    assert world.run(1, debug_value, "num_owner_rrefs") == 2
    world.kill(0)
    assert all("WorkerLost: Worker worker0" in error for error in world.run(3, errors_of_calls_to, 0))
    world.run_on([1, 2, 3], rpc.wait_all_workers)
    assert world.run(1, debug_value, "num_owner_rrefs") == 1
    assert world.run(2, fetch_kept, "passed") == "passed on"
    assert "Worker worker0" in world.run(2, error_of, fetch_kept, "local")
    world.run_on([1, 2, 3], rpc.shutdown)


def tick_without_rest():
    agent = rpc.runtime.current.agent
    tick = agent.ticker._tick
    agent.ticker._tick = lambda now, quiet: (agent.ticker.arm(), tick(now, False))[1]
    rpc.rpc_sync(2, my_name)
    rpc.rpc_sync(2, my_name)


def test_a_worker_that_is_never_quiet_still_releases_a_dead_ones_references(world):
    world.init().run(0, hold_and_pass_on)
    world.run(1, tick_without_rest)
    world.kill(0)
    world.run(1, wait_for_value, "num_owner_rrefs", 1)


def test_a_frozen_worker_fails_its_calls_and_learns_it_when_it_thaws(world):
    world.init(heartbeat_timeout=2).run(0, start_call, 1)
    freeze(world.processes[1].pid)
    try:
        errors = world.run(0, errors_of_calls_to, 1)
        assert all("Worker worker1" in error and "silent for 2 s" in error for error in errors)
    finally:
        world.processes[1].send_signal(signal.SIGCONT)
    assert "Worker worker0" in world.run(1, error_of, rpc.rpc_sync, 0, my_name, timeout=0)


def time_out_on_a_full_window():
    rref = rpc.RRef(0)
    error = error_of(rpc.rpc_sync, 1, keep, ("bulk", [rref, np.zeros(8 << 20)]), timeout=0.2)
    return error, debug_value("num_owner_rrefs")


@pytest.mark.parametrize("tcp_only", [False, True])
def test_a_time_out_ends_a_send_that_is_stuck_halfway(world, tcp_only):
    freeze(world.init(tcp_only=tcp_only, heartbeat_timeout=3600).processes[1].pid)
    try:
        error, num_owned = world.run(0, time_out_on_a_full_window)
    finally:
        world.processes[1].send_signal(signal.SIGCONT)
    assert "RPC ran for more than" in error and num_owned == 0
    assert world.run(0, rpc.rpc_sync, 1, len, (np.zeros(1 << 20),)) == 1 << 20
    assert world.run(1, get_kept, "bulk") is None


def hold_in_cycles():
    """Leaves a reference in a local cycle, and two values on different workers that refer to each other."""
    first, second = rpc.remote(1, list), rpc.remote(2, list)
    first.rpc_sync().append(second)
    second.rpc_sync().append(first)
    third = rpc.remote(1, keep_weakly)
    first.rpc_sync().append(third)
    kept["cycle"] = cycle = [first]
    cycle.append(cycle)
    third.future().wait()


def keep_weakly():
    value = set()
    kept["weak"] = weakref.ref(value)
    return value


def is_freed():
    return wait_until(lambda: kept["weak"]() is None, "the value to be freed")


def use_after_deletion():
    rref = kept["cycle"][0]
    return error_of(rref.to_here), error_of(rpc.rpc_sync, 1, echo, (rref,))


def test_shutdown_releases_all_holders(world):
    world.init().run(0, hold_in_cycles)
    world.run_all(rpc.shutdown)
    assert world.run(1, is_freed)
    fetching, sending = world.init().run(0, use_after_deletion)
    assert "Cannot call to_here() on it after deletion." in fetching
    assert "Cannot call fork an UserRRef after deletion." in sending


def hold_one(as_garbage):
    cycle = [rpc.remote(1, rpc.remote, (2, my_name))]
    cycle.append(cycle)
    cycle[0].to_here()
    if not as_garbage:
        kept["leak"] = cycle


def test_strict_mode_reports_what_is_still_held(world):
    world.init(strict_rrefs=True).run(0, hold_one, True)
    world.run_all(rpc.shutdown)

    world.init(strict_rrefs=True).run(0, hold_one, False)
    for rank in (2, 3):
        world.start(rank, rpc.shutdown)
    reports = world.run_on([0, 1], error_of, rpc.shutdown)
    assert (
        "Leaking RRef GloballyUniqueId(created_on=0, local_id=0)" in reports[0]
        and "GloballyUniqueId(created_on=1, local_id=0)" in reports[1]
    )
    assert [world.result(rank) for rank in (2, 3)] == [None, None]

    world.init(strict_rrefs=True).run(0, hold_one, False)
    assert "Leaking RRef" in world.run(2, error_of, rpc.shutdown, graceful=False)


def wake_ups_in_a_second():
    """Context switches of all threads. Unlike CPU time, load on the machine does not change their number."""

    def count():
        tasks = [
            psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id != os.getpid()
        ]
        return sum(sum(task.num_ctx_switches()) for task in tasks)

    before = count()
    time.sleep(1)
    return count() - before


def test_an_idle_worker_sleeps(world):
    world.init().run(0, hold_and_pass_on)
    world.run(3, start_call, 1)
    wait_until(lambda: max(world.run_all(wake_ups_in_a_second)) < 15, "all threads to sleep", timeout_s=20)


FORGETFUL = """
import sys, threading, time
from elaunch import rpc
rank = int(sys.argv[1])
rpc.init_rpc(f"w{rank}", None, rank, 2, rpc.RpcBackendOptions(init_method=sys.argv[2]))
held = [rpc.remote(to, time.sleep, (3600,)) for to in (0, 1)]
rpc.rpc_async(1 - rank, time.sleep, (3600,))
print("torch" in sys.modules)
"""


def test_a_script_that_forgets_shutdown_exits_quietly_and_never_imports_torch():
    address = tcp()
    commands = [["timeout", "60", sys.executable, "-c", FORGETFUL, rank, address] for rank in "01"]
    scripts = [
        subprocess.Popen(
            command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for command in commands
    ]
    assert [(script.communicate()[0], script.returncode) for script in scripts] == [("False\n", 0)] * 2


LENDER = """
import os, signal, sys, numpy as np
from elaunch import rpc
from tests.support.waiting import freeze
options = rpc.RpcBackendOptions(init_method=sys.argv[1], tcp_only=True, encrypt=False)
rpc.init_rpc("lender", None, 0, 2, options)
freeze(peer := rpc.rpc_sync(1, os.getpid))
close = rpc.runtime.current.agent.close
rpc.runtime.current.agent.close = lambda: (os.kill(peer, signal.SIGCONT), close())
try:
    rpc.rpc_sync(1, len, (np.ones(8 << 20),), timeout=0.2)
except rpc.RpcTimeout:
    print("timed out")
"""


def test_a_script_may_exit_while_its_array_is_still_being_sent(world):
    address = tcp()
    world.start(1, init, 1, 2, {"init_method": address, "tcp_only": True, "encrypt": False})
    command = [sys.executable, "-c", LENDER, address]
    script = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    world.result(1)
    assert (script.stdout, script.stderr, script.returncode) == ("timed out\n", "", 0)
