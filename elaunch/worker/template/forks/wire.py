"""Messages between the agent and a template, on a SOCK_SEQPACKET socket. Each body travels as a descriptor."""

from __future__ import annotations

import marshal
import sys

from .... import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Sequence
    from typing import Any
else:
    import _socket as socket

AGENT_FD = 3
MAX_FDS = 64
IDLE_TITLE = "(idle elaunch worker)"  # as `ps` shows a fork that waits for the next round

_MARSHAL_VERSION = 4  # the two ends may be different Pythons


def open_channel(fd: int) -> socket.socket:
    channel = socket.socket(fileno=fd)
    channel.setblocking(True)  # whatever default time-out a library has set
    return channel


def send(channel: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    with open(linux.memfd_create("message"), "w+b") as body:
        body.write(marshal.dumps(message, _MARSHAL_VERSION))
        body.seek(0)
        packed = b"".join(fd.to_bytes(4, sys.byteorder) for fd in (body.fileno(), *fds))
        channel.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)], socket.MSG_NOSIGNAL)


def is_closed(channel: socket.socket) -> bool:
    """Returns whether the other end has been closed, on a channel over which it sends nothing."""
    try:
        return not channel.recv(1, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    _, ancillary, _, _ = channel.recvmsg(1, socket.CMSG_SPACE(4 * (MAX_FDS + 1)), socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, packed in ancillary for fd in memoryview(packed).cast("i")]
    if not fds:
        raise ConnectionError("the other end is gone")
    with open(fds[0], "rb") as body:
        return marshal.loads(body.read()), fds[1:]
