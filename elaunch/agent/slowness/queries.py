"""Has the round's nodes sample their workers, through the round's tree."""

import asyncio
import threading
from collections.abc import Sequence
from functools import partial

import msgspec

from elaunch.agent.service import LocalNode
from elaunch.agent.slowness import MAX_SAMPLING_S
from elaunch.agent.slowness.records import Profile, Request, merge
from elaunch.agent.slowness.sampling.window import sample_workers
from elaunch.agent.slowness.timings import Beats, combine_beats
from elaunch.net.calls import PeerError
from elaunch.net.tree import Part, Query
from elaunch.threads import in_thread

MAX_SAMPLES = 3000
MAX_WINDOWS = 4  # at once, which also bounds the threads that a hung file system can hold

_PROFILE_RATE_HZ = 100
_SLACK_S = 10.0
_MIN_NODES_FOR_LINKS = 3  # With two, there is no other link to compare with.


class Queries:
    def __init__(self, node: LocalNode) -> None:
        self._node = node
        self._windows: set[asyncio.Future[Profile]] = set()
        self.samples = Query("samples", Request, Profile, self._sample_here, _merge, members_only=True)
        self.steps = Query("steps", tuple[int, str], Beats, self._beats_here, combine_beats)

    async def sample_all(self, request: Request) -> Profile:
        profile, _, gaps = await self._node.gather(self.samples, request, 2 * (request.duration_s + _SLACK_S))
        profile.problems += [f"node {gap.name} gave no samples: {gap.why}" for gap in gaps[:3]]
        return profile

    async def beats_of_all(self, round_number: int) -> Beats:
        return (await self._node.gather(self.steps, (round_number, self._node.record.role), _SLACK_S)).value

    async def profile(self, seconds: str) -> str:
        """Carries out `elaunchctl profile`, and returns the `Profile` as JSON."""
        try:
            duration_s = float(seconds)
        except ValueError:
            duration_s = 0
        if not 0 < duration_s <= MAX_SAMPLING_S:
            raise PeerError(f"give a number of seconds up to {MAX_SAMPLING_S}")
        if not (round := self._node.round) or not self._node.is_running:
            raise PeerError("the job is between rounds. Try again.")
        samples = max(1, min(MAX_SAMPLES, int(duration_s * _PROFILE_RATE_HZ)))
        profile = await self.sample_all(Request(round.number, duration_s, samples, "stacks"))
        return msgspec.json.encode(profile).decode()

    async def _sample_here(self, request: Request) -> Profile:
        node, round = self._node, self._node.round
        if not (0 < request.duration_s <= MAX_SAMPLING_S and 0 < request.samples <= MAX_SAMPLES):
            raise PeerError("the request is for too many samples, or for none")
        if not round or round.number != request.round or request.role not in (None, node.record.role):
            return Profile()
        missing = f"node {node.record.name} gave no samples"
        if len(self._windows) >= MAX_WINDOWS:
            return Profile(problems=[f"{missing}: it is being sampled {MAX_WINDOWS} times already"])
        workers, stop = [worker for worker in round.context.running() if worker.pid], threading.Event()
        with_flows = round.start.job.node_count >= _MIN_NODES_FOR_LINKS
        window = in_thread(partial(sample_workers, workers, node.record.name, request, with_flows, stop))
        self._windows.add(window)
        window.add_done_callback(self._windows.discard)
        try:
            await asyncio.wait([window], timeout=request.duration_s + _SLACK_S)
        finally:
            stop.set()
        return window.result() if window.done() else Profile(problems=[f"{missing}: its files do not answer"])

    async def _beats_here(self, request: tuple[int, str]) -> Beats:
        node, round = self._node, self._node.round
        if not round or (round.number, node.record.role) != request:
            return Beats({}, {})
        await round.context.read_progress()
        steps = {worker.rank: dict(worker.progress.steps()) for worker in round.context.running()}
        return Beats(steps, dict.fromkeys(steps, node.record.name))


def _merge(parts: Sequence[Part[Profile]]) -> Profile:
    return merge([part.value for part in parts])
