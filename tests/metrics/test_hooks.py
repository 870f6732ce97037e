import asyncio
import contextlib
import inspect
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from elaunch import codec, metrics
from elaunch.metrics import (
    MetricData,
    MetricHandler,
    agent_pipe,
    dispatch,
    events,
    handler_queue,
    prof,
    put_metric,
)
from elaunch.metrics.events import Event, EventHandler, EventSource
from tests.support.waiting import wait_until


class Collector:
    def __init__(self):
        self.items = []

    def emit(self, item):
        self.items.append(item)

    def taken(self):
        assert dispatch.flush(60)
        return self.items


class Metrics(Collector, MetricHandler):
    def names(self):
        return [item.name for item in self.taken()]


class Events(Collector, EventHandler):
    pass


class Both(Collector, MetricHandler, EventHandler):
    pass


@pytest.fixture(autouse=True)
def no_handlers(monkeypatch):
    for name in ("_metric_routes", "_metric_subscribers", "_event_subscribers"):
        monkeypatch.setattr(dispatch, name, {})
    monkeypatch.setattr(dispatch, "_event_route", None)


def run_python(code):
    prelude = "import os, time\nfrom elaunch.metrics import *\n"
    return subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True, timeout=60)


@prof
def plain(value):
    return 1 / value


class Trainer:
    @prof(group="steps")
    async def step(self, value):
        await asyncio.sleep(0.02)
        return 1 / value


def test_groups_have_their_own_handlers():
    default, special = Metrics(), Metrics()
    metrics.configure(default)
    metrics.configure(special, "special")
    metrics.configure(metrics.NullMetricHandler(), "muted")
    started_at = time.time()
    put_metric("a", 1)
    put_metric("b", 2, "muted")
    metrics.getStream("special").add_value("c", 3)
    assert [item[1:] for item in default.taken()] == [("torchelastic", "a", 1)]
    assert [item[1:] for item in special.taken()] == [("special", "c", 3)]
    assert started_at <= default.items[0].timestamp <= time.time()


def test_prof_reports_outcome_and_duration():
    handler = Metrics()
    metrics.configure(handler)
    assert plain(2) == 0.5
    with pytest.raises(ZeroDivisionError):
        plain(0)
    key = "test_hooks.plain"
    assert handler.names() == [f"{key}.success", f"{key}.duration.ms", f"{key}.failure", f"{key}.duration.ms"]


def test_prof_times_the_whole_of_an_async_function():
    assert inspect.iscoroutinefunction(Trainer.step)
    assert asyncio.run(Trainer().step(1)) == 1
    handler = Metrics()
    metrics.configure(handler, "steps")
    assert asyncio.run(Trainer().step(2)) == 0.5
    with pytest.raises(ZeroDivisionError):
        asyncio.run(Trainer().step(0))
    assert handler.names()[::2] == ["Trainer.step.success", "Trainer.step.failure"]
    assert handler.items[1].name == "Trainer.step.duration.ms" and handler.items[1].value >= 19


def test_subscribers_get_their_kind_until_they_leave():
    metrics.configure(metrics.NullMetricHandler())
    events.configure(events.NullEventHandler())
    assert not dispatch.has_handlers()
    handlers = Metrics(), Events(), Both()
    leave = [dispatch.subscribe(handler) for handler in handlers]
    assert dispatch.has_handlers()
    metric, event = MetricData(1.0, "group", "relayed", 2), Event("relayed", EventSource.WORKER, 5)
    dispatch.deliver(metric)
    dispatch.deliver(event)
    for unsubscribe in leave * 2:
        unsubscribe()
    put_metric("late", 1)
    assert not dispatch.has_handlers()
    assert [handler.taken() for handler in handlers] == [[metric], [event], [metric, event]]


def test_event_is_recorded_as_it_was_and_printed_once(capsys):
    handler = Events()
    dispatch.subscribe(handler)
    event = Event("started", EventSource.AGENT, 7, {"rank": 0})
    events.record(event, "console")
    events.configure(events.ConsoleEventHandler())
    events.record(event, "console")
    event.metadata["rank"] = 1
    assert [item.metadata for item in handler.taken()] == [{"rank": 0}] * 2
    first, second = capsys.readouterr().err.splitlines()
    assert json.loads(first) == {
        "name": "started",
        "source": "AGENT",
        "timestamp": 7,
        "metadata": {"rank": 0},
    }
    assert Event.deserialize(second) == handler.items[0]


