import sys

import pytest

from elaunch.errors import ConfigError
from elaunch.metrics import ConsoleMetricHandler, NullMetricHandler
from elaunch.metrics.events import ConsoleEventHandler
from elaunch.metrics.loading import load_event_handler, load_metric_handler

PLUGIN = """
from elaunch.metrics.events import EventHandler

class Statsd:
    def __init__(self, host="nowhere"):
        self.host = host
    def emit(self, data): ...

class Audit(EventHandler):
    def emit(self, event): ...

class Mute: ...
"""


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    (tmp_path / "site_hooks.py").write_text(PLUGIN)
    (tmp_path / "broken_hooks.py").write_text("1 / 0")
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("site_hooks", None)


def test_built_in_names():
    assert type(load_metric_handler(" Console")) is ConsoleMetricHandler
    assert type(load_metric_handler("null")) is NullMetricHandler
    assert type(load_event_handler("console")) is ConsoleEventHandler


def test_class_in_the_current_folder_gets_its_options():
    path = list(sys.path)
    assert load_metric_handler("site_hooks:Statsd", {"host": "there"}).host == "there"
    assert sys.path == path


def test_entry_points(tmp_path, monkeypatch):
    info = tmp_path / "site_hooks-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: site-hooks\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[elaunch.metric_handlers]\nstatsd = site_hooks:Statsd\n"
        "[elaunch.event_handlers]\naudit = site_hooks:Audit\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load_metric_handler("statsd").host == "nowhere"
    assert type(load_event_handler("audit")).__name__ == "Audit"
    with pytest.raises(ConfigError, match=r"unknown metric handler 'audit'.* console, .*null, .*statsd"):
        load_metric_handler("audit")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "unknown metric handler"),
        ("absent_hooks:Statsd", "No module named 'absent_hooks'"),
        ("broken_hooks:Statsd", "ZeroDivisionError"),
        ("site_hooks:Absent", "no attribute 'Absent'"),
        ("site_hooks:", "cannot create"),
        ("a:b:c", "cannot load"),
        ("site_hooks:Mute", "not a metric handler"),
        ("site_hooks:Audit", "not a metric handler"),
    ],
)
def test_bad_names_say_why(name, cause):
    with pytest.raises(ConfigError, match=cause):
        load_metric_handler(name)


def test_metric_handler_is_no_event_handler():
    with pytest.raises(ConfigError, match="not an event handler"):
        load_event_handler("site_hooks:Statsd")


def test_bad_option_is_named_without_its_value():
    with pytest.raises(ConfigError, match=r"options password .*--metrics-cfg") as caught:
        load_metric_handler("site_hooks:Statsd", {"password": "swordfish"})
    assert "swordfish" not in str(caught.value)
