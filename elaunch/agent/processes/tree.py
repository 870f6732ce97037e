"""Finds and kills a process's descendants. The keeper loads this file by path, so it imports only `os`."""

import os

_SIGKILL = 9
_SIGINT_AND_SIGTERM = 1 << 1 | 1 << 14  # as /proc writes a set of signals


def children(pid: int) -> list[int]:
    if not os.path.exists("/proc/thread-self/children"):  # a kernel without CONFIG_PROC_CHILDREN
        return [int(p) for p in os.listdir("/proc") if p.isdigit() and parent_of(int(p)) == pid]
    found: list[int] = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            found += map(int, read(f"/proc/{pid}/task/{thread}/children").split())
    except OSError:
        pass
    return found


def descendants(spared: "set[int]") -> list[int]:
    """Returns this process's descendants, without the spared ones and what is beneath them."""
    found = [os.getpid()]
    for pid in found:
        found += [child for child in children(pid) if child not in spared]
    return found[1:]


def is_descendant(pid: int) -> bool:
    """Returns whether the process is beneath this one. A walk downwards would miss one that is being adopted."""
    me, ancestor = os.getpid(), pid
    while (parent := parent_of(ancestor)) != me:
        if parent:
            ancestor = parent
        elif ancestor == pid or state_of(ancestor):  # It is gone itself, or this is the top of the tree.
            return False
        else:  # An ancestor has just ended, and its children have a new parent.
            ancestor = pid
    return True


def parent_of(pid: int) -> int:
    """Returns the parent's pid, or 0 for a process that is gone."""
    fields = _stat(pid)
    return int(fields[1]) if fields else 0


def state_of(pid: int) -> str:
    """Returns the letter that ps shows, or nothing for a process that is gone."""
    return b"".join(_stat(pid)[:1]).decode()


def cpu_ticks_of(pid: int) -> int:
    return sum(map(int, _stat(pid)[11:13]))


def group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0


def session_of(pid: int) -> int:
    try:
        return os.getsid(pid)
    except OSError:
        return 0


def status_of(pid: int) -> "dict[bytes, bytes]":
    """Returns the fields of /proc/PID/status, or none for a process that is gone."""
    return dict(line.partition(b":\t")[::2] for line in read(f"/proc/{pid}/status").splitlines())


def is_resource_tracker(pid: int) -> bool:
    """Recognises Python's or joblib's process that removes shared memory and semaphores after their program."""
    status = status_of(pid)
    unheard = int(status.get(b"SigIgn", b"0"), 16) | int(status.get(b"SigBlk", b"0"), 16)
    # Reading the command line of a process that is stuck in a driver would hang, so this rules out most first.
    if unheard & _SIGINT_AND_SIGTERM != _SIGINT_AND_SIGTERM or status[b"Threads"] != b"1":
        return False
    *_, option, code, _ = b"", b"", *read(f"/proc/{pid}/cmdline").split(b"\0")
    return option == b"-c" and b".resource_tracker import main" in code


def is_torch_shm_manager(pid: int) -> bool:
    """Recognises torch's resource tracker, which lingers for 2 s after its last client, and then cleans up."""
    return read(f"/proc/{pid}/comm") == b"torch_shm_manag\n"


def send_signal(pid: int, signum: int = _SIGKILL) -> None:
    try:  # noqa: SIM105 - contextlib is slow to import
        os.kill(pid, signum)
    except OSError:
        pass


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat after the name: state, parent, process group and so on."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
