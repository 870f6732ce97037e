"""What the workers of a successful round have left running, such as an upload.

It is left alone once the whole job has succeeded, as under plain Python, and killed if the job goes any other way.
"""

import asyncio
import re
import time
from functools import partial
from subprocess import SubprocessError

from elaunch.agent.output import Console
from elaunch.agent.processes import tree
from elaunch.agent.processes.context import ProcessContext
from elaunch.agent.processes.keeper import Keeper
from elaunch.agent.processes.uploads import send_queues
from elaunch.text import printable
from elaunch.threads import in_thread, preload

IDLE_S = 2.0
_POLL_S = 0.02
_NAMED = 3


class Leftovers:
    def __init__(self, keeper: Keeper, console: Console, is_unit: bool) -> None:
        """A unit of a job of roles ends before the whole job has a verdict."""
        self._keeper, self._say, self._is_unit = keeper, console.say, is_unit
        self._context: ProcessContext | None = None  # of the round that left them, with its output still open
        self._ending = asyncio.Lock()

    @property
    def are_kept(self) -> bool:
        return self._context is not None

    async def wait(self, limit_s: float) -> bool:
        """Waits while any computes, writes or uploads, up to the limit. Returns whether the workers have some left.

        A container or a Slurm step ends with the agent, and takes them with it.
        """
        began_at = busy_at = time.monotonic()
        before: dict[int, int] = {}
        while work := {pid: _work_done(pid) for pid in await self._keeper.leftovers()}:
            now = time.monotonic()
            if any(done > before.get(pid, 0) for pid, done in work.items()):
                busy_at = now
            if now >= busy_at + IDLE_S:
                uploads = await in_thread(partial(send_queues, work))
                busy_at = now if uploads else busy_at
            if now >= min(busy_at + IDLE_S, began_at + limit_s):
                return bool(await self._keeper.leftovers(of_workers=True))
            before = work
            await asyncio.sleep(_POLL_S)
        return False

    def keep(self, context: ProcessContext) -> None:
        """Lets them run and print until `kill` or `leave`."""
        self._context, self._keeper.skips_sweeps = context, True
        context.output.catch_up()

    async def kill(self) -> None:
        self._keeper.skips_sweeps = False
        async with self._ending:
            if context := self._context:
                if pids := await self._keeper.leftovers(of_workers=True):
                    self._say(
                        f"killing {_names(pids)}, which the workers left running, since the round did not succeed"
                    )
                await context.sweep(0)
                await context.close()
                self._context = None

    async def leave(self) -> None:
        """Lets them outlive the agent."""
        if not (context := self._context) or not (pids := await self._keeper.leftovers(of_workers=True)):
            await self.kill()
            return
        await preload("elaunch.agent.output.hand_over")
        from elaunch.agent.output.hand_over import hand_over

        self._keeper.leave_running()
        message = f"leaving {_names(pids)} running, which the workers started"
        if self._is_unit:
            message += ", unless the job fails or is stopped"
        sources, self._context = context.output.detach(), None
        await context.close()
        try:
            if sources and (path := await in_thread(partial(hand_over, sources, context.environment))):
                message += f"; further output goes to {path}"
        except (OSError, SubprocessError) as error:
            message += f"; printing will fail there, since no process could take the output ({error})"
        self._say(message)


def _work_done(pid: int) -> int:
    """Returns a count that rises whenever the process uses a CPU or writes."""
    written = re.search(rb"wchar: (\d+)", tree.read(f"/proc/{pid}/io"))
    return tree.cpu_ticks_of(pid) + (int(written[1]) if written else 0)


def _names(pids: list[int]) -> str:
    names = ", ".join(f"{_name(pid)} (pid {pid})" for pid in pids[:_NAMED])
    return f"{names} and {len(pids) - _NAMED} more" if len(pids) > _NAMED else names


def _name(pid: int) -> str:
    return printable(tree.read(f"/proc/{pid}/comm").decode(errors="replace").strip())
