"""When a round's cause is in doubt, each node takes its workers' records, and one node compares them all."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from msgspec.structs import replace

from elaunch.agent.failures import symptoms
from elaunch.agent.failures.diagnosis import shorten, summarise
from elaunch.agent.flight_recorder.files import read_files
from elaunch.agent.flight_recorder.records import FlightRecords, merge
from elaunch.agent.rounds import LocalRound
from elaunch.agent.scope import Scope
from elaunch.agent.service import LocalNode, Service
from elaunch.net.tree import Query
from elaunch.rendezvous.protocol.policy.restarts import likeliest_cause
from elaunch.rendezvous.protocol.records import Ending, Failure, Job, Report
from elaunch.threads import in_thread, preload, within

if TYPE_CHECKING:
    from elaunch.agent.flight_recorder.collection import Collection

ENDING_TIMEOUT_S = 1.0
GATHER_TIMEOUT_S = 4.0


class FlightRecorder(Service):
    title = "the comparison of collectives"
    stop_timeout_s = ENDING_TIMEOUT_S + 3 * GATHER_TIMEOUT_S

    def __init__(self, node: LocalNode, scope: Scope) -> None:
        super().__init__(node, scope)
        self._query: Query[int | None, FlightRecords] = Query(
            "collectives",
            int | None,
            FlightRecords,
            self._answer,
            lambda parts: merge(p.value for p in parts),
            True,
        )
        self._ending_known, self._ready = asyncio.Event(), asyncio.Event()
        self._collection: Collection | None = None
        self._left_at_exit: dict[int, bytes] | None = None  # by rank, if this node's workers all succeeded

    async def open(self) -> None:
        self.offer(self._query)

    async def start_workers(self, round: LocalRound) -> None:
        self._ending_known, self._ready = asyncio.Event(), asyncio.Event()
        self._collection = self._left_at_exit = None

    def job_changed(self, job: Job) -> None:
        if job.ending:
            self._ending_known.set()

    async def before_stop(self, round: LocalRound) -> None:
        try:
            if not (ending := await self._ending_in_doubt(round)):
                return
            await preload("elaunch.agent.flight_recorder.collection")
            from elaunch.agent.flight_recorder.collection import Collection

            self._collection = await Collection.take(self.node, round)
        finally:
            self._ready.set()
        alarm = self.node.record.alarm
        if alarm and alarm.detail == ending.detail:  # so only one node asks the others
            await self._find_cause(round, ending)
        self.scope.start(self._collection.save())

    async def round_over(self, round: LocalRound, report: Report) -> None:
        """Keeps the dumps of workers that succeeded, since other nodes may yet fail for lack of these ranks."""
        if report.outcome == "succeeded" and round.start.job.world_size > len(round.context.workers):
            with contextlib.suppress(TimeoutError):
                self._left_at_exit = await round.context.files.run(lambda: read_files(round.context.workers))
        self._ready.set()

    async def _ending_in_doubt(self, round: LocalRound) -> Ending | None:
        """Returns the round's ending if its cause is in doubt. A plain failure costs the restart no time."""

        def is_in_doubt(announced: str) -> bool:
            cause = _cause_here(round)
            reasons = [announced, cause.summary] if cause else [announced]
            return any(map(symptoms.is_hang, reasons)) or round.diagnosis.cause_is_unknown(announced)

        if round.start.job.world_size == 1 or not round.context.program.interpreter:
            return None
        if not self._ending_known.is_set() and is_in_doubt(""):
            with contextlib.suppress(TimeoutError):
                await within(self._ending_known.wait(), ENDING_TIMEOUT_S)
            await round.diagnosis.gather()
        ending = self.node.job.ending if self.node.job else None
        return ending if ending and ending.reason == "failure" and is_in_doubt(ending.detail) else None

    async def _answer(self, stack_of: int | None) -> FlightRecords:
        """Returns this node's records, or else the stack of one rank."""
        with contextlib.suppress(TimeoutError):
            await within(self._ready.wait(), GATHER_TIMEOUT_S * 0.75)
        round = self.node.round
        if not self._collection and self._left_at_exit is not None and round:
            await preload("elaunch.agent.flight_recorder.collection")
            from elaunch.agent.flight_recorder.collection import Collection

            self._collection = await Collection.of_finished(self.node, round, self._left_at_exit)
            self.scope.start(self._collection.save())
        if not self._collection:
            return FlightRecords(
                own_failure=bool(round and (cause := _cause_here(round)) and not cause.follower)
            )
        if stack_of is None:
            return self._collection.records
        return FlightRecords(stack=self._collection.stack(stack_of))

    async def _find_cause(self, round: LocalRound, ending: Ending) -> None:
        await preload("elaunch.agent.flight_recorder.comparison")
        from elaunch.agent.flight_recorder.comparison import compare

        if not (seen := _cause_here(round)):
            return
        hung, world_size = symptoms.is_hang(ending.detail), round.start.job.world_size
        records = (await self.node.gather(self._query, None, GATHER_TIMEOUT_S)).value
        finding = await in_thread(lambda: compare(records, world_size, hung=hung))
        # A rank that the stacks of a hang single out is only cleared by a mismatch, or by a call that it waits in.
        waited = any(rank.rank == seen.rank and rank.open_group and rank.waits for rank in records.ranks)
        if not finding or not (seen.uncertain or (finding.certain and (finding.is_mismatch or waited))):
            return
        rank, stack = finding.rank, ""
        if not hung:  # a hang's detail has all the stacks
            stack = (await self.node.gather(self._query, rank.rank, GATHER_TIMEOUT_S)).value.stack
        first_sign = f"The round ended when rank {seen.rank} on {seen.host} {seen.summary}"
        parts = (
            finding.detail,
            stack,
            first_sign.removesuffix(symptoms.UNCERTAIN),
            seen.detail if hung else "",
        )
        round.diagnosis.conclude(
            replace(
                seen,
                rank=rank.rank,
                local_rank=rank.local_rank,
                node=rank.node,
                host=rank.host,
                pid=rank.pid,
                summary=summarise(finding.summary, uncertain=not finding.certain),
                detail=shorten("\n\n".join(filter(None, parts))),
                error_file="",
                follower=False,
                uncertain=not finding.certain,
            )
        )


def _cause_here(round: LocalRound) -> Failure | None:
    return likeliest_cause(round.diagnosis.failures().values())
