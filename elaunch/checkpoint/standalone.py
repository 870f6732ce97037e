"""Saves and loads outside elaunch. Each rank writes straight to the folder, through which the ranks also agree."""

import atexit
import contextlib
import mmap
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from elaunch import linux
from elaunch.checkpoint import layout, non_finite, places, unplaced
from elaunch.checkpoint.agreement import Agreement
from elaunch.checkpoint.backend import Answer, Found, StoredCopy, WaitNotice, say
from elaunch.checkpoint.commands import run_rules, this_process, with_deadline
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Unavailable, WritingRun
from elaunch.checkpoint.rules import catalog, direct
from elaunch.checkpoint.rules.folder import BEAT_S, READ_PATIENCE_S, STALL_S, FolderRules, Place
from elaunch.checkpoint.rules.tasks import Tasks
from elaunch.checkpoint.rules.upkeep import Upkeep
from elaunch.checkpoint.schedule import Decision, Schedule
from elaunch.folders import named_folder

T = TypeVar("T")

_EXIT_STALL_S = 5.0
_ACCEPTING = f"remove the files named rank-*.{layout.NON_FINITE} from the step before the next run"
_SAVES, _CALLS = 0, 1

_to_end: dict[
    "Standalone", int
] = {}  # each with the process that joined the other ranks, or claimed the folder


@atexit.register  # at import, so that it runs after a script's own exit handlers, which may save
def _end_all() -> None:
    for backend, pid in list(_to_end.items()):
        if pid == os.getpid() and not backend.end():
            linux.exit_with(os.EX_IOERR)


def _end_forked(backend: "Standalone") -> None:
    """End a rank that multiprocessing has forked, which leaves by `os._exit` and runs no exit handlers."""
    if not backend.end():
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(os.EX_IOERR)


