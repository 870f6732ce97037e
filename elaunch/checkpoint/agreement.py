"""Without an agent, rank 0 decides and the others read its decisions from the folder that they share.

Each start of rank 0 opens a session: a folder of its own, which the other ranks ask to join. So neither an earlier
start's files nor another job's can be mistaken for this one's.
"""

import atexit
import contextlib
import errno
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from elaunch.checkpoint.backend import WaitNotice, say
from elaunch.checkpoint.commands import with_deadline
from elaunch.checkpoint.records import CheckpointError, Unavailable, digest_of
from elaunch.checkpoint.rules.folder import READ_PATIENCE_S, STALL_S, Place
from elaunch.checkpoint.rules.tasks import FIRST_PAUSE_S
from elaunch.endpoints import is_loopback
from elaunch.timing import backoff

T = TypeVar("T")

TIMEOUT_S = 1800.0  # as torch waits for a collective

_FOLDER = ".elaunch-ranks"
_FORGET_AFTER_S = 7 * 86_400
_LONGEST_PAUSE_S = 0.05
_SAY_AFTER_S = 30.0
_EXIT_STALL_S = 5.0


class Agreement:
    """Passes rank 0's decisions to the other ranks. It calls `make_room` if the folder is too full for them."""

    def __init__(
        self, root: Path, rank: int, world_size: int, is_named: bool, make_room: Callable[[], None]
    ) -> None:
        self._root, self._rank, self._world_size = root, rank, world_size
        self._is_named, self._make_room = is_named, make_room
        job = [os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
        if not job[0] or is_loopback(job[0]):  # such an address does not tell jobs on different hosts apart
            job += [socket.gethostname() if job[0] else "", os.environ.get("SLURM_JOB_ID", "")]
        self._prefix = f"{digest_of([os.fsencode(' '.join(job))])[:12]}-{world_size}-"
        self._offset = 0  # how far the decisions have been read
        self._unread: dict[str, bytes] = {}

    def decide(self, topic: str, kind: Any, decide: Callable[[], T]) -> T:
        if self._world_size == 1:
            return decide()
        log = self._session / "decisions"
        if self._rank == 0:
            try:
                decision = decide()
            except CheckpointError as error:
                self._publish(log, topic, (str(error), None))
                raise
            self._publish(log, topic, ("", decision))
            return decision
        text = self._wait(partial(self._take, log, topic), "rank 0")
        problem, raw = msgspec.json.decode(text, type=tuple[str, msgspec.Raw])
        if problem:
            raise CheckpointError(problem)
        return cast(T, msgspec.json.decode(raw, type=kind))

    def wait_for_all(self, topic: str) -> None:
        """Tell rank 0 that this rank has got so far. Rank 0 waits until all have."""
        if self._world_size > 1:
            self._call(partial(_write, self._session / f"at-{self._rank}", topic))
            for rank in range(1, self._world_size if self._rank == 0 else 0):
                self._wait(partial(_has, self._session / f"at-{rank}", topic), f"rank {rank}")

    def has_finished(self, rank: int) -> bool:
        """Return whether that rank has exited without an exception."""
        return "_session" in vars(self) and self._call((self._session / f"left-{rank}").exists)

    @cached_property
    def _session(self) -> Path:
        sessions, ours = self._root / _FOLDER, os.urandom(8).hex()
        if self._rank:
            asked: set[Path] = set()
            [session] = self._wait(partial(self._join, sessions, ours, asked), "rank 0")
        else:
            session = sessions / (self._prefix + ours)
            self._call(partial(_open, session))
            hellos = (partial(_read, session / f"hello-{rank}") for rank in range(1, self._world_size))
            welcomed = [self._wait(hello, f"rank {rank}") for rank, hello in enumerate(hellos, 1)]
            self._call(partial(_write, session / "welcome", " ".join(welcomed)))
        atexit.register(self._leave, session, os.getpid())
        return session

    def _join(self, sessions: Path, ours: str, asked: set[Path]) -> list[Path]:
        """Ask to join each session that is still open, and return the one that has welcomed this rank."""
        for session in sessions.glob(f"{self._prefix}*"):
            if ours in (welcome := _read(session / "welcome")).split():
                return [session]
            if not welcome and session not in asked:
                with contextlib.suppress(
                    FileNotFoundError, PermissionError
                ):  # it has ended, or is another user's
                    _write(session / f"hello-{self._rank}", ours)
                    asked.add(session)
        return []

    def _leave(self, session: Path, pid: int) -> None:
        """Have the last rank that exits remove the session, and the default folder if that leaves it empty."""

        def leave(_: object) -> None:
            (session / f"left-{self._rank}{'-failed' * hasattr(sys, 'last_value')}").touch()
            if sum(1 for _ in session.glob("left-*")) == self._world_size:
                shutil.rmtree(session)
                session.parent.rmdir()
                if not self._is_named:
                    self._root.rmdir()

        if os.getpid() == pid:
            with contextlib.suppress(OSError, Unavailable):
                with_deadline(Place(bytes(self._root)), _EXIT_STALL_S, leave)

    def _publish(self, log: Path, topic: str, outcome: tuple[str, object]) -> None:
        # The leading line end closes whatever a write that failed has left.
        line = b"\n" + topic.encode() + b" " + msgspec.json.encode(outcome) + b" .\n"

        def append() -> None:
            with open(log, "ab") as file:
                file.write(line)

        self._call(append)

    def _take(self, log: Path, topic: str) -> bytes:
        if topic not in self._unread:
            with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
                file.seek(self._offset)
                for line in file:
                    self._offset += len(line) * line.endswith(b"\n")
                    if line.endswith(b" .\n"):
                        name, _, text = line[:-3].partition(b" ")
                        self._unread[name.decode()] = text
        return self._unread.pop(topic, b"")

    def _wait(self, look: Callable[[], T], whom: str) -> T:
        began_at, pauses, said = time.monotonic(), backoff(0.0005, _LONGEST_PAUSE_S, 1.5), False
        remedy = (
            f"Every rank must make the same calls of elaunch.checkpoint, and must see the same {self._root}."
        )
        while not (found := self._call(look)):
            if (waited_s := time.monotonic() - began_at) > TIMEOUT_S:
                raise CheckpointError(f"rank {self._rank} waited {TIMEOUT_S:g} s for {whom}. {remedy}")
            if waited_s > _SAY_AFTER_S and not said and not self._rank:
                said = True
                say(f"rank 0 is still waiting for {whom}. {remedy}")
            time.sleep(next(pauses))
        return found

    def _call(self, call: Callable[[], T]) -> T:
        """Make a call on the folder with a deadline, and again for a while if it fails."""
        deadline, notice = time.monotonic() + READ_PATIENCE_S, WaitNotice()
        while True:
            try:
                return with_deadline(Place(bytes(self._root)), STALL_S, lambda _: call())
            except (OSError, Unavailable) as error:
                cause = getattr(error, "strerror", None) or error
                problem = CheckpointError(f"the ranks cannot agree through {self._root} ({cause})")
                if time.monotonic() >= deadline:
                    raise CheckpointError(f"{problem}. Mend that folder, or give another.") from None
                notice(problem)
                if getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
                    self._make_room()
            time.sleep(FIRST_PAUSE_S)


def _open(session: Path) -> None:
    session.mkdir(parents=True, exist_ok=True)
    for other in session.parent.iterdir():
        with contextlib.suppress(OSError):
            if (
                time.time() - max(path.stat().st_mtime for path in (other, *other.iterdir()))
                > _FORGET_AFTER_S
            ):
                shutil.rmtree(other)


def _read(path: Path) -> str:
    """Return a text that was written whole, or nothing."""
    try:
        text = path.read_text()
    except FileNotFoundError:
        return ""
    return text[:-1] if text.endswith("\n") else ""


def _has(path: Path, text: str) -> bool:
    return _read(path) == text


def _write(path: Path, text: str) -> None:
    path.write_text(text + "\n")
