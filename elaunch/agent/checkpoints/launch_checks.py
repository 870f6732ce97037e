"""Checks the named folders before the node joins. A bucket is left to the holder, so the agent loads no client."""

import os
from collections.abc import Callable

from elaunch.agent.checkpoints import CheckpointOptions
from elaunch.checkpoint import layout, places
from elaunch.checkpoint.archive import Archive
from elaunch.checkpoint.records import CheckpointError, Unavailable
from elaunch.checkpoint.rules.catalog import Request
from elaunch.errors import ConfigError
from elaunch.folders import is_url
from elaunch.text import printable
from elaunch.threads import FileCalls


async def _find_start(path: str) -> Request:
    """Returns the step that --resume-from names, itself or through a link. Raises `ConfigError` if it names none."""
    step, link = path, ""
    if not is_url(path) and not layout.parse_step_name(os.path.basename(path)):
        try:
            step = await FileCalls().run(lambda: places.step_behind(path))
            beside = await FileCalls().run(lambda: os.path.realpath(os.path.dirname(path)))
        except OSError as error:
            raise ConfigError(
                f"--resume-from {path} cannot be read ({error.strerror or error}). Name the step's own folder."
            ) from None
        link = os.fsencode(os.path.join(beside, os.path.basename(path))).decode(errors="backslashreplace")
    parent, _, name = step.rpartition("/")
    if not (checkpoint := layout.parse_step_name(name)):
        raise ConfigError(
            f"--resume-from {path} is no step's own folder. Give a folder whose name begins with step-, or a link "
            "to one; elaunchctl checkpoints lists them."
        )
    return Request(resume_from=(os.fsencode(parent or "/"), checkpoint), link=link)


async def check_folders(options: CheckpointOptions, say: Callable[[str], None]) -> Request:
    """Returns where the run is to start, or raises `ConfigError` for a mistake.

    Storage that fails is only reported, since it may come back.
    """
    files, folder, problem = FileCalls(), options.checkpoint_dir, ""
    request = await _find_start(options.resume_from) if options.resume_from else Request()
    try:
        if folder and (mistake := await files.run(lambda: places.wrong_folder(folder))):
            raise ConfigError(f"--checkpoint-dir {mistake}")
        problem = await files.run(lambda: places.write_problem(folder)) if folder else ""
        if (start := options.resume_from) and not is_url(start) and not is_url(folder or ""):
            await files.run(lambda: _check_start(request, folder))
    except OSError as error:
        problem = error.strerror or str(error)
    if problem and folder:
        outlook = "The job may read from it, but no save is stored there until that is mended."
        say(printable(f"--checkpoint-dir {folder} cannot be written: {problem}. {outlook}"))
    return request


def _check_start(request: Request, folder: str | None) -> None:
    """Refuses a step that is not there, unless the run may have gone past it."""
    assert request.resume_from
    start = os.path.join(os.fsdecode(request.resume_from[0]), layout.step_name(request.resume_from[1]))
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
        names = {request.link, os.path.basename(start)}
        if not any(
            each.problem or (each.run and each.run.branch and names & set(each.run.branch.resumed_from))
            for each in steps
        ):
            raise ConfigError(f"--resume-from: {error}") from None
