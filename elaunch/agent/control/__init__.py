"""The agent's end of elaunchctl."""

from collections.abc import Iterator

from elaunch.agent.control.server import ControlServer
from elaunch.agent.service import LocalNode, Service


def parts(node: LocalNode) -> Iterator[type[Service]]:
    yield ControlServer