def test_raising_handler_gets_one_warning_and_every_item(capsys):
    class Raising(Metrics):
        def emit(self, item):
            super().emit(item)
            raise ValueError("broken")

    handler = Raising()
    metrics.configure(handler)
    for name in "abc":
        put_metric(name, 1)
    assert handler.names() == list("abc")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "Raising raised ValueError('broken')" in warning


def test_an_exit_by_a_signal_handler_passes_through_a_handler():
    class Interrupted(Metrics):
        def emit(self, item):
            super().emit(item)
            if item.name == "first":
                sys.exit(143)

    metrics.configure(handler := Interrupted())
    with pytest.raises(SystemExit):
        put_metric("first", 1)
    put_metric("second", 1)
    assert [item.name for item in handler.items] == ["first", "second"]


def test_threads_take_turns_and_each_call_returns_with_its_item_taken():
    class Exclusive(Metrics):
        def emit(self, item):
            with contextlib.ExitStack() as stack:
                assert lock.acquire(blocking=False)
                stack.callback(lock.release)
                time.sleep(0.0001)
                super().emit(item)

    def publish(name):
        for count in range(50):
            put_metric(name, count)
            assert [item.value for item in handler.items if item.name == name] == list(range(count + 1))

    lock, handler = threading.Lock(), Exclusive()
    metrics.configure(handler)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(publish, "abcd"))


def test_publishing_waits_for_a_stuck_handler_only_once_the_queue_is_full(monkeypatch):
    class Stuck(Metrics):
        def emit(self, item):
            super().emit(item)
            release.wait(60)

    monkeypatch.setattr(handler_queue, "STUCK_S", 0)
    monkeypatch.setattr(handler_queue, "MAX_QUEUED", 5)
    release, stuck = threading.Event(), Stuck()
    metrics.configure(stuck)
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(put_metric, "step", 0)
        wait_until(lambda: stuck.items)
        calls = [second.submit(put_metric, "step", count) for count in range(1, 8)]
        calls[2].result(30)
        assert not dispatch.flush(0.05) and not calls[3].done()
        release.set()
    assert [item.value for item in stuck.taken()] == list(range(8))


def test_an_event_loop_neither_waits_for_a_handler_nor_loses_items(monkeypatch):
    class Stuck(Metrics):
        def emit(self, item):
            release.wait(60)
            super().emit(item)

    async def publish():
        for count in range(8):
            put_metric("step", count)

    monkeypatch.setattr(handler_queue, "MAX_QUEUED", 5)
    release, stuck = threading.Event(), Stuck()
    metrics.configure(stuck)
    asyncio.run(publish())
    assert dispatch.metrics_lag() and not stuck.items
    release.set()
    assert [item.value for item in stuck.taken()] == list(range(8))


def test_a_class_in_place_of_a_handler_is_refused():
    with pytest.raises(TypeError, match="pass an instance"):
        metrics.configure(Metrics)


def test_exit_flushes_each_item_once_across_a_fork():
    result = run_python("""
import multiprocessing, elaunch.metrics.handler_queue
elaunch.metrics.handler_queue.STUCK_S = 60
class Slow(ConsoleMetricHandler):
    def emit(self, data):
        time.sleep(0.05)
        super().emit(data)
configure(Slow())
put_metric("before", 1)
child = multiprocessing.get_context("fork").Process(target=put_metric, args=("child", 2))
child.start()
child.join()
put_metric("after", 3)
""")
    printed = sorted(line.partition("]")[2] for line in result.stdout.splitlines())
    assert printed == [f"[torchelastic]: {value}" for value in ("after=3", "before=1", "child=2")]
    assert result.returncode == 0


def test_handler_stuck_on_stdout_does_not_prevent_a_clean_exit():
    result = run_python("""
import elaunch.metrics.handler_queue
elaunch.metrics.handler_queue.STUCK_S = 1
os.dup2(os.pipe()[1], 1)
configure(ConsoleMetricHandler())
async def publish():
    put_metric("x" * 1_000_000, 1)
    put_metric("y", 2)
__import__("asyncio").run(publish())
""")
    assert result.returncode == 0
    assert (
        result.stderr
        == "elaunch: handler ConsoleMetricHandler had not taken its last 2 items at exit; the job goes on\n"
    )


