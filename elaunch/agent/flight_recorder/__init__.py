"""Finds the rank behind a hang, a time-out or a mismatch, from torch's record of each rank's last collectives."""

from collections.abc import Iterator

from elaunch.agent.flight_recorder.service import FlightRecorder
from elaunch.agent.service import LocalNode, Service


def parts(node: LocalNode) -> Iterator[type[Service]]:
    yield FlightRecorder
