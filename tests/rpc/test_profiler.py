import json
import tempfile
import threading
import time

import pytest

from elaunch import rpc
from elaunch.rpc import profiler
from tests.rpc.world import echo, fail, in_world, my_name


def trace_of(profile):
    with tempfile.NamedTemporaryFile("r") as file:
        profile.export_chrome_trace(file.name)
        return json.load(file)["traceEvents"]


@in_world()
def test_the_caller_records_one_event_for_each_call_inside_its_scopes():
    rpc.rpc_sync(1, my_name)
    with profiler.profile() as profile:
        with profiler.record_function('outer "scope"'):
            rpc.rpc_sync(1, time.sleep, (0.02,))
            with profiler.record_function("inner"):
                rpc.rpc_async(2, time.sleep, (0.02,)).wait()
        rref = rpc.remote(3, list)
        rref.future().wait()
        for _ in range(2):
            rref.rpc_sync().append(1)
        with pytest.raises(ValueError):
            rpc.rpc_sync(1, fail)
        other = threading.Thread(target=rpc.rpc_sync, args=(1, my_name))
        other.start()
        other.join()
    rpc.rpc_sync(1, my_name)
    events = profile.events()
    assert [(event.name, event.scopes) for event in events] == [
        ('outer "scope"', ()),
        ("rpc_sync#sleep(worker0 -> worker1)", ('outer "scope"',)),
        ("inner", ('outer "scope"',)),
        ("rpc_async#sleep(worker0 -> worker2)", ('outer "scope"', "inner")),
        ("rpc_remote#list(worker0 -> worker3)", ()),
        *[("rpc_sync#RRef.append(worker0 -> worker3)", ())] * 2,
        ("rpc_sync#fail(worker0 -> worker1)", ()),
    ]
    assert min(event.duration_us for event in events[:4]) >= 20_000
    averages = {average.key: average for average in profile.key_averages()}
    appends = averages[events[5].name]
    assert (len(averages), appends.count) == (7, 2)
    assert appends.mean_us == pytest.approx((events[5].duration_us + events[6].duration_us) / 2)
    trace = trace_of(profile)
    assert [entry["name"] for entry in trace if entry["ph"] != "e"] == [event.name for event in events]
    assert "".join(entry["ph"] for entry in trace) == "XXXbebeXXX"


def scoped_work():
    with profiler.record_function("step"):
        return rpc.rpc_sync(2, my_name)


@in_world()
def test_server_profilers_nest_and_are_driven_through_references():
    outer, inner = (rpc.remote(1, profiler.server_profile) for _ in range(2))
    inner.future().wait()
    outer.rpc_sync().start()
    rpc.rpc_sync(3, rpc.rpc_sync, (1, my_name))
    inner.rpc_sync().__enter__()
    rpc.rpc_sync(1, scoped_work)
    inner.rpc_sync().__exit__(None, None, None)
    outer.rpc_sync().stop()
    rpc.rpc_sync(1, echo, (0,))

    def ran(events):
        return [(event.name, len(event.scopes)) for event in events if "RRef." not in event.name]

    work = [
        ("rpc_serve#scoped_work(worker0 -> worker1)", 0),
        ("step", 1),
        ("rpc_sync#my_name(worker1 -> worker2)", 2),
    ]
    assert ran(inner.rpc_sync().events()) == work
    assert ran(outer.rpc_sync().events()) == [("rpc_serve#my_name(worker3 -> worker1)", 0), *work]
    assert "step" in [average.key for average in outer.rpc_sync().key_averages()]
    assert "step" in [entry["name"] for entry in trace_of(inner.to_here())]
    with pytest.raises(RuntimeError, match="not running"):
        outer.rpc_sync().stop()


def test_a_profile_is_bounded(monkeypatch):
    monkeypatch.setattr(profiler, "MAX_EVENTS", 2)
    with profiler.profile() as profile:
        for _ in range(5):
            with profiler.record_function("step"):
                pass
    with pytest.warns(UserWarning, match="lacks its last 3 events"):
        assert (len(profile.events()), profile.dropped) == (2, 3)
    assert [(average.key, average.count) for average in profile.key_averages()] == [("step", 5)]
