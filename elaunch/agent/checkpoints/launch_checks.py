"""Checks the named folders before the node joins. A bucket is left to the holder, so the agent loads no client."""

import os
from collections.abc import Callable

from elaunch.agent.checkpoints import CheckpointOptions
from elaunch.checkpoint import layout, places
from elaunch.checkpoint.archive import Archive
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Unavailable
from elaunch.checkpoint.rules.catalog import Request
from elaunch.errors import ConfigError
from elaunch.folders import is_url
from elaunch.text import printable
from elaunch.threads import FileCalls


def request_of(options: CheckpointOptions) -> Request:
    """Returns what the flags ask of the run. Raises `ConfigError` if --resume-from names no step."""
    start: tuple[bytes, CheckpointId] | None = None
    if path := options.resume_from:
        parent, _, name = path.rpartition("/")
        if not (checkpoint := layout.parse_step_name(name)):
            raise ConfigError(
                f"--resume-from {path} is no step's own folder. Give a folder whose name begins with step-; "
                "elaunchctl checkpoints lists them."
            )
        start = os.fsencode(parent or "/"), checkpoint
    return Request(options.checkpoint_keep, options.checkpoint_keep_every, start)


async def check_folders(options: CheckpointOptions, say: Callable[[str], None]) -> None:
    """Raises `ConfigError` for a mistake. Storage that fails is only reported, since it may come back."""
    files, folder, problem = FileCalls(), options.checkpoint_dir, ""
    request_of(options)
    try:
        if folder and (mistake := await files.run(lambda: places.wrong_folder(folder))):
            raise ConfigError(f"--checkpoint-dir {mistake}")
        problem = await files.run(lambda: places.write_problem(folder)) if folder else ""
        if (start := options.resume_from) and not is_url(start) and not is_url(folder or ""):
            await files.run(lambda: _check_start(start, folder))
    except OSError as error:
        problem = error.strerror or str(error)
    if problem and folder:
        outlook = "The job may read from it, but no save is stored there until that is mended."
        say(printable(f"--checkpoint-dir {folder} cannot be written: {problem}. {outlook}"))


def _check_start(start: str, folder: str | None) -> None:
    """Refuses a step that is not there, unless the run may have gone past it."""
    try:
        Archive(start).newest()
    except Unavailable:
        return
    except CheckpointError as error:
        try:
            steps = Archive(folder).listing.steps.values() if folder else ()
        except Unavailable:
            return
        except CheckpointError:
            steps = ()
        name = os.path.basename(start)
        if not any(
            each.problem or (each.run and each.run.branch and name in each.run.branch.resumed_from)
            for each in steps
        ):
            raise ConfigError(f"--resume-from: {error}") from None
