"""What an encrypted link does when the frames that leave it are not the ones that arrive."""

import pytest

from elaunch.net import cipher
from elaunch.transport import PeerLost, encryption, wire
from elaunch.transport.link import OutgoingLink
from tests.transport.meshes import pair, take

LARGE = bytes(range(256)) * 1024


def flip(frame, position):
    changed = bytearray(frame)
    changed[position] ^= 1
    return bytes(changed)


# Each gets the messages of a link as lists of frames: its greeting, a small one, a large one and a small one.
FAULTS = {
    "a changed position": lambda hello, a, b, c: [a, [flip(b[0], 8), b[1]], c],
    "a changed header": lambda hello, a, b, c: [a, [flip(b[0], wire.PREFIX.size), b[1]], c],
    "changed data": lambda hello, a, b, c: [a, [b[0], flip(b[1], 1000)], c],
    "data left out": lambda hello, a, b, c: [a, [b[0], b""], c],
    "a message left out": lambda hello, a, b, c: [a, c],
    "a repeat": lambda hello, a, b, c: [a, a, b],
    "a repeat from the start": lambda hello, a, b, c: [a, hello, a],
    "an end in clear": lambda hello, a, b, c: [a, [b[0][:8] + wire.PREFIX.pack(0, 0, 0, wire.END)[8:]]],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_disturbed_link_delivers_nothing_wrong_and_loses_its_peer(make, monkeypatch, fault):
    sender, receiver = pair(make, "encrypted")
    sender.send(1, 0, b"first")
    link, frames = sender._links[1, 0], []
    with monkeypatch.context() as patch:
        patch.setattr(link, "_put", lambda frame, *_, **__: frames.append(frame) or True)
        link.introduce()
        for header, data in [(b"a", b""), (b"b", LARGE), (b"c", b"")]:
            sender.send(1, 0, header, data)
    for message in FAULTS[fault](frames[:1], frames[1:2], frames[2:4], frames[4:]):
        link._socket.send_multipart(message)
    assert [take(receiver)[1], take(receiver)[1]] == [b"first", b"a"]
    for loss in (take(receiver), take(receiver, 1)):
        assert isinstance(loss, PeerLost) and "altered, repeated or lost" in loss.reason and not loss.orderly
    assert "given this worker up" in take(sender).reason


def test_an_overheard_card_opens_no_link_in_clear(make):
    neighbour, receiver = pair(make, "shared")
    neighbour.send(1, 0, b"first")
    link = neighbour._links[1, 0]
    link._socket.send(wire.PREFIX.pack(7, 0, 0, wire.HELLO) + link._hello)
    link._socket.send(wire.PREFIX.pack(7, 0, 0, wire.INLINE) + b"stranger")
    assert take(receiver)[1] == b"first"
    assert receiver.receive(0, 0.2) is None


@pytest.mark.parametrize("after_frames", [0, 1])
def test_a_send_that_ctrl_c_cuts_short_costs_only_its_message(make, monkeypatch, after_frames):
    sender, receiver = pair(make, "encrypted")
    sender.send(1, 0, b"first")
    link, interrupts = sender._links[1, 0], iter([False] * after_frames + [True])

    def put(*args, **kwargs):
        if next(interrupts, False):
            raise KeyboardInterrupt
        return OutgoingLink._put(link, *args, **kwargs)

    monkeypatch.setattr(link, "_put", put)
    with pytest.raises(KeyboardInterrupt):
        sender.send(1, 0, b"cut short", LARGE)
    sender.send(1, 0, b"last", LARGE)
    assert [take(receiver), take(receiver)] == [(0, b"first", b""), (0, b"last", LARGE)]


def test_each_link_direction_and_epoch_has_its_own_key(make, monkeypatch):
    monkeypatch.setattr(cipher, "_MESSAGES_PER_KEY", 2)
    keys, derive = set(), encryption.derive_key
    for module in (encryption, cipher):
        monkeypatch.setattr(module, "derive_key", lambda *parts: keys.add(key := derive(*parts)) or key)
    first, second = pair(make, "encrypted")
    second.connect(0, 30)
    for sender, receiver, channel in [(first, second, 0), (first, second, 1), (second, first, 0)]:
        for number in range(3):
            sender.send(receiver.rank, channel, b"%d" % number)
            assert take(receiver, channel)[1] == b"%d" % number
    assert len(keys) == 3 * 3  # for each link: its own, and those of two epochs
