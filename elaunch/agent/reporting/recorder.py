"""Keeps the event log and result.json of a job that has a log folder."""

import asyncio
import os
import time

from msgspec.structs import replace

import elaunch
from elaunch.agent import events
from elaunch.agent.observer import Observer, ReadOnlyNode
from elaunch.agent.reporting import records
from elaunch.agent.reporting.files import RecordFiles
from elaunch.agent.reporting.records import FORMAT_VERSION, Activity, Record
from elaunch.agent.reporting.step_times import StepTimes
from elaunch.agent.rounds import run_name
from elaunch.agent.scope import Scope
from elaunch.agent.snapshots import RoundSnapshot
from elaunch.agent.types import CoreSpec, signal_name
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Failure, Report, RoundEnd
from elaunch.timing import backoff

_FIRST_MARK_S = 0.5
_MAX_NOTICE_TEXT = 65_536


class Recorder(Observer):
    title = "the event log"

    def __init__(self, node: ReadOnlyNode, scope: Scope) -> None:
        super().__init__(node, scope)
        assert node.logs
        self._logs, self._began_at = node.logs, time.time()
        self._files: RecordFiles | None = None  # once the run is known, which names the folder
        self._run = ""
        self._running = False
        self._early_step: tuple[int, float] | None = None
        self._step_times: StepTimes | None = None  # Only a round's first node writes them.
        self._marking: asyncio.Task[None] | None = None

    def read(self, event: events.Event) -> None:
        match event:
            case events.RunFound(job):
                self._begin_log(run_name(job))
            case events.RoundStarted(round):
                self._round_started(round)
            case events.WorkersStopped(round, report):
                self._workers_stopped(round, report)
            case events.RoundEnded(end=end):
                self._round_ended(end)
            case events.Notice(name, number, metadata):
                short = {
                    key: value[:_MAX_NOTICE_TEXT] if isinstance(value, str) else value
                    for key, value in metadata.items()
                }
                self._append(records.Notice(*_now(), name, number, short))

    def _round_started(self, round: RoundSnapshot) -> None:
        job, workers = round.job, round.workers
        self._running, self._early_step = True, None
        self._step_times = StepTimes(self._began_at) if round.group_rank == 0 else None
        self._append(
            records.RoundStarted(
                FORMAT_VERSION,
                round.started_at,
                round=round.number,
                sealed_at=round.sealed_at,
                nodes=job.node_count,
                world_size=job.world_size,
                first_rank=workers[0].rank if workers else 0,
                workers=len(workers),
                warm=any(worker.warm for worker in workers),
            )
        )
        self._restart_alive_marks()

    def _workers_stopped(self, round: RoundSnapshot, report: Report) -> None:
        self._running = False
        self._write_steps(round, is_last=True)
        self._append(
            records.WorkersStopped(
                FORMAT_VERSION,
                round.swept_at,
                round=round.number,
                outcome=report.outcome,
                told_at=round.told_at,
                exited_at=max((worker.exited_at for worker in round.workers), default=0) or round.swept_at,
                activity=self._activity(round),
                failure=_stored(report.failure),
            )
        )

    def _round_ended(self, end: RoundEnd) -> None:
        self._append(
            records.RoundEnded(
                *_now(),
                round=end.round,
                reason=end.reason,
                detail=end.detail,
                charged=end.charged,
                failure=_stored(end.failure),
                followed=end.followed,
                stopped=end.stopped,
            )
        )

    async def close(self, finished: Finished | None) -> None:
        if self._files is None and finished and not finished.rejoins:
            self._begin_log(f"unjoined-{self.node.facts.id[:8]}")
        if self._files is None:
            return
        result = self._result(finished)
        if problem := self.node.unstored(finished):
            result = replace(result, status=os.EX_IOERR, why=problem)
        self._files.append(
            records.AgentEnded(*_now(), result.verdict, result.status, result.why), self.node.statuses
        )
        self._files.write_result(result)
        if not self._running:
            self._files.remove_alive_mark()
        await self._logs.flush()

    def _begin_log(self, run: str) -> None:
        facts, job = self.node.facts, self.node.job
        job_id, name = facts.settings.job_id, facts.settings.name
        if self._run:  # the run that this node had joined was replaced
            self._began_at = time.time()
        self._run = run
        self._files = RecordFiles(self._logs, self._logs.run_folder(job_id, run), name, facts.id)
        self._append(
            records.AgentStarted(
                FORMAT_VERSION,
                self._began_at,
                job_id=job_id,
                run=run,
                node=name,
                node_id=facts.id,
                entrypoint=_program_name(facts.spec),
                max_restarts=(job.budget if job else facts.settings.budget).max_restarts,
                elaunch_version=elaunch.__version__,
                pid=os.getpid(),
                process=records.process_mark(os.getpid()),
                role=facts.settings.role,
                unit=self.node.unit.name if self.node.unit else "",
            )
        )
        self._restart_alive_marks()

    def _append(self, record: Record) -> None:
        if self._files:
            self._files.append(record)

    def _restart_alive_marks(self) -> None:
        if self._marking:
            self._marking.cancel()
        self._marking = self.scope.start(self._mark_alive_forever())

    async def _mark_alive_forever(self) -> None:
        """Writes signs of life, often at first, so that a job that is killed early has one too."""
        pauses = backoff(_FIRST_MARK_S, records.ALIVE_EVERY_S)
        while self._files:
            await asyncio.sleep(next(pauses))
            await self.node.read_progress()
            round = self.node.round_snapshot() if self._running else None
            number, activity = (round.number, self._activity(round)) if round else (None, Activity())
            if round:
                self._write_steps(round, is_last=False)
            self._files.mark_alive(records.Alive(*_now(), number, activity), self.node.statuses)
            if round and round.group_rank == 0 and not round.told_at:
                self._files.retract_result()

    def _write_steps(self, round: RoundSnapshot, is_last: bool) -> None:
        files = [worker.progress for worker in round.workers]
        if self._step_times and (file := next((each for each in files if each.beats), None)):
            spans, saves = self._step_times.take(file.steps(), file.saves(), is_last)
            if spans or saves:
                self._append(records.Steps(*_now(), round.number, spans, saves))

    def _activity(self, round: RoundSnapshot) -> Activity:
        to_epoch_s = time.time() - time.monotonic()
        beating = [worker.progress for worker in round.workers if worker.progress.beats]
        steps = [(step, at + to_epoch_s) for file in beating for step, at in file.steps()]
        self._early_step = self._early_step or min(steps, default=None)
        return Activity(
            min((file.first_beat_at + to_epoch_s for file in beating), default=None),
            max((file.last_beat_at + to_epoch_s for file in beating), default=None),
            self._early_step,
            max(steps, default=None),
            _section_totals(round),
        )

    def _result(self, finished: Finished | None) -> records.Result:
        settings, job = self.node.facts.settings, self.node.job
        result = records.Result(
            FORMAT_VERSION,
            job_id=settings.job_id,
            run=self._run,
            verdict=None,
            status=1,
            why="the agent ended with an error",
            rounds=job.round + 1 if job else 0,
            restarts=job.ledger.restarts if job else 0,
            node=settings.name,
            started_at=self._began_at,
            ended_at=time.time(),
        )
        if finished and (verdict := finished.verdict):
            cause = job.last_end.failure if job and job.last_end and verdict.outcome == "failed" else None
            return replace(
                result,
                verdict=verdict.outcome,
                status=verdict.status,
                why=verdict.why,
                root_cause=_stored(cause),
            )
        if signum := self.node.exit_signal:
            return replace(result, status=128 + signum, why=f"ended by {signal_name(signum)}")
        if finished:
            return replace(
                result, status=2 if finished.problem == "config" else os.EX_TEMPFAIL, why=finished.why
            )
        return result


def _now() -> tuple[int, float]:
    return FORMAT_VERSION, time.time()


def _section_totals(round: RoundSnapshot) -> dict[str, records.SectionTotal]:
    totals = (each for worker in round.workers for each in worker.progress.section_totals().items())
    return {
        name: records.SectionTotal(calls, total_s, longest_s)
        for name, (calls, total_s, longest_s) in sorted(totals, key=lambda each: each[1][1])
    }


def _stored(failure: Failure | None) -> records.Failure | None:
    if (f := failure) is None or f.rank < 0:
        return None
    return records.Failure(
        f.rank, f.node, f.host, f.pid, f.exitcode, f.timestamp, f.summary, f.detail, f.uncertain, f.role
    )


def _program_name(spec: CoreSpec) -> str:
    """Returns the name of the script or module, without its arguments, which may hold secrets."""
    name = spec.get_entrypoint_name()
    if name.startswith("python"):
        word = next((word for word in map(str, spec.args) if word not in ("-u", "-m")), "-")
        return name if word.startswith("-") else os.path.basename(word)
    return name
