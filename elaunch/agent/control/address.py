"""The agents' local sockets. Their names are abstract, so they vanish with the agent and need no folder."""

import os
import socket
import struct
import zlib

SCOPE_VARIABLE = "ELAUNCH_SCOPE"
VERB = "control"


def new_address() -> str:
    return f"\0{_prefix()}{os.getpid()}.{os.urandom(4).hex()}"


def local_addresses() -> list[str]:
    """Anyone can take such a name, so check `peer_uid` after connecting."""
    start = "@" + _prefix()
    with open("/proc/net/unix", errors="replace") as table:
        names = {fields[7] for line in table if len(fields := line.split()) == 8}
    return sorted("\0" + name[1:] for name in names if name.startswith(start))


def peer_uid(sock: socket.socket) -> int:
    _, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def _prefix() -> str:
    return f"elaunch/{os.geteuid()}/{zlib.crc32(os.fsencode(os.environ.get(SCOPE_VARIABLE, ''))):08x}/"
