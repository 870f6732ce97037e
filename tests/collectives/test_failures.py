"""Peers that die, freeze, restart, leave or come late."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from elaunch.collectives import Cancelled, DeadlineExceeded, FailedPrecondition, GroupError, Unavailable
from elaunch.store import TCPStore
from tests.collectives.groups import on_each, open_groups, start_peer
from tests.store.stores import KEY
from tests.support.waiting import freeze, wait_until


@pytest.fixture
def store():
    with TCPStore("127.0.0.1", 0, is_master=True, key=KEY) as store:
        yield store


def wait_in_collective(*groups):
    wait_until(lambda: all(group._exchange.progress.awaited is not None for group in groups))


def test_health_through_a_death_and_a_restart(store):
    with open_groups(2, store, [0]) as (group,):
        group.check_peer_health(0)
        with pytest.raises(Unavailable, match="rank 1 did not join"):
            group.check_peer_health(1, 0.05)
        with start_peer(store, 1, 2, CUDA_VISIBLE_DEVICES="0") as old:
            group.check_peer_health(1, 0)
            group.check_peer_health(1, 60)
            pending = group.receive(1, "key", np.zeros(1))
        for call in (lambda: group.check_peer_health(1, 0), pending.result):
            with pytest.raises(Unavailable, match="rank 1") as caught:
                call()
            assert caught.value.rank == 1
        with start_peer(store, 1, 2, "group.provide('key', np.ones(1))", CUDA_VISIBLE_DEVICES="2,3") as new:
            assert new.incarnation != old.incarnation
            out = np.zeros(1)
            for call in (lambda: group.check_peer_health(1, 0), group.receive(1, "key", out).result):
                with pytest.raises(FailedPrecondition, match=r'rank 1 has restarted.*\["0"\].*\["2", "3"\]'):
                    call()
            assert out == 0
        with pytest.raises(Unavailable, match="rank 1 has restarted, and does not answer"):
            group.check_peer_health(1, 0)


def test_a_peer_that_died_unseen_is_not_pinned(store):
    with open_groups(2, store, [0]) as (group,):
        with open_groups(2, store, [1]):
            pass
        with pytest.raises(Unavailable):
            group.check_peer_health(1, 0)
        with open_groups(2, store, [1]):
            group.check_peer_health(1, 0)


def test_a_peer_that_is_replaced_while_it_lives_has_restarted(store):
    with open_groups(2, store) as (group, old):
        old.provide("first", np.ones(1))
        group.receive(1, "first", np.zeros(1)).result()
        with open_groups(2, store, [1]) as (new,):
            new.provide("second", np.ones(1))
            with pytest.raises(FailedPrecondition, match=f"{old.incarnation:x} and is {new.incarnation:x}$"):
                group.receive(1, "second", np.zeros(1)).result()


def test_a_frozen_peer_is_unavailable(store):
    with (
        open_groups(2, store, [0]) as (group,),
        start_peer(store, 1, 2, "group.barrier(); print(flush=True)") as peer,
    ):
        group.barrier()
        peer.stdout.readline()
        freeze(peer.pid)
        with pytest.raises(Unavailable, match="rank 1"):
            group.check_peer_health(1, 0.1)
        with pytest.raises(DeadlineExceeded, match=r"rank 0 waited 0\.1 s for rank 1"):
            group.barrier(timeout=0.1)


def test_a_killed_peer_is_named_on_every_rank_that_waits(store):
    # Rank 3 is no neighbour of rank 0, and the ranks between them are busy with other things.
    with open_groups(6, store, [0, 1, 2, 4, 5]) as groups, start_peer(store, 3, 6, "group.barrier()") as peer:
        on_each(groups, lambda group: group.barrier())
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(groups[0].all_reduce, np.ones(1))
            wait_in_collective(groups[0])
            peer.kill()
            with pytest.raises(Unavailable, match="all_reduce failed: rank 3 is gone"):
                waiting.result()
        groups[0].close()
        for group in groups[1:]:
            with pytest.raises(Unavailable, match="rank 3 is gone"):
                group.barrier()


def test_a_kill_amid_large_transfers_fails_them_and_leaves_no_shared_memory(store):
    code = "a = np.zeros(2**22)\nwhile True: group.all_reduce(a); group.broadcast(a); print(flush=True)"

    def work(group):
        array = np.zeros(2**22)
        with pytest.raises(Unavailable, match="rank 1 is gone"):
            for _ in range(10_000):
                group.broadcast(group.all_reduce(array))

    with open_groups(3, store, [0, 2]) as groups, start_peer(store, 1, 3, code) as peer:
        with ThreadPoolExecutor(1) as pool:
            survivors = pool.submit(on_each, groups, work)
            peer.stdout.readline()
            mapped = [entry.path for entry in psutil.Process(peer.pid).memory_maps()]
            peer.kill()
            survivors.result()
        assert any(path.startswith("/memfd:elaunch") for path in mapped)  # which has no name to leave behind
        assert not any(path.startswith("/dev/shm") for path in mapped)


def test_a_consumer_that_dies_while_receiving_fails_the_producer(store):
    code = "group.receive(0, 'key', np.zeros(2**22))"
    with open_groups(2, store, [0]) as (group,), start_peer(store, 1, 2, code) as peer:
        wait_until(lambda: group._producer._wants)
        freeze(peer.pid)
        provided = group.provide("key", np.ones(2**22))
        peer.kill()
        with pytest.raises(Unavailable, match="providing 'key' failed: rank 1 is gone"):
            provided.result()


def test_ranks_may_leave_as_soon_as_they_have_finished():
    def work(group):
        with group:
            return group.broadcast(np.full(2**20, group.rank), 2).min()

    for _ in range(3):
        with open_groups(6) as groups:
            assert on_each(groups, work) == [2] * 6


def test_a_script_that_exits_delivers_its_part_and_fails_only_later_collectives(store):
    code = "group.broadcast(np.ones(2**20), 1); sys.exit()"
    with open_groups(2, store, [0]) as (group,), start_peer(store, 1, 2, code) as peer:
        assert group.broadcast(np.zeros(2**20), 1).all()
        assert peer.wait(60) == 0
        with pytest.raises(Unavailable, match="rank 1 has left the group"):
            group.barrier()


def test_a_timeout_names_the_late_rank_not_one_that_waits_for_it(monkeypatch):
    monkeypatch.setattr("elaunch.collectives.exchange._TRACE_S", 60)
    with open_groups(4) as groups, ThreadPoolExecutor(2) as pool:
        on_each(groups, lambda group: group.barrier())
        patient = [pool.submit(group.barrier) for group in groups[1:3]]
        wait_in_collective(*groups[1:3])
        for call in (
            lambda: groups[3].barrier(timeout=0.05),
            *(f.result for f in patient),
            groups[0].barrier,
        ):
            with pytest.raises(DeadlineExceeded, match=r"rank 0 did not call it within 0\.05 s"):
                call()


def test_a_rank_that_joins_after_the_timeout_hears_of_it(store):
    with open_groups(2, store, [0]) as (group,):
        with pytest.raises(DeadlineExceeded, match="rank 1 did not join"):
            group.barrier(timeout=0.05)
        with (
            open_groups(2, store, [1]) as (late,),
            pytest.raises(DeadlineExceeded, match="rank 1 did not join"),
        ):
            late.barrier()


def test_abort_ends_a_running_collective_everywhere():
    cause = OSError("disk full")
    with open_groups(3) as groups, ThreadPoolExecutor(2) as pool:
        own, theirs = (pool.submit(group.barrier) for group in groups[:2])
        wait_in_collective(*groups[:2])
        with pytest.raises(GroupError, match="two threads"):
            groups[0].barrier()
        groups[0].abort(cause)
        for call in (own.result, theirs.result):
            with pytest.raises(Cancelled, match=r"rank 0 aborted the group: .*disk full"):
                call()
        assert own.exception().__cause__ is cause


def test_closing_ends_a_running_collective():
    with open_groups(2) as (group, _), ThreadPoolExecutor(1) as pool:
        running = pool.submit(group.barrier)
        wait_in_collective(group)
        group.close()
        for call in (running.result, group.barrier, lambda: group.check_peer_health(1)):
            with pytest.raises(Cancelled, match="has closed the group"):
                call()


def test_an_interrupt_on_one_rank_cancels_the_others(store):
    code = """
