"""The verb `profile`. Every verb of elaunchctl imports this module, so it loads what it needs itself."""

from pathlib import Path

import click
import msgspec

from elaunch.agent.slowness import MAX_SAMPLING_S, PROFILE
from elaunch.ctl.console import INCOMPLETE, note, say
from elaunch.ctl.control_commands import perform
from elaunch.ctl.link import Link, NoAnswer
from elaunch.ctl.rounds import job_in_round
from elaunch.ctl.verbs import job_verb
from elaunch.errors import ConfigError


@job_verb("one")
@click.option(
    "--seconds",
    metavar="SECONDS",
    type=click.FloatRange(0.1, MAX_SAMPLING_S),
    default=5.0,
    help="For how long to sample.  [default: 5]",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Also write the stacks for speedscope or flamegraph.pl.",
)
async def profile(link: Link, seconds: float, output: Path | None) -> int:
    """Sample all ranks, and say where the time goes and which rank differs."""
    from elaunch.agent.slowness.records import Profile
    from elaunch.agent.slowness.summary import folded_stacks, summary_of

    if not seconds > 0:  # NaN is within any range.
        raise ConfigError(f"--seconds is {seconds}. Give a number from 0.1 to {MAX_SAMPLING_S}.")
    await job_in_round(link)
    found = msgspec.json.decode(await perform(link, PROFILE, repr(seconds), "still sampling"), type=Profile)
    if not found.rank_count:
        raise NoAnswer(
            found.problems[0] if found.problems else f"job {link.job_id} runs no workers. Try again."
        )
    say(summary_of(found))
    for problem in found.problems:
        note(problem)
    if output:
        try:
            output.expanduser().write_bytes(folded_stacks(found))
        except OSError as error:
            raise ConfigError(
                f"cannot write {output} ({error.strerror}): give --output a writable file"
            ) from None
    return INCOMPLETE if found.problems else 0
