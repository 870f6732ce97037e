import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from elaunch.agent.output import Console, DefaultLogsSpecs, JobOutput, files, stream, writer
from elaunch.errors import ConfigError
from tests.output.rig import Rig, Screen, spawn, until

HELLO = "print('out', me); print('err', me, file=sys.stderr)"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A loaded machine must not pass for a stalled disk."""
    monkeypatch.setattr(writer, "STALL_S", 60)
    monkeypatch.setattr(files, "_MKDIR_WAIT_S", 60)


def logs_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*.log")}


def test_redirects_tee_and_rank_filter(tmp_path):
    rig = Rig(log_dir=tmp_path, redirects={0: 1}, tee={0: 2, 1: 1, 2: 1}, local_ranks_filter={0, 1})
    output = asyncio.run(rig.run(HELLO, ranks=(4, 5, 6), round=2))
    out, err = rig.finish()
    assert out == b"[trainer1]:out 1\n"
    assert sorted(err.splitlines()) == [b"[trainer0]:err 0", b"err 1"]
    assert output.folder == str(tmp_path / "job_run/round_2")
    assert output.rank_folder(1) == str(tmp_path / "job_run/round_2/rank_5")
    assert logs_in(output.folder) == {
        "rank_4/stdout.log": b"out 0\n",
        "rank_4/stderr.log": b"err 0\n",
        "rank_5/stdout.log": b"out 1\n",
        "rank_6/stdout.log": b"out 2\n",
    }
    assert output.stderr_tail(2) == "err 2\n"


def test_prefix_template_applies_to_teed_streams_only(tmp_path):
    rig = Rig(log_dir=tmp_path, tee=1, options={"prefix_template": "${role_name} $rank/${local_rank} $x| "})
    asyncio.run(rig.run(HELLO, ranks=(9,)))
    assert rig.finish() == (b"trainer 9/0 $x| out 0\n", b"err 0\n")


def test_log_dir_alone_keeps_exact_bytes_and_erases_nothing(tmp_path):
    rig = Rig(log_dir=tmp_path)
    data = bytes(range(256)) * 5000
    for round in (0, 1, 1):
        asyncio.run(rig.run("sys.stdout.buffer.write(bytes(range(256)) * 5000)", round=round))
    assert rig.finish()[0] == b"\n".join([data] * 3)
    assert logs_in(tmp_path / "job_run") == {
        "round_0/rank_0/stdout.log": data,
        "round_0/rank_0/stderr.log": b"",
        "round_1/rank_0/stdout.log": data * 2,
        "round_1/rank_0/stderr.log": b"",
    }


def test_filtered_logs_of_two_nodes_share_a_folder(tmp_path):
    code = "print('loss', me); print('noise'); print('é', end=''); print('oops', file=sys.stderr)"
    for ranks in ((0,), (1,)):
        rig = Rig(log_dir=tmp_path, options={"stdout_filters": ["loss", "é"], "stderr_filters": ["loss"]})
        output = asyncio.run(rig.run(code, ranks))
        rig.finish()
    assert {name: text for name, text in logs_in(output.folder).items() if "/" not in name} == {
        "filtered_stdout_ranks_0-0.log": "[trainer0]:loss 0\n[trainer0]:é\n".encode(),
        "filtered_stdout_ranks_1-1.log": "[trainer0]:loss 0\n[trainer0]:é\n".encode(),
        "filtered_stderr_ranks_0-0.log": b"",
        "filtered_stderr_ranks_1-1.log": b"",
    }


@pytest.mark.parametrize("specs", [{}, {"log_dir": "/dev/null", "redirects": 3}])
def test_no_files_unless_needed(monkeypatch, tmp_path, specs):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rig = Rig(**specs)
    output = asyncio.run(rig.run(HELLO))
    assert output.folder is output.rank_folder(0) is None
    assert rig.finish() == (b"out 0\n", b"err 0\n")
    assert not list(tmp_path.iterdir())


def test_temporary_folder_is_announced(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rig = Rig(redirects=3)
    asyncio.run(rig.run(HELLO))
    (folder,) = tmp_path.iterdir()
    out, err = rig.finish()
    assert out == b"" and err.startswith(f"elaunch: logs are in {folder} ".encode())
    assert logs_in(folder)["job_run/round_0/rank_0/stderr.log"] == b"err 0\n"


@pytest.mark.parametrize("job_id", ["../../up", "/abs", "..", "a b\n\0", "é" * 999])
def test_any_job_id_makes_one_visible_folder(tmp_path, job_id):
    job = JobOutput(Console(), DefaultLogsSpecs(tmp_path))
    folder = Path(asyncio.run(job.open_round(job_id, "r1", 0, "role", [])).folder).parent
    assert list(tmp_path.iterdir()) == [folder]
    assert folder.name.endswith("_r1") and not folder.name.startswith(".")


@pytest.mark.parametrize("name", ["file", "file/below", "/proc/self"])
def test_unusable_log_dir_is_refused(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=f"cannot write logs to .*{name} .*--log-dir"):
        JobOutput(Console(), DefaultLogsSpecs(tmp_path / name))


def test_last_words_survive_a_stray_writer_and_nothing_leaks():
    async def scenario():
        before = len(os.listdir("/proc/self/fd"))
        output = await rig.open()
        stray = await spawn(output, 0, "while True: os.write(1, b'noise\\n' * 999)")
        try:
            await until(lambda: output.last_output_at(0))
            stdout, stderr = output.child_fds(0)
            os.write(stderr, b"x" * 40_000 + b"\nlast \xff words")
            await output.close()
            await output.close()
            os.close(stdout)
            os.close(stderr)
        finally:
            await asyncio.wait_for(stray.wait(), 60)  # A broken pipe ends it.
        assert len(os.listdir("/proc/self/fd")) <= before
        return output.stderr_tail(0)

    rig = Rig()
    tail = asyncio.run(scenario())
    assert tail.endswith("x\nlast \ufffd words") and len(tail) == stream.TAIL_BYTES
    assert rig.finish()[1].endswith(b"\nlast \xff words")


def test_a_full_disk_gives_one_message_and_the_output_is_kept_elsewhere(tmp_path, overflow_base):
    for rank in (0, 1):
        (tmp_path / f"job_run/round_0/rank_{rank}").mkdir(parents=True)
        (tmp_path / f"job_run/round_0/rank_{rank}/stdout.log").symlink_to("/dev/full")
    rig = Rig(log_dir=tmp_path, tee=1)
    asyncio.run(rig.run("for i in range(100): os.write(1, b'step\\n')", ranks=(0, 1)))
    out, err = rig.finish()
    assert out.count(b"step\n") == 200
    (message,) = err.decode().splitlines()
    assert f"cannot write logs to {tmp_path} (No space left on device)" in message
    rig.job.close(60)
    (kept,) = overflow_base.iterdir()
    assert str(kept) in message
    assert [file.read_bytes() for file in kept.glob("job_run/round_0/rank_*/stdout.log")] == [
        b"step\n" * 100
    ] * 2


def test_log_resumes_with_a_marked_gap_once_there_is_room(tmp_path):
    code = f"""
