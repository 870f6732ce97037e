"""Has rank 0 decide when there is no agent, and the others read its decisions from the storage that they share.

Each start of rank 0 opens a session: a folder of its own, which the other ranks ask to join. So neither an earlier
start's files nor another job's can be mistaken for this one's. Decisions are lines on numbered pages. A page is put
again with each new line, since buckets cannot append.
"""

import contextlib
import errno
import math
import os
import re
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import msgspec

from elaunch.checkpoint.backend import WaitNotice, say
from elaunch.checkpoint.commands import with_deadline
from elaunch.checkpoint.records import CheckpointError, Unavailable
from elaunch.checkpoint.rules.folder import READ_PATIENCE_S, STALL_S, Place
from elaunch.checkpoint.rules.tasks import FIRST_PAUSE_S
from elaunch.checkpoint.storage import Storage
from elaunch.checkpoint.unplaced import job_identity
from elaunch.timing import backoff

T = TypeVar("T")

TIMEOUT_S = 1800.0  # as torch waits for a collective

_FOLDER = ".elaunch-ranks"
_TIME = re.compile(r"-at-(\d{1,12})$", re.ASCII)  # ends a session's name, and that of its sign of life
_LEFT = re.compile(r"left-(\d{1,9})-(well|failed)", re.ASCII)
_FORGET_AFTER_S = 7 * 86_400
_SHOW_LIFE_EVERY_S = 86_400
_PAGE_BYTES = 8 * 2**10  # a page ends with the line that reaches this size
_LONGEST_PAUSE_S = 0.05
_SAY_AFTER_S = 30.0
_PROBE_EVERY_S = 5.0
_EXIT_STALL_S = 5.0


