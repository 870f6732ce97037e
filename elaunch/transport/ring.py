"""The shared memory of one link: a ring that the sender writes and the receiver maps through /proc.

A ring is an anonymous file. The kernel frees it with its last user, however that one ends, and it takes no
room in /dev/shm. Pages are allocated on first use.
"""

import mmap
import os

from elaunch.transport.wire import WINDOW_BYTES


def _name(link_id: int) -> str:
    return f"elaunch-ring-{link_id:016x}"


def create(link_id: int, peer_pid: int) -> tuple[int, memoryview] | None:
    """A new ring and its descriptor; None where the system has none, or the peer could not open it."""
    fd = -1
    try:
        # The kernel hides the descriptors of undumpable processes, and a sandbox may hide everyone's.
        os.readlink(f"/proc/{peer_pid}/exe")
        if os.stat("/proc/self/fd").st_uid != os.geteuid():
            return None
        fd = os.memfd_create(_name(link_id))
        os.ftruncate(fd, WINDOW_BYTES)
        return fd, memoryview(mmap.mmap(fd, WINDOW_BYTES))
    except OSError:
        if fd >= 0:
            os.close(fd)
        return None


def attach(link_id: int, pid: int, fd: int) -> memoryview | None:
    """The sender's ring, read-only; None if the sender has gone."""
    path = f"/proc/{pid}/fd/{fd}"
    try:
        if not os.readlink(path).startswith(f"/memfd:{_name(link_id)}"):
            return None
        with open(path, "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), WINDOW_BYTES, prot=mmap.PROT_READ))
    except (OSError, ValueError):
        return None
