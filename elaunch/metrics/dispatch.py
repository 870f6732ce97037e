"""Which handlers get which items."""

from collections.abc import Callable

from elaunch.metrics.handler_queue import Handler, HandlerQueue, flush, queue_for
from elaunch.metrics.handlers import EventHandler, MetricHandler, NullEventHandler, NullMetricHandler
from elaunch.metrics.records import Event, MetricData

__all__ = ["deliver", "flush", "has_handlers", "has_metric_handlers", "metrics_lag", "subscribe"]

# Single operations on a dict are atomic, so these need no lock that a fork could leave held.
# By group, with the default under None. A null handler is stored as None.
_metric_routes: dict[str | None, HandlerQueue | None] = {}
_event_route: HandlerQueue | None = None
_metric_subscribers: dict[object, HandlerQueue] = {}
_event_subscribers: dict[object, HandlerQueue] = {}


def subscribe(handler: MetricHandler | EventHandler) -> Callable[[], None]:
    """Adds a handler beside the configured ones, and returns a function that removes it.

    A MetricHandler gets the metrics of every group, an EventHandler every event, and one that is both
    gets both.
    """
    key = object()
    if queue := _queue_unless_null(handler):
        if isinstance(handler, EventHandler):
            _event_subscribers[key] = queue
        if isinstance(handler, MetricHandler) or key not in _event_subscribers:
            _metric_subscribers[key] = queue

    def unsubscribe() -> None:
        _metric_subscribers.pop(key, None)
        _event_subscribers.pop(key, None)

    return unsubscribe


def deliver(item: MetricData | Event, may_wait: bool = False) -> None:
    """Hands a ready-made item to this process's handlers. A caller that may not wait watches `metrics_lag`."""
    if isinstance(item, Event):
        deliver_event(item, None, may_wait)
    else:
        for queue in {_metric_route(item.group_name), *_metric_subscribers.copy().values()}:
            if queue:
                queue.put(item, may_wait)


def deliver_event(event: Event, also_to: HandlerQueue | None, may_wait: bool = True) -> None:
    if not (also_to or _event_route or _event_subscribers):
        return
    queues = {queue for queue in (_event_route, *_event_subscribers.copy().values()) if queue}
    if also_to and not any(type(queue.handler) is type(also_to.handler) for queue in queues):
        queues.add(also_to)
    for queue in queues:
        # Handlers may run later, when the caller or another handler may have changed the metadata.
        queue.put(Event(event.name, event.source, event.timestamp, dict(event.metadata)), may_wait)


def metrics_lag() -> bool:
    """Returns whether a metric handler has fallen so far behind that publishers should wait."""
    queues = (*_metric_routes.copy().values(), *_metric_subscribers.copy().values())
    return any(queue.is_behind() for queue in queues if queue)


def has_handlers() -> bool:
    """Returns whether any handler but a null one is configured or subscribed."""
    return bool(_event_route or _event_subscribers) or has_metric_handlers()


def has_metric_handlers() -> bool:
    return bool(_metric_subscribers or any(_metric_routes.values()))


def wants_metrics(group: str) -> bool:
    return bool(_metric_subscribers or (_metric_routes and _metric_route(group)))


def route_metrics(handler: MetricHandler, group: str | None) -> None:
    _metric_routes[group] = _queue_unless_null(handler)


def route_events(handler: EventHandler) -> None:
    global _event_route
    _event_route = _queue_unless_null(handler)


def _metric_route(group: str) -> HandlerQueue | None:
    return _metric_routes.get(group, _metric_routes.get(None))


def _queue_unless_null(handler: Handler) -> HandlerQueue | None:
    return None if type(handler) in (NullMetricHandler, NullEventHandler) else queue_for(handler)
