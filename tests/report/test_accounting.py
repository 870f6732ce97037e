import itertools
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elaunch.report.accounting import read_history
from elaunch.report.page import page_of
from elaunch.report.text import text_of
from tests.report.logs import EPOCH, Log, failure, run_report, summary_of


def spent(summary):
    return {use: round(time_s, 3) for use, time_s in summary["seconds"].items() if time_s}


def crash_and_resume(folder, skew_s=0):
    """A step takes a second. The checkpoint is of step 60, and the crash comes after step 80."""
    for name in "ab":
        log = Log(folder, name, skew_s=skew_s * (name == "b")).start(0, 5, 2)
        log.stop(0, 106, 102, [(0, 20), (80, 100)]).judge(0, 107, failure("b", 1, 100.5 + skew_s))
        log.start(1, 110, 2).stop(1, 198, None, [(60, 115), (140, 195)]).end(200)


@pytest.mark.parametrize("skew_s", [0, 3600])
def test_every_second_has_one_use_whatever_the_clocks_say(tmp_path, skew_s):
    crash_and_resume(tmp_path, skew_s)
    summary = summary_of(tmp_path)
    uses = {"productive": 143, "stalled": 2, "stopping": 6, "waiting": 9, "starting": 20, "repeating": 20}
    assert spent(summary) == uses
    assert summary["goodput"] == pytest.approx(143 / 200)
    cost = {"stalled": 2, "stopping": 4, "waiting": 4, "starting": 5, "repeating": 20}
    assert [round["cost_seconds"] for round in summary["rounds"]] == [cost, None]
    assert any("clocks" in note for note in summary["notes"]) == bool(skew_s)


def test_text_gives_goodput_and_each_restarts_cause_and_cost(tmp_path):
    crash_and_resume(tmp_path)
    text = run_report(tmp_path)
    assert "Goodput 71.5%\n" in text
    assert "round 0 ended at 1 min 42 s: rank 1 on b exited with code 1: ValueError: bad batch\n" in text
    assert (
        "cost 35.0 s (stalled 2.0 s, stopping 4.0 s, waiting 4.0 s, starting 5.0 s, repeating 20.0 s)" in text
    )


def test_without_heartbeats_goodput_is_a_bound_and_a_hang_runs_from_the_last_progress(tmp_path):
    log = Log(tmp_path, "a").start(0, 0).notice("hang", 0, 90, "rank 0 hung").stop(0, 100, 90)
    log.judge(0, 100, failure("a", 0, 31, "hung")).end(100, "failed", 1)
    assert spent(summary_of(tmp_path)) == {"starting": 1, "productive": 30, "stalled": 59, "stopping": 10}
    text = run_report(tmp_path)
    assert "Goodput at most 30.0%" in text and "hang at 1 min 30 s: rank 0 hung" in text
    assert "Restarts: 0" in text and "Root cause: rank 0 on a hung" in text


def test_rounds_that_get_nowhere_new_are_not_productive(tmp_path):
    log = (
        Log(tmp_path, "a").start(0, 0).stop(0, 50, 50, [(0, 10), (40, 50)]).judge(0, 50, failure("a", 0, 50))
    )
    log.start(1, 50).stop(1, 60, 60).judge(1, 60, failure("a", 0, 60))
    log.start(2, 60).stop(2, 80, 80, [(0, 70), (10, 80)]).judge(2, 80, failure("a", 0, 80))
    log.start(3, 80).stop(3, 140, None, [(0, 90), (50, 140)]).end(140)
    assert spent(summary_of(tmp_path)) == {"productive": 50, "starting": 40, "repeating": 50}


def test_rounds_that_a_node_sat_out_are_unseen_in_its_own_folder(tmp_path):
    log = Log(tmp_path, "spare").judge(0, 50, reason="lost", detail="node a stopped answering")
    log.start(1, 50, 2).stop(1, 100).end(100)
    summary = summary_of(tmp_path)
    assert spent(summary) == {"unseen": 50, "starting": 1, "productive": 49}
    assert summary["goodput"] == pytest.approx(49 / 50)
    assert any("2 nodes, and there are logs of 1" in note for note in summary["notes"])


def test_a_node_that_thaws_late_stretches_nothing(tmp_path):
    Log(tmp_path, "a").start(0, 0, 2).stop(0, 21, 20).judge(0, 21, reason="lost").start(1, 22).stop(
        1, 50
    ).end(50)
    Log(tmp_path, "b").start(0, 0, 2).stop(0, 900, 900).judge(0, 900, reason="lost").end(901)
    assert spent(summary_of(tmp_path)) == {"starting": 2, "productive": 46, "stopping": 1, "waiting": 1}


