"""Rescues a save whose ranks could not agree on a run, since the folder or the holder failed them first."""

import itertools
import os
import socket
import time
from typing import NoReturn

from msgspec.structs import replace

from elaunch.checkpoint.backend import say
from elaunch.checkpoint.commands import run_rules, with_deadline
from elaunch.checkpoint.layout import step_name
from elaunch.checkpoint.pieces import Payload
from elaunch.checkpoint.places import writer_of
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Unavailable, WritingRun, digest_of
from elaunch.checkpoint.rules import direct
from elaunch.checkpoint.rules.folder import FolderRules, Place
from elaunch.checkpoint.storage import Storage
from elaunch.endpoints import is_loopback

_LOOK_S = 3.0
_LOOK_PATIENCE_S = 1.0
_IMPORTED_AT = time.time()


def job_identity() -> str:
    """Return a digest that is the same on all ranks, and differs between jobs that run at the same time."""
    job = [os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    if not job[0] or is_loopback(job[0]):  # such an address does not tell jobs on different hosts apart
        job += [socket.gethostname() if job[0] else "", os.environ.get("SLURM_JOB_ID", "")]
    return digest_of([os.fsencode(" ".join(job))])


def rescue(
    place: Place, run: WritingRun | None, save: tuple[int, int, int], payload: Payload, cause: CheckpointError
) -> NoReturn:
    """Write the share elsewhere under a name that every rank arrives at, and raise.

    `run` is what this rank made of the folder, if it could list it. `save` is the serial, the step and the world size.
    """
    (serial, step, world_size), writer, generation = save, writer_of(None), run.generation if run else 1
    job = job_identity() if world_size > 1 else os.urandom(8).hex()
    for attempt in itertools.count():
        run_id = digest_of([place.path, f"{job} {generation} {save} {attempt}".encode()])[:8]
        checkpoint = CheckpointId(generation, 0, serial, run_id, step, world_size)
        try:
            if world_size == 1 or not _is_an_earlier_runs(
                writer.elsewhere[0], checkpoint, payload.share.rank
            ):
                break
        except Unavailable as error:
            # A share of that name there would be kept in place of this one. The other places are always new.
            say(
                f"{error}. If it has a {step_name(checkpoint)} of an earlier run, do not mix that with this run's."
            )
            writer = replace(writer, elsewhere=writer.elsewhere[1:])
            break
    if run:
        named = replace(run, id=run_id, series=run_id if run.series == run.id else run.series)
    else:
        named = WritingRun(run_id, generation, "", run_id)
    arguments = (checkpoint, named, payload.share, payload.chunks, cause, say, bool(run))
    run_rules(lambda tasks: direct.rescue(FolderRules(tasks, place, writer), *arguments))


def _is_an_earlier_runs(place: Place, checkpoint: CheckpointId, rank: int) -> bool:
    """Return whether an earlier rescue has taken that name. Raise `Unavailable` if that cannot be found out."""

    def look(storage: Storage) -> bool:
        path = f"{os.fsdecode(place.path)}/{step_name(checkpoint)}"
        try:
            names = storage.list(step_name(checkpoint))
            has_rank = any(name.startswith(f"rank-{rank}.") for name in names)
            return has_rank or (bool(names) and os.path.getmtime(path) < _IMPORTED_AT)
        except OSError as error:
            raise Unavailable(f"cannot read {place} ({error.strerror or error})") from None

    async def attempt() -> bool:
        return with_deadline(place, _LOOK_S, look)

    return run_rules(lambda tasks: tasks.retry(attempt, _LOOK_PATIENCE_S))
