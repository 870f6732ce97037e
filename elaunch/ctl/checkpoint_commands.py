"""The verbs that the checkpoints declare: `checkpoints` and `export`, which need no job, and `rollback`.

Every verb of elaunchctl imports this module, so each of these loads what it needs itself.
"""

import contextlib
import shlex
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
import msgspec

from elaunch.ctl.console import INCOMPLETE, note, say
from elaunch.ctl.control_commands import amend, new_arguments, perform
from elaunch.ctl.link import Link
from elaunch.ctl.verbs import job_verb
from elaunch.errors import ConfigError

if TYPE_CHECKING:
    from elaunch.checkpoint.archive import StepSummary

LISTING_VERSION = 1

_MAX_COMMAND_CHARACTERS = 100
_MAX_NAMES_SHOWN = 5


@click.command()
@click.argument("folder")
@click.option("--verify", is_flag=True, help="Read every byte, and compare it with its checksum.")
@click.option("--pin", metavar="STEP", multiple=True, help="Never prune this step.")
@click.option("--unpin", metavar="STEP", multiple=True, help="Let this step be pruned again.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def checkpoints(
    folder: str, verify: bool, pin: tuple[str, ...], unpin: tuple[str, ...], as_json: bool
) -> int:
    """List, verify and pin the checkpoints in a folder or bucket.

    FOLDER is a run's --checkpoint-dir, or one step's own folder. No job need be running, and no pickle is run. The
    exit status is 1 if a step is damaged or cannot be read.
    """
    from elaunch.checkpoint.archive import Archive

    with _as_config_errors():
        archive = Archive(folder)
        archive.set_pins(pin, unpin)
        steps = list(archive.summaries(verify))
    if as_json:
        listing = {"version": LISTING_VERSION, "folder": archive.root, "checkpoints": steps}
        click.echo(msgspec.json.format(msgspec.json.encode(listing)))
    else:
        rows = [("STEP", "TIME", "SIZE", "RANKS", "STATE", "COMMAND"), *map(_row, steps)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            say("  ".join(map(str.ljust, row, widths)).rstrip())
        if whole := [each for each in steps if each.state in ("whole", "verified")]:
            say(f"Each step has a folder, for --resume-from, such as {whole[-1].folder}")
    for each in (bad := [each for each in steps if each.problem]):
        note(f"step {each.step} is {each.state}: {each.problem}")
    return INCOMPLETE if bad else 0


@click.command()
@click.argument("folder")
@click.argument("file")
@click.option("--step", metavar="STEP", help="The step to export.  [default: the newest that is finite]")
@click.option("--key", metavar="NAME", help="The model's name in the saved state, if elaunch cannot tell.")
def export(folder: str, file: str, step: str | None, key: str | None) -> None:
    """Write a checkpoint's model to one safetensors file.

    FOLDER is a run's --checkpoint-dir, or one step's own folder. No job need be running, and no pickle is run.
    """
    from elaunch.checkpoint.archive import Archive
    from elaunch.checkpoint.export import export as write
    from elaunch.checkpoint.records import describe_size

    with _as_config_errors():
        archive = Archive(folder)
        checkpoint = archive.newest() if step is None else archive.find(step)
        written = write(archive, checkpoint, file, key)
    say(
        f"wrote {written.tensors} tensors of step {checkpoint.step} to {file} ({describe_size(written.bytes)})"
    )
    if names := written.left_out:
        more = f" and {len(names) - _MAX_NAMES_SHOWN} more" * (len(names) > _MAX_NAMES_SHOWN)
        note(
            f"safetensors holds only tensors, so the file lacks {', '.join(names[:_MAX_NAMES_SHOWN])}{more}. "
            "Load it with strict=False, or load the checkpoint in your script if the model needs them."
        )
    if archive.listing.steps[checkpoint].non_finite:
        note(f"step {checkpoint.step} is marked as not finite")
    elif step is None and not archive.only and (newest := max(archive.listing.whole())) > checkpoint:
        why = "is not finite" if archive.listing.steps[newest].non_finite else "was passed over"
        note(f"step {newest.step} is newer, but {why}. To export it all the same, give --step {newest.step}.")


@job_verb("named")
@click.argument("step")
@new_arguments
async def rollback(link: Link, step: str, words: tuple[str, ...], replace: bool) -> int:
    """Go back to a stored step, on a job that is running, paused or held.

    STEP is a number or a folder's name, as `elaunchctl checkpoints` lists them. It is pinned, and the steps after it
    stay in storage. WORDS after -- are added to the script's arguments.
    """
    name = await perform(link, "pin", step, "verifying that step")
    await amend(link, words, replace, name)
    say(f"job {link.job_id} goes back to {name}")
    return 0


def _row(summary: "StepSummary") -> tuple[str, ...]:
    from elaunch.checkpoint.records import describe_size

    marks = ["pinned" * summary.pinned, "passed over" * summary.passed_over, summary.non_finite]
    command = shlex.join(summary.command)
    return (
        str(summary.step),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(summary.time)) if summary.time else "-",
        describe_size(summary.bytes),
        str(summary.world_size),
        ", ".join(filter(None, [summary.state, *marks])),
        command[:_MAX_COMMAND_CHARACTERS] + "…" * (len(command) > _MAX_COMMAND_CHARACTERS),
    )


@contextlib.contextmanager
def _as_config_errors() -> Iterator[None]:
    from elaunch.checkpoint.records import CheckpointError

    try:
        yield
    except CheckpointError as error:
        raise ConfigError(str(error)) from None
