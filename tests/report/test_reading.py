import json
import shutil
from pathlib import Path

import pytest

from elaunch.errors import ConfigError
from tests.report.logs import Log, run_report, summary_of

# Written by a real job under format version 1. Never regenerate it: every later release must open these very files.
VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "logs")


def logs_in(folder):
    return sorted(folder.glob("*/events/*.jsonl"))


def test_version_1_still_opens():
    summary = summary_of(VERSION_1)
    assert (summary["job_id"], summary["state"], summary["nodes"]) == ("resnet", "failed", ["ash", "birch"])
    assert [round["failure"]["rank"] for round in summary["rounds"]] == [3, 0, 2]
    assert "ValueError: loss is NaN" in summary["root_cause"]["detail"]
    assert [notice["kind"] for notice in summary["notices"]] == ["hang"]
    assert summary["goodput"] == pytest.approx(0.397, abs=0.001)
    assert summary["notes"] == []


def test_version_1_result_opens_alone(copy):
    shutil.rmtree(logs_in(copy)[0].parent)
    summary = summary_of(copy)
    assert (summary["state"], summary["status"], summary["root_cause"]["rank"]) == ("failed", 1, 2)
    assert summary["goodput"] is None


def test_any_path_to_the_run_will_do(copy, monkeypatch):
    run = logs_in(copy)[0].parents[1]
    monkeypatch.chdir(copy)
    for places in (
        [],
        [copy.parent],
        [run],
        [run / "events"],
        [run / "result.json"],
        logs_in(copy),
        [copy, VERSION_1],
    ):
        assert summary_of(*places) == summary_of(VERSION_1)


def test_logs_that_passed_through_an_editor_or_a_later_release(copy):
    for path in logs_in(copy):
        lines = [json.loads(line) | {"added": 1} for line in path.read_text().splitlines()]
        lines.append({"event": "added", "version": 1})
        path.write_text("\r\n\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    assert summary_of(copy) == summary_of(VERSION_1)


@pytest.mark.parametrize(
    "line",
    [
        b'{"event":"round_en',
        b"\0" * 99,
        b"\xff\xfe",
        b"[" * 10**5,
        b'{"event":"alive","version":1,"time":1e300}',
    ],
    ids=["cut", "zeros", "binary", "nested", "absurd"],
)
def test_a_damaged_line_is_named_and_costs_nothing_else(copy, line):
    with logs_in(copy)[0].open("ab") as file:
        file.write(line)
    summary = summary_of(copy)
    assert "1 cut or damaged line" in summary["notes"][0]
    assert summary | {"notes": []} == summary_of(VERSION_1)


@pytest.mark.parametrize("pattern", ["*/result.json", "*/events/*.jsonl"])
def test_a_later_version_is_refused(copy, pattern):
    path = next(copy.glob(pattern))
    path.write_text(
        path.read_text().replace('"version":1', '"version":2').replace('"version": 1', '"version": 2')
    )
    with pytest.raises(ConfigError, match=r"format version 2, .* Upgrade elaunch"):
        run_report(copy)


def test_the_latest_run_is_the_default(tmp_path):
    Log(tmp_path, "a", 0, run="ffff").end(5, "failed", 1)
    Log(tmp_path, "a", 10, run="1111").end(15)
    assert "--run: job_ffff" in run_report(tmp_path) and summary_of(tmp_path)["run"] == "1111"
    assert summary_of(tmp_path, "--run", "ffff") == summary_of(tmp_path, "--run", "job_ffff")
    assert summary_of(tmp_path, "--run", "ffff")["state"] == "failed"
    with pytest.raises(ConfigError, match=r"no run 'other' .* one of job_1111, job_ffff"):
        run_report(tmp_path, "--run", "other")


def test_wrong_places_get_one_message(tmp_path):
    (tmp_path / "result.json").write_text('{"accuracy": 0.9}')
    with pytest.raises(ConfigError, match=r"no event log in .* --log-dir"):
        run_report(tmp_path)
    with pytest.raises(ConfigError, match="does not exist"):
        run_report(tmp_path / "typo")
    with pytest.raises(ConfigError, match="give --html a writable file"):
        run_report(VERSION_1, "--html", tmp_path / "typo" / "page.html")
