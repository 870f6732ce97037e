"""What this node's ranks last did: their collectives, where they are, and whether they wait for others."""

import asyncio
import contextlib
import os
import shlex
import time
from functools import partial

from elaunch.agent import user_cache
from elaunch.agent.flight_recorder import files
from elaunch.agent.flight_recorder.dumps import Dump, RecordedCollectives, collectives_of, for_analyser
from elaunch.agent.flight_recorder.records import FlightRecords, Rank, State, merge
from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.capture import capture
from elaunch.agent.inspection.children import add_children
from elaunch.agent.inspection.look import add_sources
from elaunch.agent.inspection.views import RankView
from elaunch.agent.processes.condition import condition_of, uses_gpu
from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode
from elaunch.threads import FileCalls, in_thread

DUMP_TIMEOUT_S = 1.5  # a worker that holds the GIL never answers
STACK_TIMEOUT_S = 0.5

_POLL_S = 0.002


class Collection:
    def __init__(
        self, node: LocalNode, round: LocalRound, views: list[RankView], data: dict[int, bytes]
    ) -> None:
        self._node, self._round, self._views = node, round, {view.rank: view for view in views}
        self._dumps = {rank: dump for rank, text in data.items() if (dump := Dump.parse(text))}
        self._pickles: dict[int, bytes] = {}  # what torch itself wrote when NCCL timed out
        self.records = FlightRecords()

    @classmethod
    async def take(cls, node: LocalNode, round: LocalRound) -> "Collection":
        """Collects every local rank's records and stack. Call this before the workers are signalled."""
        context, data = round.context, {}
        with contextlib.suppress(TimeoutError):
            await _ask_for_dumps(context)
            data = await context.files.run(partial(files.read_files, context.workers))
        views = [_view(node, worker) for worker in context.workers]
        async with context.taking_stacks:
            texts = await capture(context, context.running(), STACK_TIMEOUT_S, wake=True)
            round.diagnosis.expect_crash_record()
            await round.diagnosis.gather()
            for worker, view in zip(context.workers, views, strict=True):
                evidence = round.diagnosis.evidence_of(worker)
                raised_at = stacks.parse_traceback(evidence.crash.traceback or evidence.unwinding.traceback)
                if raised_at:
                    view.threads = [raised_at]
                    continue
                view.threads = stacks.parse(evidence.fault_stack or texts.get(worker.rank, ""))
                if worker.exitcode is None:
                    await add_children(context, worker, view)
        await add_sources([view for view in views if view.uses_gpu])
        collection = cls(node, round, views, data)
        with contextlib.suppress(TimeoutError):  # Their folder may be the user's, and can hang by itself.
            pickles = await FileCalls().run(partial(files.read_timeout_dumps, context.workers))
            await in_thread(partial(collection._add_pickles, pickles))
        return await collection._digest()

    @classmethod
    async def of_finished(cls, node: LocalNode, round: LocalRound, data: dict[int, bytes]) -> "Collection":
        return await cls(
            node, round, [_view(node, worker) for worker in round.context.workers], data
        )._digest()

    def stack(self, rank: int) -> str:
        """Returns the rank's stack as text, or nothing if it runs on another node."""
        if failure := self._round.diagnosis.failures().get(rank):
            return failure.detail
        view = self._views.get(rank)
        return stacks.show([[view]], all_threads=False) if view and view.threads else ""

    async def save(self) -> None:
        with contextlib.suppress(OSError):
            if commands := await in_thread(self._write_files):
                self._node.say(f"torch's flight recorder is saved: {' or '.join(commands)}")

    def _add_pickles(self, pickles: dict[int, bytes]) -> None:
        for rank, data in pickles.items():
            if dump := Dump.unpickle(data):
                self._pickles[rank] = data
                self._dumps.setdefault(rank, dump)

    async def _digest(self) -> "Collection":
        world_size = self._round.start.job.world_size
        found = await in_thread(
            lambda: {r: collectives_of(dump, world_size) for r, dump in self._dumps.items()}
        )
        self.records = merge(self._records_of(w, found.get(w.rank)) for w in self._round.context.workers)
        self.records.own_failure = self._round.diagnosis.has_own_failure()
        return self

    def _records_of(self, worker: WorkerProcess, collectives: RecordedCollectives | None) -> FlightRecords:
        view, state = self._views[worker.rank], self._state(worker, collectives)
        rank = Rank(
            worker.rank,
            worker.local_rank,
            view.node,
            view.host,
            view.pid,
            state,
            has_record=collectives is not None,
            where=stacks.line_of(view) if view.threads and state != "finished" else "",
            last_group=collectives.last_group if collectives else "",
            in_call=_is_in_call(view),
            open_group=collectives.open_group if collectives else "",
            may_wait_for_device=stacks.may_wait_for_device(view),
        )
        return FlightRecords(
            [rank], [(log, [worker.rank]) for log in collectives.logs] if collectives else []
        )

    def _state(self, worker: WorkerProcess, collectives: RecordedCollectives | None) -> State:
        diagnosis, view, dump = self._round.diagnosis, self._views[worker.rank], self._dumps.get(worker.rank)
        if symptom := diagnosis.symptom_of(worker):
            return "waiting" if symptom == "lost peer" else symptom
        if worker.exitcode == 0 or (
            dump and dump.exiting and not diagnosis.evidence_of(worker).crash.exitcode
        ):
            return "finished"
        if view.stopped:
            return "busy"
        # Under NCCL a rank waits for its peers wherever it next needs a result from the GPU.
        is_waiting = _is_in_call(view) or (
            collectives.open_group if collectives else stacks.waits_for_device(view)
        )
        return "waiting" if is_waiting or worker.exitcode is not None else "busy"

    def _write_files(self) -> list[str]:
        """Returns the commands that read them."""
        job, log_folder, prefixes = self._round.start.job, self._round.context.output.folder, set()
        if log_folder:
            path, stem = os.path.join(log_folder, "flight_recorder"), ""
        else:
            path, stem = user_cache.folder("flight_recorder"), f"{job.run:016x}_round_{job.round}_"
        for rank, dump in self._dumps.items():
            for backend, data in for_analyser(dump, job.world_size).items():
                prefix = f"{stem}{backend}_rank_"
                prefixes.add(prefix)
                if not log_folder:
                    user_cache.make_private(path)
                os.makedirs(path, exist_ok=True)
                with open(os.path.join(path, f"{prefix}{rank}"), "wb") as file:
                    file.write(self._pickles.get(rank, data) if backend == "nccl" else data)
        if not log_folder:
            user_cache.remove_oldest(path)
        return [f"torchfrtrace {shlex.quote(path)} --prefix {prefix}" for prefix in sorted(prefixes)]


async def _ask_for_dumps(context: ProcessContext) -> None:
    """Asks the running workers for their dumps, and waits. One that is exiting writes its own unasked."""
    awake = [worker for worker in context.running() if not condition_of(worker).stopped]
    waiting = await context.files.run(lambda: list(filter(files.ring, awake)))
    deadline = time.monotonic() + DUMP_TIMEOUT_S
    while waiting and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
        waiting = await context.files.run(partial(_still_writing, waiting))


def _still_writing(workers: list[WorkerProcess]) -> list[WorkerProcess]:
    return [worker for worker in workers if worker.exitcode is None and not files.has_file(worker)]


def _is_in_call(view: RankView) -> bool:
    return stacks.is_waiting(view) and not stacks.waits_for_device(view)


def _view(node: LocalNode, worker: WorkerProcess) -> RankView:
    view = RankView(worker.rank, worker.local_rank, node.record.name, node.record.id, worker.pid or 0)
    view.stopped, view.uses_gpu = condition_of(worker).stopped, uses_gpu(worker)
    return view
