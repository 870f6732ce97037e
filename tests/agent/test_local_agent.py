import os
import signal
import socket
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from elaunch import LocalElasticAgent, ProcessFailure, RunResult, SignalException, WorkerSpec, WorkerState
from elaunch.agent.processes.context import ProcessContext
from elaunch.rendezvous import RendezvousParameters, get_rendezvous_handler


@pytest.fixture
def make(monkeypatch):
    """Makes an agent, and afterwards checks that all it opened was shut down exactly once."""
    opened, closed, shutdowns, close, init = [], [], [], ProcessContext.close, ProcessContext.__init__
    monkeypatch.setattr(ProcessContext, "__init__", lambda self, *a: (opened.append(self), init(self, *a))[1])
    monkeypatch.setattr(ProcessContext, "close", lambda self: (closed.append(self), close(self))[1])
    children = set(psutil.Process().children(recursive=True))

    def make_agent(entrypoint, *args, kind=LocalElasticAgent, **fields):
        handler = get_rendezvous_handler(RendezvousParameters("c10d", "", "", 1, 1))
        handler.shutdown = lambda: shutdowns.append(handler)
        fields = {"max_restarts": 0, "monitor_interval": 0.01, "warm": "off"} | fields
        return kind(WorkerSpec("trainer", 2, handler, entrypoint=entrypoint, args=args, **fields))

    yield make_agent
    assert closed == opened
    assert len(shutdowns) == 1
    assert set(psutil.Process().children(recursive=True)) <= children


def recording(change=lambda group, result: result, before=lambda group: None):
    class Recording(LocalElasticAgent):
        seen = []  # noqa: RUF012

        def _monitor_workers(self, worker_group):
            before(worker_group)
            self.seen.append(change(worker_group, super()._monitor_workers(worker_group)))
            return self.seen[-1]

    return Recording


def test_run_result_maps_default_to_empty():
    result = RunResult(WorkerState.SUCCEEDED)
    assert (result.return_values, result.failures, result.is_failed()) == ({}, {}, False)


def test_healthy_then_succeeded_with_values_by_rank(make):
    agent = make(lambda: int(os.environ["RANK"]) * 2, kind=recording())
    assert agent.run() == RunResult(WorkerState.SUCCEEDED, {0: 0, 1: 2})
    assert {result.state for result in agent.seen[:-1]} == {WorkerState.HEALTHY}
    assert agent.seen[-1] == RunResult(WorkerState.SUCCEEDED, {0: 0, 1: 2})
    group = agent.get_worker_group()
    assert (group.state, group.group_rank, group.group_world_size) == (WorkerState.SUCCEEDED, 0, 1)
    assert [(w.local_rank, w.global_rank, w.world_size) for w in group.workers] == [(0, 0, 2), (1, 1, 2)]


def test_the_agent_keeps_working_while_a_result_is_unpickled(make):
    class Slow:
        def __reduce__(self):
            return eval, ("__import__('threading').current_thread().name",)

    assert "MainThread" not in make(Slow).run().return_values.values()


def test_failed_with_failures_by_rank(make):
    agent = make("sh", "-c", "[ $RANK = 0 ] && exec sleep 100; kill -9 $$", kind=recording(), max_restarts=2)
    result = agent.run("trainer")
    assert result.is_failed() and list(result.failures) == [1]
    failure = result.failures[1]
    assert (failure.exitcode, failure.signal_name()) == (-9, "SIGKILL")
    assert failure.pid == agent.get_worker_group().workers[1].id
    assert [list(seen.failures) for seen in agent.seen if seen.is_failed()] == [[1]] * 3


def test_unhealthy_counts_as_failed_and_is_restarted(make, tmp_path):
    verdicts = [RunResult(WorkerState.UNHEALTHY)]

    def judge(group, result):
        return verdicts.pop() if verdicts else result

    script = (
        f"touch {tmp_path}/$TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || exec sleep 100"
    )
    assert (
        make("sh", "-c", script, kind=recording(judge), max_restarts=1).run().state == WorkerState.SUCCEEDED
    )
    assert (tmp_path / "1").exists()


def test_an_overrides_own_failure_is_the_result(make):
    def judge(group, result):
        return RunResult(WorkerState.FAILED, failures={1: ProcessFailure(1, group.workers[1].id, 42)})

    result = make("sleep", "100", kind=recording(judge)).run()
    assert {rank: failure.exitcode for rank, failure in result.failures.items()} == {1: 42}


def test_pids_that_disagree_are_unknown_and_fail_the_job_at_once(make):
    kind = recording(before=lambda group: setattr(group.workers[0], "id", -1))
    agent = make("sleep", "100", kind=kind, max_restarts=3)
    assert agent.run().is_failed()
    assert [result.state for result in agent.seen] == [WorkerState.UNKNOWN]


def test_an_override_that_raises_stops_the_workers(make):
    with pytest.raises(ZeroDivisionError):
        make("sleep", "100", kind=recording(lambda *_: 1 / 0)).run()


def test_a_signal_is_raised_and_the_old_handler_returns(make):
    def handler(*_):
        pass

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(SignalException) as caught:
            make("sh", "-c", f"[ $RANK = 0 ] && kill {os.getpid()}; exec sleep 100").run()
        assert caught.value.sigval == signal.SIGTERM
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_a_missing_program_still_shuts_the_handler_down(make):
    with pytest.raises(ValueError, match="there is no script"):
        make(sys.executable, "absent.py").run()


def test_process_failure_reads_torchs_error_file(tmp_path):
    path = tmp_path / "error.json"
    path.write_text('{"message": "out of tea", "timestamp": 1700000000}')
    failure = ProcessFailure(0, 1, 1, str(path))
    assert (failure.message, failure.timestamp) == ("out of tea", 1700000000)
    path.write_text("[" * 100_000)
    failure = ProcessFailure(0, 1, 3, str(path))
    assert (failure.error_file, failure.message) == ("<N/A>", "exited with code 3")
    assert failure.timestamp == pytest.approx(time.time(), abs=60)


def test_a_running_health_check_server_keeps_its_port(make, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("TORCHELASTIC_HEALTH_CHECK_PORT", str(listener.getsockname()[1]))
        kind = partial(LocalElasticAgent, health_check_server=SimpleNamespace(stop=listener.close))
        assert make("true", kind=kind).run().state == WorkerState.SUCCEEDED
        assert listener.fileno() == -1
