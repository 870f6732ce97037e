"""Looks at this node's workers, and asks the round's other nodes about theirs."""

import asyncio
import os
import time
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from elaunch.agent.companion import LocalRound
from elaunch.agent.hangs.watcher import VERB
from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.capture import capture, condition_of
from elaunch.agent.inspection.views import NodeView, RankView
from elaunch.agent.processes.context import WorkerProcess
from elaunch.net.calls import PeerError
from elaunch.rendezvous.protocol.records import peer_endpoint
from elaunch.threads import in_thread

if TYPE_CHECKING:
    from elaunch.agent.hangs.watcher import Watcher

CAPTURE_TIMEOUT_S = 2.0
CALL_TIMEOUT_S = 15.0
MAX_CALLS_AT_ONCE = 64
BUSY_SAMPLES = 8  # of a rank that is on a CPU

_SOURCE_TIMEOUT_S = 1.0

# "samples" is stacks that tell a loop from one long call. "wake" is stacks even of stopped workers, which
# lets them run for a moment.
Depth = Literal["progress", "steps", "stacks", "samples", "wake"]
_WITH_STACKS = ("stacks", "samples", "wake")


class Look(Struct, tag=True):
    run: int
    round: int
    depth: Depth
    asker: int  # its group rank
    ticket: bytes


class Vouch(Struct, tag=True):
    """Did you send the `Look` with this ticket?"""

    ticket: bytes


class Answer(Struct):
    """A node's view, and how to turn its clock into ours."""

    view: NodeView
    clock_offset_s: float = 0.0
    clock_error_s: float = 0.0


class Survey:
    def __init__(self, watcher: "Watcher") -> None:
        self._watcher, self._session = watcher, watcher.session
        self._tickets: set[bytes] = set()
        self._capturing = asyncio.Lock()
        self._calls = asyncio.Semaphore(MAX_CALLS_AT_ONCE)

    async def ask_all(self, round: LocalRound, depth: Depth) -> list[Answer | None]:
        """By group rank. None for a node that gave no answer."""
        members = range(len(round.start.job.members))
        return await asyncio.gather(*(self.ask(round, group_rank, depth) for group_rank in members))

    async def ask(self, round: LocalRound, group_rank: int, depth: Depth) -> Answer | None:
        if group_rank == round.start.group_rank:
            return Answer(await self.look(round, depth))
        look = Look(round.start.job.run, round.number, depth, round.start.group_rank, os.urandom(16))
        self._tickets.add(look.ticket)
        try:
            async with self._calls:
                sent_at = time.monotonic()
                view = await self._session.peers.call(
                    peer_endpoint(round.start.job.members[group_rank]), VERB, look, NodeView, CALL_TIMEOUT_S
                )
        except (OSError, PeerError):
            return None
        finally:
            self._tickets.remove(look.ticket)
        error_s = (time.monotonic() - sent_at) / 2
        return Answer(view, sent_at + error_s - view.clock, error_s)

    async def answer(self, body: msgspec.Raw) -> NodeView | bool:
        request = msgspec.msgpack.decode(body, type=Look | Vouch)
        if isinstance(request, Vouch):
            return request.ticket in self._tickets
        round = self._session.round
        if not round or (round.start.job.run, round.number) != (request.run, request.round):
            return NodeView("between")
        if request.depth in _WITH_STACKS and not await self._is_from_member(round, request):
            raise PeerError("only a node of this round may ask for stacks")
        return await self.look(round, request.depth)

    async def look(self, round: LocalRound, depth: Depth) -> NodeView:
        if self._state(round) == "between" and depth != "stacks":
            return NodeView("between")
        ranks = [self._rank_view(round, worker, depth) for worker in round.context.workers]
        if depth in _WITH_STACKS:
            async with self._capturing:
                await self._add_stacks(round, ranks, depth)
        return NodeView(self._state(round), self._session.spec.hang_timeout, time.monotonic(), ranks)

    async def _is_from_member(self, round: LocalRound, look: Look) -> bool:
        """Without a secret anyone can call us, so we call the member back at the address that it published."""
        if self._session.plan.secret:
            return True
        if not 0 <= look.asker < len(round.start.job.members):
            return False
        try:
            endpoint = peer_endpoint(round.start.job.members[look.asker])
            return bool(
                await self._session.peers.call(endpoint, VERB, Vouch(look.ticket), bool, CALL_TIMEOUT_S)
            )
        except OSError:
            return False

    def _state(self, round: LocalRound) -> Literal["running", "finished", "between"]:
        context = round.context
        if round is not self._session.round or not round.started_at or context.told_at:
            return "between"
        if all(worker.exitcode == 0 for worker in context.workers):
            return "finished"
        return "running" if self._session.rules.stage == "running" else "between"

    def _rank_view(self, round: LocalRound, worker: WorkerProcess, depth: Depth) -> RankView:
        pace, node = self._watcher.pace_of(round, worker), self._session.participant.record
        return RankView(
            worker.rank,
            worker.local_rank,
            node.name,
            node.id,
            worker.pid or 0,
            worker.exitcode,
            condition_of(worker).stopped,
            pace.quiet_s,
            pace.file.step(),
            pace.file.section,
            pace.file.section_timeout_s,
            pace.section_left_s,
            pace.file.steps() if depth == "steps" else [],
        )

    async def _add_stacks(self, round: LocalRound, ranks: list[RankView], depth: Depth) -> None:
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
            if not view.threads:
                view.no_stack = _why_no_stack(worker, view, bool(context.program.interpreter))
        await _add_sources(ranks)


async def _add_sources(ranks: list[RankView]) -> None:
    """On a thread, since the script's file system may be what hangs."""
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
