"""The agent's end of elaunchctl. The package `elaunch.ctl` is the other."""

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.service import LocalNode


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.control.server import ControlServer

    yield ControlServer


FEATURE = Feature(parts)
