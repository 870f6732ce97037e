"""What `heartbeat()` and `section()` leave for the agent, and when they leave nothing."""

import sys

import pytest

from elaunch.agent.processes.progress import read_progress
from elaunch.worker import folder, section

PRELUDE = "import os, resource, time\nfrom elaunch.worker import heartbeat, section\n"
CALLS = """
    heartbeat(); heartbeat(3)
    with section("quick", timeout=0.001):
        time.sleep(0.01)
"""


def run_as_worker(lab, body):
    script = lab.script(body, prelude=PRELUDE)
    worker = lab.spawn(sys.executable, script, env={folder.VARIABLE: str(lab.folder)})
    assert worker.wait() == 0, worker
    return read_progress(lab.folder)


def test_the_calls_do_nothing_outside_elaunch(lab):
    program = lab.spawn(sys.executable, lab.script(CALLS, prelude=PRELUDE))
    assert program.wait() == 0
    assert set(lab.folder.iterdir()) == {program.stdout_path, program.stderr_path, lab.folder / "script.py"}


def test_a_bad_timeout_is_refused():
    message = "the timeout of section 'bad' is 0. Give seconds above 0, or None"
    with pytest.raises(ValueError, match=message), section("bad", timeout=0):
        pass


def test_no_room_for_the_file_does_not_crash_the_script(lab):
    assert run_as_worker(lab, "    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))" + CALLS).beats == 0
    assert run_as_worker(lab, CALLS).beats == 2


def test_a_fork_does_not_bring_back_a_section_that_has_ended(lab):
    body = """
        ended, end = os.pipe()
        with section("start-up", timeout=60):
            if os.fork() == 0:  # a persistent DataLoader worker
                os.read(ended, 1)
                with section("download"):
                    os._exit(0)
        os.write(end, b".")
        assert os.wait()[1] == 0
    """
    file = run_as_worker(lab, body)
    assert file.section_changed_at and not file.section_due_at


def test_sections_are_added_up_by_name_and_saves_are_noted(lab):
    body = """
        @section("nested")
        def nested(depth):
            time.sleep(0.05)
            if depth:
                nested(depth - 1)
        nested(1); nested(0)
        for name in ("Save model", "checkpoint", "load checkpoint", "ted"):
            with section(name, timeout=60):
                pass
        try:
            with section("checkpoint"):
                raise OSError
        except OSError:
            pass
        for step in range(100):
            with section(f"{step} " + "é" * 100):
                pass
    """
    file = run_as_worker(lab, body)
    totals = file.section_totals()
    calls, total_s, longest_s = totals["nested"]
    assert calls == 2 and total_s - 0.05 >= longest_s >= 0.1
    assert [totals[name][0] for name in ("ted", "checkpoint", "(other sections)")] == [1, 2, 74]
    assert len(totals) == 32 and len(file.saves()) == 2 and not file.section_due_at
