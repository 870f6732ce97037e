"""The five promises, checked against what storage and the buffers really hold."""

from elaunch.checkpoint.layout import parse_step_name, step_name
from tests.simulation.checkpoints.holder import data_of
from tests.simulation.violation import Violation

NOT_OLDER, LOADABLE, STORED_AT_EXIT, DELETES, DEADLINES = PROMISES = (
    "1: never older for want of a read",
    "2: safe can be loaded",
    "3: the last save is stored",
    "4: deletes only its own",
    "5: deadlines and retries",
)
FINITE = "NaN is neither loaded after a failure, nor pushes out the last finite checkpoint"
ROLLBACK = "what a rollback passes over is neither resumed nor deleted"
LONGEST_WAIT_S = 400


def has_share(storage, checkpoint, rank, intact=True):
    files = storage.files.get(step_name(checkpoint), {})
    if not (record := files.get(f"rank-{rank}.json", b"")).endswith(b"\n"):
        return f"rank-{rank}.absent" in files
    is_blank = not intact or b".pickle" not in record
    return is_blank or files.get(f"rank-{rank}.pickle") == data_of(checkpoint, rank)


def whole_in(storage, intact=True):
    found = filter(None, map(parse_step_name, storage.files))
    return sorted(
        each for each in found if all(has_share(storage, each, r, intact) for r in range(each.world_size))
    )


def _rollback_of(job):
    return job.amendment.rollback if job.amendment else ""


