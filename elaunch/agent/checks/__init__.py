"""The checks that a node must pass before it offers itself for a round."""

from collections.abc import Iterator

from elaunch.agent.checks.health import HealthCheck
from elaunch.agent.service import LocalNode, Service


def parts(node: LocalNode) -> Iterator[type[Service]]:
    if node.host.group.spec.health_check:
        yield HealthCheck
