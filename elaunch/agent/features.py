"""What the agent does beyond supervising. A feature is its folder and its line here."""

from elaunch.agent import checks, control, hangs, notifications, reporting, warm
from elaunch.agent.isolation import Feature

FEATURES: tuple[Feature, ...] = (
    reporting.parts,
    checks.parts,
    warm.parts,
    hangs.parts,
    control.parts,
    notifications.parts,
)
