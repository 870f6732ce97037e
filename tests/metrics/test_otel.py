import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from elaunch.errors import ConfigError
from elaunch.metrics.loading import load_metric_handler
from tests.support.waiting import free_port

SCRIPT = """
from elaunch.metrics import put_metric
put_metric("val loss", 9, "train")
put_metric("val loss", 0.5, "train")
"""


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.exports.append((self.path, ExportMetricsServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.exports = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_short_jobs_values_reach_the_collector_before_it_exits(lab, collector):
    flags = ["--metrics-handler=otel", f"--metrics-cfg=endpoint=127.0.0.1:{collector.server_port}"]
    lab.run(*flags, lab.script(SCRIPT), env={"OTEL_SERVICE_NAME": "resnet"})
    path, export = collector.exports[-1]
    (resource,) = export.resource_metrics
    assert path == "/v1/metrics"
    assert {a.key: a.value.string_value for a in resource.resource.attributes}["service.name"] == "resnet"
    metrics = {metric.name: metric for metric in resource.scope_metrics[0].metrics}
    (point,) = metrics["train.val_loss"].gauge.data_points
    assert (point.as_double, [(a.key, a.value.int_value) for a in point.attributes]) == (0.5, [("rank", 0)])
    assert metrics["torchelastic.simpleelasticagent.run.success"].sum.data_points[0].as_double == 1
    assert metrics["torchelastic.simpleelasticagent.run.duration.ms"].histogram.data_points[0].count == 1


def test_a_dead_collector_gets_one_message(lab):
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    agent = lab.run("--metrics-handler=otel", lab.script(SCRIPT), env=environment)
    (message,) = agent.stderr.splitlines()
    assert "cannot export metrics" in message


@pytest.mark.parametrize(
    ("options", "message"),
    [({"interval_s": "soon"}, "number of seconds"), ({"endpoint": "grpc://127.0.0.1:1"}, "no HTTP address")],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        load_metric_handler("otel", options)


def test_a_missing_extra_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.metric_exporter", None)
    with pytest.raises(ConfigError, match=r"pip install 'elaunch\[otel\]'$"):
        load_metric_handler("otel")
