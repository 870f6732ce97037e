"""Keeps the workers' checkpoints, in a process of its own: the holder."""

from collections.abc import Iterator

from elaunch.agent.checkpoints.service import Checkpoints
from elaunch.agent.service import LocalNode, Service


def parts(node: LocalNode) -> Iterator[type[Service]]:
    yield Checkpoints
