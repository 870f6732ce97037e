"""What the agent does beyond supervising. A feature is its folder and its line here."""

from elaunch.agent import (
    checkpoints,
    checks,
    control,
    flight_recorder,
    hangs,
    notifications,
    preflight,
    reporting,
    torch_store,
    warm,
)
from elaunch.agent.isolation import Feature

FEATURES: tuple[Feature, ...] = (
    reporting.parts,
    checks.parts,
    checkpoints.parts,  # before the template is started, which must have its variable
    preflight.parts,  # before warm, so that a test has ended before any worker starts
    torch_store.parts,  # before warm, since the template must have its variable
    warm.parts,
    flight_recorder.parts,  # before hangs, which wakes stopped workers for their stacks
    hangs.parts,
    control.parts,
    notifications.parts,
)
GATES = (preflight.gate,)  # a job has one at most
