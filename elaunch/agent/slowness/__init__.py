"""Says why a job is slow: which rank the others wait for, at which line, and when the whole job has slowed down."""

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.service import LocalNode

PROFILE = "profile"  # the action behind the verb of that name
MAX_SAMPLING_S = 600


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.slowness.service import SpeedWatcher

    yield SpeedWatcher


FEATURE = Feature(
    parts,
    commands=["elaunch.ctl.profile_command:profile"],
    notices={"straggler": "alert", "slowdown": "alert"},
)
