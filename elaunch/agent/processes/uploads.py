"""Finds uploads in progress. The kernel's count of a process's written bytes leaves out what `send` writes."""

from collections.abc import Iterable

from elaunch.agent.processes import tree
from elaunch.agent.processes.condition import open_files

_MIN_QUEUED_BYTES = 2**14  # A heartbeat or a poll sends less.


def send_queues(pids: Iterable[int]) -> set[tuple[str, int]]:
    """Returns the processes' TCP sockets on which much data waits to be sent, each with the number of bytes."""
    sockets = {each for pid in pids for each in open_files(pid) if each.startswith("socket:")}
    found = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6") if sockets else ():
        for fields in map(str.split, tree.read(table).decode().splitlines()[1:]):
            socket, queued_bytes = f"socket:[{fields[9]}]", int(fields[4].partition(":")[0], 16)
            if socket in sockets and queued_bytes >= _MIN_QUEUED_BYTES:
                found.add((socket, queued_bytes))
    return found