import signal
group.barrier()
def interrupt_if_waiting(*_):
    if group._exchange.progress.awaited is not None:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt_if_waiting)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    group.barrier()
except KeyboardInterrupt:
    print(flush=True)
"""
    with open_groups(2, store, [0]) as (group,), start_peer(store, 1, 2, code) as peer:
        group.barrier()
        peer.stdout.readline()
        wait_until(lambda: group._exchange.progress.halt)
        with pytest.raises(Cancelled, match="rank 1 was interrupted by KeyboardInterrupt"):
            group.barrier()


def test_a_forked_child_is_refused_and_does_not_disturb_its_parent(store):
    code = """
group.barrier()
if not os.fork():
    try:
        group.barrier()
    except RuntimeError as error:
        print(error, flush=True)
    sys.exit()
os.wait()
group.all_reduce(np.array(1))
"""
    with open_groups(2, store, [0]) as (group,), start_peer(store, 1, 2, code) as peer:
        group.barrier()
        assert "after fork" in peer.stdout.readline()
        assert group.all_reduce(np.array(1)) == 2


def test_children_of_multiprocessing_leave_in_order_without_closing():
    code = """
import multiprocessing, numpy as np
from elaunch.collectives import Group, Unavailable
from elaunch.store import TCPStore
store = TCPStore("localhost", 0, is_master=True)
child = multiprocessing.get_context("fork").Process(target=lambda: Group(store, 1, 2).broadcast(np.ones(2**20), 1))
child.start()
group = Group(store, 0, 2)
assert group.broadcast(np.zeros(2**20), 1).all()
try:
    group.barrier()
except Unavailable as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    assert output == "barrier failed: rank 1 has left the group\n"


def test_a_stream_of_signals_does_not_put_off_timeouts():
    code = """
import signal
from elaunch.collectives import Group
from elaunch.store import TCPStore
store = TCPStore("localhost", 0, is_master=True)
group, late = Group(store, 0, 2), Group(store, 1, 2)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
for call in (lambda: store.wait(["never"], 0.2), lambda: group.barrier(timeout=0.2)):
    try:
        call()
    except TimeoutError as error:
        print(type(error).__name__)
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    assert output.split() == ["StoreTimeout", "DeadlineExceeded"]
