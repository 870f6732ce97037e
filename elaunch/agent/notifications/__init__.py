"""Runs --on-event."""

from collections.abc import Iterator

from elaunch.agent.service import LocalNode, Service


def parts(node: LocalNode) -> Iterator[type[Service]]:
    if node.host.group.spec.on_event:
        from elaunch.agent.notifications.notifier import Notifier

        yield Notifier
