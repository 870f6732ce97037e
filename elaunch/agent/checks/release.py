"""Keeps a node out of the next round until its killed workers are gone, and have given back their GPUs' memory."""

import asyncio
import os
import time
from typing import TYPE_CHECKING

from elaunch.agent.checks import RELEASE_VARIABLE
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import Service
from elaunch.parsing import parse_seconds
from elaunch.threads import preload

if TYPE_CHECKING:
    from elaunch.agent.checks.gpu_memory import GpuMemory

DEFAULT_TIMEOUT_S = 60.0  # large jobs have been seen to take 25 s

_POLL_S = 0.2
_SILENT_FOR_S = 1.0


class ReleaseCheck(Service):
    title = "the wait for old workers"
    _gpus: "GpuMemory | None" = None

    async def open(self) -> None:
        host, settings = self.node.host, self.node.facts.settings
        given = os.environ.get(RELEASE_VARIABLE) or DEFAULT_TIMEOUT_S
        self._timeout_s = parse_seconds(given, RELEASE_VARIABLE, 60)
        self.check_timeout_s += 3 * self._timeout_s  # a last reading may begin just before the time is up
        self.start_timeout_s = self.check_timeout_s
        self._sits_out = self._wait_was_cut = False
        self._awaited = ""
        # Reading the GPUs takes a moment, which a job that cannot restart is spared.
        if host.group.spec.max_restarts > 0 or settings.size.max_nodes > 1:
            await preload("elaunch.agent.checks.gpu_memory")
            from elaunch.agent.checks import gpu_memory
            from elaunch.agent.hardware.gpus import has_nvidia_driver

            self._gpus = gpu_memory.GpuMemory(host, self._timeout_s) if has_nvidia_driver() else None

    async def check_node(self, thorough: bool) -> str:
        left = await self._wait(may_cut=True) if self._timeout_s else ""
        self._sits_out = bool(left)
        return left and (
            f"this node sits out: {left}. It rejoins when that has passed. "
            f"To start workers regardless, set {RELEASE_VARIABLE}=0."
        )

    async def start_workers(self, round: LocalRound) -> None:
        """Finishes a wait that was cut short, since a job that seemed to end goes on if a lost node was the cause."""
        if self._wait_was_cut and (left := await self._wait(may_cut=False)):
            self.node.say(f"starting the workers, although {left}")

    async def _wait(self, *, may_cut: bool) -> str:
        """Waits, and returns what is still left when the time is up. A node that sits out looks only once."""
        deadline = time.monotonic() + (0 if self._sits_out else self._timeout_s)
        self._awaited, self._wait_was_cut = "the GPU driver has not answered yet" if self._gpus else "", False
        notice = self.scope.start(self._say_why())
        try:
            while not (may_cut and self._job_is_ending()):
                self._awaited = await self._what_is_left()
                if not self._awaited or time.monotonic() >= deadline:
                    return self._awaited
                await asyncio.sleep(_POLL_S)
            self._wait_was_cut = True
            return ""
        finally:
            notice.cancel()

    def _job_is_ending(self) -> bool:
        """Returns whether a verdict is coming, which waits for this check and needs no GPU."""
        job = self.node.job
        reason = job.ending.reason if job and job.ending and self.node.round else None
        return reason == "stop" or (reason == "failure" and self.node.restarts_left == 0)

    async def _say_why(self) -> None:
        await asyncio.sleep(_SILENT_FOR_S)
        if self._awaited and not self._sits_out:
            self.node.say(f"waiting up to {self._timeout_s:g} s before the next round: {self._awaited}")

    async def _what_is_left(self) -> str:
        # Before the first round nothing can be stuck, and the keeper may still be starting.
        killed = await self.node.host.keeper.stuck() if self.node.round else []
        if stuck := [pid for pid in killed if _is_ours(pid)]:
            return f"pid {stuck[0]} of the last round has not ended"
        return await self._gpus.problem() if self._gpus else ""


def _is_ours(pid: int) -> bool:
    """Returns whether we may signal the process. One that sudo started is not worth waiting for."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
