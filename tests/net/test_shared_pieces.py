import itertools
import os
import socket

import pytest

from elaunch import auth, codec, timing


def test_pauses_grow_up_to_their_limit():
    assert list(itertools.islice(timing.backoff(1, 5), 5)) == [1, 2, 4, 5, 5]


def test_a_suspension_counts_as_one_step_and_as_a_waking(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(timing, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    clock = timing.AwakeClock(0.1)
    for _ in range(9):
        now[0] += 0.1
        clock.tick()
    assert clock.awake_since() == 100
    now[0] = 4000
    assert (clock.awake_since(), clock.tick(), clock.awake_since()) == (4000, 1, 4000)


def test_frames_are_taken_only_when_whole():
    unread, taken = bytearray(), []
    for byte in codec.frame("one") + codec.frame("two") + b"\0":
        unread.append(byte)
        taken += codec.take_frames(unread, str, 4)
    assert (taken, unread) == (["one", "two"], b"\0")
    with pytest.raises(codec.Malformed, match="over the limit of 4"):
        list(codec.take_frames(bytearray(codec.frame("three")[:4]), str, 4))


@pytest.mark.parametrize("data", [b"", b"\xa1\xff", b"\x91" * 10**6, b"\x01\x01"], ids=len)
def test_every_fault_in_a_record_is_one_error(data):
    with pytest.raises(codec.Malformed):
        codec.decode(data, object)


def test_a_signature_holds_for_one_key_context_and_content():
    signed = auth.sign(b"key", b"data", b"here")
    assert auth.verify(b"key", signed, b"here") == b"data"
    assert auth.verify(b"other", signed, b"here") is None
    assert auth.verify(b"key", signed, b"there") is None
    assert auth.verify(b"key", signed[:-4] + b"edata", b"her") is None
    assert auth.verify(b"key", b"", b"here") is None


def test_the_kernel_names_a_local_peer():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert auth.peer_of(ours) == (os.getpid(), os.geteuid(), os.getegid())
