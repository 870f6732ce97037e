"""Outside elaunch: each rank writes straight to the folder, through which the ranks also agree."""

import atexit
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from elaunch.checkpoint.agreement import Agreement
from elaunch.checkpoint.backend import FileCopy, Found
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.records import Blob, CheckpointError, CheckpointId, Damaged, RankShare, WritingRun
from elaunch.checkpoint.schedule import Decision, Schedule
from elaunch.checkpoint.storage import DIR_VARIABLE, Storage, begin_run, is_whole, usable_by

T = TypeVar("T")

DEFAULT_DIR = "checkpoints"


class Standalone:
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        root = os.path.expanduser(os.environ.get(DIR_VARIABLE, "").strip() or DEFAULT_DIR)
        if "://" in root:
            raise CheckpointError(
                f"{DIR_VARIABLE} is the URL {root}. Mount that storage, and give its folder."
            )
        self._storage = Storage(os.path.abspath(root))
        self._agreement = Agreement(self._storage.root, rank, world_size)
        self._schedule = Schedule()
        self._spared: set[CheckpointId] = set()

    @cached_property
    def _run(self) -> WritingRun:
        job = os.environ.get("TORCHELASTIC_RUN_ID", "")
        return self._agree(
            "run", WritingRun, lambda: begin_run(os.urandom(4).hex(), job, self._storage.scan())
        )

    def latest(self, saves: int) -> Found | None:
        run = self._run
        with self._explained():
            self._agreement.wait_for_all(f"latest-{saves}")  # so that their saves have ended
        chosen = self._agree(
            f"latest-{saves}", tuple[CheckpointId, list[RankShare]] | None, lambda: self._choose(run)
        )
        if chosen is None:
            return None
        return Found(chosen[0], chosen[1], self._storage.folder(chosen[0]))

    def save(self, serial: int, step: int, payload: Payload, began_at: float, last: bool) -> None:
        run = self._run
        checkpoint = CheckpointId(run.generation, 0, serial, run.id, step, self.world_size)
        with self._explained():
            self._storage.write(checkpoint, run, payload.share, payload.chunks)
            if self.rank == 0:
                self._storage.prune(run, self._spared, ())
        self._schedule.saved(time.monotonic() - began_at, time.monotonic())

    def decide(self, call: int, saves: int) -> Decision:
        return self._agree(f"due-{call}", Decision, lambda: self._schedule.decide(call, time.monotonic()))

    def copies(
        self, checkpoint: CheckpointId, share: RankShare, blob: Blob, whole: bool
    ) -> Iterator[FileCopy]:
        yield FileCopy(os.open(self._storage.path(checkpoint, share.rank, blob), os.O_RDONLY))

    def has_room(self, size: int) -> bool:
        return False

    def scratch(self) -> Path:
        return self._scratch

    @cached_property
    def _scratch(self) -> Path:
        path, pid = tempfile.mkdtemp(prefix="elaunch-checkpoint-"), os.getpid()
        atexit.register(lambda: shutil.rmtree(path, ignore_errors=True) if os.getpid() == pid else None)
        return Path(path)

    def _choose(self, run: WritingRun) -> tuple[CheckpointId, list[RankShare]] | None:
        problems, chosen = [], None
        for checkpoint, entry in sorted(usable_by(run, self._storage.scan()).items(), reverse=True):
            try:
                if not is_whole(checkpoint, entry.ranks):
                    problems.append(f"step {checkpoint.step} was not saved by every rank")
                    continue
                ranks = range(checkpoint.world_size)
                chosen = checkpoint, [self._storage.verify(checkpoint, rank) for rank in ranks]
                break
            except Damaged as error:
                self._spared.add(checkpoint)
                problems.append(f"step {checkpoint.step} is damaged ({error})")
        if problems:
            outcome = f"using step {chosen[0].step}" if chosen else "no checkpoint is left to resume from"
            print(f"elaunch: in {self._storage.root}, {'; '.join(problems[:3])}: {outcome}", file=sys.stderr)
        return chosen

    def _agree(self, topic: str, kind: Any, decide: Callable[[], T]) -> T:
        with self._explained():
            return self._agreement.decide(topic, kind, decide)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"cannot use {self._storage.root} for checkpoints ({error.strerror or error}). "
                f"Make room there, or set {DIR_VARIABLE} to a writable folder."
            ) from None
