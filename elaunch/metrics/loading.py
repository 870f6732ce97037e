"""Finds a handler by the name given on the command line."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

from elaunch.errors import ConfigError
from elaunch.metrics.handlers import (
    ConsoleEventHandler,
    ConsoleMetricHandler,
    EventHandler,
    MetricHandler,
    NullEventHandler,
    NullMetricHandler,
)


def _otel(**options: str) -> object:
    from elaunch.metrics.otel import OtelMetricHandler

    return OtelMetricHandler(**options)


_BUILT_IN: dict[str, dict[str, Callable[..., object]]] = {
    "metric": {"console": ConsoleMetricHandler, "null": NullMetricHandler, "otel": _otel},
    "event": {"console": ConsoleEventHandler, "null": NullEventHandler},
}


def load_metric_handler(name: str, options: Mapping[str, str] = {}) -> MetricHandler:
    """Takes "console", "null", "otel", "module:Class" or an entry point. Options become keyword arguments."""
    handler = _build("metric", name, options)
    # Any other emit() will do, so that handlers written for torch work unchanged.
    only_for_events = isinstance(handler, EventHandler) and not isinstance(handler, MetricHandler)
    if only_for_events or not callable(getattr(handler, "emit", None)):
        raise ConfigError(f"{name!r} is not a metric handler: derive it from elaunch.metrics.MetricHandler")
    return cast(MetricHandler, handler)


def load_event_handler(name: str) -> EventHandler:
    """Takes "console", "null", "module:Class" or an entry point."""
    handler = _build("event", name, {})
    if not isinstance(handler, EventHandler):
        raise ConfigError(
            f"{name!r} is not an event handler: derive it from elaunch.metrics.events.EventHandler"
        )
    return handler


def _build(kind: str, name: str, options: Mapping[str, str]) -> object:
    name = name.strip()
    factory = _BUILT_IN[kind].get(name.lower()) or _import(kind, name)
    try:
        return factory(**options)
    except ConfigError:
        raise
    except Exception as error:
        # The values may be credentials.
        given = f"options {', '.join(options)}" if options else "no options"
        remedy = "check its constructor" + (" and --metrics-cfg" if kind == "metric" else "")
        raise ConfigError(
            f"cannot create {kind} handler {name!r} with {given} ({type(error).__name__}: {error}): {remedy}"
        ) from error


def _import(kind: str, name: str) -> Any:
    import pkgutil

    target = name if ":" in name else _entry_point_target(kind, name)
    sys.path.append("")  # The current folder comes last, so that it shadows nothing.
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise ConfigError(
            f"cannot load {kind} handler {name!r} ({type(error).__name__}: {error}): "
            "check the name, and that its module is installed, on PYTHONPATH or in the current folder"
        ) from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index("")]


def _entry_point_target(kind: str, name: str) -> str:
    from importlib.metadata import entry_points

    installed = entry_points(group=f"elaunch.{kind}_handlers")
    if name not in installed.names:
        known = ", ".join(sorted({*_BUILT_IN[kind], *installed.names}))
        raise ConfigError(f"unknown {kind} handler {name!r}: use module:Class, or one of {known}")
    return f"{installed[name].module}:{installed[name].attr or ''}"
