"""Console messages, metrics and the event log, which the package `elaunch.report` reads."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.options import Flag, Options, declare, options
from elaunch.agent.service import LocalNode
from elaunch.agent.types import HEALTH_PORT_VARIABLE
from elaunch.metrics import dispatch


@options
class ReportingOptions(Options):
    metrics_port: int | None = declare(
        None, Flag("Metrics", "PORT", "Serve /metrics and /healthz.", (0, 65535))
    )
    metrics_addr: str = declare("127.0.0.1", Flag("Metrics", "HOST", "The address to serve them on."))


def unused_flags(flags: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if flags["metrics_port"] is None and not os.environ.get(HEALTH_PORT_VARIABLE):
        yield "metrics_addr", "without --metrics-port"


def parts(node: LocalNode) -> Parts:
    from elaunch.agent.reporting.console_messages import ConsoleMessages
    from elaunch.agent.reporting.torch_metrics import TorchMetrics

    yield ConsoleMessages
    yield TorchMetrics
    by_variable = os.environ.get(HEALTH_PORT_VARIABLE, "").strip() and not node.host.caller_serves_health
    if node.host.options(ReportingOptions).metrics_port is not None or by_variable:
        from elaunch.agent.reporting.endpoint import MetricsEndpoint

        yield MetricsEndpoint
    if dispatch.has_metric_handlers():  # the endpoint is open by now, and is one
        from elaunch.agent.reporting.worker_metrics import WorkerMetrics

        yield WorkerMetrics
    if node.host.output.logs:
        from elaunch.agent.reporting.recorder import Recorder

        yield Recorder


FEATURE = Feature(parts, unused_flags=unused_flags, commands=["elaunch.report.command:report"])
