"""Sends metrics to an OpenTelemetry collector. Needs the `otel` extra."""

import logging
import re
import socket
import sys
from collections.abc import Callable
from urllib.parse import urlsplit

from elaunch.errors import ConfigError
from elaunch.metrics.handlers import BatchingMetricHandler, print_line
from elaunch.metrics.records import MetricData
from elaunch.parsing import parse_seconds

MAX_NAMES = 1000


class OtelMetricHandler(BatchingMetricHandler):
    """Exports with OTLP over HTTP. What is not given here comes from the standard OTEL_* variables."""

    def __init__(self, endpoint: str | None = None, interval_s: str | float | None = None) -> None:
        url = None if endpoint is None else _metrics_url(endpoint)
        interval_ms = None if interval_s is None else _interval_ms(interval_s)
        try:
            from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
            from opentelemetry.sdk.metrics import MeterProvider
            from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        except ImportError as error:
            raise ConfigError(
                f"the otel metric handler needs OpenTelemetry ({error}): run pip install 'elaunch[otel]'"
            ) from None
        logging.getLogger("opentelemetry.exporter").addHandler(_first_complaint)
        ours = Resource.create({"service.name": "elaunch", "host.name": socket.gethostname()})
        self._provider = MeterProvider(
            [PeriodicExportingMetricReader(OTLPMetricExporter(url), interval_ms)],
            ours.merge(OTELResourceDetector().detect()),
            shutdown_on_exit=False,  # that would wait out its retries; `flush` runs under our own deadline
        )
        self._meter = self._provider.get_meter("elaunch")
        self._instruments: dict[str, Callable[[float, dict[str, int | str]], None]] = {}

    def emit(self, metric_data: MetricData) -> None:
        name = _instrument_name(f"{metric_data.group_name}.{metric_data.name}")
        if name not in self._instruments:
            self._instruments[name] = self._instrument(name)
        labels = {"rank": metric_data.rank, "role": metric_data.role}
        attributes = {name: value for name, value in labels.items() if value is not None}
        self._instruments[name](float(metric_data.value), attributes)

    def flush(self) -> None:
        self._provider.force_flush()

    def _instrument(self, name: str) -> Callable[[float, dict[str, int | str]], None]:
        if len(self._instruments) >= MAX_NAMES:
            raise ValueError(f"only {MAX_NAMES} metric names are exported, and {name} is one more")
        if name.endswith(".duration.ms"):
            return self._meter.create_histogram(name, unit="ms").record
        if name.endswith((".success", ".failure")):
            return self._meter.create_counter(name).add
        return self._meter.create_gauge(name).set


class _FirstComplaint(logging.Handler):
    """Prints only the exporter's first warning. Without a handler, logging would print every retry."""

    said = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self.said:
            self.said = True
            print_line(
                f"elaunch: cannot export metrics ({record.getMessage()}): "
                "check the OpenTelemetry collector and its endpoint; the job goes on",
                sys.stderr,
            )


_first_complaint = _FirstComplaint(logging.WARNING)


def _instrument_name(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_./-]", "_", name).lower()  # as the SDK would
    return (name if name[0].isalpha() else f"m{name}")[:255]


def _metrics_url(endpoint: str) -> str:
    parts = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ConfigError("--metrics-cfg endpoint is no HTTP address: give one such as http://collector:4318")
    return (parts if parts.path.strip("/") else parts._replace(path="/v1/metrics")).geturl()


def _interval_ms(interval_s: str | float) -> float:
    return 1000 * parse_seconds(interval_s, "--metrics-cfg interval_s", 15, least=0.01, most=86_400)
