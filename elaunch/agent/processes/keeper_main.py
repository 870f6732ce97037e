"""The keeper: the parent of every worker, and the subreaper of all that they start.

It is a process of its own so that it can kill the workers of an agent that was killed or stands still. So it never
waits for the agent, or for a program to start. It runs with signals blocked, under `python -I -S`, and imports
little, to start fast and stay small.

The agent's socket is on descriptor 3. A request is (verb, number, *arguments), and gets ("reply", number, value).
The keeper also sends ("exited", pid, code), ("failing", 0, 0) and ("fenced", 0, 0).
"""

import marshal
import os
import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING or __package__:
    import signal
    import socket
    from typing import Any

    from elaunch import linux
    from elaunch.agent.processes import tree
else:  # the public modules import enum, and our packages import much more
    import _signal as signal
    import _socket as socket

    import linux
    import tree

AGENT_FD = 3
KILL_TIMEOUT_S = 10.0
CLEANUP_TIMEOUT_S = 3.0  # for a resource tracker, once the rest is killed
MAX_FDS = 16

_FAILING_SIGNAL = signal.SIGURG  # a worker sends it when it has begun to fail; it harms no other parent
_RECHECK_S = 0.05  # the death of a grandchild sends us no signal
_MAX_SLEEP_S = 1.0  # a time-out does not count a suspended machine's sleep, and the deadline does
_REMOVAL_TIMEOUT_S = 2
_MAX_LISTED = 256
_MAX_GUARDS = (
    min(os.sysconf("SC_OPEN_MAX"), 1024) // 8
)  # Each takes two descriptors, of those that `select` can use.
_NEVER = float("inf")


