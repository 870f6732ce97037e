"""Finds the rank behind a hang, a time-out or a mismatch, from torch's record of each rank's last collectives."""

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.service import LocalNode


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.flight_recorder.service import FlightRecorder

    yield FlightRecorder


FEATURE = Feature(parts)
