"""What the last lines of a failed job say."""

import json
import re
import signal

import pytest

from elaunch import DefaultLogsSpecs, LocalElasticAgent, WorkerSpec
from elaunch.agent.failures import diagnosis
from elaunch.agent.output import files
from elaunch.rendezvous import RendezvousParameters, get_rendezvous_handler
from tests.support.agents import UNTIL_DONE


def last_words(agent):
    return agent.stderr[agent.stderr.rindex("elaunch: root cause") :]


def message_of(command, logs=None):
    """From an agent in this process, which a test can patch."""
    handler = get_rendezvous_handler(RendezvousParameters("c10d", "", "", 1, 1))
    spec = WorkerSpec("r", 1, handler, entrypoint="sh", args=("-c", command), max_restarts=0)
    return LocalElasticAgent(spec, logs).run().failures[0].message


def test_every_node_ends_with_the_traceback_and_the_same_status(lab, rendezvous):
    script = lab.script("""
        def load_batch():
            raise ValueError("bad batch")
        tell("up")
        if RANK == 3:
            wait_for("go"); load_batch()
        if RANK == 2:
            wait_for("never")
    """)
    flags = ["--nnodes=2", "--nproc-per-node=2", *rendezvous]
    agents = [lab.start(*flags, f"--node-rank={n}", f"--node-name=host{n}", script) for n in range(2)]
    agents[0].wait_said("yet to finish round 0")
    agents[1].wait_told("up", 2)
    lab.touch("go")
    assert [agent.wait() for agent in agents] == [1, 1]
    assert last_words(agents[0]) == last_words(agents[1])
    assert re.match(
        r"elaunch: root cause: rank 3 on host1 \(pid \d+\) exited with code 1: ValueError",
        last_words(agents[0]),
    )
    assert last_words(agents[0]).endswith('raise ValueError("bad batch")\n    ValueError: bad batch\n')
    assert "bootstrap" not in agents[1].stderr
    assert "other workers: rank 2 stopped by elaunch" in agents[0].stderr


def test_a_segfault_shows_the_python_stack_and_logs_it(lab):
    script = lab.script("import ctypes\ndef poke():\n    ctypes.string_at(0)\npoke()")
    agent = lab.run("--log-dir=logs", script, status=128 + signal.SIGSEGV)
    [log] = lab.folder.rglob("stderr.log")
    assert "Fatal Python error: Segmentation fault" in log.read_text()
    assert "was killed by SIGSEGV" in last_words(agent)
    assert re.search(r'script.py", line \d+ in poke', last_words(agent))


def test_other_programs_show_the_end_of_stderr_even_when_redirected(lab):
    agent = lab.run(
        "--log-dir=logs",
        "-r3",
        "--no-python",
        "sh",
        "-c",
        "seq 100 >&2; printf 'disk \\033[2Jgone' >&2; exit 7",
        status=7,
    )
    assert last_words(agent).endswith("    100\n    disk gone\n")
    assert "    50\n" not in agent.stderr


@pytest.mark.slow
def test_the_first_to_fail_is_blamed_although_its_follower_exits_first(lab):
    script = lab.script("""
        import atexit
        if RANK == 1:
            atexit.register(lambda: (open("failing", "w").close(), wait_for("never")))
            sys.exit(9)
        wait_for("failing"); raise RuntimeError("the other rank is gone")
    """)
    agent = lab.run("--nproc-per-node=2", script, status=9, env={"ELAUNCH_EXIT_TIMEOUT": "5"})
    assert "rank 1" in last_words(agent) and "exited with code 9" in last_words(agent)
    assert re.search("other workers: rank 0 (failed after it|stopped by elaunch)", agent.stderr)  # they race


def test_a_rank_that_is_still_in_its_finally_is_blamed_before_its_followers(lab, rendezvous):
    script = lab.script("""
        if RANK == 0:
            wait_for("cleaning"); raise RuntimeError("Connection closed by peer")
        class SlowValueError(Exception):
            def __str__(self):
                time.sleep(0.15)  # as on a busy node, the traceback takes longer than a silent rank is given
                return "bad batch"
        try:
            raise SlowValueError
        finally:
            open("cleaning", "w").close(); wait_for("never")
    """)
    for agent in [lab.start("--nnodes=2", *rendezvous, script) for _ in range(2)]:
        assert agent.wait() == 1
        assert "rank 1" in last_words(agent) and last_words(agent).endswith("ValueError: bad batch\n")


