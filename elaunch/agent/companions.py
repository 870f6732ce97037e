"""Every companion of a session, in the order that their hooks run."""

from elaunch.agent.narrator import Narrator
from elaunch.agent.telemetry import Telemetry

COMPANIONS = (Narrator, Telemetry)