class Promises:
    def __init__(self, world):
        self.world, self.storage = world, world.storage
        self.scanned_at = 0.0  # of the listing that led to the call which storage is carrying out
        self.foreign = set()  # the folders that this job must leave alone
        self.damaged_at = {}  # by checkpoint, in storage
        self.ever_whole = set()
        self.passed_over = set()
        self.safe = None  # the last that was called safe, and for each of its ranks the holders that had it
        self._safe_finite = None
        self.outcomes = set()
        self._must_reach = {}  # by round: the checkpoints that storage had when it began
        self._resumed = {}
        self._branched = None  # the last run that began from a chosen step
        self._left_behind = set()  # the stored checkpoints that a rollback has passed over
        self._safe_when_begun = {}
        self.storage.on_delete, self.storage.on_put = self._deleting, self._written

    def round_began(self, crew):
        if crew.round not in self._must_reach:
            self._must_reach[crew.round] = dict.fromkeys(whole_in(self.storage, intact=False))
            self._safe_when_begun[crew.round] = self.safe

    def resumed(self, worker, chosen):
        crew, lineage = worker.crew, worker.rules.state.memory.lineage
        self.world.check_folder(worker.rules.state.folder(lineage.first_run).place.path)
        self.passed_over.update(lineage.passed_over)
        if self._resumed.setdefault(crew.round, chosen) != chosen:
            raise Violation(LOADABLE, f"ranks resume from {chosen} and from {self._resumed[crew.round]}")
        if lineage.passed_over and not self.world.crashes_on_purpose:
            raise Violation(NOT_OLDER, f"{lineage.passed_over} is blamed, though no script failed by itself")

        poisoned, (start, _, run) = self.world.poisoned, _rollback_of(crew.job).partition(" ")
        if run:
            self.outcomes.add("rolled back")
            if not chosen or not (chosen.run == run or step_name(chosen) == start):
                raise Violation(ROLLBACK, f"{crew.agent} resumes from {chosen} after a rollback to {start}")
        if lineage.run.branch:
            self._branched = lineage.run
            self._left_behind |= {each for each in whole_in(self.storage) if lineage.run.passes_over(each)}

        def is_missed(checkpoint):
            is_spared = checkpoint in self.passed_over or (chosen and checkpoint in poisoned)
            return (
                not is_spared
                and not lineage.run.passes_over(checkpoint)
                and (chosen is None or checkpoint > chosen)
            )

        stored = [each for each in self._must_reach[crew.round] if each not in self.damaged_at]
        stored = [each for each in stored if not lineage.run.passes_over(each)]
        has_failed = crew.job.last_end and crew.job.last_end.failure
        if (
            chosen in poisoned
            and not lineage.run.passes_over(chosen)
            and has_failed
            and (finite := set(stored) - poisoned - self.passed_over)
        ):
            raise Violation(
                FINITE, f"{crew.agent} loads NaN after a failure, though storage had {max(finite)}"
            )
        if chosen and any(each > chosen for each in poisoned):
            self.outcomes.add("went back")
        if missed := list(filter(is_missed, stored)):
            raise Violation(NOT_OLDER, f"{crew.agent} resumes from {chosen}, though storage had {missed[-1]}")
        was_damaged = self.damaged_at and max(self.damaged_at.values()) < crew.started_at
        if chosen is None and was_damaged and self._must_reach[crew.round].keys() & self.damaged_at:
            raise Violation(NOT_OLDER, f"{crew.agent} starts from nothing, since all are damaged")
        if (
            (safe := self._safe_when_begun[crew.round])
            and is_missed(safe[0])
            and not self.world.memory_was_damaged
        ):
            members = {self.world.checks.by_id[each.id] for each in self.world.checks.members_of(crew.job)}
            if all(members & holders for holders in safe[1]):
                raise Violation(
                    LOADABLE, f"{crew.agent} resumes from {chosen}, though its nodes held {safe[0]}"
                )
        self.outcomes.add("resumed" if chosen else "started")

    def status_shown(self, agent, status):
        if status.stored and status.stored not in self.ever_whole:
            raise Violation(LOADABLE, f"{agent} says that {status.stored} is stored")
        if not (safe := status.safe) or (self.safe and safe <= self.safe[0]):
            return
        holders = [
            {a for a in self.world.agents if self._has(a, safe, rank)} for rank in range(safe.world_size)
        ]
        for rank, found in enumerate(holders):
            wanted = 1 if self.world.training.only_rank_0 and rank else max(1, status.copies)
            is_stored = safe in self.ever_whole or has_share(self.storage, safe, rank, intact=False)
            if (
                len(found) < (status.copies and wanted if is_stored else wanted)
                and not self.world.memory_was_damaged
            ):
                raise Violation(LOADABLE, f"{agent} shows {status}, and rank {rank} is only on {found}")
        self.safe = safe, holders
        self._safe_finite = self._safe_finite if safe in self.world.poisoned else safe

    def exits(self, agent, request, problem):
        crew, memory = agent.crew, agent.holder.rules.state.memory
        last = agent.shown.safe if request.was_in_last_round else None
        if request.succeeded and request.was_in_last_round:
            last = max(filter(None, [last, *(worker.last_saved for worker in crew.workers)]), default=None)
        is_stored = last is None or any(each >= last for each in self.ever_whole)
        self.outcomes.add("unstored" if problem else "stored")
        if not problem and not is_stored:
            raise Violation(STORED_AT_EXIT, f"{agent} exits as if {last} were stored")
        if not problem and request.job_is_over and request.was_in_last_round:
            self._check_the_next_run(agent, request)
        is_one_sided = "did not save it" in problem and not self.world.training.in_lockstep
        if problem and self.world.is_harmless and (request.succeeded or not is_one_sided):
            raise Violation(STORED_AT_EXIT, f"{agent} fails though nothing went wrong: {problem}")
        if is_stored or not memory.lineage or (self._branched and self._branched.passes_over(last)):
            return
        rescued = self.world.storage_at_path(b"/rescued", agent.holder)
        later = [each for each in map(parse_step_name, rescued.files) if each and each >= last]
        everywhere = [self.world.storage_at_path(b"/rescued", other.holder) for other in self.world.agents]
        is_whole_elsewhere = any(
            all(any(has_share(place, each, rank) for place in everywhere) for rank in range(each.world_size))
            for each in later
        )
        others = [other.holder for other in self.world.agents if other is not agent and other.holder.alive]
        for rank in range(last.world_size):
            is_kept = any(other.intact(last, rank) for other in others) or any(
                has_share(rescued, each, rank) for each in later
            )
            is_outdone = any(other.agent.shown.safe and other.agent.shown.safe > last for other in others)
            if agent.holder.intact(last, rank) and not (
                is_kept or is_outdone or is_whole_elsewhere or self.world.memory_was_damaged
            ):
                raise Violation(STORED_AT_EXIT, f"{agent} drops the only copy of rank {rank} of {last}")
        self.outcomes.add("rescued")

    def _check_the_next_run(self, agent, request):
        """A job that ends well has stored its last finite checkpoint, if it held all of it, and its last rollback."""
        if rollback := request.rollback:
            names = [*self.storage.files, *self.storage.files.get(".elaunch", ())]
            if not any(rollback.run in name for name in names):
                raise Violation(ROLLBACK, f"{agent} exits, and storage has no trace of {rollback}")
        elif finite := self._safe_finite:
            is_held = all(self._has(agent, finite, rank) for rank in range(finite.world_size))
            is_stored = any(each >= finite for each in self.ever_whole - self.world.poisoned)
            if is_held and not is_stored and finite not in self.passed_over:
                raise Violation(FINITE, f"{agent} exits, and drops {finite}")

    def check_waits(self):
        now = self.world.now
        for agent in self.world.agents:
            if agent.holder.alive:
                workers = agent.crew.workers if agent.crew and agent.crew.alive else ()
                waits = [agent.left_at, *(w.waits_since for w in workers if w.rules is agent.holder.rules)]
                if any(
                    since is not None and now > max(since, agent.frozen_until) + LONGEST_WAIT_S
                    for since in waits
                ):
                    raise Violation(DEADLINES, f"{agent} has waited for more than {LONGEST_WAIT_S} s")

    def _has(self, agent, checkpoint, rank):
        holdings = agent.holder.rules.state.holdings
        blanks = holdings.blanks.get(checkpoint, ())
        return agent.holder.intact(checkpoint, rank) or any(each.start <= rank < each.stop for each in blanks)

    def _written(self, key):
        each = key.endswith((".json", ".absent")) and parse_step_name(key.partition("/")[0])
        if each and all(
            has_share(self.storage, each, r, each not in self.damaged_at) for r in range(each.world_size)
        ):
            self.ever_whole.add(each)

    def _deleting(self, key):
        folder = key.partition("/")[0]
        if key.endswith("/pinned"):  # a rollback takes back its own pin if the step cannot be read
            return
        if folder in self.foreign or key.endswith("notes.txt"):
            raise Violation(DELETES, f"{key} is deleted")
        if not (checkpoint := parse_step_name(folder)) or key.endswith(".pending"):
            return
        if checkpoint in self._left_behind and checkpoint in whole_in(self.storage):
            raise Violation(ROLLBACK, f"{checkpoint} is deleted after a rollback")
        if checkpoint in (good := whole_in(self.storage)):
            lately = [each for each, at in self.damaged_at.items() if at >= self.scanned_at]
            if max([*good, *lately]) == checkpoint:
                raise Violation(DELETES, f"{checkpoint} is deleted, and is the last good one")
            if max({*good, *lately} - self.world.poisoned, default=None) == checkpoint:
                raise Violation(FINITE, f"{checkpoint} is deleted, and is the last finite one")
            self.outcomes.add("pruned")
