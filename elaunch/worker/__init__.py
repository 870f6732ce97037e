"""What a script can ask of its agent. Outside elaunch, these calls do nothing."""

from elaunch.worker.progress import heartbeat, section
from elaunch.worker.stopping import should_stop

__all__ = ["heartbeat", "section", "should_stop"]
