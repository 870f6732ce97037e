"""Decides how one run claims its folder, makes room, prunes, and goes elsewhere when the folder fails.

Invariants:
- A run writes only after it has claimed the folder. A claim is live while its process runs or its beat changes, so
  it compares no clocks and does not outlive a killed job.
- No data depends on the claim. Two runs that both write never delete each other's new checkpoints.
- Whatever is deleted is older than a checkpoint that has just been written or verified (promise 4), and that one
  is finite if the deleted one was.
"""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from elaunch.checkpoint.layout import Claim, Process, step_name
from elaunch.checkpoint.records import (
    Branch,
    CheckpointError,
    CheckpointId,
    Damaged,
    NoRoom,
    Refused,
    Unavailable,
    WritingRun,
)
from elaunch.checkpoint.repository import Repository
from elaunch.checkpoint.rules import catalog
from elaunch.checkpoint.rules.catalog import Listing
from elaunch.checkpoint.rules.tasks import Lock, Tasks, settled

P = ParamSpec("P")
T = TypeVar("T")

READ_PATIENCE_S = 60.0  # how long a checkpoint that cannot be read is waited for
WRITE_PATIENCE_S = 15.0  # how long a write is tried again while a script or an exit waits for it
STALL_S = 60.0  # how long one call may make no progress
PRUNE_S = 30.0  # how long old steps are deleted for at a time
BEAT_S = 5.0
SILENCE_S = 3 * BEAT_S  # after which a claim is dead

_REMOVALS_AT_ONCE = 16
_WATCH_EVERY_S = 1.0
_LOOK_S = 3.0


class Place(Struct, frozen=True):
    """Names a folder by its absolute path or its URL. A private one is made readable by its owner alone."""

    path: bytes
    private: bool = False

    @property
    def is_bucket(self) -> bool:
        return not self.path.startswith(b"/")

    def __str__(self) -> str:
        return self.path.decode(errors="replace")


class Writer(Struct, frozen=True):
    """Names who claims a folder, and the places on its node for a checkpoint that the folder will not take."""

    host: str
    process: Process | None
    elsewhere: tuple[Place, ...]


class CallStorage(Struct, frozen=True):
    """Call a method of `Repository`. It fails with `Unavailable` after `stall_s` with no progress."""

    place: Place
    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    stall_s: float = STALL_S


class IsRunning(Struct, frozen=True):
    """Look for a process. The result is None if this machine cannot tell."""

    process: Process


