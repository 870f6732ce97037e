"""What every framework's callback does before its loop, and after each step."""

import signal
import sys
from collections.abc import Callable

from elaunch import checkpoint
from elaunch.worker import heartbeat, should_stop

_has_begun = False


def begin_training() -> checkpoint.Saved | None:
    global _has_begun
    if _has_begun:
        raise checkpoint.CheckpointError(
            "CheckpointCallback has trained once already, and a restart would give the first training the "
            "checkpoint of the second. Add the callback to one of them, or run each as a job of its own."
        )
    _has_begun = True
    return checkpoint.latest()


def after_step(step: int, save: Callable[[int], None]) -> None:
    heartbeat(step)
    if is_due := checkpoint.due():
        save(step)
    if should_stop():
        if not is_due:
            save(step)
        # If the loop only ended, the script would go on to evaluate and publish a half-trained model.
        sys.exit(128 + signal.SIGTERM)
