"""Tells samplers which step the job is at, and tells the loop how the script uses them."""

import math

from elaunch import checkpoint
from elaunch.worker import section

# `steps()` sets this to the step that it has yielded, and to None when its loop has ended.
running_step: int | None = None
# A sampler sets this when it gives a step samples that need weights. It says why they do.
why_weights_matter: str | None = None
has_read_weights = False


def newest_checkpoint() -> checkpoint.Saved | None:
    """Return the checkpoint to resume from. Waiting for it is no hang, since that wait has a limit of its own."""
    with section("finding the checkpoint", math.inf):
        return checkpoint.latest()


def upcoming_step() -> int:
    """Return the step that is running, or before the loop, the one that the loop will begin with."""
    if running_step is not None:
        return running_step
    saved = newest_checkpoint()
    return saved.step + 1 if saved else 1


def end_loop() -> None:
    global running_step, why_weights_matter, has_read_weights
    running_step, why_weights_matter, has_read_weights = None, None, False
