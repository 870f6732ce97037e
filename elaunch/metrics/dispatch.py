"""Which handlers get which items."""

from collections.abc import Callable

from elaunch.metrics.handlers import EventHandler, MetricHandler, NullEventHandler, NullMetricHandler
from elaunch.metrics.outbox import Handler, Outbox, flush, outbox_for
from elaunch.metrics.records import Event, MetricData

__all__ = ["deliver", "flush", "has_handlers", "has_metric_handlers", "subscribe"]

# Single operations on a dict are atomic, so these need no lock that a fork could leave held.
# By group, with the default under None. A null handler is stored as None.
_metric_routes: dict[str | None, Outbox | None] = {}
_event_route: Outbox | None = None
_metric_subscribers: dict[object, Outbox] = {}
_event_subscribers: dict[object, Outbox] = {}


def subscribe(handler: MetricHandler | EventHandler) -> Callable[[], None]:
    """Adds a handler beside the configured ones, and returns a function that removes it.

    A MetricHandler gets the metrics of every group, an EventHandler every event, and one that is both
    gets both.
    """
    key = object()
    if outbox := _outbox_unless_null(handler):
        if isinstance(handler, EventHandler):
            _event_subscribers[key] = outbox
        if isinstance(handler, MetricHandler) or key not in _event_subscribers:
            _metric_subscribers[key] = outbox

    def unsubscribe() -> None:
        _metric_subscribers.pop(key, None)
        _event_subscribers.pop(key, None)

    return unsubscribe


def deliver(item: MetricData | Event) -> None:
    """Hands a ready-made item to this process's handlers. Never blocks."""
    if isinstance(item, Event):
        deliver_event(item, None)
    else:
        for outbox in {_metric_route(item.group_name), *_metric_subscribers.copy().values()}:
            if outbox:
                outbox.put(item)


def deliver_event(event: Event, also_to: Outbox | None) -> None:
    if not (also_to or _event_route or _event_subscribers):
        return
    outboxes = {outbox for outbox in (_event_route, *_event_subscribers.copy().values()) if outbox}
    if also_to and not any(type(outbox.handler) is type(also_to.handler) for outbox in outboxes):
        outboxes.add(also_to)
    for outbox in outboxes:
        # Handlers run later, when the caller or another handler may have changed the metadata.
        outbox.put(Event(event.name, event.source, event.timestamp, dict(event.metadata)))


def has_handlers() -> bool:
    """Whether any handler but a null one is configured or subscribed."""
    return bool(_event_route or _event_subscribers) or has_metric_handlers()


def has_metric_handlers() -> bool:
    return bool(_metric_subscribers or any(_metric_routes.values()))


def wants_metrics(group: str) -> bool:
    return bool(_metric_subscribers or (_metric_routes and _metric_route(group)))


def route_metrics(handler: MetricHandler, group: str | None) -> None:
    _metric_routes[group] = _outbox_unless_null(handler)


def route_events(handler: EventHandler) -> None:
    global _event_route
    _event_route = _outbox_unless_null(handler)


def _metric_route(group: str) -> Outbox | None:
    return _metric_routes.get(group, _metric_routes.get(None))


def _outbox_unless_null(handler: Handler) -> Outbox | None:
    return None if type(handler) in (NullMetricHandler, NullEventHandler) else outbox_for(handler)
