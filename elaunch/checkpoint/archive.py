"""Lists, verifies and pins the checkpoints in a folder that no job need be using. It runs no pickle."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, Literal, ParamSpec, TypeVar

from msgspec import Struct

from elaunch.checkpoint import layout
from elaunch.checkpoint.commands import carry_out, open_storage
from elaunch.checkpoint.places import step_behind
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Damaged, Unavailable
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules import catalog, naming
from elaunch.checkpoint.rules.folder import CallStorage, Place
from elaunch.checkpoint.storage import map_ahead
from elaunch.folders import named_folder

P = ParamSpec("P")
T = TypeVar("T")

State = Literal["whole", "verified", "unfinished", "damaged", "unreadable"]


class StepSummary(Struct):
    """Describes one step. `elaunchctl checkpoints --json` prints these fields, so they keep their meaning."""

    step: int
    folder: str
    world_size: int
    state: State
    problem: str = ""
    time: float | None = None
    bytes: int = 0
    command: tuple[str, ...] = ()
    pinned: bool = False
    passed_over: bool = False
    non_finite: str = ""


class Archive:
    """Opens a run's folder, or the folder that holds a step's own. Its methods raise `CheckpointError`."""

    def __init__(self, folder: str) -> None:
        root = step_behind(named_folder("the folder", folder.strip()))
        parent, _, name = root.rpartition("/")
        self.only = layout.parse_step_name(name)  # the step that the path names
        self.place = Place(os.fsencode((parent or "/") if self.only else root))
        self.root = str(self.place)
        self.listing = self.call(Repository.scan)
        if self.only and self.only not in self.listing.steps:
            self.find(name)
        if not self.listing.steps:
            inside = catalog.describe_other_folders(self.listing, root)
            raise CheckpointError(
                f"{inside}." if inside else f"{root} has no checkpoint. Give a run's folder."
            )

    def call(self, method: Callable[Concatenate[Repository, P], T], *args: P.args, **_: P.kwargs) -> T:
        result: T = carry_out(CallStorage(self.place, method, args))
        return result

    def find(self, name: str) -> CheckpointId:
        return naming.find_step(name, self.listing, self.root)

    def newest(self) -> CheckpointId:
        """Return the step that the path names, or else the newest finite one of the run's own history."""
        if self.only:
            return self.find(layout.step_name(self.only))
        passed, steps = naming.passed_over(self.listing), self.listing.steps
        usable = [each for each, step in steps.items() if step.problem or step.is_whole(each)]
        best = max(usable or steps, key=lambda each: (each not in passed, not steps[each].non_finite, each))
        return self.find(layout.step_name(best))

    def set_pins(self, pin: Sequence[str], unpin: Sequence[str]) -> None:
        """Change the pins of the named steps, but of none if any name is wrong."""
        changes = [(self.find(name), name in pin) for name in (*unpin, *pin)]
        for checkpoint, is_pinned in changes:
            self.call(Repository.put_pin if is_pinned else Repository.delete_pin, checkpoint)
        if changes:
            self.listing = self.call(Repository.scan)
        for checkpoint in (each for each, is_pinned in changes if is_pinned):
            self.find(layout.step_name(checkpoint))  # a running job may have been pruning it

    def summaries(self, verify: bool) -> Iterator[StepSummary]:
        """Yield the steps in the order in which they were saved."""
        passed = naming.passed_over(self.listing)
        steps = [self.only] if self.only else sorted(self.listing.steps)
        at_once = 1 if verify else open_storage(self.place).concurrency
        return map_ahead(lambda each: self._summary(each, each in passed, verify), steps, at_once)

    def _summary(self, checkpoint: CheckpointId, is_passed: bool, verify: bool) -> StepSummary:
        step, folder = self.listing.steps[checkpoint], f"{self.root}/{layout.step_name(checkpoint)}"
        state: State = (
            "unreadable" if step.problem else "whole" if step.is_whole(checkpoint) else "unfinished"
        )
        summary = StepSummary(checkpoint.step, folder, checkpoint.world_size, state, step.problem)
        summary.pinned, summary.passed_over = step.pinned, is_passed
        summary.command = step.run.command if step.run else ()
        try:
            for rank in sorted(step.ranks - step.absent):
                record = self.call(Repository.record, checkpoint, rank)
                share = self.call(Repository.read_share, record) if verify else record.share
                summary.command = record.run.command
                summary.bytes += sum(blob.size for blob in share.blobs)
                summary.time = max(summary.time or 0, share.saved_at) or None
                summary.non_finite = summary.non_finite or share.non_finite
        except (Damaged, Unavailable) as error:
            summary.state, summary.problem = (
                "damaged" if isinstance(error, Damaged) else "unreadable",
                str(error),
            )
        if verify and summary.state == "whole":
            summary.state = "verified"
        if not summary.time and not self.place.is_bucket:  # version 1 did not record it
            with contextlib.suppress(OSError):
                summary.time = os.stat(folder).st_mtime
        return summary
