"""Gives what the workers of a successful round left running, such as an upload, the time to finish."""

import asyncio
import re
import time
from collections.abc import Callable

from elaunch.agent.processes import tree
from elaunch.agent.processes.keeper import Keeper
from elaunch.text import printable

IDLE_S = 2.0
_POLL_S = 0.02
_NAMED = 3


async def wait_for_leftovers(keeper: Keeper, limit_s: float, say: Callable[[str], None]) -> None:
    """Waits while any leftover computes or writes, up to the limit. Names those that the sweep is going to kill."""
    began_at = busy_at = time.monotonic()
    before: dict[int, int] = {}
    while work := {pid: _work_done(pid) for pid in await keeper.leftovers()}:
        now = time.monotonic()
        if any(done > before.get(pid, 0) for pid, done in work.items()):
            busy_at = now
        if now >= min(busy_at + IDLE_S, began_at + limit_s):
            names = ", ".join(f"{_name(pid)} (pid {pid})" for pid in list(work)[:_NAMED])
            more = f" and {len(work) - _NAMED} more" if len(work) > _NAMED else ""
            why = "sat idle" if now >= busy_at + IDLE_S else "outlasted --shutdown-timeout"
            say(
                f"killing {names}{more}, which the workers left running and which {why}. "
                "If it has work to finish, have the script wait for it."
            )
            return
        before = work
        await asyncio.sleep(_POLL_S)


def _work_done(pid: int) -> int:
    """Returns a count that rises whenever the process uses a CPU or writes."""
    written = re.search(rb"wchar: (\d+)", tree.read(f"/proc/{pid}/io"))
    return tree.cpu_ticks_of(pid) + (int(written[1]) if written else 0)


def _name(pid: int) -> str:
    return printable(tree.read(f"/proc/{pid}/comm").decode(errors="replace").strip())
