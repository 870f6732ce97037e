"""The checks that a node must pass before it offers itself for a round."""

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.options import Flag, Options, declare, options
from elaunch.agent.service import LocalNode

RELEASE_VARIABLE = "ELAUNCH_RELEASE_TIMEOUT"


@options
class CheckOptions(Options):
    health_check: str | None = declare(
        None,
        Flag(
            "Restarts",
            "COMMAND",
            "A shell command to pass before joining, and after a failure here.",
            checks_node=True,
        ),
    )


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.checks.release import ReleaseCheck

    yield ReleaseCheck  # first, since the other checks may want the GPUs
    if node.host.options(CheckOptions).health_check:
        from elaunch.agent.checks.health import HealthCheck

        yield HealthCheck


FEATURE = Feature(parts, variables=[RELEASE_VARIABLE])
