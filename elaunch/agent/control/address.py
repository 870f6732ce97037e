"""The agents' local sockets. Their names are abstract, so they vanish with the agent and need no folder."""

import os
import socket
import zlib

from elaunch.auth import peer_of

SCOPE_VARIABLE = "ELAUNCH_SCOPE"
VERB = "control"


def new_address() -> str:
    return f"\0{_prefix()}{os.getpid()}.{os.urandom(4).hex()}"


def local_addresses() -> list[str]:
    """Lists the sockets named for this user. Anyone can take such a name, so check `is_own_user` too."""
    start = "@" + _prefix()
    with open("/proc/net/unix", errors="replace") as table:
        names = {fields[7] for line in table if len(fields := line.split()) == 8}
    return sorted("\0" + name[1:] for name in names if name.startswith(start))


def is_own_user(sock: socket.socket) -> bool:
    """Returns whether the peer has our uid and pid namespace. Containers can share a network and a uid."""
    pid, uid, _ = peer_of(sock)
    # The kernel gives a pid only for a process of this namespace, or of one nested in it.
    if uid != os.geteuid() or not pid:
        return False
    try:
        return _namespace_depth(pid) == _namespace_depth("self")
    except OSError:
        return False


def _namespace_depth(pid: int | str) -> int:
    with open(f"/proc/{pid}/status", "rb") as status:
        return sum(len(line.split()) for line in status if line.startswith(b"NSpid:"))


def _prefix() -> str:
    return f"elaunch/{os.geteuid()}/{zlib.crc32(os.fsencode(os.environ.get(SCOPE_VARIABLE, ''))):08x}/"
