"""Every companion of a session, in the order that their hooks run."""

from elaunch.agent.control.server import ControlServer
from elaunch.agent.narrator import Narrator
from elaunch.agent.recording import Recording
from elaunch.agent.telemetry import Telemetry
from elaunch.agent.watch.watcher import Watcher

# The record closes last, so that it holds all that the others publish.
COMPANIONS = (Narrator, Telemetry, Watcher, ControlServer, Recording)
