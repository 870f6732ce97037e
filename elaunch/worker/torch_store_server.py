"""Imports torch once, and then forks a server of torch's own `TCPStore` for each round that needs one.

Usage: python torch_store_server.py FOLDER, where a worker found torch. Each request on descriptor 3 is "HOST PORT",
with a listening socket and a channel. The server sends its pid down the channel, and waits for a byte. It sends
another once the store answers, and serves until it is killed.
"""

from __future__ import annotations

import array
import os
import signal
import socket
import sys
from typing import Any


def serve(store_type: Any, request: bytes, listener: int, channel: int) -> None:
    host, _, port = request.decode().rpartition(" ")
    os.write(channel, b"%d" % os.getpid())
    if os.read(channel, 1):
        _store = store_type(
            host, int(port), is_master=True, wait_for_workers=False, master_listen_fd=listener
        )
        os.write(channel, b".")
        while True:
            signal.pause()


def main() -> None:
    sys.path[:] = [path for path in (*sys.path, sys.argv[1]) if path and path != os.path.dirname(__file__)]
    from torch.distributed import TCPStore

    requests = socket.socket(fileno=3)
    while True:
        request, attached, _, _ = requests.recvmsg(4096, socket.CMSG_LEN(8))
        if not request:
            return
        fds = array.array("i", attached[0][2])
        if not (child := os.fork()):
            if os.fork():  # The keeper then adopts the server, and learns of its exit.
                os._exit(0)
            os.setsid()
            requests.close()
            serve(TCPStore, request, *fds)
            return
        for fd in fds:
            os.close(fd)
        os.waitpid(child, 0)


if __name__ == "__main__":
    main()
