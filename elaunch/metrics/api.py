"""Publishing metrics."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, overload

from elaunch.metrics.agent_pipe import to_agent
from elaunch.metrics.dispatch import deliver, route_metrics, wants_metrics
from elaunch.metrics.handlers import MetricHandler
from elaunch.metrics.records import MetricData

_DEFAULT_GROUP = "torchelastic"
_Function = TypeVar("_Function", bound=Callable[..., Any])


class MetricsConfig:
    """Holds a handler's settings."""

    __slots__ = ("params",)

    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = {} if params is None else params


class MetricStream:
    def __init__(self, group_name: str) -> None:
        self.group_name = group_name

    def add_value(self, metric_name: str, metric_value: float) -> None:
        put_metric(metric_name, metric_value, self.group_name)


def configure(handler: MetricHandler, group: str | None = None) -> None:
    """Sets the handler of one group, or of every group that has none of its own."""
    route_metrics(handler, group)


def getStream(group: str) -> MetricStream:
    """Returns an object whose `add_value(name, value)` publishes to the group."""
    return MetricStream(group)


def put_metric(metric_name: str, metric_value: float, metric_group: str = _DEFAULT_GROUP) -> None:
    """Publishes one value to this process's handlers and, in a worker, to its agent's."""
    if pipe := to_agent():
        pipe.send(metric_group, metric_name, metric_value)
    if wants_metrics(metric_group):
        deliver(MetricData(time.time(), metric_group, metric_name, metric_value), may_wait=True)


@overload
def prof(fn: _Function, group: str = ...) -> _Function: ...
@overload
def prof(fn: None = None, group: str = ...) -> Callable[[_Function], _Function]: ...
def prof(fn: Callable[..., Any] | None = None, group: str = _DEFAULT_GROUP) -> Callable[..., Any]:
    """Makes each call publish `<key>.success` or `<key>.failure`, and `<key>.duration.ms`.

    The key is `Class.method`, or `module.function` with the last part of the module's name.
    """
    if fn is None:
        return partial(prof, group=group)
    key = fn.__qualname__
    if "." not in key and fn.__module__:
        key = f"{fn.__module__.rpartition('.')[2]}.{key}"

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (wants_metrics(group) or to_agent()):
            return fn(*args, **kwargs)
        with _measured(key, group):
            return fn(*args, **kwargs)

    @wraps(fn)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if not (wants_metrics(group) or to_agent()):
            return await fn(*args, **kwargs)
        with _measured(key, group):
            return await fn(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(fn) else call


@contextmanager
def _measured(key: str, group: str) -> Iterator[None]:
    started_at = time.monotonic()
    try:
        yield
    except Exception:
        put_metric(f"{key}.failure", 1, group)
        raise
    else:
        put_metric(f"{key}.success", 1, group)
    finally:
        put_metric(f"{key}.duration.ms", int((time.monotonic() - started_at) * 1000), group)
