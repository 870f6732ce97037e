"""Structured events, with torch elastic's interface."""

from functools import cache

from elaunch.metrics.dispatch import deliver_event, route_events
from elaunch.metrics.handler_queue import HandlerQueue, queue_for
from elaunch.metrics.handlers import ConsoleEventHandler, EventHandler, NullEventHandler
from elaunch.metrics.loading import load_event_handler
from elaunch.metrics.records import Event, EventSource

__all__ = [
    "ConsoleEventHandler",
    "Event",
    "EventHandler",
    "EventSource",
    "NullEventHandler",
    "configure",
    "record",
]


def configure(handler: EventHandler) -> None:
    """Sets the handler that gets every event."""
    route_events(handler)


def prepare(destination: str) -> None:
    """Builds the handler that `record` will use for this name. Raises `ConfigError`."""
    _named_queue(destination)


def record(event: Event, destination: str = "null") -> None:
    """Publishes an event to the configured handler, and to the one that `destination` names."""
    deliver_event(event, _named_queue(destination))


@cache
def _named_queue(name: str) -> HandlerQueue | None:
    return None if name == "null" else queue_for(load_event_handler(name))
