"""Finds hangs, silences and stragglers, and saves the stacks that explain them."""

from collections.abc import Iterator

from elaunch.agent.hangs.watcher import Watcher
from elaunch.agent.service import LocalNode, Service


def parts(node: LocalNode) -> Iterator[type[Service]]:
    yield Watcher
