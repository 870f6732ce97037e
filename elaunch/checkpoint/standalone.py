"""Outside elaunch: each rank writes straight to the folder, through which the ranks also agree."""

import atexit
import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from elaunch.checkpoint import layout, places
from elaunch.checkpoint.agreement import Agreement
from elaunch.checkpoint.backend import Answer, Found, StoredCopy, WaitNotice, say
from elaunch.checkpoint.commands import run_rules, this_process
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Unavailable, WritingRun
from elaunch.checkpoint.rules import direct
from elaunch.checkpoint.rules.folder import BEAT_S, READ_PATIENCE_S, FolderRules, Place
from elaunch.checkpoint.rules.tasks import Tasks
from elaunch.checkpoint.rules.upkeep import Upkeep
from elaunch.checkpoint.schedule import Decision, Schedule

T = TypeVar("T")

_EXIT_STALL_S = 5.0


class Standalone:
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._command = places.own_command()
        self._named = os.path.expanduser(os.environ.get(places.DIR_VARIABLE, "").strip())
        if "://" in self._named:
            raise CheckpointError(
                f"{places.DIR_VARIABLE} is the URL {self._named}. Mount that storage, and give its folder."
            )
        if self._named and (problem := places.wrong_folder(os.path.abspath(self._named))):
            raise CheckpointError(problem)
        self._base = os.path.abspath(self._named or places.DEFAULT_PARENT)
        own = self._base if self._named else places.folder_of_command(self._command)
        self._place = Place(os.fsencode(own))
        self._writer = places.writer_of(this_process())
        # Ranks that may not write in the folder cannot save either, so each reads it by itself.
        agreeing = 1 if world_size == 1 or places.is_read_only(self._base) else world_size
        self._agreement = Agreement(Path(self._base), rank, agreeing, bool(self._named))
        self._schedule, self._upkeep = Schedule(), Upkeep(say)
        self._run: WritingRun | None = None
        self._claimed: WritingRun | None = None
        self._saves = self._calls = 0
        self._exiting = threading.Event()

    def latest(self) -> Found | None:
        with self._explained():
            self._agreement.wait_for_all(f"latest-{self._saves}")  # so that their saves have ended
        path, choice = self._agree(f"latest-{self._saves}", tuple[bytes, direct.Choice], self._choose)
        self._place, self._run = Place(path), choice.run
        if not choice.checkpoint:
            return None
        folder = Path(os.fsdecode(path), layout.step_name(choice.checkpoint))
        return Found(choice.checkpoint, choice.shares, folder)

    def save(self, step: int, payload: Payload, began_at: float, last: bool) -> None:
        self._saves += 1
        if not self._run:
            path, self._run = self._agree("run", tuple[bytes, WritingRun], self._begin)
            self._place = Place(path)
        run, upkeep = self._run, self._upkeep
        checkpoint = CheckpointId(run.generation, 0, self._saves, run.id, step, self.world_size)

        async def write(folder: FolderRules) -> None:
            try:
                arguments = (payload.share, payload.chunks, upkeep.spared, upkeep.in_use, WaitNotice())
                await direct.write(folder, checkpoint, run, *arguments)
            finally:
                if folder.claimed and not self._claimed:
                    self._claimed = folder.claimed
                    self._keep_claim()
            if self.rank == 0:
                await upkeep.after_save(folder, run, checkpoint)

        self._in_folder(write)
        self._schedule.saved(time.monotonic() - began_at, time.monotonic())

    def skip_save(self) -> None:
        self._saves += 1

    def decide(self, calls: int) -> Answer:
        call = self._calls = self._calls + calls
        decision = self._agree(f"due-{call}", Decision, lambda: self._schedule.decide(call, time.monotonic()))
        return Answer(decision.due, decision.next_call - call - 1, False)

    def copies(self, checkpoint: CheckpointId, rank: int) -> Iterator[StoredCopy]:
        yield StoredCopy(self._place, checkpoint, rank)

    def note_unreadable(self) -> None:
        """Do nothing, since only an agent goes back a step after failures."""

    def has_room(self, size: int) -> bool:
        return False

    def scratch(self) -> Path:
        return self._scratch

    @cached_property
    def _scratch(self) -> Path:
        path, pid = tempfile.mkdtemp(prefix="elaunch-checkpoint-"), os.getpid()
        atexit.register(lambda: shutil.rmtree(path, ignore_errors=True) if os.getpid() == pid else None)
        return Path(path)

    def _new_run(self, folder: FolderRules) -> Awaitable[WritingRun]:
        job = os.environ.get("TORCHELASTIC_RUN_ID", "").encode(errors="replace").decode()
        return direct.begin(folder, os.urandom(4).hex(), job, self._command)

    def _begin(self) -> tuple[bytes, WritingRun]:
        return self._place.path, self._patiently(self._new_run)

    def _choose(self) -> tuple[bytes, direct.Choice]:
        async def choose(folder: FolderRules) -> direct.Choice:
            run = self._run or await self._new_run(folder)
            return await direct.choose(folder, run, self._saves, self._upkeep.stored)

        choice = self._patiently(choose)
        self._upkeep.note_choice(choice)
        found, notes = choice.checkpoint, "; ".join(choice.notes)
        if found and (notes or not (self._named or self._saves)):
            say(f"resuming from step {found.step}, in {self._place}{': ' * bool(notes)}{notes}")
        elif notes:
            say(f"starting from the beginning: {notes}")
        elif not self._named and not found and any(Path(self._base).glob("step-*")):
            say(f"starting from the beginning. To resume from {self._base}, set {places.DIR_VARIABLE} to it.")
        return self._place.path, choice

    def _patiently(self, attempt: Callable[[FolderRules], Awaitable[T]]) -> T:
        try:
            return self._in_folder(
                lambda folder: folder.tasks.retry(lambda: attempt(folder), READ_PATIENCE_S, WaitNotice())
            )
        except Unavailable as error:
            raise direct.give_up(error, str(self._place)) from None

    def _keep_claim(self) -> None:
        """Have rank 0 show that the run is alive, and end its claim when Python exits."""
        pid = os.getpid()

        def beat() -> None:
            while not self._exiting.wait(BEAT_S):
                self._in_folder(FolderRules.beat)

        async def end(folder: FolderRules) -> None:
            folder.stall_s = _EXIT_STALL_S
            await self._upkeep.before_exit(folder)
            await folder.release()

        def at_exit() -> None:
            self._exiting.set()
            if os.getpid() == pid and os.path.isdir(self._place.path):
                self._in_folder(end)

        if self.rank == 0:
            if not self._named:
                say(f"saving in {self._place}, which only the same command resumes from")
            atexit.register(at_exit)
            with contextlib.suppress(RuntimeError):  # Python is exiting, so the claim is about to end
                threading.Thread(target=beat, name="elaunch claim", daemon=True).start()

    def _in_folder(self, work: Callable[[FolderRules], Awaitable[T]]) -> T:
        def start(tasks: Tasks) -> Awaitable[T]:
            folder = FolderRules(tasks, self._place, self._writer)
            folder.claimed, folder.damaged = self._claimed, self._upkeep.spared
            return work(folder)

        return run_rules(start)

    def _agree(self, topic: str, kind: Any, decide: Callable[[], T]) -> T:
        with self._explained():
            return self._agreement.decide(topic, kind, decide)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"the ranks cannot agree through {self._base} ({error.strerror or error}). "
                f"Make room there, or set {places.DIR_VARIABLE} to a writable folder."
            ) from None
