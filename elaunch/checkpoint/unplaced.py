"""Rescues a save whose ranks could not agree on a run, since the folder or the holder failed them first."""

import contextlib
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
from elaunch.endpoints import is_loopback

_LOOK_S = 3.0


def job_identity() -> str:
    """Return a digest that is the same on all ranks, and differs between jobs that run at the same time."""
    job = [os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    if not job[0] or is_loopback(job[0]):  # such an address does not tell jobs on different hosts apart
        job += [socket.gethostname() if job[0] else "", os.environ.get("SLURM_JOB_ID", "")]
    return digest_of([os.fsencode(" ".join(job))])


class Unplaced:
    """Names such a save alike on every rank, so that the shares make one checkpoint."""

    def __init__(self, world_size: int) -> None:
        self._world_size, self._began_at = world_size, time.time()

    def rescue(
        self,
        place: Place,
        run: WritingRun | None,
        serial: int,
        step: int,
        payload: Payload,
        cause: CheckpointError,
    ) -> NoReturn:
        """Write the share elsewhere, and raise. `run` is what this rank made of the folder, if it could list it."""
        writer, generation = writer_of(None), run.generation if run else 0
        for attempt in itertools.count():
            run_id = digest_of([f"{job_identity()} {attempt}".encode()])[:8]
            checkpoint = CheckpointId(generation, 0, serial, run_id, step, self._world_size)
            if not self._is_an_earlier_runs(writer.elsewhere[0], checkpoint):
                break
        if run:
            named = replace(run, id=run_id, series=run_id if run.series == run.id else run.series)
        else:
            named = WritingRun(run_id, generation, "", run_id)
        arguments = (checkpoint, named, payload.share, payload.chunks, cause, say)
        run_rules(lambda tasks: direct.rescue(FolderRules(tasks, place, writer), *arguments))

    def _is_an_earlier_runs(self, place: Place, checkpoint: CheckpointId) -> bool:
        path = os.path.join(os.fsdecode(place.path), step_name(checkpoint))
        with contextlib.suppress(OSError, Unavailable):
            return with_deadline(place, _LOOK_S, lambda _: os.path.getmtime(path)) < self._began_at
        return False
