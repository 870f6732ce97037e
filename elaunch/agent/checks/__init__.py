"""The checks that a node must pass before it offers itself for a round."""

from collections.abc import Iterator

from elaunch.agent.checks.health import HealthCheck
from elaunch.agent.checks.release import ReleaseCheck
from elaunch.agent.service import LocalNode, Service


def parts(node: LocalNode) -> Iterator[type[Service]]:
    yield ReleaseCheck  # first, since the other checks may want the GPUs
    if node.host.group.spec.health_check:
        yield HealthCheck
