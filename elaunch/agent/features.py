"""Lists what the agent does beyond supervising. A feature is its folder and the lines here that name it."""

from dataclasses import dataclass

from elaunch.agent import (
    checkpoints,
    checks,
    control,
    flight_recorder,
    hangs,
    job_store,
    notifications,
    preflight,
    reporting,
    slowness,
    torch_store,
    warm,
)
from elaunch.agent.declaration import Feature
from elaunch.agent.types import CoreSpec

FEATURES: tuple[Feature, ...] = (
    reporting.FEATURE,
    checks.FEATURE,
    checkpoints.FEATURE,  # before the template is started, which must have its variable
    preflight.FEATURE,  # before warm, so that a test has ended before any worker starts
    job_store.FEATURE,  # before warm, which starts workers with the variables that they have by then
    torch_store.FEATURE,  # before warm, since the template must have its variable
    warm.FEATURE,
    flight_recorder.FEATURE,  # before hangs, which wakes stopped workers for their stacks
    hangs.FEATURE,
    slowness.FEATURE,
    control.FEATURE,
    notifications.FEATURE,
)
STATUSES = {name: kind for feature in FEATURES for name, kind in feature.statuses.items()}


class FeatureOptions(
    hangs.HangOptions,
    checks.CheckOptions,
    preflight.PreflightOptions,
    warm.WarmOptions,
    checkpoints.CheckpointOptions,
    notifications.NotificationOptions,
    reporting.ReportingOptions,
):
    """Has the fields of every feature, in the order of --help."""


@dataclass
class WorkerSpec(FeatureOptions, CoreSpec):
    """What to run on this node. `master_port` and `master_addr`, when given, replace the round's own."""