def test_a_rank_that_raises_only_after_closing_its_connections_is_blamed(lab):
    script = lab.script("""
        from elaunch.worker.folder import UNWINDING_SIGNAL
        if RANK == 0:
            wait_for("closed"); raise RuntimeError("Connection closed by peer")
        def raise_late(*_):
            open(os.environ["ELAUNCH_WORKER_DIR"] + "/unwinding.partial", "w").close()  # the agent then waits
            raise ValueError("bad batch")
        signal.signal(UNWINDING_SIGNAL, raise_late)  # by then the agent has heard of rank 0
        open("closed", "w").close(); wait_for("never")
    """)
    agent = lab.run("--nproc-per-node=2", script, status=1)
    assert "rank 1" in last_words(agent) and last_words(agent).endswith("ValueError: bad batch\n")


def test_a_crashed_worker_that_cannot_exit_does_not_hang_the_job(lab):
    script = lab.script(
        "import threading; threading.Thread(target=wait_for, args=['never']).start(); sys.exit(4)"
    )
    assert "exited with code 4" in last_words(lab.run("--shutdown-timeout=1", script, status=4))


def test_sigkill_is_called_out_of_memory_only_on_evidence(lab, monkeypatch):
    assert "out of memory" not in last_words(lab.run(lab.script("os.kill(os.getpid(), 9)"), status=137))
    monkeypatch.setattr(diagnosis, "oom_kills", lambda: int((lab.folder / "killed").exists()))
    assert "out of memory" in message_of(f"touch {lab.folder}/killed; kill -9 $$")["message"]


def test_an_error_file_that_hangs_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MKDIR_WAIT_S", 60)
    fail = """echo '{"message": "recorded"}' > $TORCHELASTIC_ERROR_FILE; exit 3"""
    logs = DefaultLogsSpecs(tmp_path)
    assert message_of(fail, logs) == "recorded"
    assert message_of("mkfifo $TORCHELASTIC_ERROR_FILE; exit 3", logs)["message"].endswith(
        "exited with code 3"
    )


@pytest.mark.slow
def test_torchs_record_file_is_read_and_the_launchers_own_is_written(lab):
    lab.script("""
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            raise OSError("no dataset")
        try:
            main()
        finally:
            os._exit(5)
    """)
    agent = lab.run("script.py", status=5, env={"TORCHELASTIC_ERROR_FILE": "launcher.json"})
    assert "exited with code 5: OSError: no dataset" in last_words(agent) and "in main" in last_words(agent)
    written = json.loads((lab.folder / "launcher.json").read_text())["message"]
    assert written["errorCode"] == 5 and "no dataset" in written["extraInfo"]["py_callstack"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def f(:", "SyntaxError"),
        ("raise Exception('\\udcff' + 'x' * 10**6)", "Exception: "),
        ("sys.exit('no data')", "no data"),
    ],
)
def test_awkward_errors_are_reported_in_bounded_size(lab, source, words):
    text = last_words(lab.run(lab.script(source), status=1))
    assert words in text and len(text) < 10_000


def test_fatal_exit_codes_skip_the_restarts(lab):
    agent = lab.run(
        "--max-restarts=5", "--fatal-exit-codes=3,4", lab.script("tell('up'); sys.exit(2 + ROUND)"), status=3
    )
    assert len(agent.told("up")) == 2
    assert "3 is in --fatal-exit-codes" in agent.stderr


def test_a_worker_that_exits_0_when_stopped_does_not_make_the_job_succeed(lab, rendezvous):
    script = lab.script(f"signal.signal(signal.SIGTERM, lambda *_: os._exit(0)); {UNTIL_DONE}")
    flags = ["--nnodes=2", "--rdzv-conf=join_timeout=1000", *rendezvous]
    first = lab.start(*flags, script)
    first.wait_said("1 of 2 nodes joined job")
    second = lab.start(*flags, script)
    first.wait_told("up"), second.wait_told("up")
    second.signal(signal.SIGTERM)
    assert second.wait() == 143
    first.wait_said(r"(?s)left; regrouping.*1 of 2 nodes joined")