class Agreement:
    """Passes rank 0's decisions to the other ranks. It calls `make_room` if the folder is too full for them."""

    def __init__(
        self, root: Place, rank: int, world_size: int, is_named: bool, make_room: Callable[[], None]
    ) -> None:
        self._root, self._rank, self._world_size = root, rank, world_size
        self._is_named, self._make_room = is_named, make_room
        self._prefix = f"{job_identity()[:12]}-{world_size}-"
        self._probe_at = math.inf
        self._page_number, self._page = 0, b""  # as far as it has been written or read
        self._unread: dict[str, bytes] = {}
        self._alive_at = time.time()
        self._decided_alone: tuple[str, object] | None = None

    def decide(self, topic: str, kind: Any, decide: Callable[[], T]) -> T:
        if self._world_size == 1:
            return decide()
        session = self._session
        if self._rank == 0:
            try:
                decision = decide()
            except CheckpointError as error:
                self._publish(session, topic, (str(error), None))
                raise
            self._publish(session, topic, ("", decision))
            return decision
        text = self._wait(partial(self._take, session, topic), "rank 0")
        problem, raw = msgspec.json.decode(text, type=tuple[str, msgspec.Raw])
        if problem:
            raise CheckpointError(problem)
        return cast(T, msgspec.json.decode(raw, type=kind))

    def wait_for_all(self, topic: str) -> None:
        """Tell rank 0 that this rank has got so far. Rank 0 waits until all have."""
        if self._world_size > 1:
            self._call(partial(_write, f"{self._session}/at-{self._rank}", topic))
            for rank in range(1, self._world_size if self._rank == 0 else 0):
                self._wait(partial(_has, f"{self._session}/at-{rank}", topic), f"rank {rank}")

    def note_decided_alone(self, topic: str, decision: object) -> None:
        """Pass this on once a session begins. Another rank may have found the folder writable, and be waiting."""
        self._decided_alone = topic, decision
        if "_session" in vars(self):
            self._catch_up(self._session)

    def ranks_that_left(self) -> dict[int, bool]:
        """Return the ranks that have exited, each with whether it did so without an exception."""
        if "_session" not in vars(self):
            return {}
        try:
            names = with_deadline(self._root, _EXIT_STALL_S, lambda storage: storage.list(self._session))
        except OSError as error:
            raise Unavailable(str(error)) from None
        return {int(match[1]): match[2] == "well" for match in map(_LEFT.fullmatch, names) if match}

    def leave(self, is_well: bool) -> None:
        """Have the last rank that exits remove the session, and the default folder if that leaves it empty."""

        def leave(storage: Storage) -> None:
            _write(f"{self._session}/left-{self._rank}-{'well' if is_well else 'failed'}", "", storage)
            if sum(bool(_LEFT.fullmatch(name)) for name in storage.list(self._session)) == self._world_size:
                _remove(self._session, storage)
                storage.delete(f"{_FOLDER}/")
                if not self._is_named:
                    os.rmdir(self._root.path)

        if "_session" in vars(self):
            with contextlib.suppress(OSError, Unavailable):
                with_deadline(self._root, _EXIT_STALL_S, leave)

    @cached_property
    def _session(self) -> str:
        ours = os.urandom(8).hex()
        if self._rank:
            self._probe_at = time.monotonic() + _PROBE_EVERY_S
            session = self._wait(partial(self._join, ours, set()), "rank 0")
        else:
            session = f"{_FOLDER}/{self._prefix}{ours}-at-{time.time():.0f}"
            self._call(partial(_write, f"{session}/at-0", ""))
            self._call(_forget_old_sessions)
            hellos = (partial(_read, f"{session}/hello-{rank}") for rank in range(1, self._world_size))
            welcomed = [self._wait(hello, f"rank {rank}") for rank, hello in enumerate(hellos, 1)]
            self._call(partial(_write, f"{session}/welcome", " ".join(welcomed)))
        self._catch_up(session)
        return session

    def _catch_up(self, session: str) -> None:
        if self._decided_alone and self._rank:
            self._call(partial(_write, f"{session}/at-{self._rank}", self._decided_alone[0]))
        elif self._decided_alone:
            self._publish(session, self._decided_alone[0], ("", self._decided_alone[1]))

    def _join(self, ours: str, asked: set[str], storage: Storage) -> str:
        """Ask to join each session that is still open, and return the one that has welcomed this rank."""
        for session in (
            f"{_FOLDER}/{name}" for name in storage.list(_FOLDER) if name.startswith(self._prefix)
        ):
            if ours in (welcome := _read(f"{session}/welcome", storage)).split():
                return session
            if not welcome and session not in asked:
                with contextlib.suppress(
                    FileNotFoundError, PermissionError
                ):  # it has ended, or is another user's
                    _write(f"{session}/hello-{self._rank}", ours, storage)
                    asked.add(session)
        if time.monotonic() >= self._probe_at:  # rank 0 may be late because nobody can write here
            _write(probe := f"{_FOLDER}/probe-{self._rank}-{ours}", "", storage)
            storage.delete(probe)
            self._probe_at = time.monotonic() + _PROBE_EVERY_S
        return ""

    def _publish(self, session: str, topic: str, outcome: tuple[str, object]) -> None:
        page = self._page + topic.encode() + b" " + msgspec.json.encode(outcome) + b"\n"
        self._call(lambda storage: storage.put(f"{session}/page-{self._page_number}", [page]))
        self._note_page(page)
        if time.time() > self._alive_at + _SHOW_LIFE_EVERY_S:
            self._alive_at = time.time()
            self._call(partial(_write, f"{session}/alive-at-{self._alive_at:.0f}", ""))

    def _take(self, session: str, topic: str, storage: Storage) -> bytes:
        if topic not in self._unread:
            text = _get(f"{session}/page-{self._page_number}", storage)
            # A network file system may show zeros where a write has yet to arrive.
            text = text.partition(b"\0")[0][len(self._page) :]
            lines = text[: text.rfind(b"\n") + 1]
            for line in lines.splitlines():
                name, _, outcome = line.partition(b" ")
                self._unread[name.decode()] = outcome
            self._note_page(self._page + lines)
        return self._unread.pop(topic, b"")

    def _note_page(self, page: bytes) -> None:
        is_full = len(page) >= _PAGE_BYTES
        self._page_number, self._page = self._page_number + is_full, b"" if is_full else page

    def _wait(self, look: Callable[[Storage], T], whom: str) -> T:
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

    def _call(self, call: Callable[[Storage], T]) -> T:
        """Make a call on the folder with a deadline, and again for a while if it fails."""
        deadline, notice = time.monotonic() + READ_PATIENCE_S, WaitNotice()
        while True:
            try:
                return with_deadline(self._root, STALL_S, call)
            except (OSError, Unavailable) as error:
                cause = getattr(error, "strerror", None) or error
                problem = CheckpointError(f"the ranks cannot agree through {self._root} ({cause})")
                if time.monotonic() >= deadline:
                    raise CheckpointError(f"{problem}. Mend that folder, or give another.") from None
                notice(problem)
                if getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
                    self._make_room()
            time.sleep(FIRST_PAUSE_S)


def _forget_old_sessions(storage: Storage) -> None:
    def is_recent(name: str) -> bool:
        return bool((match := _TIME.search(name)) and time.time() - int(match[1]) < _FORGET_AFTER_S)

    for name in storage.list(_FOLDER):
        with contextlib.suppress(OSError):
            if not is_recent(name) and not any(map(is_recent, storage.list(f"{_FOLDER}/{name}"))):
                _remove(f"{_FOLDER}/{name}", storage)


def _remove(session: str, storage: Storage) -> None:
    for name in (*storage.list(session), ""):
        storage.delete(f"{session}/{name}")


def _get(key: str, storage: Storage) -> bytes:
    size = 2 * _PAGE_BYTES
    try:
        while len(text := storage.get(key, 0, size)) == size:
            size *= 16
    except FileNotFoundError:
        return b""
    return bytes(text)


def _read(key: str, storage: Storage) -> str:
    """Return a text that was written whole, or nothing."""
    text = _get(key, storage).decode(errors="replace")
    return text[:-1] if text.endswith("\n") else ""


def _has(key: str, text: str, storage: Storage) -> bool:
    return _read(key, storage) == text


def _write(key: str, text: str, storage: Storage) -> None:
    storage.put(key, [f"{text}\n".encode()])
