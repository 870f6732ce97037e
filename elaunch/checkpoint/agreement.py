"""Without an agent, rank 0 decides and the others read its decisions from the folder that they share."""

import atexit
import contextlib
import os
import shutil
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec

from elaunch.checkpoint.backend import say
from elaunch.checkpoint.records import CheckpointError, digest_of

T = TypeVar("T")

TIMEOUT_S = 1800.0  # as torch waits for a collective

_FOLDER = ".elaunch-ranks"
_FORGET_AFTER_S = 7 * 86_400
_LONGEST_PAUSE_S = 0.05
_SAY_AFTER_S = 30.0


class Agreement:
    """The files of an earlier start may still be there, so each rank looks for a number that it has just made up."""

    def __init__(self, root: Path, rank: int, world_size: int, is_named: bool) -> None:
        self._root, self._rank, self._world_size = root, rank, world_size
        job = (os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))
        self._folder = root / _FOLDER / digest_of([os.fsencode(" ".join(job))])[:12]
        self._is_named = is_named
        self._offset = 0  # how far the decisions have been read
        self._unread: dict[str, bytes] = {}

    def decide(self, topic: str, kind: Any, decide: Callable[[], T]) -> T:
        if self._world_size == 1:
            return decide()
        log = self._folder / f"decisions-{self._token}"
        if self._rank == 0:
            try:
                decision = decide()
            except CheckpointError as error:
                self._append(log, topic, (str(error), None))
                raise
            self._append(log, topic, ("", decision))
            return decision
        text = self._wait(lambda: self._take(log, topic), "rank 0")
        problem, raw = msgspec.json.decode(text, type=tuple[str, msgspec.Raw])
        if problem:
            raise CheckpointError(problem)
        return cast(T, msgspec.json.decode(raw, type=kind))

    def wait_for_all(self, topic: str) -> None:
        """Tell rank 0 that this rank has got so far. Rank 0 waits until all have."""
        if self._world_size > 1:
            mark = f"{self._token} {topic}"
            self._write(f"at-{self._rank}", mark)
            for rank in range(1, self._world_size if self._rank == 0 else 0):
                self._wait_for_text(f"at-{rank}", mark, rank)

    @cached_property
    def _token(self) -> str:
        ours = os.urandom(8).hex()
        atexit.register(self._leave, os.getpid())
        if self._rank == 0:
            return self._welcome_all(ours)
        answered = ""

        def welcomed() -> str:
            nonlocal answered
            if (offered := self._read("token")) != answered:
                self._write(f"hello-{self._rank}", f"{offered} {ours}")
                answered = offered
            welcome = self._read("welcome").split()
            return welcome[0] if ours in welcome else ""

        return self._wait(welcomed, "rank 0")

    def _leave(self, pid: int) -> None:
        """Have the last rank that exits remove these files, and the default folder if that leaves it empty."""
        with contextlib.suppress(OSError):
            if os.getpid() == pid and "_token" in vars(self):
                self._write(f"left-{self._rank}", self._token)
                if all(self._read(f"left-{rank}") == self._token for rank in range(self._world_size)):
                    shutil.rmtree(self._folder)
                    self._folder.parent.rmdir()
                    if not self._is_named:
                        self._root.rmdir()

    def _append(self, log: Path, topic: str, outcome: tuple[str, object]) -> None:
        with open(log, "ab") as file:
            file.write(topic.encode() + b" " + msgspec.json.encode(outcome) + b"\n")

    def _welcome_all(self, token: str) -> str:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._forget_earlier_starts()
        self._write("token", token)
        ranks = range(1, self._world_size)
        hellos = [self._wait_for_text(f"hello-{rank}", token, rank) for rank in ranks]
        self._write("welcome", " ".join([token, *hellos]))
        return token

    def _forget_earlier_starts(self) -> None:
        for path in self._folder.glob("decisions-*"):
            path.unlink(missing_ok=True)
        for folder in self._folder.parent.iterdir():
            with contextlib.suppress(OSError, ValueError):
                idle_s = time.time() - max(path.stat().st_mtime for path in folder.iterdir())
                if folder != self._folder and idle_s > _FORGET_AFTER_S:
                    shutil.rmtree(folder)

    def _take(self, log: Path, topic: str) -> bytes:
        if topic not in self._unread:
            with contextlib.suppress(FileNotFoundError), open(log, "rb") as file:
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        self._offset += len(line)
                        name, _, text = line.partition(b" ")
                        self._unread[name.decode()] = text
        return self._unread.pop(topic, b"")

    def _wait_for_text(self, name: str, start: str, rank: int) -> str:
        return self._wait(
            lambda: text if (text := self._read(name)).startswith(start) else "", f"rank {rank}"
        )

    def _wait(self, look: Callable[[], T], whom: str) -> T:
        began_at, pause_s, said = time.monotonic(), 0.0005, False
        remedy = (
            f"Every rank must make the same calls of elaunch.checkpoint, and must see the same {self._root}."
        )
        while not (found := look()):
            if (waited_s := time.monotonic() - began_at) > TIMEOUT_S:
                raise CheckpointError(f"rank {self._rank} waited {TIMEOUT_S:g} s for {whom}. {remedy}")
            if waited_s > _SAY_AFTER_S and not said and not self._rank:
                said = True
                say(f"rank 0 is still waiting for {whom}. {remedy}")
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)
        return found

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text()
        except FileNotFoundError:
            return ""

    def _write(self, name: str, text: str) -> None:
        temporary = self._folder / f"{name}.tmp"
        temporary.write_text(text)
        temporary.replace(self._folder / name)
