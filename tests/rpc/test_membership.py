"""Groups without a `world_size`, and `file://`."""

import threading

import pytest

from elaunch import rpc
from tests.rpc.world import (
    debug_value,
    drop,
    echo,
    error_of,
    get_kept,
    keep,
    kept,
    my_name,
    open_gate,
    wait_at_gate,
    wait_for_arrival,
    wait_for_value,
)
from tests.support.waiting import free_port, wait_until


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/a%20group"


def join(url, rank, name=None, world_size=None):
    options = rpc.RpcBackendOptions(init_method=url, init_timeout=60)
    rpc.init_rpc(name or f"worker{rank}", rank=rank, world_size=world_size, rpc_backend_options=options)


def join_together(world, url, ranks, **more):
    for rank in ranks:
        world.start(rank, join, url, rank, **more)
    for rank in ranks:
        world.result(rank)


def roll_call():
    return [rpc.rpc_sync(info, my_name) for info in rpc.get_worker_infos()]


def wait_for_members(*names):
    wait_until(lambda: tuple(info.name for info in rpc.get_worker_infos()) == names, f"the members {names}")


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_workers_join_and_leave_a_running_group(world, url, scheme, tmp_path):
    url = url if scheme == "file" else f"tcp://127.0.0.1:{free_port()}"
    world.run(0, join, url, 0)
    assert world.run(0, roll_call) == ["worker0"]
    join_together(world, url, [3, 1, 2])
    assert world.run_all(roll_call) == [["worker0", "worker1", "worker2", "worker3"]] * 4
    world.run(1, rpc.shutdown)
    assert world.run(2, roll_call) == ["worker0", "worker2", "worker3"]
    assert "WorkerLost: Worker worker1 (rank 1)" in world.run(0, error_of, rpc.rpc_sync, "worker1", my_name)
    world.run(1, join, url, 1, "again")
    assert world.run(3, rpc.rpc_sync, 1, rpc.get_worker_info) == rpc.WorkerInfo("again", 1)
    assert "needs a world_size" in world.run(0, error_of, rpc.wait_all_workers)
    world.run(0, rpc.shutdown)
    assert world.run(1, roll_call) == ["again", "worker2", "worker3"]
    world.run_on([1, 2, 3], rpc.shutdown)
    assert not list(tmp_path.iterdir())


def test_a_name_or_rank_is_free_only_once_its_worker_is_gone(world, url):
    join_together(world, url, [0, 1])
    assert "name worker1 is not unique" in world.run(2, error_of, join, url, 2, "worker1")
    assert "Rank 1 is not unique" in world.run(2, error_of, join, url, 1, "other")
    world.run(0, keep_remote, "old", 1)
    world.kill(1)
    world.run(2, join, url, 1)
    assert world.run(0, roll_call) == ["worker0", "worker1"]
    world.run(0, hand_over, "old", 1)
    for holder in (0, 2):  # the new worker1 does not pass for the owner
        assert world.run(holder, error_of, fetch, "old").startswith("WorkerLost")


def keep_remote(name, owner):
    kept[name] = rpc.remote(owner, echo, (name,))
    kept[name].to_here()


def hand_over(name, to):
    rpc.rpc_sync(to, keep, (name, kept[name]))


def fetch(name):
    return kept[name].to_here()


def test_values_are_freed_while_holders_come_and_go(world, url):
    join_together(world, url, [0, 1])
    world.run(1, keep_remote, "value", 0)
    for holder, newcomer in [(1, 2), (2, 3), (3, 1), (1, 2)]:
        world.run(newcomer, join, url, newcomer)
        world.run(holder, hand_over, "value", newcomer)
        world.run(holder, rpc.shutdown, graceful=holder != 2)
        assert world.run(newcomer, fetch, "value") == "value"
    assert world.run(0, debug_value, "num_owner_rrefs") == 1
    world.run(2, drop, "value")
    world.run(0, wait_for_value, "num_owner_rrefs", 0)


@rpc.functions.async_execution
def answer_later():
    kept["answer"], kept["at answer"] = rpc.Future(), True
    return kept["answer"]


def start_call(to, function, *args):
    kept["call"] = rpc.rpc_async(to, function, args)


def leave_in_the_background():
    kept["leaving"] = threading.Thread(target=rpc.shutdown)
    kept["leaving"].start()


def answer_and_finish_leaving():
    assert kept["leaving"].is_alive()
    kept["answer"].set_result("answered")
    kept["leaving"].join()


def result_of_call():
    return kept["call"].wait()


def call_back():
    wait_at_gate("call back")
    rpc.rpc_sync("worker1", keep, ("called back", True))


def test_leaving_waits_for_calls_in_both_directions(world, url):
    join_together(world, url, [0, 1])
    world.run(0, start_call, 1, answer_later)
    world.run(1, wait_for_arrival, "answer")
    world.run(1, start_call, 0, call_back)
    world.run(1, leave_in_the_background)
    world.run(0, open_gate, "call back")
    world.run(0, wait_for_members, "worker0")
    world.run(2, join, url, 2)
    assert world.run(2, roll_call) == ["worker0", "worker2"]
    world.run(1, answer_and_finish_leaving)
    assert world.run(0, result_of_call) == "answered" and world.run(1, get_kept, "called back")


def test_a_file_serves_run_after_run_and_what_a_crash_left_is_ignored(world, url, tmp_path):
    world.start(3, join, url, 0, world_size=3)
    wait_until(lambda: any(b"card/0" in file.read_bytes() for file in tmp_path.iterdir()), "rank 0's card")
    world.kill(3)
    for _ in range(2):
        join_together(world, url, [0, 1], world_size=2)
        assert world.run(1, roll_call) == ["worker0", "worker1"]
        assert "Give world_size to every worker, or to none" in world.run(2, error_of, join, url, 2)
        world.run_on([0, 1], rpc.shutdown)
    assert not list(tmp_path.iterdir())


def test_an_unusable_file_is_named_and_left_alone(world, tmp_path):
    assert "No such file or directory" in world.run(0, error_of, join, f"file://{tmp_path}/no/folder", 0)
    assert "file:///ABSOLUTE/PATH" in world.run(0, error_of, join, "file://relative/path", 0)
    (tmp_path / "notes.elaunch").write_text("mine")
    assert "Choose another path" in world.run(0, error_of, join, f"file://{tmp_path}/notes", 0)
    assert (tmp_path / "notes.elaunch").read_text() == "mine"
