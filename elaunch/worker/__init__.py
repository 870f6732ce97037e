"""These calls let a script talk to its agent. Outside elaunch, they do nothing."""

from elaunch.worker.progress import heartbeat, section
from elaunch.worker.restart_point import restart_from_here
from elaunch.worker.stopping import should_stop

__all__ = ["heartbeat", "restart_from_here", "section", "should_stop"]
