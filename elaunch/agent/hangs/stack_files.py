"""Where stacks are saved: in the round's log folder, or without one in the user's cache."""

import asyncio
import os
from collections.abc import Callable

from elaunch.agent import user_cache
from elaunch.agent.rounds import LocalRound
from elaunch.threads import in_thread

WRITE_TIMEOUT_S = 2.0


def save(round: LocalRound, kind: str, text: Callable[[], str]) -> "asyncio.Future[str | None]":
    """Appends the text to a file on a thread, since the disk may be what hangs. Gives the path, or None."""
    workers, log_folder = round.context.workers, round.context.output.folder
    name = f"stacks_{kind}_from_rank_{workers[0].rank}.txt"
    if log_folder:
        path = os.path.join(log_folder, name)
    else:
        path = os.path.join(
            user_cache.folder("stacks"), f"{round.start.job.run:016x}_round_{round.number}_{name}"
        )

    def write() -> str | None:
        try:
            if not log_folder:
                user_cache.make_private(os.path.dirname(path))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "a", encoding="utf-8") as file:
                file.write(text() + "\n\n")
        except OSError:
            return None
        if not log_folder:
            user_cache.remove_oldest(os.path.dirname(path))
        return path

    return in_thread(write)


async def saved_path(saving: "asyncio.Future[str | None]") -> str | None:
    await asyncio.wait([saving], timeout=WRITE_TIMEOUT_S)
    return saving.result() if saving.done() else None