class Standalone:
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._command = places.own_command()
        self._named = os.path.expanduser(os.environ.get(places.DIR_VARIABLE, "").strip())
        self._base = named_folder(places.DIR_VARIABLE, self._named or places.default_parent())
        own = self._base if self._named else places.folder_of_command(self._command)
        self._place = self._source = Place(os.fsencode(own))
        if self._named and (problem := self._look(places.wrong_folder)):
            raise CheckpointError(problem)
        self._writer = places.writer_of(this_process())
        self._agreement = Agreement(
            Place(os.fsencode(self._base)), rank, world_size, bool(self._named), self._make_room
        )
        self._schedule, self._upkeep = Schedule(asks_through_storage=world_size > 1), Upkeep(rank, say)
        self._run: WritingRun | None = None
        self._is_agreed = False  # every rank has that same run
        self._was_non_finite = False
        self._claimed: WritingRun | None = None
        self._found: dict[int, Found | None] = {}  # the last answer, by the count of saves
        # The counts are shared with forked children, so that their saves come in line with this process's.
        self._counts = memoryview(mmap.mmap(-1, 16)).cast("q")
        self._exiting = threading.Event()

    def latest(self) -> Found | None:
        if (saves := self._counts[_SAVES]) not in self._found:
            # Ranks cannot agree through a folder that they cannot write, so each then reads it by itself.
            if self.world_size > 1 and not self._is_agreed and self._look(places.write_problem):
                path, choice = self._choose()
                self._agreement.note_decided_alone(f"latest-{saves}", (path, choice))
            else:
                self._agreement.wait_for_all(f"latest-{saves}")  # so that their saves have ended
                path, choice = self._agreement.decide(
                    f"latest-{saves}", tuple[bytes, direct.Choice], self._choose
                )
                if self.rank == 0 and not self._is_agreed:  # a rank that has read by itself asks for this
                    self._agreement.decide("run", None, lambda: (path, choice.run))
                self._agree()
            self._place, self._run, found = Place(path), choice.run, choice.checkpoint
            self._upkeep.note_choice(choice)
            self._found = {saves: None}
            if found:
                self._source = Place(choice.place) if choice.place else self._place
                stored = Path(os.fsdecode(self._source.path), layout.step_name(found))
                folder = None if self._source.is_bucket else stored
                self._found[saves] = Found(found, choice.shares, folder, choice.was_chosen)
        return self._found[saves]

    def save(
        self, step: int, payload: Payload, baseline: non_finite.Baseline, began_at: float, last: bool
    ) -> None:
        self.skip_save()
        non_finite.judge(payload, baseline)
        if payload.share.non_finite and not self._was_non_finite:
            say(catalog.describe_non_finite(step, payload.share.non_finite, _ACCEPTING))
        self._was_non_finite = bool(payload.share.non_finite)
        upkeep, serial = self._upkeep, self._counts[_SAVES]
        if not self._is_agreed:
            try:
                path, self._run = self._agreement.decide("run", tuple[bytes, WritingRun], self._begin)
            except CheckpointError as error:
                unplaced.rescue(self._place, self._run, (serial, step, self.world_size), payload, error)
            self._place = Place(path)
            self._agree()
        run = self._run
        assert run
        checkpoint = CheckpointId(run.generation, 0, serial, run.id, step, self.world_size)

        async def write(folder: FolderRules) -> None:
            try:
                arguments = (payload.share, payload.chunks, upkeep.spared, upkeep.in_use, WaitNotice(), say)
                await direct.write(folder, checkpoint, run, *arguments)
            finally:
                if folder.claimed and not self._claimed:
                    self._claimed = folder.claimed
                    self._keep_claim()
            await upkeep.after_save(folder, run, checkpoint)

        self._in_folder(write)
        self._schedule.saved(time.monotonic() - began_at, time.monotonic())

    def skip_save(self) -> None:
        self._counts[_SAVES] += 1

    def decide(self, calls: int) -> Answer:
        call = self._counts[_CALLS] = self._counts[_CALLS] + calls
        decision = self._agreement.decide(
            f"due-{call}", Decision, lambda: self._schedule.decide(call, time.monotonic())
        )
        keep_every = self._run.keep_every if self._run and self._is_agreed else 0
        return Answer(decision.due, decision.next_call - call - 1, False, keep_every)

    def copies(self, checkpoint: CheckpointId, rank: int) -> Iterator[StoredCopy]:
        yield StoredCopy(self._source, checkpoint, rank)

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

    def _look(self, check: Callable[[str], str | bool], stall_s: float = STALL_S) -> str | bool:
        """Check the folder with a deadline. The calls that follow report a folder that does not answer."""
        with contextlib.suppress(OSError, Unavailable):
            return with_deadline(self._place, stall_s, lambda _: check(self._base))
        return False

    def _new_run(self, listing: catalog.Listing) -> WritingRun:
        job = os.environ.get("TORCHELASTIC_RUN_ID", "").encode(errors="replace").decode()
        run_id, request = os.urandom(4).hex(), catalog.Request()
        return catalog.begin_run(run_id, job, self._command, listing, str(self._place), request)

    def _begin(self) -> tuple[bytes, WritingRun]:
        async def begin(folder: FolderRules) -> WritingRun:
            return self._new_run(await folder.scan())

        return self._place.path, self._run or self._patiently(begin)

    def _make_room(self) -> None:
        """Delete one old checkpoint of a run that is about to save. A run that only reads never gets here."""

        async def make_room(folder: FolderRules) -> None:
            if run := self._run:
                await folder.make_room(run, CheckpointId(run.generation, 0, 0, run.id, 0, 1), (), (), set())

        with contextlib.suppress(CheckpointError):
            self._in_folder(make_room)

    def _choose(self) -> tuple[bytes, direct.Choice]:
        async def choose(folder: FolderRules) -> direct.Choice:
            listing = await folder.scan_to_resume()
            run = self._run or self._new_run(listing)
            return await direct.choose(folder, listing, run, self._counts[_SAVES], self._upkeep.stored)

        choice = self._patiently(choose)
        found, notes = choice.checkpoint, "; ".join(choice.notes)
        if found and (notes or not (self._named or self._counts[_SAVES])):
            say(f"resuming from step {found.step}, in {self._place}{': ' * bool(notes)}{notes}")
        elif notes:
            say(f"starting from the beginning: {notes}")
        elif not self._named and not found and self._look(lambda base: any(Path(base).glob("step-*"))):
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
        """Have rank 0 show that the run is alive until Python exits."""

        def beat() -> None:
            while not self._exiting.wait(BEAT_S):
                self._in_folder(FolderRules.beat)

        _to_end.setdefault(self, os.getpid())
        if self.rank == 0:
            if not self._named:
                say(f"saving in {self._place}, which only the same command resumes from")
            with contextlib.suppress(RuntimeError):  # Python is exiting, so the claim is about to end
                threading.Thread(target=beat, name="elaunch claim", daemon=True).start()

    def _agree(self) -> None:
        self._is_agreed = True
        if self.world_size > 1 and self not in _to_end:
            _to_end[self] = os.getpid()
            util = sys.modules.get("multiprocessing.util")
            if util and util.process.parent_process() and "--multiprocessing-fork" not in sys.orig_argv:
                util.Finalize(None, _end_forked, (self,), exitpriority=-sys.maxsize)

    def end(self) -> bool:
        """Look at the last save as the process exits, and return False if it does not count (promise 3)."""
        is_well = not hasattr(sys, "last_value") and sys.exc_info()[0] in (None, SystemExit)

        async def end(folder: FolderRules) -> str:
            folder.stall_s, problem = _EXIT_STALL_S, ""
            if self._run and self.world_size > 1 and is_well:
                problem = await self._upkeep.before_exit(folder, self._run, self._agreement.ranks_that_left)
            if self.rank == 0:
                await folder.release()
            return problem

        self._exiting.set()
        is_there = self._place.is_bucket or not self._look(places.is_empty, _EXIT_STALL_S)
        if problem := self._in_folder(end) if is_there else "":
            say(problem)
        self._agreement.leave(is_well)
        return not problem

    def _in_folder(self, work: Callable[[FolderRules], Awaitable[T]]) -> T:
        def start(tasks: Tasks) -> Awaitable[T]:
            folder = FolderRules(tasks, self._place, self._writer)
            folder.claimed, folder.damaged = self._claimed, self._upkeep.spared
            folder.stored = self._upkeep.stored
            return work(folder)

        return run_rules(start)
