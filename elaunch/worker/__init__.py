"""What a script can ask of its agent. Outside elaunch, these calls do nothing."""

from elaunch.worker.stopping import should_stop

__all__ = ["should_stop"]