class Keeper:
    def __init__(self) -> None:
        self._agent = socket.socket(fileno=AGENT_FD)
        self._agent.setblocking(False)
        self._unsent: list[bytes] = []
        self._woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._spared: set[int] = set()
        self._spared_sessions: set[int] = set()  # They tell a spared process's orphans from a worker's.
        self._spawned: set[int] = set()
        self._stuck: set[int] = set()
        self.leaves_running = False
        self._guards: list[linux.GroupGuard] = []  # for the process groups that the next sweep ends
        self._starting: dict[int, tuple[int, int]] = {}  # by error pipe: the request's number, and the pid
        self._early_exits: dict[int, int] = {}  # held back until the agent knows the pid
        self._sweep: tuple[set[int], float] | None = None  # the groups to wait for, and until when
        self._sweep_requests: list[int] = []
        self._deadline = self._fenced_at = _NEVER
        self.folders: list[str] = []
        os.set_inheritable(AGENT_FD, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for signum in (signal.SIGCHLD, _FAILING_SIGNAL):
            signal.signal(signum, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signum])

    def serve(self) -> None:
        """Carries out requests until the agent is gone."""
        while True:
            readable = [AGENT_FD, self._woken, *self._starting]
            ready = select.select(readable, [AGENT_FD] if self._unsent else [], [], self._sleep_s())[0]
            for fd in self._starting.keys() & ready:
                self._finish_spawn(fd)
            self._reap()
            now = time.clock_gettime(time.CLOCK_BOOTTIME)
            if not self._take_requests():  # all of them, since one may move the deadline
                return
            if now >= self._deadline:
                self._fence()
            if self._sweep and (left := self._sweep_once(*self._sweep)) is not None:
                self._sweep = None
                self._drop_guards()
                while self._sweep_requests:
                    self._tell("reply", self._sweep_requests.pop(), left)
                    left = []  # so that each is named once
            self._send_unsent()

    def kill_all(self) -> None:
        self._spared.clear()
        began_at = time.monotonic()
        while self._sweep_once(set(), began_at) is None or (
            tree.descendants(self._stuck) and time.monotonic() < began_at + CLEANUP_TIMEOUT_S
        ):
            select.select([self._woken], [], [], _RECHECK_S)
            self._reap()
        for pid in tree.descendants(self._stuck):
            tree.send_signal(pid)

    def kill_spared(self) -> None:
        """Kills elaunch's own processes, and leaves those of the workers running."""
        self._drop_guards()
        until = time.monotonic() + KILL_TIMEOUT_S
        while (pids := self._spared_and_theirs()) and time.monotonic() < until:
            for pid in pids:
                tree.send_signal(pid)
            select.select([self._woken], [], [], _RECHECK_S)
            self._reap()

    def _spared_and_theirs(self) -> list[int]:
        found = [
            pid
            for pid in tree.descendants(self._stuck)
            if pid in self._spared or tree.session_of(pid) in self._spared_sessions
        ]
        for pid in found:
            found += set(tree.children(pid)).difference(found)
        return found

    def _leftovers(self, of_workers: bool) -> list[int]:
        passed_over = self._spared | self._stuck | set(self._spared_and_theirs() if of_workers else ())
        return [p for p in tree.descendants(passed_over) if not _cleans_up(p) and tree.state_of(p) != "Z"]

    def _kill_adopted(self) -> None:
        seen: set[int] = set()
        while pids := set(tree.descendants(self._spawned)) - seen:  # One may fork just before it is killed.
            seen |= pids
            for pid in pids:
                if not _cleans_up(pid):
                    tree.send_signal(pid)

    def _sleep_s(self) -> "float | None":
        if self._deadline == _NEVER:
            return _RECHECK_S if self._sweep else None
        left_s = self._deadline - time.clock_gettime(time.CLOCK_BOOTTIME)
        return _RECHECK_S if left_s <= 0 else min(left_s, _RECHECK_S if self._sweep else _MAX_SLEEP_S)

    def _take_requests(self) -> bool:
        """Carries out every waiting request. Returns False once the agent is gone."""
        while True:
            try:
                data, ancillary, _, _ = self._agent.recvmsg(
                    65536, socket.CMSG_SPACE(4 * MAX_FDS), socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return True
            except ConnectionResetError:
                continue  # The agent died with replies unread. Its last requests still follow.
            except OSError:
                return False
            if not data:
                return False
            fds = [fd for _, _, packed in ancillary for fd in memoryview(packed).cast("i")]
            self._carry_out(*marshal.loads(data), fds=fds)
            for fd in fds:
                os.close(fd)

    def _carry_out(self, verb: str, number: int, *arguments: "Any", fds: list[int]) -> None:
        if verb == "spawn":
            self._spawn(number, arguments[0], fds)
        elif verb == "claim":
            self._tell("reply", number, self._claim(*arguments))
        elif verb == "sweep":
            self._sweep = (set(arguments[0]), time.monotonic() + arguments[1])
            self._sweep_requests.append(number)
        elif verb == "stuck":
            self._stuck &= set(tree.descendants(self._spared))
            self._tell("reply", number, sorted(self._stuck))
        elif verb == "leftovers":
            # One walk misses a process whose parent ends just then, as when it makes itself a daemon.
            left = self._leftovers(*arguments) or self._leftovers(*arguments)
            self._tell("reply", number, left[:_MAX_LISTED])
        elif verb == "kill adopted":
            self._kill_adopted()
        elif verb == "leave":
            self.leaves_running = True
        elif verb == "ping":
            self._tell("reply", number, None)
        elif verb == "signal":
            self._signal(*arguments)
        elif verb == "deadline":
            self._deadline = arguments[0]
        elif verb == "folders":
            self.folders = arguments[0]

    def _tell(self, *message: object) -> None:
        self._unsent.append(marshal.dumps(message))  # type: ignore[arg-type]

    def _send_unsent(self) -> None:
        try:
            while self._unsent:
                self._agent.send(self._unsent[0])
                del self._unsent[0]
        except OSError:
            pass  # the agent is not reading, or is gone, as the next read will show

    def _reap(self) -> None:
        try:
            if _FAILING_SIGNAL in os.read(self._woken, 65536):
                self._tell("failing", 0, 0)
        except BlockingIOError:
            pass
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid in self._spared:
                    self._spared.remove(pid)
                    self._forget_empty_sessions()
                self._spawned.discard(pid)
                self._stuck.discard(pid)
                if any(pid == starting for _, starting in self._starting.values()):
                    self._early_exits[pid] = code
                else:
                    self._tell("exited", pid, code)
        except ChildProcessError:
            pass

    def _forget_empty_sessions(self) -> None:
        """Forgets them, since their numbers may come to name other sessions."""
        self._spared_sessions &= {*self._spared, *map(tree.session_of, tree.descendants(set()))}

    def _claim(self, pid: int, spared: bool) -> "int | None":
        if spared and tree.is_descendant(pid):
            self._spared.add(pid)
            self._spared_sessions.add(tree.session_of(pid) or pid)
            return pid
        if tree.parent_of(pid) != os.getpid():
            return None
        self._spared.discard(pid)
        self._spared_sessions.discard(pid)
        self._guard(pid)
        return pid

    def _guard(self, group: int) -> None:
        """Has the group told to end if the keeper is killed, since the agent may be killed with it."""
        # Unlike SIGKILL, this lets Python's resource tracker remove the shared memory of the rest.
        try:
            if len(self._guards) < _MAX_GUARDS:
                self._guards.append(linux.GroupGuard(group, signal.SIGTERM))
        except OSError:
            pass  # There is no descriptor left. The worker itself still dies with the keeper.

    def _drop_guards(self) -> None:
        while self._guards:
            self._guards.pop().close()

    def _signal(self, pids: list[int], signum: int, whole_group: bool) -> None:
        """Signals only our own descendants, since a pid that has been reaped may now be a stranger's."""
        ours, wanted = tree.descendants(set()), set(pids)
        if not whole_group:
            targets = [pid for pid in ours if pid in wanted]
        elif signum == signal.SIGKILL:
            targets = [pid for pid in ours if tree.group_of(pid) in wanted and not _cleans_up(pid)]
        else:
            targets = [-group for group in wanted & set(map(tree.group_of, ours))]
        for target in targets:
            tree.send_signal(target, signum)

    def _fence(self) -> None:
        """Kills the workers. It runs until the deadline is moved, since an agent that wakes may still start some."""
        left = [pid for pid in tree.descendants(self._spared | self._stuck) if not _cleans_up(pid)]
        for pid in left:
            tree.send_signal(pid)
        if left and self._fenced_at != self._deadline:
            self._fenced_at = self._deadline
            self._tell("fenced", 0, 0)

    def _sweep_once(self, groups: set[int], patient_until: float) -> "list[tuple[int, str]] | None":
        """Returns None while there is more to wait for, then the processes that would not die, with their states."""
        left = [p for p in tree.descendants(self._spared | self._stuck) if not tree.is_torch_shm_manager(p)]
        now = time.monotonic()
        if now < patient_until and any(tree.group_of(pid) in groups for pid in left):
            return None
        for pid in left:
            if now > patient_until + CLEANUP_TIMEOUT_S or not tree.is_resource_tracker(pid):
                tree.send_signal(pid)
        if left and now < patient_until + KILL_TIMEOUT_S:
            return None
        self._stuck.update(left)
        return [(pid, tree.state_of(pid)) for pid in left]

    def _spawn(self, number: int, fd_count: int, fds: list[int]) -> None:
        """Starts a program. The reply, its pid or why it has none, comes when `exec` has ended, which may be never."""
        keeper = os.getpid()
        pipe: list[int] = []
        try:
            if len(fds) != fd_count:  # the kernel drops those that we have no room for
                raise OSError(24, os.strerror(24))
            request = marshal.loads(os.pread(fds[0], os.fstat(fds[0]).st_size, 0))
            pipe += os.pipe()
            pid = os.fork()
        except OSError as error:
            for fd in pipe:
                os.close(fd)
            self._tell("reply", number, error.strerror)
            return
        errors, report = pipe
        if pid == 0:
            try:
                self._agent.close()  # or a child that hangs in exec would hide the keeper's death
                report = _above(report, len(fds))
                _become(request, fds[1:], keeper)
            except BaseException as error:
                os.write(report, str(getattr(error, "strerror", None) or error).encode())
            finally:
                os._exit(127)
        os.close(report)
        self._spawned.add(pid)
        if request["spared"]:
            self._spared.add(pid)
            self._spared_sessions.add(pid)
        else:
            self._spared_sessions.discard(pid)
            self._guard(pid)
        self._starting[errors] = number, pid

    def _finish_spawn(self, errors: int) -> None:
        number, pid = self._starting.pop(errors)
        self._tell("reply", number, os.read(errors, 4096).decode(errors="replace") or pid)
        os.close(errors)
        if pid in self._early_exits:
            self._tell("exited", pid, self._early_exits.pop(pid))


def _cleans_up(pid: int) -> bool:
    return tree.is_resource_tracker(pid) or tree.is_torch_shm_manager(pid)


def _above(fd: int, floor: int) -> int:
    while fd < floor:
        fd = os.dup(fd)
    return fd


def _become(request: "dict[str, Any]", fds: list[int], keeper: int) -> None:
    os.setsid()
    linux.signal_at_parent_death(signal.SIGKILL)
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
    os.execvpe(request["argv"][0], request["argv"], request["env"])


def main() -> None:
    os.setsid()
    linux.close_from(AGENT_FD + 1)
    linux.become_subreaper()
    __import__("warnings")  # os.execvpe needs it, and each child would import it anew
    keeper = Keeper()
    try:
        keeper.serve()
    finally:
        if keeper.leaves_running:
            keeper.kill_spared()
        else:
            keeper.kill_all()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # it ends us if a folder's file system hangs
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        for folder in reversed(keeper.folders):
            signal.alarm(_REMOVAL_TIMEOUT_S)
            if os.path.lexists(folder):  # the agent has usually removed it, and shutil is slow to import
                __import__("shutil").rmtree(folder, ignore_errors=True)  # it follows no link
    os._exit(0)
