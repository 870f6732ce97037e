"""Answers latest() with the newest checkpoint of which every share has a copy that has just been verified.

Invariants (promise 1):
- A checkpoint is passed over only if it is damaged, is known to lack a share, made rounds fail or is not finite, or
  if the user has named an earlier one.
- Whatever cannot be read and may hold something newer raises `Unavailable`, and the choice is made again.
- Storage is left unread only if the members' own counts of saves prove that it has nothing newer.
"""

from msgspec.structs import replace

from elaunch.agent.checkpoints.rules import fallback, multiples
from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holdings import order_of
from elaunch.agent.checkpoints.rules.state import (
    MAX_LISTERS,
    OUTSIDER_SILENCE_S,
    SILENCE_S,
    HolderState,
    Round,
    raise_first,
)
from elaunch.agent.checkpoints.rules.storing import Storing
from elaunch.agent.checkpoints.rules.survey import Survey, Whereabouts, newest, reaches
from elaunch.agent.checkpoints.rules.verification import Verification, Verified
from elaunch.checkpoint.records import CheckpointError, CheckpointId, NoRoom, Unavailable
from elaunch.checkpoint.rules import catalog, direct
from elaunch.checkpoint.rules.catalog import Listing
from elaunch.checkpoint.rules.tasks import settled

_MAX_SPARED = 32
_MAX_REPLACED = 8
_MAX_NOTES = 3