def test_a_job_on_other_hosts_runs_while_its_signs_of_life_are_fresh(tmp_path):
    now = time.time() - EPOCH
    Log(tmp_path / "old", "a").start(0, 0).alive(0, 500, [(0, 10), (90, 100)])
    Log(tmp_path / "new", "a", skew_s=now).start(0, 0).alive(0, 500, [(0, 10), (485, 495)])
    old, new = summary_of(tmp_path / "old"), summary_of(tmp_path / "new")
    assert (old["state"], spent(old)) == ("killed", {"starting": 10, "productive": 90, "stalled": 400})
    assert (new["state"], spent(new)) == ("running", {"starting": 10, "productive": 490})


def test_a_cancelled_job_has_no_restart(tmp_path):
    log = Log(tmp_path, "a").start(0, 0).stop(0, 21, 20).judge(0, 21, reason="leave", detail="node a left")
    log.end(22, None, 143, "ended by SIGTERM")
    text = run_report(tmp_path)
    assert "is unfinished: its last node left with status 143 (ended by SIGTERM)" in text
    assert "Restarts: 0" in text


def test_agents_share_a_lane_only_one_after_another(tmp_path):
    Log(tmp_path, "a", 0, id="1").end(10, None, 143, "ended by SIGTERM")
    Log(tmp_path, "a", 20, id="2").end(50)
    Log(tmp_path, "a", 30, id="3").end(50)
    assert summary_of(tmp_path)["nodes"] == ["a", "a (2)"]


def test_workers_text_does_not_steer_the_terminal(tmp_path):
    cause = failure("a", 0, 5, "red\x1b[31m\x1b]0;title\x07", "line\r\x9b2J")
    Log(tmp_path, "a").start(0, 0).stop(0, 6, 5).judge(0, 6, cause).end(7, "failed", 1)
    text = text_of(read_history([tmp_path]))
    assert "Root cause: rank 0 on a red" in text and text.replace("\n", "").isprintable()


TIMES, ROUNDS = st.integers(0, 100), st.integers(0, 2)
BEATS = st.none() | st.tuples(*[st.tuples(TIMES, TIMES)] * 2)
CALLS = st.one_of(
    st.tuples(st.just("start"), ROUNDS, TIMES),
    st.tuples(st.just("stop"), ROUNDS, TIMES, st.none() | TIMES, BEATS),
    st.tuples(st.just("alive"), ROUNDS, TIMES, BEATS),
    st.tuples(st.just("judge"), ROUNDS, TIMES, st.none() | TIMES.map(lambda at: failure("0", 0, at))),
    st.tuples(st.just("end"), TIMES, st.sampled_from([None, "failed", "succeeded"])),
)


@given(st.lists(st.lists(CALLS, max_size=8), min_size=1, max_size=3))
def test_uses_add_up_to_the_wall_time_whatever_is_missing_or_out_of_order(tmp_path_factory, nodes):
    folder = tmp_path_factory.mktemp("logs")
    for number, calls in enumerate(nodes):
        log = Log(folder, str(number))
        for name, *arguments in calls:
            getattr(log, name)(*arguments)
    history = read_history([folder])
    assert all(period.end > period.start for period in history.periods)
    assert sum(period.end - period.start for period in history.periods) == pytest.approx(
        history.end - history.start
    )
    assert "Goodput" in text_of(history) and "Goodput" in page_of(history)


def test_a_cost_that_heartbeats_do_not_show_in_full_is_called_at_least(tmp_path):
    log = Log(tmp_path, "a").start(0, 0).stop(0, 50, 49).judge(0, 50, failure("a", 0, 49))
    log.start(1, 50).stop(1, 100).end(100)
    assert "cost at least 2.0 s (" in run_report(tmp_path)
    assert "at least 2.0 s" in page_of(read_history([tmp_path]))
    assert [round["cost_is_lower_bound"] for round in summary_of(tmp_path)["rounds"]] == [True, False]


def test_the_work_grows_in_step_with_the_rounds(tmp_path):
    def lines_run(rounds):
        folder, count = tmp_path / str(rounds), itertools.count()
        log = Log(folder, "a")
        for round in range(rounds):
            at = 10 * round
            log.start(round, at).stop(round, at + 8, at + 7, [(round, at + 2), (round + 1, at + 6)])
            log.judge(round, at + 8, failure("a", 0, at + 6)).notice("hang", round, at + 7, "rank 0 hung")

        def trace(*_):
            next(count)
            return trace

        sys.settrace(trace)
        try:
            history = read_history([folder])
            text_of(history), page_of(history)
        finally:
            sys.settrace(None)
        return next(count)

    assert lines_run(400) < 4.2 * lines_run(100)


def test_what_every_node_wrote_of_preflight_is_shown_once(tmp_path):
    for name in "abc":
        Log(tmp_path, name).notice("preflight", None, 1, "node c sits out: it is slow", "c").end(5)
    assert run_report(tmp_path).count("node c sits out") == 1