def test_no_handler_means_no_thread():
    result = run_python("put_metric('a', 1); import threading; print(threading.active_count())")
    assert result.stdout == "1\n"


def test_values_wait_while_no_thread_can_start_and_nothing_waits_for_them():
    result = run_python("""
import threading
from elaunch.metrics.dispatch import flush
configure(ConsoleMetricHandler())
threading.stack_size(1 << 60)  # as under `ulimit -u`, starting a thread now fails
async def publish():
    put_metric("early", 1)
__import__("asyncio").run(publish())
assert not flush(3600)
threading.stack_size(0)
assert flush(60)
""")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith("early=1\n")


def test_names_with_control_codes_stay_text():
    result = run_python(r"""
class Raising(ConsoleMetricHandler):
    def emit(self, data):
        raise type(data.name, (Exception,), {})
configure(ConsoleMetricHandler())
configure(Raising(), "other")
put_metric("a\x1b]0;title\x07\nelaunch: b", 1, "g\x1b[2J\r\u202e")
put_metric("a\x1b]0;title\x07\nelaunch: b", 1, "other")
""")
    assert result.stdout.endswith(r"[g\r\u202e]: a\x1b]0;title\x07\nelaunch: b=1" + "\n")
    assert "raised" in result.stderr
    assert result.stdout[:-1].isprintable() and result.stderr[:-1].isprintable()


def test_an_agents_handlers_get_a_workers_names_as_text():
    unread = bytearray(codec.frame([1.0, "g\n", "\x1b[31mn\x9b", 2, 0, 0]) + b"garbage")
    [(data, _)] = agent_pipe.take_values(unread)
    assert not unread
    assert (data.group_name, data.name) == (r"g\n", r"n\x9b")


@pytest.mark.parametrize(
    ("values", "pause_s"), [(5_000, 0), (50, 0.06)], ids=["a burst", "a backlog at exit"]
)
def test_a_handler_that_keeps_working_gets_every_value(values, pause_s):
    code = f"""
import os, time
from elaunch.metrics import configure, handler_queue, put_metric
handler_queue.MAX_QUEUED = 100
class Writer:
    def emit(self, data):
        time.sleep({pause_s})
        os.write(1, b"%d " % data.value)
configure(Writer())
for value in range({values}):
    put_metric("loss", value)
"""
    assert list(map(int, subprocess.check_output([sys.executable, "-c", code], timeout=60).split())) == list(
        range(values)
    )


def test_a_fatal_signal_loses_nothing_that_was_published():
    result = run_python("""
from elaunch.metrics import events
class Slow(ConsoleMetricHandler):
    def emit(self, data):
        time.sleep(0.02)
        super().emit(data)
configure(Slow())
for step in range(5):
    put_metric("step", step)
events.record(events.Event("last", events.EventSource.WORKER), "console")
os.kill(os.getpid(), 9)
""")
    assert [line[-1] for line in result.stdout.splitlines()] == list("01234")
    assert (result.returncode, json.loads(result.stderr)["name"]) == (-9, "last")


def test_a_handler_may_need_a_lock_that_the_publisher_holds():
    result = run_python("""
lock = __import__("threading").RLock()
class Locking(ConsoleMetricHandler):
    def emit(self, data):
        with lock:
            super().emit(data)
configure(Locking())
with lock:
    for step in range(3):
        put_metric("step", step)
    os._exit(0)
""")
    assert [line[-1] for line in result.stdout.splitlines()] == list("012")


def test_a_finalizer_may_publish_in_pythons_teardown():
    result = run_python("""
class Writer:
    def emit(self, data, write=os.write):
        write(1, b"%d" % data.value)
class Trainer:
    def __del__(self, put_metric=put_metric):
        put_metric("step", 1), put_metric("step", 2)
configure(Writer())
put_metric("step", 0)
__import__("json").trainer = Trainer()
""")
    assert (result.stdout, result.stderr) == ("012", "")


def test_a_batch_is_sent_at_exit_though_no_thread_can_start():
    result = run_python("""
import threading
from elaunch.metrics.handlers import BatchingMetricHandler
class Batching(BatchingMetricHandler):
    def emit(self, data):
        pass
    def flush(self):
        print("sent")
configure(Batching())
put_metric("step", 0)
threading.stack_size(1 << 60)
""")
    assert (result.stdout, result.stderr) == ("sent\n", "")
