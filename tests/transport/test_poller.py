import contextlib
import os
import time

import pytest

from elaunch.transport import poller


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends
    for end in ends:
        os.close(end)


def test_polling_dies_away_while_it_does_not_pay(pipe, monkeypatch):
    polled = set()
    with contextlib.closing(poller.Poller()) as waiter:
        waiter.add(pipe[0])
        monkeypatch.setattr(os, "sched_yield", lambda: polled.add(turn))
        for turn in range(100):  # noqa: B007
            assert waiter.wait(time.monotonic() + 0.001) == []
    assert 0 < len(polled) <= 7


def test_a_wait_ends_with_data_that_comes_while_it_polls(pipe, monkeypatch):
    with contextlib.closing(poller.Poller()) as waiter:
        waiter.add(pipe[0])
        monkeypatch.setattr(os, "sched_yield", lambda: os.write(pipe[1], b"x"))
        assert [fd for fd, _ in waiter.wait(time.monotonic() + 30)] == [pipe[0]]