class FolderRules:
    def __init__(self, tasks: Tasks, place: Place, writer: Writer, stall_s: float = STALL_S) -> None:
        self.tasks, self.place, self.root, self.stall_s = tasks, place, str(place), stall_s
        self.prune_s = PRUNE_S
        self.claimed: WritingRun | None = None
        self.scattered: CheckpointId | None = None
        self.stored: CheckpointId | None = None  # the newest of the claiming run that was seen whole
        self.damaged: set[CheckpointId] = set()
        self._writer = writer
        self._stopped_at: CheckpointId | None = None
        self._claiming = Lock(tasks)

    def start_of(self, branch: Branch) -> Place:
        """Return the folder that has the checkpoint which the branch starts from."""
        return self.place if branch.folder is None else Place(branch.folder)

    async def call(self, method: Callable[Concatenate[Repository, P], T], *args: P.args, **_: P.kwargs) -> T:
        result: T = await self.tasks.do(CallStorage(self.place, method, args, self.stall_s))
        return result

    async def scan(self) -> Listing:
        listing = await self.call(Repository.scan)
        if self.claimed:
            self.stored = next((each for each in listing.whole() if each.run == self.claimed.id), self.stored)
        return listing

    async def scan_to_resume(self) -> Listing:
        """List the folder so that no checkpoint is missed, even while another job stores new ones and prunes."""
        first = await self.scan()
        best = first.whole()[:1]
        if not (unfinished := {each for each in first.steps if [each] > best}):
            return first
        second = await self.scan()
        emptied = (each for each, step in second.steps.items() if step.is_empty and [each] > best)
        is_stable = unfinished <= second.steps.keys() and all(
            first.steps.get(e) == second.steps[e] for e in emptied
        )
        if second.whole()[:1] < best or (second.whole()[:1] == best and not is_stable):
            raise Unavailable(f"steps were deleted in {self.root} while it was being read")
        return second

    async def claim(self, run: WritingRun, only_look: bool = False) -> None:
        """Raise `Refused` if another job writes here, or has written since this run began."""
        if self.claimed == run:  # before the lock, which a beat that hangs may hold
            return
        async with self._claiming.held():
            if self.claimed == run:
                return
            own = (await self.call(Repository.claims)).get(run.id)
            if not self._take_over(own):
                try:
                    await self._wait_out_others(run, only_look)
                    self.check_not_overtaken(run, await self.scan(), is_new=not isinstance(own, Claim))
                except Refused:
                    if not only_look:
                        await self._withdraw(run, had_claim=own is not None)
                    raise
            if not only_look:
                await self._put_claim(run, "writing")
            self.claimed = run

    async def beat(self) -> None:
        """Show that the run is alive. A beat that fails is made good by the next."""
        async with self._claiming.held():
            if self.claimed:
                with contextlib.suppress(CheckpointError):
                    await self._put_claim(self.claimed, "writing")

    async def note_scattered(self, run: WritingRun, checkpoint: CheckpointId) -> None:
        """Record in the run's claim that other folders have the rest of this checkpoint."""
        self.scattered = checkpoint
        await self.claim(run)
        async with self._claiming.held():
            if self.claimed:
                await self._put_claim(self.claimed, "writing")

    async def release(self) -> None:
        """End the claim if storage allows it. That only spares the next run the wait for its silence."""
        if self.claimed:
            await settled(self.end_claim(self.claimed, None))

    async def end_claim(self, run: WritingRun, stopped_at: CheckpointId | None) -> None:
        """End the run's claim, whichever of its processes made it. It may be called again after it has raised."""
        async with self._claiming.held():
            if self.claimed == run or self._take_over((await self.call(Repository.claims)).get(run.id)):
                self.claimed, self._stopped_at = run, stopped_at
                await self._put_claim(run, "ended")
                self.claimed = None

    async def leave_claim(self, run: WritingRun, listing: Listing) -> None:
        """Record a run that has ended before it wrote anything. Raise `Refused` if another job has written since."""
        self.check_not_overtaken(run, listing)
        await self._put_claim(run, "ended")

    async def note_failure_from(self, checkpoint: CheckpointId) -> None:
        """Take back the word that a run ended well on this checkpoint, since one that loaded it has failed."""
        claim = (await self.call(Repository.claims)).get(checkpoint.run)
        if isinstance(claim, Claim) and claim.stopped_at == checkpoint:
            await self.call(Repository.put_claim, replace(claim, stopped_at=None))

    def check_not_overtaken(self, run: WritingRun, listing: Listing, is_new: bool = False) -> None:
        """Raise `Refused` if another run has stored a checkpoint here that this run does not come after."""
        for each in listing.whole():
            other = listing.steps[each].run
            if other and each.run in listing.claims and other.id not in (run.id, *run.replaces):
                is_later = (other.generation, other.id) > (run.generation, run.id)
                if (run.found is None or each > run.found) if is_new else is_later:
                    raise Refused(
                        f"another job has saved step {each.step} in {self.root} since this one began. "
                        "Give each job a folder of its own, or start this one again to resume from there."
                    )

    async def with_room(
        self,
        write: Callable[[], Awaitable[T]],
        run: WritingRun,
        target: CheckpointId,
        spared: Collection[CheckpointId],
        in_use: Collection[CheckpointId],
    ) -> T:
        """Write, and delete the least useful checkpoint each time that the storage is full."""
        tried: set[CheckpointId] = set()
        while True:
            try:
                return await write()
            except NoRoom:
                if not await self.make_room(run, target, spared, in_use, tried):
                    raise

    async def remove_unfinished(self, checkpoints: Collection[CheckpointId]) -> None:
        for each in checkpoints:
            with contextlib.suppress(CheckpointError):  # pruning tries it again, and reports it
                await self.call(Repository.remove_unfinished, each)

    async def prune(
        self,
        run: WritingRun,
        listing: Listing,
        spared: Collection[CheckpointId],
        in_use: Collection[CheckpointId] = (),
    ) -> str:
        """Delete what the run does not keep. Return what went wrong, which takes nothing from the new checkpoint."""
        spared, problems = {*spared, *self.damaged}, []
        good = [each for each in catalog.written_here(run, listing).whole() if each not in self.damaged]
        newest = good[:1] if good and good[0].run == run.id else []
        recent = [*newest, *(each for each in good[1:] if each not in spared)]
        finite = [each for each in recent if not listing.steps[each].non_finite]
        kept_finite = finite[: run.keep] if finite[:1] == newest else finite
        spared |= {*in_use, *kept_finite, *catalog.retained(run, listing, self.damaged)}
        outdated = catalog.outdated(run, listing, recent[: run.keep], spared) if newest else []
        deadline = self.tasks.now + self.prune_s

        async def remove(checkpoint: CheckpointId) -> None:
            if error := await settled(self.call(Repository.remove, checkpoint)):
                problems.append(f"the old step {checkpoint.step} stays for now: {error}")

        for first in range(0, len(outdated), _REMOVALS_AT_ONCE):
            if self.tasks.now < deadline:  # the rest is left to the next time, so as not to hold up a write
                await self.tasks.each(map(remove, outdated[first : first + _REMOVALS_AT_ONCE]))
        present = {each.run for each in listing.steps}
        for run_id, claim in listing.claims.items():
            is_spent = (
                isinstance(claim, Claim) and claim.state == "ended" and not claim.run.began_with_rollback
            )
            if run_id not in present and is_spent:
                with contextlib.suppress(CheckpointError):
                    await self.call(Repository.delete_claim, run_id)
        return problems[0] if problems else ""

    async def glance_at(self, place: Place) -> Listing:
        """List a place that may be on a file system that hangs, with a short deadline."""
        listing: Listing = await self.tasks.do(CallStorage(place, Repository.scan, (), _LOOK_S))
        return listing

    async def rescue(
        self,
        checkpoint: CheckpointId,
        ranks: Collection[int],
        write: Callable[[Place], Awaitable[None]],
        is_alone: bool,
    ) -> Place | None:
        """Write these ranks' shares to the first other place on the node that takes them (promise 3).

        Unless `is_alone`, other nodes may be writing the same shares to a place that is not private. So a node that
        fails there leaves the finished ones, and one that succeeds reads its own back.
        """
        for place in self._writer.elsewhere:
            if isinstance(before := await settled(self.glance_at(place)), CheckpointError):
                continue
            is_shared, had_step = not (is_alone or place.private), checkpoint in before.steps
            error = await settled(write(place))
            for rank in ranks if is_shared else ():
                error = error or await self._error_in(place, Repository.verify, checkpoint, rank)
            if not error:
                return place
            if not (had_step or is_shared):
                await self._error_in(place, Repository.remove, checkpoint, ranks)
            elif not before.claims:  # or the place may be this very folder under another name
                # Half a file would replace the whole one when the user copies the parts together.
                await self._error_in(place, Repository.remove_unfinished_shares, checkpoint, ranks)
        return None

    def describe_rescue(
        self, checkpoint: CheckpointId, ranks: Collection[int], place: Place | None, can_move: bool = True
    ) -> str:
        """Say where these ranks' shares went. `can_move` says that they belong in the folder once it is mended."""
        if not place:
            return f"No other place on node {self._writer.host} took it either."
        where = f"{place}/{step_name(checkpoint)} on node {self._writer.host}"
        is_whole = catalog.is_whole(checkpoint, ranks)
        text = f"It is in {where} instead." if is_whole else f"A part of it is in {where}."
        tool = "under the same name" if self.place.is_bucket else "with cp -r"
        remedy = f"Before the next run, copy {'that' if is_whole else 'all parts'} into {self.root} {tool}."
        return f"{text} {remedy}" if can_move else text

    async def _error_in(
        self, place: Place, method: Callable[..., object], *arguments: object
    ) -> CheckpointError | None:
        result = await settled(self.tasks.do(CallStorage(place, method, arguments, self.stall_s)))
        return result if isinstance(result, CheckpointError) else None

    def _take_over(self, own: Claim | bytes | None) -> bool:
        """Return whether the run has a claim that has not ended, and if so carry on what it records."""
        if not isinstance(own, Claim) or own.state != "writing":
            return False
        self.scattered, self.stored = self.scattered or own.scattered, self.stored or own.stored
        return True

    async def _wait_out_others(self, run: WritingRun, only_look: bool) -> None:
        first_seen: dict[str, tuple[Claim | bytes, float]] = {}
        while True:
            if not only_look:
                await self._put_claim(run, "asking")
            waiting = False
            for run_id, claim in (await self.call(Repository.claims)).items():
                if run_id in (run.id, *run.replaces) or (isinstance(claim, Claim) and claim.state == "ended"):
                    continue
                before, since = first_seen.setdefault(run_id, (claim, self.tasks.now))
                is_live = await self._is_running(claim)
                if is_live is None and claim != before:
                    # A claim that does not parse may be a bad read, so it proves no life and only prolongs the wait.
                    is_live = (isinstance(claim, Claim) and isinstance(before, Claim)) or None
                    since = self.tasks.now
                    first_seen[run_id] = claim if isinstance(claim, Claim) else before, since
                if is_live and isinstance(claim, Claim) and (claim.state == "writing" or run_id < run.id):
                    job = f"job {claim.run.job}" if claim.run.job not in ("", "none") else "another job"
                    pid = f" (pid {claim.process.pid})" if claim.process else ""
                    raise Refused(
                        f"{job} on {claim.host}{pid} is saving checkpoints in {self.root}. "
                        "Give this job a folder of its own, or wait until that one has ended."
                    )
                if is_live is not False and self.tasks.now < since + SILENCE_S:
                    waiting = True
                elif isinstance(claim, Claim) and not only_look:
                    ended = replace(claim, state="ended", folder=self.root, process=None)
                    with contextlib.suppress(CheckpointError):  # it may be another user's file
                        await self.call(Repository.put_claim, ended)
            if not waiting:
                return
            await self.tasks.sleep(_WATCH_EVERY_S)

    async def _is_running(self, claim: Claim | bytes) -> bool | None:
        if not isinstance(claim, Claim) or not claim.process:
            return None
        if claim.process == self._writer.process:  # it was an earlier run of this very process
            return False
        is_running: bool | None = await self.tasks.do(IsRunning(claim.process))
        return None if is_running and claim.folder != self.root else is_running

    async def _withdraw(self, run: WritingRun, had_claim: bool) -> None:
        with contextlib.suppress(CheckpointError):
            await (self._put_claim(run, "ended") if had_claim else self.call(Repository.delete_claim, run.id))

    async def _put_claim(self, run: WritingRun, state: Literal["asking", "writing", "ended"]) -> None:
        writer = self._writer
        claim = Claim(
            run,
            state,
            self.tasks.now,
            writer.host,
            self.root,
            writer.process,
            self.scattered,
            self._stopped_at,
            self.stored if self.stored and self.stored.run == run.id else None,
        )
        await self.call(Repository.put_claim, claim)

    async def make_room(
        self,
        run: WritingRun,
        target: CheckpointId,
        spared: Collection[CheckpointId],
        in_use: Collection[CheckpointId],
        tried: set[CheckpointId],
    ) -> bool:
        """Try to delete one more thing, and return whether there was any."""
        if self.claimed != run:  # the disk may be too full for a claim, and the folder another job's
            await self._wait_out_others(run, only_look=True)
        listing = await self.scan()
        ours = catalog.written_here(run, listing)
        whole = ours.whole()
        unfinished = [each for each in ours.steps if each < target and each not in (*whole, *in_use, *tried)]
        if unfinished:
            tried.update(unfinished)
            await self.remove_unfinished(unfinished)
            return True
        retained = catalog.retained(run, listing, self.damaged)
        for last_good in (each for each in whole if each not in spared and each not in self.damaged):
            victims = catalog.outdated(run, listing, [last_good], {*spared, *self.damaged, *tried, *retained})
            if not (victims := [each for each in victims if each in whole]):
                break
            if await self._is_good(last_good):
                tried.add(victim := _least_useful(victims, in_use, listing))
                finite = [each for each in whole if not listing.steps[each].non_finite]
                later = [each for each in finite if each > victim and each not in spared]
                if victim not in finite or last_good in finite or await self._is_any_good(later):
                    with contextlib.suppress(CheckpointError):
                        await self.call(Repository.remove, victim)
                return True
        return False

    async def _is_any_good(self, checkpoints: Sequence[CheckpointId]) -> bool:
        for each in checkpoints:
            if each not in self.damaged and await self._is_good(each):
                return True
        return False

    async def _is_good(self, checkpoint: CheckpointId) -> bool:
        try:
            for rank in range(checkpoint.world_size):
                await self.call(Repository.verify, checkpoint, rank)
        except Damaged:
            self.damaged.add(checkpoint)
            return False
        return True


def _least_useful(
    checkpoints: Sequence[CheckpointId], in_use: Collection[CheckpointId], listing: Listing
) -> CheckpointId:
    return min(checkpoints, key=lambda each: (each in in_use, not listing.steps[each].non_finite, each))
