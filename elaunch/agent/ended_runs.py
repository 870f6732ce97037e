"""Remembers which runs this node has seen end, so that an agent which missed the verdict cannot bring one back.

Each is an empty file in the user's cache, named by a version, a digest of the job's id, and the run's id.
"""

import contextlib
import os
from functools import partial

from elaunch.agent import user_cache
from elaunch.auth import derive_key
from elaunch.rendezvous.protocol.records import Job
from elaunch.threads import FileCalls

_MAX_RECALLED = 8


async def recall(job_id: str) -> tuple[int, ...]:
    """Returns the last few runs under that id. Without a usable cache it knows none, like a new machine."""
    try:
        return await FileCalls().run(partial(_read, job_id))
    except OSError:
        return ()


async def remember(job_id: str, job: Job | None) -> None:
    # A stop without a coordinator is nobody's decision, and ends the run only on the nodes that it reaches.
    if job and job.verdict and job.decided_by:
        with contextlib.suppress(OSError):
            await FileCalls().run(partial(_write, job_id, job.run))


def _read(job_id: str) -> tuple[int, ...]:
    prefix = _prefix(job_id)
    with os.scandir(user_cache.folder("ended")) as entries:
        found = sorted((each.stat().st_mtime, each.name) for each in entries if each.name.startswith(prefix))
    runs = (name.removeprefix(prefix) for _, name in found[-_MAX_RECALLED:])
    return tuple(int(run) for run in runs if run.isdecimal() and int(run) < 2**63)


def _write(job_id: str, run: int) -> None:
    folder = user_cache.folder("ended")
    user_cache.make_private(folder)
    with contextlib.suppress(FileExistsError):  # Another node has the same home.
        open(os.path.join(folder, f"{_prefix(job_id)}{run}"), "x").close()
        user_cache.remove_oldest(folder)


def _prefix(job_id: str) -> str:
    return f"1-{derive_key(b'', 'ended', job_id)[:8].hex()}-"