import resource
from elaunch.agent.output.files import LogFile, LogFolder
folder = LogFolder({str(tmp_path)!r}, print)
log = LogFile(folder, folder.path + "/log")
for limit, data in [(4, b"kept, lost"), (4, b"lost"), (999, b"kept again")]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, {resource.getrlimit(resource.RLIMIT_FSIZE)[1]}))
    log.feed(data)
    folder.writer.drain(60)
"""
    assert subprocess.check_output([sys.executable, "-Bc", code], timeout=60).count(b"cannot write") == 1
    assert (tmp_path / "log").read_bytes() == b"kept\nelaunch: 10 bytes could not be written here\nkept again"


def test_folder_that_becomes_unwritable_gives_one_message(tmp_path):
    rig = Rig(log_dir=tmp_path, tee=1)
    (tmp_path / "job_run").touch()
    for round in (0, 1):
        output = asyncio.run(rig.run("print('fine')", round=round))
        assert output.folder is output.rank_folder(0) is None
    out, err = rig.finish()
    assert out == b"[trainer0]:fine\n" * 2
    assert len(err.splitlines()) == 1 and b"cannot write logs" in err


def test_hung_folder_holds_up_neither_workers_nor_the_next_round(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "BUFFER_BYTES", 1_000_000)
    rig = Rig(Screen().watch(), log_dir=tmp_path, redirects=1)
    monkeypatch.setattr(writer, "STALL_S", 0.3)
    hung = tmp_path / "job_run/round_0/rank_0/stdout.log"
    hung.parent.mkdir(parents=True)
    os.mkfifo(hung)  # Opening it blocks until it has a reader.
    asyncio.run(rig.run("for i in range(50): print('x' * 99_999)"))
    output = asyncio.run(rig.run("print('next')", round=1))
    assert output.rank_folder(0) is None

    monkeypatch.setattr(writer, "STALL_S", 60)
    recovered = []
    reader = threading.Thread(target=lambda: recovered.append(hung.read_bytes()), daemon=True)
    reader.start()
    reader.join(60)
    rig.job.close(60)
    assert recovered[0] == (b"x" * 99_999 + b"\n") * 50
    assert Path(output.rank_folder(0), "stdout.log").read_bytes() == b"next\n"
    (message,) = rig.finish()[1].splitlines()
    assert b"does not answer" in message


def test_what_a_hung_folder_has_not_taken_at_the_end_is_kept_elsewhere(monkeypatch, tmp_path, overflow_base):
    monkeypatch.setattr(files, "BUFFER_BYTES", 1_000_000)
    rig = Rig(log_dir=tmp_path, redirects=1)
    monkeypatch.setattr(writer, "STALL_S", 0.3)
    hung = tmp_path / "job_run/round_0/rank_0/stdout.log"
    hung.parent.mkdir(parents=True)
    os.mkfifo(hung)
    asyncio.run(rig.run("for i in range(50): print('%99999d' % i)"))
    rig.job.close(0.05)
    assert rig.job.logs.overflow.writer.drain(60)
    (kept,) = overflow_base.glob("*/job_run/round_0/rank_0/stdout.log")
    assert list(map(int, kept.read_bytes().split())) == list(range(50))
    hung.read_bytes()
    rig.finish()
