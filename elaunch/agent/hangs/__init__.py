"""Finds hangs and silences, and saves the stacks that explain them."""

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.options import POSITIVE_SECONDS, Flag, Options, declare, options
from elaunch.agent.service import LocalNode


@options
class HangOptions(Options):
    hang_timeout: float | None = declare(
        None,
        Flag(
            "Restarts",
            "SECONDS",
            "Fail the round when no rank makes progress for this long.",
            POSITIVE_SECONDS,
        ),
    )


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.hangs.watcher import Watcher

    yield Watcher


FEATURE = Feature(
    parts,
    variables=["ELAUNCH_SILENCE_WARNING"],
    notices={"hang": "failure", "silence": "finding"},
)
