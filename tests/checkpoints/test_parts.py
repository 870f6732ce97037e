"""Placement, the schedule, the memory that may be taken, and what travels between holders."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elaunch.agent.checkpoints import memory, transfer
from elaunch.agent.checkpoints.buffers import SharedBuffer
from elaunch.agent.checkpoints.rules.fallback import blames_checkpoint
from elaunch.agent.checkpoints.rules.placement import partners
from elaunch.checkpoint.schedule import Faults, Schedule


@given(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=12), st.integers(1, 4))
def test_copies_go_to_as_many_hosts_as_there_are(hosts, copies):
    for node in range(len(hosts)):
        keepers = {node, *partners(hosts, node, copies)}
        assert len(keepers) == min(copies, len(hosts))
        assert len({hosts[each] for each in keepers}) == min(copies, len(set(hosts)))


def test_hosts_copy_in_pairs():
    assert [partners("abcd", node, 2) for node in range(4)] == [[1], [0], [3], [2]]


@pytest.mark.parametrize(("step_s", "cost_s"), [(0.001, 0.02), (0.3, 0.05), (2, 1)])
def test_stalls_stay_near_one_percent(step_s, cost_s):
    schedule, now, stalled_s, call = Schedule(), 0.0, 0.0, 1
    while now < 30_000 * cost_s:
        decision = schedule.decide(call, now)
        if decision.due:
            now, stalled_s = now + cost_s, stalled_s + cost_s
            schedule.saved(cost_s, now)
        now, call = now + step_s * (decision.next_call - call), decision.next_call
    assert 0.007 < stalled_s / now < 0.0105


def intervals_by_round(rounds, cost_s=0.1):
    """Each round is its length, and whether it ends after a last save. Returns the last interval of each."""
    faults, now, found = Faults(), 0.0, []
    for seconds, is_planned in rounds:
        schedule, saved_at, calls = Schedule(cost_s, now, faults=faults), [now], seconds * 100
        for call in range(1, calls + 1):
            if schedule.decide(call, now := now + 0.01).due:
                schedule.saved(cost_s, now)
                saved_at.append(now)
        schedule.decide(calls + 1, now, last=is_planned)
        found.append(saved_at[-1] - saved_at[-2])
    return found


def test_a_job_that_keeps_failing_saves_at_youngs_interval():
    first, *_, last = intervals_by_round([(60, False)] * 12)
    assert first == pytest.approx(10, rel=0.01)
    assert last == pytest.approx((2 * 0.1 * 60) ** 0.5, rel=0.07)


def test_planned_stops_and_old_faults_do_not_shorten_the_interval():
    assert intervals_by_round([(60, True)] * 3)[-1] == pytest.approx(10, rel=0.01)
    assert intervals_by_round([(20, False), (600, False)])[-1] == pytest.approx(10, rel=0.01)


def test_saves_take_at_most_a_tenth_however_often_the_job_fails():
    assert intervals_by_round([(11, False)] + [(2, False)] * 12)[-1] == pytest.approx(1, rel=0.02)


def test_slow_first_saves_do_not_set_the_interval():
    schedule, costs_s, saved_at = Schedule(), iter([1.0, 0.9, 0.8, 0.03, 0.03]), []
    for second in range(16):
        if schedule.decide(second, second).due:
            schedule.saved(next(costs_s, 0.03), second)
            saved_at.append(second)
    assert saved_at == [0, 4, 8, 12, 15]


def test_a_busy_start_does_not_leave_a_young_job_unsaved_for_long():
    schedule, saved_at = Schedule(), []
    for second in range(40):
        if schedule.decide(second, second).due:
            schedule.saved(0.5 if second < 15 else 0.04, second)
            saved_at.append(second)
    assert saved_at == [0, 2, 4, 6, 9, 14, 21, 25, 29, 33, 37]


def test_a_cgroups_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(memory.cgroups, "cgroup_folders", lambda *_: [str(tmp_path)])
    stat = "anon 5\nactive_file 100\ninactive_file 200\nshmem 50"
    for name, text in {"memory.max": "10000", "memory.current": "6000", "memory.stat": stat}.items():
        (tmp_path / name).write_text(text + "\n")
    assert memory.spare_bytes() == 9000 - 6000 + 300
    assert memory.limit_bytes() == 10_000 and SharedBuffer.reserve(4000) is None


@pytest.mark.parametrize("can_lose_one", [False, True])
def test_a_checkpoint_is_not_blamed_while_a_node_can_be(can_lose_one):
    rows = ["a", "aa", "aaa", "aaaa", "ab", ["", ""]]
    blamed = [blames_checkpoint(tuple(failures), can_lose_one) for failures in rows]
    assert blamed == [False, not can_lose_one, not can_lose_one, True, True, True]


def test_a_copy_is_encrypted_and_any_change_on_the_way_is_refused():
    key, data = bytes(32), b"a secret weight " * 140_000

    def receive(stream, key=key):
        ours, theirs = socket.socketpair()
        with ours, ThreadPoolExecutor() as pool:
            received = pool.submit(transfer._receive, theirs, key, memoryview(target := bytearray(len(data))))
            pool.submit(lambda: (ours.sendall(stream), ours.shutdown(socket.SHUT_WR)))
            received.result()
        return target

    ours, theirs = socket.socketpair()
    with ours, ThreadPoolExecutor() as pool, ours.makefile("rb") as file:
        pool.submit(transfer._send, theirs, key, memoryview(data), lambda: True)
        stream = file.read()
    assert b"secret" not in stream and receive(stream) == data
    chunk = 2**20 + 16
    swapped = stream[chunk : 2 * chunk] + stream[:chunk] + stream[2 * chunk :]
    for changed in (stream[:-1] + bytes([stream[-1] ^ 1]), stream[:-1], swapped):
        with pytest.raises(ConnectionError):
            receive(changed)
    with pytest.raises(ConnectionError):
        receive(stream, key=b"k" * 32)
