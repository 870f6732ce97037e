"""What real jobs leave in their log folders."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from elaunch.agent.output import writer
from elaunch.agent.output.files import LogFolder
from elaunch.agent.reporting.files import RecordFiles
from elaunch.agent.reporting.records import AgentEnded, Result
from tests.report.logs import summary_of
from tests.support.agents import ELAUNCH, UNTIL_DONE, embedded_flags
from tests.support.waiting import free_port, wait_until


def result_in(folder):
    (path,) = folder.glob("*/result.json")
    return json.loads(path.read_text())


def records_in(folder):
    return [
        json.loads(line) for path in folder.glob("*/events/*.jsonl") for line in path.read_text().splitlines()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("folders", [["logs", "logs"], ["logs/a", "logs/b"]], ids=["shared", "own"])
def test_a_restart_across_two_nodes(lab, folders):
    script = lab.script("""
        from elaunch.worker import heartbeat
        for step in range(10 * ROUND, 20 + 20 * ROUND):
            heartbeat(step)
            time.sleep(0.005)
        open(f"stepped{RANK}", "w").close()
        if ROUND == 0:
            wait_for("stepped0" if RANK else "never")
            raise ValueError("<b>bad batch</b>")
    """)
    flags = [*embedded_flags(), "--nnodes=2", "--max-restarts=1"]
    agents = [
        lab.start(*flags, f"--node-rank={rank}", f"--node-name=n{rank}", f"--log-dir={folder}", script)
        for rank, folder in enumerate(folders)
    ]
    assert [agent.wait() for agent in agents] == [0, 0]
    for folder in folders:
        result = result_in(lab.folder / folder)
        assert (result["version"], result["verdict"], result["rounds"], result["restarts"]) == (
            1,
            "succeeded",
            2,
            1,
        )
        assert {record["version"] for record in records_in(lab.folder / folder)} == {1}
        failure = summary_of(lab.folder / folder)["rounds"][0]["failure"]
        assert (failure["rank"], failure["node"]) == (1, "n1") and "raise ValueError" in failure["detail"]
    summary = summary_of(*(lab.folder / folder for folder in folders))
    assert {record.get("entrypoint") for record in records_in(lab.folder / folders[0])} == {script, None}
    assert summary["nodes"] == ["n0", "n1"] and summary["heartbeats"] and 0 < summary["goodput"] < 1
    command = [Path(ELAUNCH).with_name("elaunchctl"), "report", lab.folder / "logs"]
    text = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert "rank 1 on n1 exited with code 1: ValueError: <b>bad batch</b>\n    cost " in text


def test_a_hang_is_in_the_log_the_result_and_the_report(lab):
    script = lab.script(
        "import elaunch.worker\nwith elaunch.worker.section('load', timeout=0.3): time.sleep(600)"
    )
    agent = lab.start("--log-dir=logs", "--node-name", os.fsdecode(b"../n\xc3\xa9"), script)
    status, result = agent.wait(), result_in(lab.folder / "logs")
    assert (result["verdict"], result["status"], result["root_cause"]["rank"]) == ("failed", status, 0)
    summary = summary_of(lab.folder / "logs")
    assert [notice["kind"] for notice in summary["notices"]] == ["hang"]
    assert "script.py" in summary["notices"][0]["detail"]
    assert summary["seconds"]["stalled"] > 0 and summary["nodes"] == ["../né"]


def test_a_running_job_and_then_a_killed_one(lab):
    agent = lab.start(
        "--log-dir=logs", lab.script(f"import elaunch.worker\nelaunch.worker.heartbeat(0)\n{UNTIL_DONE}")
    )
    wait_until(
        lambda: list(lab.folder.glob("logs/*/events/*.latest.json")) and summary_of(lab.folder)["heartbeats"]
    )
    assert summary_of(lab.folder)["state"] == "running"
    agent.signal(signal.SIGKILL)
    agent.wait()
    summary = summary_of(lab.folder)
    assert (summary["state"], summary["status"]) == ("killed", None) and summary["goodput"] > 0


def test_a_node_that_leaves_claims_no_verdict_for_the_others(lab):
    script = lab.script(UNTIL_DONE)
    leaver, member = lab.start("--log-dir=left", script), lab.start("--log-dir=logs", script)
    leaver.wait_told("up")
    leaver.signal(signal.SIGTERM)
    assert leaver.wait() == 143
    result = result_in(lab.folder / "left")
    assert (result["verdict"], result["status"], result["why"]) == (None, 143, "ended by SIGTERM")
    shared = wait_until(lambda: next(lab.folder.glob("logs/*/events"), None)).with_name("result.json")
    os.rename(*lab.folder.glob("left/*/result.json"), shared)  # as if they shared a job and a folder
    wait_until(lambda: not shared.exists(), "the result to be taken back")
    lab.touch("done")
    assert member.wait() == 0 and result_in(lab.folder / "logs")["verdict"] == "succeeded"


def test_a_verdict_replaces_a_result_without_one_and_never_the_reverse(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "STALL_S", 60)
    logs = LogFolder(str(tmp_path), pytest.fail)
    files = RecordFiles(logs, str(tmp_path / "run"), "n", "1")
    for verdict in (None, "failed", None):
        files.write_result(Result(1, "job", "run", verdict, 1, "", 1, 0, "n", 0, 0))
    files.retract_result()
    asyncio.run(logs.flush())
    assert result_in(tmp_path)["verdict"] == "failed"


def test_a_job_that_never_forms_has_a_record_too(lab):
    flags = ["--rdzv-backend=etcd", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=job"]
    lab.run(*flags, "--rdzv-conf=join_timeout=0.3", "--log-dir=logs", lab.script(""), status=75)
    assert (result_in(lab.folder / "logs")["verdict"], result_in(lab.folder / "logs")["status"]) == (None, 75)
    summary = summary_of(lab.folder)
    assert (summary["state"], summary["status"], summary["goodput"]) == ("unfinished", 75, 0)


@pytest.mark.parametrize(
    "spoil", [lambda path: path.symlink_to("/dev/full"), os.mkfifo], ids=["full", "hung"]
)
def test_a_bad_disk_harms_no_job(lab, spoil):
    script = lab.script(f"{UNTIL_DONE}\nsys.exit(ROUND == 0)")
    launcher = "import elaunch.agent.output.writer as w, elaunch.launcher.cli as c; w.STALL_S = 0.5; c.main()"
    agent = lab.spawn(sys.executable, "-c", launcher, "--log-dir=logs", "--max-restarts=1", script)
    log = wait_until(
        lambda: next(
            (p for p in lab.folder.glob("logs/*/events/*.jsonl") if b"sealed" in p.read_bytes()), None
        )
    )
    spoil(lab.folder / "bad")
    os.replace(lab.folder / "bad", log)
    lab.touch("done")
    assert agent.wait() == 0 and agent.told("up", round=1)
    assert "cannot write logs" in agent.stderr and "Traceback" not in agent.stderr


def test_the_log_resumes_without_a_gap_once_there_is_room(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "STALL_S", 60)
    said, path = [], tmp_path / "run/events/n_1.jsonl"
    logs = LogFolder(str(tmp_path), said.append)
    files = RecordFiles(logs, str(tmp_path / "run"), "n", "1")
    path.parent.mkdir(parents=True)
    path.symlink_to("/dev/full")
    files.append(AgentEnded(1, 1.0, None, 0, "not UTF-8: \udcff"))
    asyncio.run(logs.flush())
    path.unlink()
    files.append(AgentEnded(1, 2.0, None, 0, ""))
    asyncio.run(logs.flush())
    assert [record["time"] for record in records_in(tmp_path)] == [1, 2]
    assert len(said) == 1 and "No space left" in said[0]
