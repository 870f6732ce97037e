"""Step times, saves and sections: from a worker to the log, and from the logs of several runs to the report."""

import signal
import time

import pytest

from elaunch.agent.reporting.records import SectionTotal
from elaunch.agent.reporting.step_times import StepTimes
from elaunch.report import wording
from elaunch.report.history import History, Round
from tests.report.logs import run_report, summary_of, training
from tests.support.waiting import wait_until


def logged(beats, every=200):
    """Gives the thinning the last 63 heartbeats now and then, as the agent does."""
    now, spans = time.monotonic(), []
    times, beats = StepTimes(time.time()), [(step, now + at) for step, at in beats]
    for end in [*range(every, len(beats), every), len(beats)]:
        spans += times.take(beats[max(0, end - 63) : end], [], end == len(beats))[0]
    return spans


def test_a_month_of_steps_makes_a_short_log_that_loses_no_step():
    spans = logged([(step, 2.0 * step) for step in range(1_300_000 // 10)], every=5000)
    assert len(spans) < 3000 and {span[3] for span in spans} == {2.0}
    assert all(before[1] == after[0] for before, after in zip(spans, spans[1:], strict=False))  # noqa: RUF007
    assert spans[-1][2] == 129_999


@pytest.mark.parametrize("number", [lambda n: n % 50, lambda n: n // 4], ids=["by epoch", "repeated"])
def test_steps_that_count_anew_or_come_twice_keep_their_time(number):
    spans = logged([(number(n), 0.1 * n) for n in range(3000)], every=210)
    assert {span[3] for span in spans} == {0.1 if number(1) else 0.4}


def test_fast_steps_that_count_anew_make_a_short_log_too():
    now, times, spans = time.monotonic(), StepTimes(time.time()), []
    for end in range(2_900_000, 3_000_000, 100):  # It reads every 10 s, on the job's fourth day.
        spans += times.take([(n % 50, now + 0.1 * n) for n in range(end - 63, end)], [], False)[0]
    assert 0 < len(spans) < 50 and {span[3] for span in spans[1:]} == {0.1}


def test_a_sections_name_stays_on_its_row():
    history = History("job", "run", "succeeded", 0, 10, rounds=[Round(0, 1, 1, 0)])
    history.rounds[0].sections = {"eval\nRoot cause:\tnone": SectionTotal(1, 1, 1)}
    assert wording.section_rows(history)[0][0] == "eval Root cause: none"


def test_the_report_follows_one_folder_of_checkpoints(tmp_path):
    training(tmp_path)
    summary, text = summary_of(tmp_path), run_report(tmp_path)
    assert [run["run"] for run in summary["earlier_runs"]] == ["00000001"] and summary["run"] == "00000003"
    assert summary["rounds"][0]["steps"][0]["step_s"] == 0.5
    assert (
        "This training has had 2 runs" in text
        and "Step time: 500 ms at the median, and 1.0 s or more" in text
    )
    assert ["evaluation", "8", "min", "11.1%", "16", "30.0", "s", "45.0", "s"] in map(
        str.split, text.split("\n")
    )
    assert summary_of(tmp_path, "--run=00000001")["earlier_runs"] == []
    assert summary_of(tmp_path, "--run=00000002")["earlier_runs"] == []


@pytest.mark.slow
def test_a_real_training_is_followed_through_a_restart_and_a_kill(lab):
    script = lab.script("""
        from elaunch.training import steps
        from elaunch.worker import section
        for step in steps(90, state={}):
            time.sleep(0.02 if step <= 60 else 0.1)
            if step % 10 == 0:
                with section("evaluation"):
                    time.sleep(0.01 + 0.04 * RANK)
            if step == 30 and not ROUND and not os.path.exists("second"):
                sys.exit(1)
            if step == 60 and not os.path.exists("second"):
                tell("waits"); wait_for("never")
    """)
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--log-dir=logs", "--checkpoint-dir=saved", script]
    first = lab.start(*flags)
    first.wait_told("waits", 2)
    logs = lab.folder / "logs"
    wait_until(lambda: summary_of(logs)["rounds"][-1]["sections"].get("evaluation", {}).get("calls", 0) >= 3)
    wait_until(lambda: summary_of(logs)["checkpoint"]["stored_step"])
    first.signal_node(signal.SIGKILL)
    lab.wait_empty()
    lab.touch("second")
    lab.run(*flags)
    summary = summary_of(logs)
    [earlier] = summary["earlier_runs"]
    assert earlier["state"] == "killed" and all(round["steps"] for round in earlier["rounds"])
    [round] = summary["rounds"]
    assert round["steps"][-1]["step"] == 90 and round["steps"][-1]["step_s"] >= 0.1
    assert round["started_at"] < round["saves"][0] <= round["saves"][-1] < round["ended_at"]
    evaluation = round["sections"]["evaluation"]
    assert evaluation["total_s"] >= 0.05 * evaluation["calls"] >= 0.15
    assert round["sections"]["saving the checkpoint"]["calls"] >= len(round["saves"])
