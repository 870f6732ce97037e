"""Metrics hooks with torch elastic's interface. Handlers run on their own threads, off the job's path."""

from elaunch.metrics.api import MetricsConfig, configure, getStream, prof, put_metric
from elaunch.metrics.handlers import ConsoleMetricHandler, MetricHandler, NullMetricHandler
from elaunch.metrics.records import MetricData

__all__ = [
    "ConsoleMetricHandler",
    "MetricData",
    "MetricHandler",
    "MetricsConfig",
    "NullMetricHandler",
    "configure",
    "getStream",
    "prof",
    "put_metric",
]
