"""Tells samplers which step the job is at."""

from elaunch import checkpoint

# `steps()` sets this to the step that it has yielded, and to None when its loop has ended.
running_step: int | None = None


def upcoming_step() -> int:
    """Return the step that is running, or before the loop, the one that the loop will begin with."""
    if running_step is not None:
        return running_step
    saved = checkpoint.latest()
    return saved.step + 1 if saved else 1
