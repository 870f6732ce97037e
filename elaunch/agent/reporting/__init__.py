"""Console messages, metrics and the event log. Each part is imported only by a job that asks for it."""

import os
from collections.abc import Iterator

from elaunch.agent.observer import Observer
from elaunch.agent.reporting.console_messages import ConsoleMessages
from elaunch.agent.reporting.torch_metrics import TorchMetrics
from elaunch.agent.service import LocalNode, Service
from elaunch.agent.types import HEALTH_PORT_VARIABLE
from elaunch.metrics import dispatch


def parts(node: LocalNode) -> Iterator[type[Observer] | type[Service]]:
    yield ConsoleMessages
    yield TorchMetrics
    by_variable = os.environ.get(HEALTH_PORT_VARIABLE, "").strip() and not node.facts.caller_serves_health
    if node.facts.metrics_port is not None or by_variable:
        from elaunch.agent.reporting.endpoint import MetricsEndpoint

        yield MetricsEndpoint
    if dispatch.has_metric_handlers():  # the endpoint is open by now, and is one
        from elaunch.agent.reporting.worker_metrics import WorkerMetrics

        yield WorkerMetrics
    if node.host.output.logs:
        from elaunch.agent.reporting.recorder import Recorder

        yield Recorder
