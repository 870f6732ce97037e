"""The keeper: the parent of every worker, and the subreaper of all that they start.

It is a process of its own so that it can clean up after an agent that was killed. It runs with every signal
blocked, under `python -I -S`, and imports little, to start fast and stay small.

Usage: keeper_main.py FOLDER, with the agent's socket on descriptor 3. FOLDER is removed at the end.
"""

import ctypes
import marshal
import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
    from typing import Any
else:  # the public modules import enum, which doubles our start-up time
    import _signal as signal
    import _socket as socket

AGENT_FD = 3
KILL_TIMEOUT_S = 10.0
MAX_FDS = 16

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RECHECK_S = 0.05  # the death of a grandchild sends us no signal
_prctl = ctypes.CDLL(None).prctl


def become_subreaper() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def children(pid: int) -> list[int]:
    if not os.path.exists("/proc/thread-self/children"):  # a kernel without CONFIG_PROC_CHILDREN
        return [int(p) for p in os.listdir("/proc") if p.isdigit() and _stat(int(p))[1:2] == [b"%d" % pid]]
    found: list[int] = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            found += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
    except OSError:
        pass
    return found


def descendants(spared: "set[int]") -> list[int]:
    """Without the spared processes and what is beneath them."""
    found = [os.getpid()]
    for pid in found:
        found += [child for child in children(pid) if child not in spared]
    return found[1:]


def send_signal(pid: int, signum: int) -> None:
    try:  # noqa: SIM105 - contextlib is slow to import
        os.kill(pid, signum)
    except OSError:
        pass


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _stat(pid: int) -> list[bytes]:
    """State, parent, process group and so on."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0


class Keeper:
    def __init__(self) -> None:
        self._agent = socket.socket(fileno=AGENT_FD)
        self._woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._spared: set[int] = set()
        self._stuck: set[int] = set()
        self._sweep: tuple[set[int], float] | None = None  # the groups to wait for, and until when
        self._sweep_requests: list[int] = []
        os.set_inheritable(AGENT_FD, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def serve(self) -> None:
        """Until the agent is gone."""
        while True:
            ready = select.select([AGENT_FD, self._woken], [], [], _RECHECK_S if self._sweep else None)[0]
            self._reap()
            if AGENT_FD in ready and not self._take_request():
                return
            if self._sweep and (left := self._sweep_once(*self._sweep)) is not None:
                self._sweep = None
                while self._sweep_requests:
                    self._tell("reply", self._sweep_requests.pop(), left)
                    left = []  # so that each is named once

    def kill_all(self) -> None:
        self._spared.clear()
        now = time.monotonic()
        while self._sweep_once(set(), now) is None:
            select.select([self._woken], [], [], _RECHECK_S)
            self._reap()

    def _take_request(self) -> bool:
        try:
            data, ancillary, _, _ = self._agent.recvmsg(
                65536, socket.CMSG_SPACE(4 * MAX_FDS), socket.MSG_CMSG_CLOEXEC
            )
        except OSError:
            return False
        if not data:
            return False
        fds = [fd for _, _, packed in ancillary for fd in memoryview(packed).cast("i")]
        verb, number, *arguments = marshal.loads(data)
        if verb == "spawn":
            self._tell("reply", number, self._spawn(marshal.loads(_read(f"/proc/self/fd/{fds[0]}")), fds[1:]))
        elif verb == "claim":
            self._tell("reply", number, self._claim(*arguments))
        elif verb == "signal":
            self._signal(*arguments)
        elif verb == "sweep":
            self._sweep = (set(arguments[0]), time.monotonic() + arguments[1])
            self._sweep_requests.append(number)
        for fd in fds:
            os.close(fd)
        return True

    def _tell(self, *message: object) -> None:
        try:  # noqa: SIM105
            self._agent.send(marshal.dumps(message))  # type: ignore[arg-type]
        except OSError:
            pass  # the agent is gone, as the next read will show

    def _reap(self) -> None:
        try:  # noqa: SIM105
            os.read(self._woken, 4096)
        except BlockingIOError:
            pass
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._spared.discard(ended[0])
                self._stuck.discard(ended[0])
                self._tell("exited", ended[0], os.waitstatus_to_exitcode(ended[1]))
        except ChildProcessError:
            pass

    def _claim(self, pid: int, spared: bool) -> "int | None":
        if spared and pid in descendants(set()):
            self._spared.add(pid)
            return pid
        return pid if _stat(pid)[1:2] == [b"%d" % os.getpid()] else None

    def _signal(self, pids: list[int], signum: int, whole_group: bool) -> None:
        """Only our own descendants, since a pid that has been reaped may now be a stranger's."""
        ours = descendants(set())
        targets = set(map(_group_of, ours)) if whole_group else set(ours)
        for pid in pids:
            if pid in targets:
                send_signal(-pid if whole_group else pid, signum)

    def _sweep_once(self, groups: set[int], patient_until: float) -> "list[tuple[int, str]] | None":
        """None while there is more to wait for. Otherwise the processes that would not die, with their states."""
        left, now = descendants(self._spared | self._stuck), time.monotonic()
        if now < patient_until and any(_group_of(pid) in groups for pid in left):
            return None
        for pid in left:
            send_signal(pid, signal.SIGKILL)
        if left and now < patient_until + KILL_TIMEOUT_S:
            return None
        self._stuck.update(left)
        return [(pid, b"".join(_stat(pid)[:1]).decode()) for pid in left]

    def _spawn(self, request: "dict[str, Any]", fds: list[int]) -> "int | str":
        """The pid, or why there is none."""
        keeper = os.getpid()
        try:
            errors, report = os.pipe()
        except OSError as error:
            return str(error)
        try:
            pid = os.fork()
        except OSError as error:
            os.close(errors)
            os.close(report)
            return str(error)
        if pid == 0:
            try:
                report = _above(report, len(fds))
                _become(request, fds, keeper)
            except BaseException as error:
                os.write(report, str(getattr(error, "strerror", None) or error).encode())
            finally:
                os._exit(127)
        os.close(report)
        problem = os.read(errors, 4096).decode()
        os.close(errors)
        if request["spared"]:
            self._spared.add(pid)
        return problem or pid


def _above(fd: int, floor: int) -> int:
    while fd < floor:
        fd = os.dup(fd)
    return fd


def _become(request: "dict[str, Any]", fds: list[int], keeper: int) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != keeper:
        return
    signal.set_wakeup_fd(-1)
    for target, fd in enumerate([_above(fd, len(fds)) for fd in fds]):
        os.dup2(fd, target)
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and exec would keep so
        signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execve(request["program"], request["argv"], request["env"])


def _remove_tree(path: str) -> None:
    if os.path.islink(path):  # a cleaner removed ours, and this is someone else's
        return
    for parent, _, files in os.walk(path, topdown=False):
        try:
            for name in files:
                os.unlink(os.path.join(parent, name))
            os.rmdir(parent)
        except OSError:
            pass


if __name__ == "__main__":
    os.closerange(AGENT_FD + 1, 2**20)
    become_subreaper()
    the_keeper = Keeper()
    try:
        the_keeper.serve()
    finally:
        the_keeper.kill_all()
        _remove_tree(sys.argv[1])
    os._exit(0)
