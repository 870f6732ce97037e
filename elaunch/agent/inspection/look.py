"""Looks at this node's workers: their progress, and if asked their stacks."""

import asyncio
from functools import partial
from typing import Literal

from msgspec.structs import replace

from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.capture import capture
from elaunch.agent.inspection.children import add_children
from elaunch.agent.inspection.pace import Pace
from elaunch.agent.inspection.views import NodeView, RankView
from elaunch.agent.processes.condition import condition_of, uses_gpu
from elaunch.agent.processes.context import WorkerProcess
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode
from elaunch.threads import in_thread

CAPTURE_TIMEOUT_S = 2.0
BUSY_SAMPLES = 8  # of a rank that is on a CPU

_SOURCE_TIMEOUT_S = 1.0

# "samples" is stacks that tell a loop from one long call. "wake" is stacks even of stopped workers, which
# lets them run for a moment.
Depth = Literal["progress", "stacks", "samples", "wake"]
WITH_STACKS = ("stacks", "samples", "wake")


async def look(node: LocalNode, round: LocalRound, depth: Depth, awake_since: float) -> NodeView:
    if _state(node, round) == "between" and depth != "stacks":
        return NodeView("between")
    await round.context.read_progress()
    ranks = [_rank_view(node, w, Pace(round, w, awake_since)) for w in round.context.workers]
    if depth in WITH_STACKS:
        async with round.context.taking_stacks:
            await _add_stacks(round, ranks, depth)
    return NodeView(_state(node, round), ranks=ranks)


def _state(node: LocalNode, round: LocalRound) -> Literal["running", "finished", "between"]:
    context = round.context
    if round is not node.round or not round.started_at or context.told_at:
        return "between"
    if all(worker.exitcode == 0 for worker in context.workers):
        return "finished"
    return "running" if node.is_running else "between"


def _rank_view(node: LocalNode, worker: WorkerProcess, pace: Pace) -> RankView:
    return RankView(
        worker.rank,
        worker.local_rank,
        node.record.name,
        node.record.id,
        worker.pid or 0,
        worker.exitcode,
        condition_of(worker).stopped,
        pace.quiet_s,
        pace.file.step(),
        pace.file.section,
        pace.file.section_timeout_s,
        pace.section_left_s,
    )


async def _add_stacks(round: LocalRound, ranks: list[RankView], depth: Depth) -> None:
    context = round.context
    busy = [worker for worker in context.running() if condition_of(worker).state == "R"]
    dumps = await capture(context, context.running(), CAPTURE_TIMEOUT_S, wake=depth == "wake")
    for view in ranks:
        view.threads = stacks.parse(dumps.get(view.rank, ""))
    for _ in range(BUSY_SAMPLES - 1 if depth == "samples" else 0):
        busy = [worker for worker in busy if worker.rank in dumps]
        dumps = await capture(context, busy, CAPTURE_TIMEOUT_S)
        for worker in busy:
            view, sample = ranks[worker.local_rank], stacks.parse(dumps.get(worker.rank, ""))
            if view.threads and sample:
                view.moving_frames = max(view.moving_frames, stacks.changed(view.threads[0], sample[0]))
    for worker, view in zip(context.workers, ranks, strict=True):
        view.uses_gpu = uses_gpu(worker)
        if not view.threads:
            view.no_stack = _why_no_stack(worker, view, bool(context.program.interpreter))
    await asyncio.gather(*map(partial(add_children, context), context.workers, ranks))
    await add_sources(ranks)


async def add_sources(ranks: list[RankView]) -> None:
    """Adds the source lines to the stacks. A thread reads them, since their file system may be what hangs."""
    frames = {frame for view in ranks if view.threads for frame in view.threads[0]}
    reading = in_thread(lambda: stacks.read_sources(frames))
    await asyncio.wait([reading], timeout=_SOURCE_TIMEOUT_S)
    sources = reading.result() if reading.done() else {}
    for view in ranks:
        if view.threads:
            view.threads[0] = [replace(frame, source=sources.get(frame, "")) for frame in view.threads[0]]


def _why_no_stack(worker: WorkerProcess, view: RankView, is_python: bool) -> str:
    condition = condition_of(worker)
    if worker.exitcode is not None:
        return "it has exited"
    if not is_python:
        return "elaunch did not start it as a Python script"
    if view.stopped:
        return "it is stopped"
    if condition.state == "D":
        return "it is stuck in the kernel, as on a dead file system or device"
    if condition.has_handler:
        return "it did not answer the signal"
    return "it is starting, exiting or has replaced itself with another program"
