import pytest

from elaunch.transport import (
    LinkOptions,
    Message,
)
from tests.support.waiting import wait_until

KEY = b"the key of this round"
ROUTES = {
    "shared": LinkOptions(tcp_only=False),
    "tcp": LinkOptions(tcp_only=True, encrypt=False),
    "encrypted": LinkOptions(tcp_only=True, encrypt=True),
}
every_route = pytest.mark.parametrize("route", ROUTES)


def pair(make, route="shared", **kwargs):
    first, second = make(0, route, **kwargs), make(1, route, **kwargs)
    first.connect(1, 30)
    return first, second


def take(mesh, channel=0):
    item = wait_until(lambda: mesh.receive(channel, 1), "a message")
    return (item.peer, item.header, bytes(item.data)) if isinstance(item, Message) else item
