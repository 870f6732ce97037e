"""Every companion of a session, in the order that their hooks run."""

from elaunch.agent.control.server import ControlServer
from elaunch.agent.hangs.watcher import Watcher
from elaunch.agent.reporting import Recording
from elaunch.agent.reporting.console_messages import Narrator
from elaunch.agent.reporting.torch_metrics import Telemetry

# The record closes last, so that it holds all that the others publish.
COMPANIONS = (Narrator, Telemetry, Watcher, ControlServer, Recording)
