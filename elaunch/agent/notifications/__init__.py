"""Runs --on-event."""

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.options import Flag, Options, declare, options
from elaunch.agent.service import LocalNode


@options
class NotificationOptions(Options):
    on_event: str | None = declare(
        None, Flag("Metrics", "COMMAND", "A shell command that gets each restart, hold and verdict as JSON.")
    )


def parts(node: LocalNode) -> Parts:
    if node.host.options(NotificationOptions).on_event:
        from elaunch.agent.notifications.notifier import Notifier

        yield Notifier


FEATURE = Feature(parts)
