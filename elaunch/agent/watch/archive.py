"""Where stacks are saved: in the round's log folder, or without one in the user's cache."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from elaunch.agent.companion import LocalRound
from elaunch.rendezvous.threads import in_thread

KEPT_IN_CACHE = 50
WRITE_TIMEOUT_S = 2.0


def save(round: LocalRound, kind: str, text: Callable[[], str]) -> "asyncio.Future[str | None]":
    """Writes on a thread, since the disk may be the very thing that hangs. Gives the path, or None."""
    workers, log_folder = round.context.workers, round.context.output.folder
    name = f"stacks_{kind}_from_rank_{workers[0].rank}.txt"
    if log_folder:
        path = os.path.join(log_folder, name)
    else:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        path = os.path.join(
            cache, "elaunch", "stacks", f"{round.start.job.run:016x}_round_{round.number}_{name}"
        )

    def write() -> str | None:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "a", encoding="utf-8") as file:
                file.write(text() + "\n\n")
        except OSError:
            return None
        if not log_folder:
            _remove_oldest(os.path.dirname(path))
        return path

    return in_thread(write)


async def saved_path(saving: "asyncio.Future[str | None]") -> str | None:
    await asyncio.wait([saving], timeout=WRITE_TIMEOUT_S)
    return saving.result() if saving.done() else None


def _remove_oldest(folder: str) -> None:
    """Files of the last hour stay, however many: the nodes of one job may share this folder."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        files = sorted((entry.stat().st_mtime, entry.path) for entry in entries)
        for written_at, path in files[:-KEPT_IN_CACHE]:
            if written_at < files[-1][0] - 3600:
                os.unlink(path)