class Selection:
    """Makes one attempt to choose. `saves` is how many saves the callers of latest() have made in this round."""

    def __init__(
        self, state: HolderState, storing: Storing, round: Round, others: list[m.HolderNode], saves: int
    ) -> None:
        assert round.roster
        self._state, self._storing, self._round, self._saves = state, storing, round, saves
        self._roster, self._others = round.roster, others
        self._first_id, self._rollback = f"{round.key[0]:016x}"[-8:], round.began.rollback
        self._run_id = self._rollback.run if self._rollback else self._first_id
        self._survey = Survey({}, [])
        self._listing: Listing | None = None  # None while storage has not been read
        self._notes: list[str] = []
        self._damaged: list[CheckpointId] = []
        self._not_finite: list[CheckpointId] = []  # those that are passed over for it
        self.last_finite: Whereabouts | None = None  # it is still to be stored, and the chosen one is marked
        self.multiples: list[Whereabouts] = []  # so are these, for --checkpoint-keep-every

    async def make(self) -> m.ResumePlan:
        self._survey = await self._survey_members()
        if self._witnesses() and not self._rolls_back() and (plan := await self._choose()):
            return plan
        if not self._saves:
            await self._add_outsiders()
        earlier, state = self._survey.lineage, self._state
        # A default folder is new, so it is empty until this job has saved.
        is_empty = not state.settings.folder and not earlier and self._has_seen_all_rounds()
        folder = state.folder(earlier.first_run if earlier else self._first_id)
        seen = {} if earlier or is_empty else await self._list_on_other_members()
        if earlier and self._rolls_back():  # so that the operator can undo it
            for last in self._survey.whole(Listing())[:1]:
                await self._store_before_rollback(self._survey.find(last), earlier)
        self._listing = Listing() if is_empty else await folder.scan_to_resume()
        for peer, each in seen.items():
            if each > self._listing.whole()[:1]:
                raise Unavailable(
                    f"node {peer.name} has step {each[0].step} in {folder.root}, and node {state.own.name} does not. "
                    "All nodes must share that folder"
                )
        plan = await self._choose()
        assert plan
        return plan

    async def _store_before_rollback(self, last: Whereabouts, earlier: m.Lineage) -> None:
        state, survey = self._state, self._survey
        try:
            await self._storing.store_in_order(survey, Listing(), last, earlier, prunes=False)
            await multiples.store(state, self._storing, survey, last.checkpoint, earlier)
        except CheckpointError as error:
            step = last.checkpoint.step
            state.say_once(
                "rollback", f"the rollback drops step {step} or earlier ones, which storage lacks: {error}"
            )
            if isinstance(error, NoRoom):  # the new run may delete nothing that it passes over
                await state.folder(earlier.first_run).remove_unfinished(survey.checkpoints())

    def _rolls_back(self) -> bool:
        return bool(self._rollback and (earlier := self._survey.lineage) and earlier.run.id != self._run_id)

    async def _list_on_other_members(self) -> dict[m.HolderNode, list[CheckpointId]]:
        """Return the newest that each sees in storage. It comes before the root's own listing, which must show them."""
        state, others = self._state, self._roster.members[1:][:MAX_LISTERS]
        seen = await state.tasks.each(
            state.call(peer, m.ListStored(self._first_id), list[CheckpointId]) for peer in others
        )
        raise_first(seen)
        return {peer: each for peer, each in zip(others, seen, strict=True) if isinstance(each, list)}

    async def _survey_members(self) -> Survey:
        members = self._roster.members
        survey = await self._state.survey(members, SILENCE_S, m.TakeInventory(self._round.key, self._saves))
        if silent := [peer.name for peer in members if peer not in survey.inventories]:
            raise m.Unanswered(f"the checkpoint holder of node {silent[0]} does not answer")
        return survey

    async def _add_outsiders(self) -> None:
        """Survey the members again afterwards, since a node that is leaving hands its shares to one of them."""
        state, survey = self._state, self._survey
        outside = await state.survey_agents(self._others) if self._others else Survey({}, [])
        both = survey | outside
        knowing = [
            peer for peer, each in both.inventories.items() if each.work and each.lineage == both.lineage
        ]
        if knowing and not reaches(newest(*both.whole(Listing())), both.safe(both.lineage)):
            # A node that has left the job may still be writing what it holds.
            asked = await state.survey(knowing[:1], SILENCE_S, m.TakeInventory(with_members=True))
            present = {peer.node for peer in (*self._roster.members, *self._others)}
            former = [peer for each in asked.inventories.values() for peer in each.members]
            left = await state.survey(
                (peer for peer in former if peer.node not in present), OUTSIDER_SILENCE_S
            )
            outside |= Survey(left.inventories, [])
        elif not self._others:
            return
        self._survey = await self._survey_members() | outside

    def _has_seen_all_rounds(self) -> bool:
        return any(each.since == (self._round.key[0], 0) for each in self._members_inventories())

    def _members_inventories(self) -> list[m.Inventory]:
        return [self._survey.inventories[peer] for peer in self._roster.members]

    def _witnesses(self) -> list[m.Work]:
        """Return the work of the members that were in the last round with a plan, and in every round since."""
        earlier = self._survey.lineage
        if not earlier or earlier.key[0] != self._round.key[0]:
            return []
        knowing = (each for each in self._members_inventories() if each.lineage == earlier)
        return [each.work for each in knowing if each.work and each.since and each.since <= earlier.key]

    def _nothing_is_newer(self, checkpoint: CheckpointId | None) -> bool:
        """Return whether the witnesses prove that neither storage nor another node has a newer checkpoint."""
        earlier, works = self._survey.lineage, self._witnesses()
        assert earlier
        if not reaches(checkpoint, newest(earlier.resumed, self._survey.stored(earlier))):
            return False
        if any(work.irregular for work in works):
            return False
        if len(works) == works[0].nodes:  # they would still hold whatever was being stored
            return True
        possible = min(work.reached for work in works)
        return not possible or (checkpoint is not None and order_of(checkpoint) >= (*earlier.order, possible))

    async def _choose(self) -> m.ResumePlan | None:
        """Return None if memory alone cannot settle it, and storage has not been read."""
        self._notes, self._damaged = [], []
        lineage = self._begin_lineage(self._survey.lineage)
        if self._rolls_back():
            self._survey = self._survey.without_checkpoints()
        survey, earlier, is_quick = self._survey, self._survey.lineage, self._listing is None
        listing = (self._listing or Listing()).usable_by(lineage.run)
        limit = (*lineage.order, self._saves)
        whole = [each for each in survey.whole(listing) if order_of(each) <= limit]
        whole = [each for each in whole if not lineage.run.passes_over(each)]
        if earlier and lineage is not earlier:
            works, began, can_lose_one = survey.works(earlier), self._round.began, self._roster.can_lose_one
            failures = fallback.count_failures(earlier, works, began)
            may_go_back = earlier.passed_over or fallback.blames_checkpoint(failures, can_lose_one)
            if is_quick and may_go_back and not (whole and whole[0].round == earlier.round):
                return None
            after = fallback.fallback_after(earlier, works, began, can_lose_one, whole)
            lineage = replace(lineage, failures=after.failures, passed_over=after.passed_over)
        doubts = {
            each: why for each, why in self._doubts(listing, lineage).items() if order_of(each) <= limit
        }
        verified, verification = None, Verification(self._state, self._storing, survey, self._roster, lineage)
        passed_over = () if self._saves else lineage.passed_over
        marked, branch = survey.non_finite(listing), lineage.run.branch
        avoided = {
            each for each in whole if each in marked and not self._goes_on_with(each, earlier, listing)
        }
        newest_first = sorted({*whole, *doubts}, reverse=True)
        for each in sorted(newest_first, key=lambda each: (each in avoided, each in passed_over)):
            if each in avoided and is_quick:
                return None
            if each in avoided and branch and not self._damaged:
                break
            if is_quick and not self._nothing_is_newer(each):
                return None
            if each not in whole:
                raise Unavailable(doubts[each])
            if verified := await verification.verify(
                each, listing.ranks_of(each), doubts.get(each), self._notes
            ):
                break
            if is_quick:
                return None
            self._damaged.append(each)
        if is_quick and not verified and (branch or not self._nothing_is_newer(None)):
            return None
        self._check_nothing_is_missed(verified.checkpoint if verified else None, lineage)
        if branch and not verified:
            verified = await verification.verify_start(branch)
            if self._rollback:  # the claim makes a rollback outlast a job that never saves again
                await settled(self._state.folder(lineage.first_run).claim(lineage.run))
        self._not_finite = sorted(each for each in avoided if verified and each > verified.checkpoint)
        if self._not_finite:
            last = self._not_finite[-1]
            if (
                earlier
                and (loaded := earlier.resumed) in self._not_finite
                and not earlier.has_written(loaded)
            ):
                lineage = replace(lineage, failed_on=loaded)
            if earlier and order_of(last)[:2] == earlier.order:
                self._state.note_non_finite(self._not_finite[0], marked[self._not_finite[0]])
            self._notes.append(f"step {last.step} has {marked[last]}")
        elif verified and not self._saves and (what := max(share.non_finite for share in verified.shares)):
            self._notes.append(f"it has {what}")
        return await self._plan(verified, lineage, whole, listing)

    def _goes_on_with(self, checkpoint: CheckpointId, earlier: m.Lineage | None, listing: Listing) -> bool:
        """Return whether the workers had that very state, and did not fail, so that it serves even if not finite."""
        if not earlier:
            has_failed = self._round.key[1] and not self._round.began.was_planned
            return not has_failed and checkpoint in listing.steps and not listing.is_avoided(checkpoint)
        has_failed = any(work.has_failed for work in self._survey.works(earlier))
        if not self._saves and (has_failed or not self._round.began.was_planned):
            return False
        return checkpoint == earlier.resumed or order_of(checkpoint)[:2] == earlier.order

    def _begin_lineage(self, earlier: m.Lineage | None) -> m.Lineage:
        key, survey, settings = self._round.key, self._survey, self._state.settings
        if earlier and earlier.key == key:
            return earlier
        first_run = earlier.first_run if earlier else self._first_id
        round = max(key[1], earlier.round + 1) if earlier and earlier.run.id == self._run_id else key[1]
        held = [
            each for each in survey.checkpoints() if earlier and each.generation <= earlier.run.generation
        ]
        known = [*held, *filter(None, [survey.safe(earlier), survey.stored(earlier)])]
        has_saved = earlier and any(map(earlier.has_written, known))
        if (
            earlier
            and earlier.run.id == self._run_id
            and (has_saved or self._listing is None or self._rollback)
        ):
            run = replace(earlier.run, command=self._round.began.command)
            return m.Lineage(key, run, round, first_run, spared=earlier.spared, failed_on=earlier.failed_on)
        # A run that has saved nothing begins anew, since the folder may be another job's and may have moved on.
        listing, root = self._listing or Listing(), self._state.folder(first_run).root
        command, after = self._round.began.command, 0
        request = replace(settings.request, roll_back_to=self._rollback and self._rollback.checkpoint)
        if earlier and (has_saved or self._rollback):
            after = earlier.run.generation
        run = catalog.begin_run(self._run_id, settings.job, command, listing, root, request, after)
        if earlier and after and run.id not in (each.run for each in listing.steps):
            # These nodes were in a run that was rolled back, or whose record the coordinator has lost.
            replaces = (*earlier.run.replaces, earlier.run.id)[-_MAX_REPLACED:]
            follows = newest(run.follows if run.series == earlier.run.series else None, *known)
            branch = run.branch if self._rollback else earlier.run.branch
            run = replace(run, series=earlier.run.series, follows=follows, replaces=replaces, branch=branch)
        elif (
            earlier
            and earlier.run.generation > run.generation
            and run.id not in (e.run for e in listing.steps)
        ):
            run = replace(run, generation=earlier.run.generation)
        if earlier and (run.generation, round) <= earlier.order:
            round = earlier.round + 1
        spared, failed_on = (earlier.spared, earlier.failed_on) if earlier else ((), None)
        return m.Lineage(key, run, round, first_run, spared=spared, failed_on=failed_on)

    def _doubts(self, listing: Listing, lineage: m.Lineage) -> dict[CheckpointId, str]:
        root, stored = self._state.folder(lineage.first_run).root, self._survey.stored(self._survey.lineage)
        doubts = listing.doubts(root)
        is_missing = self._listing is not None and stored and stored not in (*listing.whole(), *doubts)
        if stored and is_missing and not self._round.began.after_hold:
            doubts[stored] = f"step {stored.step} was stored in {root}, and is not there now"
        return doubts

    def _check_nothing_is_missed(self, chosen: CheckpointId | None, lineage: m.Lineage) -> None:
        survey = self._survey
        is_known = self._witnesses() or (self._has_seen_all_rounds() and not survey.lineage)
        if survey.silent and not (
            is_known and (reaches(chosen, survey.safe(survey.lineage)) or lineage.passed_over)
        ):
            raise m.Unanswered(
                f"node {survey.silent[0].name} may hold a newer checkpoint, and does not answer"
            )
        if self._damaged and not chosen:
            raise direct.all_damaged(self._notes, self._state.folder(lineage.first_run).root)

    async def _plan(
        self, verified: Verified | None, lineage: m.Lineage, whole: list[CheckpointId], listing: Listing
    ) -> m.ResumePlan:
        survey, members, inventories = self._survey, self._roster.members, self._members_inventories()
        chosen, earlier = verified.checkpoint if verified else None, survey.lineage
        in_storage = (
            listing.whole() if self._listing is not None else list(filter(None, [survey.stored(earlier)]))
        )
        stored = next(
            (each for each in in_storage if each not in self._damaged and reaches(chosen, each)), None
        )
        is_start = chosen and lineage.run.passes_over(chosen)
        before = [each for each in whole if chosen and each < chosen][:1]
        keep = [*filter(None, [chosen]), *lineage.passed_over, *before]
        holders: list[list[int]] = []
        if verified:
            of_members = Survey({peer: survey.inventories[peer] for peer in members}, [])
            if finite := of_members.finite_before(verified.checkpoint, listing, lineage):
                self.last_finite, keep = finite, [*keep, finite.checkpoint]
            self.multiples = of_members.multiples_until(verified.checkpoint, listing)
            keep += [each.checkpoint for each in self.multiples]
            group_ranks = {peer: rank for rank, peer in enumerate(members)}
            by_rank = (verified.holders.get(rank, []) for rank in range(len(verified.shares)))
            holders = [[group_ranks[peer] for peer in peers] for peers in by_rank]
            is_short = any(each.short_of_memory for each in inventories) and not self._saves and not is_start
            may_store = lineage.has_written(verified.checkpoint) or chosen == stored  # or it may be a reader
            if (
                is_short
                and may_store
                and not await settled(
                    self._storing.store_in_order(survey, listing, verified.whereabouts, lineage, prunes=False)
                )
            ):
                holders, keep, stored = (
                    [[] for _ in holders],
                    [each.checkpoint for each in self.multiples],
                    chosen,
                )  # so that the memory can be given back
        shares = verified.shares if verified else []
        counts = [len(peers) for peers, share in zip(holders, shares, strict=True) if share.has_data]
        if not self._saves:
            spared = tuple(
                dict.fromkeys((*lineage.spared, *self._not_finite, *self._damaged, *lineage.passed_over))
            )
            failures = lineage.failures if earlier and chosen == earlier.resumed else ()
            lineage = replace(lineage, resumed=chosen, failures=failures, spared=spared[-_MAX_SPARED:])
        return m.ResumePlan(
            self._saves,
            lineage,
            members,
            [each.host for each in inventories],
            m.SafeStatus()
            if is_start
            else m.SafeStatus(chosen, min(counts, default=int(chosen != stored)), stored),
            min((each.unstored_s for each in survey.of_round(earlier)), default=0.0),
            keep,
            chosen,
            shares,
            holders,
            max((each.cost_s for each in survey.inventories.values() if each.cost_s), default=None),
            self._announce(chosen, counts, lineage, listing),
        )

    def _announce(
        self, chosen: CheckpointId | None, copies: list[int], lineage: m.Lineage, listing: Listing
    ) -> str:
        """Say where the round resumes and why. Return the warning for every node if it starts from nothing."""
        state, survey, root = self._state, self._survey, self._state.folder(lineage.first_run).root
        if self._saves:
            if self._notes:
                state.say(
                    self._with_notes(f"latest() gives {f'step {chosen.step}' if chosen else 'nothing'}")
                )
            return ""
        safe = survey.safe(survey.lineage)
        if chosen and lineage.passed_over and chosen not in lineage.passed_over:
            self._notes.append(f"rounds kept failing right after loading step {lineage.passed_over[-1].step}")
        elif safe and not self._notes and not reaches(chosen, safe):
            self._notes.append(f"some shares of step {safe.step} were lost with their nodes")
        branch = lineage.run.branch
        if chosen and branch and chosen == branch.start:
            root = str(state.place_of(chosen, lineage))
            self._notes.append(
                "the job was rolled back" if branch.folder is None else "--resume-from names it"
            )
        elif state.settings.request.resume_from and not survey.lineage:
            self._notes.append(
                "--resume-from no longer applies, since the run has saved a checkpoint of its own"
            )
        if chosen:
            where = "in memory" if all(copies) else f"in memory and {root}" if any(copies) else f"in {root}"
            saved_by = listing.steps[chosen].run if chosen in listing.steps else None
            if saved_by and saved_by.job not in ("", "none", lineage.run.job):
                where += f", saved by job {saved_by.job}"
            if not survey.lineage:
                skipped = catalog.describe_skipped(self._listing or listing, lineage.run, chosen)
                other_command = catalog.describe_other_command(saved_by, lineage.run.command)
                self._notes += filter(None, [skipped, other_command])
            state.say(self._with_notes(f"resuming from step {chosen.step}, {where}"))
            state.tasks.tell(m.LogEvent({"action": "resumed", "step": chosen.step, "where": where}))
            return ""
        if self._notes:
            return self._with_notes(
                "no checkpoint is left to resume from, so the job starts from the beginning"
            )
        if unfinished := newest(*listing.steps, *survey.checkpoints()):
            self._notes.append(f"step {unfinished.step} was not saved by every rank")
        elif not survey.lineage and not self._has_seen_all_rounds():
            self._notes.append("the nodes of the earlier rounds are gone")
        elif not survey.lineage:
            self._notes += filter(None, [catalog.describe_other_folders(listing, root)])
        return (
            self._with_notes("found no checkpoint, so the job starts from the beginning")
            if self._notes
            else ""
        )

    def _with_notes(self, text: str) -> str:
        return f"{text}: {'; '.join(self._notes[:_MAX_NOTES])}" if self._notes else text


def describe_failure(error: CheckpointError, root: str) -> CheckpointError:
    """Word the error of a choice that could not be made in time."""
    if isinstance(error, m.Unanswered):
        return CheckpointError(f"{error}. Check that the nodes reach each other's ports.")
    return direct.give_up(error, root) if isinstance(error, Unavailable) else error
