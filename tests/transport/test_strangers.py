import contextlib
import socket
import sys
import threading

import msgspec
import pytest
import zmq

from elaunch.errors import ConfigError
from elaunch.transport import (
    MeshClosed,
    security,
    wire,
)
from elaunch.transport.encryption import LinkKeys
from elaunch.transport.link import OutgoingLink
from tests.transport.meshes import KEY, every_route, pair, take


def test_a_mesh_without_a_key_works_but_not_with_one_that_has_a_key(make):
    sender, receiver = pair(make, "encrypted", key=None)
    sender.send(1, 0, b"open")
    assert take(receiver)[1] == b"open"
    with pytest.raises(ConfigError, match="same ELAUNCH_TOKEN"):
        make(2, "encrypted").connect(0, 5)


@every_route
@pytest.mark.parametrize("fault", ["another key", "an earlier incarnation"])
def test_a_link_with_wrong_credentials_is_refused_and_service_goes_on(make, route, fault):
    sender, receiver = pair(make, route)
    key, card = KEY, receiver.card
    if fault == "another key":
        key = b"the key of the last round"
    else:  # as if the port had been reused
        card = msgspec.structs.replace(card, incarnation=card.incarnation + 1, network="")
    with zmq.Context() as context:
        link = OutgoingLink(context, key, sender.card, card, 0, link_keys=LinkKeys(key))
        link.introduce()
        link.send(b"stranger", b"", 0)
        assert link.monitor.poll(30_000) and link.next_event() != zmq.EVENT_HANDSHAKE_SUCCEEDED
        link.close(MeshClosed)
        link.release_ring()
    sender.send(1, 0, b"member")
    assert take(receiver)[1] == b"member"
    assert receiver.receive(0, 0.05) is None


@pytest.mark.parametrize("route", ["tcp", "encrypted"])
def test_clients_that_do_not_authenticate_get_nothing_through(make, route):
    sender, receiver = pair(make, route)
    with socket.create_connection(("127.0.0.1", receiver.card.ports[0]), 30) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with contextlib.suppress(ConnectionError):
            assert any(not browser.recv(4096) for _ in range(10))
    with zmq.Context() as context, context.socket(zmq.PUSH) as plain:
        plain.linger = 0
        with plain.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            plain.connect(receiver.card.tcp_endpoint(0))
            with contextlib.suppress(zmq.Again):  # once it is refused, a blocking send would never return
                plain.send(wire.PREFIX.pack(7, 0, 0, wire.HELLO) + sender.card.sign(KEY), zmq.NOBLOCK)
                plain.send(wire.PREFIX.pack(7, 0, 0, wire.INLINE) + b"stranger", zmq.NOBLOCK)
            assert monitor.poll(30_000)
            plain.disable_monitor()
    sender.send(1, 0, b"member")
    assert take(receiver)[1] == b"member"


def test_a_ticket_works_once(make):
    card = make(0, "tcp").card
    outcomes = []
    with zmq.Context() as context:
        for _ in range(2):
            with context.socket(zmq.PUSH) as client:
                security.present_ticket(client, KEY, card.incarnation, 7, 1, (-1, -1))
                events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
                with client.get_monitor_socket(events, f"inproc://try{len(outcomes)}") as monitor:
                    client.connect(card.tcp_endpoint(0))
                    outcomes.append(int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder))
                    client.disable_monitor()
    assert outcomes == [zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_DISCONNECTED]


@contextlib.contextmanager
def relay(port, seen):
    """Passes one connection on to `port`, and records what the client sends."""

    def pump(source, target, record):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                record += data
                target.sendall(data)

    def serve():
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
            threading.Thread(target=pump, args=(server, client, bytearray()), daemon=True).start()
            pump(client, server, seen)
            with contextlib.suppress(OSError):  # the receiver may have closed first
                server.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


@pytest.mark.parametrize("route", ["tcp", "encrypted"])
def test_the_key_never_travels_and_encryption_hides_the_data(make, route):
    sender, receiver, seen = make(0, route), make(1, route), bytearray()
    with relay(receiver.card.ports[0], seen) as port:
        detour = msgspec.structs.replace(receiver.card, ports=(port, *receiver.card.ports[1:]))
        make.store.set("card/1", detour.sign(KEY))
        sender.connect(1, 5)
        for data in (b"private words", b"private words" * 10_000):
            sender.send(1, 0, b"private words", data)
            assert take(receiver) == (0, b"private words", data)
    assert (b"private words" in seen) == (route == "tcp")
    assert KEY not in seen and KEY.hex().encode() not in seen
