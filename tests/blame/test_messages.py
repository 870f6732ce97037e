"""Failures whose plain description would leave people guessing."""

import json
import re
import signal

import pytest

from elaunch.agent.failures import symptoms
from elaunch.agent.failures.oom import memory_in_use


def test_a_worker_that_is_killed_at_the_shutdown_timeout_is_named_with_the_flag(lab):
    script = lab.script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN if RANK else signal.SIG_DFL)
        tell("up"); wait_for("never")
    """)
    agent = lab.start("--nproc-per-node=2", "--shutdown-timeout=1", script)
    agent.wait_told("up", 2)
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143
    assert re.search(r"killing rank 1 with SIGKILL: still running 1 s .* --shutdown-timeout", agent.stderr)


def test_a_sigkill_from_outside_is_said_not_to_be_ours(lab):
    agent = lab.run(lab.script("os.kill(os.getpid(), 9)"), status=137)
    assert re.search(r"SIGKILL, which elaunch did not send \(.* now uses [\d.]+ of [\d.]+ GiB", agent.stderr)


def test_the_memory_is_that_of_the_tightest_limit(tmp_path):
    files = {
        "proc/meminfo": "MemTotal:  16777216 kB\nMemAvailable:  4194304 kB\n",
        "proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup2 cgroup2 rw\n",
        "proc/self/cgroup": "0::/job/step\n",
        "cg/job/step/memory.max": "max\n",
        "cg/job/memory.current": f"{2**30}\n",
        "cg/job/memory.peak": f"{2**32}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_in_use(str(tmp_path)) == "the node now uses 12.0 of 16.0 GiB of memory"
    (tmp_path / "cg/job/memory.max").write_text(f"{2**32}\n")
    assert memory_in_use(str(tmp_path)) == "its cgroup now uses 1.0 of 4.0 GiB of memory, after a peak of 4.0"


@pytest.mark.parametrize("message", ["'x' * 2**21", "'line\\n' * 2**19"])
def test_a_huge_message_leaves_room_for_the_type_and_the_traceback(lab, message):
    script = lab.script(f"""
        def innermost():
            try:
                raise KeyError({message})
            except KeyError:
                raise LookupError({message})
        innermost()
    """)
    text = lab.run(script, status=1).stderr.rpartition("elaunch: root cause")[2]
    assert text.count("in innermost") == 2 and "\n    LookupError: " in text and "\n    KeyError: " in text


def test_blame_on_a_rank_that_only_lost_a_peer_is_called_uncertain_everywhere(lab):
    script = lab.script("if RANK: raise RuntimeError('Connection closed by peer')\nwait_for('never')")
    agent = lab.run(
        "--nproc-per-node=2", "--max-restarts=1", "--warm=off", "--log-dir=logs", script, status=1
    )
    assert re.search(r"round 0 ended: rank 1 .*\(uncertain: ", agent.stderr)
    assert re.search(r"root cause: rank 1 .*\(uncertain: ", agent.stderr)
    (result,) = lab.folder.glob("logs/*/result.json")
    assert json.loads(result.read_text())["root_cause"]["uncertain"]


@pytest.mark.parametrize(
    ("files", "symptom"),
    [
        (["train.py"], "broken link"),
        (["/home/me/nccl-tests/train.py"], "broken link"),
        (["train.py", "/site-packages/redis/connection.py"], "broken link"),
        (["/lib/python3.11/multiprocessing/connection.py"], None),
        (["/lib/python3.11/http/client.py", "/lib/python3.11/socket.py"], None),
        (["/site-packages/torch/utils/data/dataloader.py", "/site-packages/torch/_utils.py"], None),
        (
            ["/site-packages/torch/utils/data/sampler.py", "/site-packages/torch/distributed/c10d.py"],
            "lost peer",
        ),
    ],
)
def test_a_reset_connection_to_a_child_or_a_server_is_no_lost_peer(files, symptom):
    raised = "ConnectionResetError: [Errno 104] Connection reset by peer"
    frames = "".join(f'  File "{file}", line 1, in f\n' for file in files)
    assert symptoms.of_exception(raised, f"Traceback (most recent call last):\n{frames}{raised}\n") == symptom


def test_a_reset_in_gloos_words_is_a_lost_peer():
    raised = "RuntimeError: [../gloo/transport/tcp/pair.cc:525] Read error [::1]:1: Connection reset by peer"
    assert symptoms.of_exception(raised, f'  File "train.py", line 1, in f\n{raised}\n') == "lost peer"


@pytest.mark.parametrize(
    "fault",
    [
        "raise ConnectionResetError(104, 'Connection reset by peer')",
        "ours, theirs = os.pipe(); os.close(ours); os.write(theirs, b'x')",
        "signal.signal(signal.SIGPIPE, signal.SIG_DFL); os.kill(os.getpid(), signal.SIGPIPE)",
    ],
    ids=["reset", "broken pipe", "SIGPIPE"],
)
def test_a_connection_of_the_scripts_own_that_breaks_is_a_certain_cause(lab, fault):
    script = lab.script(f"if RANK == 1:\n    {fault}\nwait_for('never')")
    agent = lab.start("--nproc-per-node=2", script)
    assert agent.wait() and "root cause: rank 1 " in agent.stderr and "uncertain" not in agent.stderr


def test_it_stays_so_when_the_other_ranks_then_lose_their_peer(lab):
    script = lab.script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if RANK == 0:
            open("up", "w").close()
            wait_for("failing")
            raise RuntimeError("[gloo] Connection closed by peer")
        wait_for("up")
        try:
            raise ConnectionResetError(104, "Connection reset by peer")
        finally:
            open("failing", "w").close()
    """)
    agent = lab.run("--nproc-per-node=2", script, status=1)
    assert "root cause: rank 1 " in agent.stderr and "uncertain" not in agent.stderr


def test_a_broken_connection_yields_to_a_rank_that_was_failing_by_itself(lab):
    script = lab.script("""
        if RANK == 0:
            wait_for("closed")
            raise ConnectionResetError(104, "Connection reset by peer")
        try:
            raise ValueError("bad batch")
        finally:
            open("closed", "w").close()
            wait_for("never")
    """)
    assert re.search("root cause: rank 1 .*bad batch", lab.run("--nproc-per-node=2", script, status=1).stderr)


def test_an_abort_is_judged_by_its_own_words():
    noise = "warning: Connection reset by peer\nterminate called\n"
    assert symptoms.of_stderr(noise + "  what():  CUDA error: illegal memory access", aborted=True) is None
    assert symptoms.of_stderr("Watchdog caught collective\n" + "frame\n" * 1000, aborted=True) == "timeout"
