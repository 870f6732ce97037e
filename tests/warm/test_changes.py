"""Scripts that change their surroundings before an import, and code that changes between rounds."""

import os
import signal

import pytest

from tests.warm.rig import Job, install, script

READER = "import os; SEEN = os.environ.get('SETTING')"


def seen(workers):
    return [(worker["seen"], worker["preloaded"]) for worker in workers]


def test_a_change_that_every_rank_makes_is_replayed_for_the_import_alone(lab):
    install(lab, early=READER, late=READER, extra__hidden="")
    body = """
        import early
        before = os.environ.get("SETTING"), len(sys.path), os.getcwd()
        os.environ["SETTING"] = "same"
        os.environ["MASTER_PORT"] = str(ROUND + RANK)
        sys.path.insert(0, os.path.abspath("site-packages/extra"))
        os.chdir("site-packages")
        import late, hidden
        os.chdir("..")
    """
    job = Job(lab, script(lab, body, "seen=[early.SEEN, late.SEEN], before=before")).ready()
    cold, warm = job.up(), job.restart()
    assert seen(warm) == [([None, "same"], ["early", "hidden", "late"])] * 2
    assert warm[0]["before"] == cold[0]["before"]
    job.finish()


def test_a_module_imported_after_a_per_rank_change_stays_cold(lab):
    install(lab, early="", late=READER)
    body = "import early; os.environ['SETTING'] = str(RANK); import late"
    job = Job(lab, script(lab, body, "seen=late.SEEN"))
    job.agent.wait_said("late is imported after a change to SETTING")
    assert seen(job.ready().restart()) == [("0", ["early"]), ("1", ["early"])]
    job.finish()


def test_a_librarys_own_per_process_change_does_not_cost_its_warmth(lab):
    install(lab, outer="import os, sys; sys.path.append('/' + os.urandom(4).hex()); import inner", inner="")
    job = Job(lab, script(lab, "import outer")).ready()
    assert job.restart()[0]["preloaded"] == ["inner", "outer"]
    job.finish()


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["import late", "late = __import__('importlib').import_module('late')"])
def test_a_change_that_follows_the_round_is_caught_and_then_stays_cold(lab, statement):
    install(lab, early="", late=READER)
    body = f"import early; os.environ['SETTING'] = str(ROUND); {statement}"
    job = Job(lab, script(lab, body, "seen=late.SEEN"), workers=1)
    assert seen(job.ready().restart()) == [("1", [])]
    job.agent.wait_said("rank 0 started again, cold: the script set SETTING .* late")
    assert seen(job.ready().restart()) == [("2", [])]
    assert seen(job.ready().restart()) == [("3", ["early"])]
    job.finish()


@pytest.mark.slow
def test_an_edit_that_sets_a_variable_first_takes_effect_and_is_learned(lab):
    install(lab, late=READER)
    job = Job(lab, script(lab, "import late", "seen=late.SEEN")).ready()
    script(lab, "os.environ['SETTING'] = 'new'; import late", "seen=late.SEEN")
    assert seen(job.restart()) == [("new", [])] * 2
    assert seen(job.ready().restart()) == [("new", ["late"])] * 2
    job.finish()


def test_a_library_that_looks_ahead_in_sys_modules_is_no_divergence(lab):
    install(lab, early="import sys\ndef peek():\n    if 'late' in sys.modules: import late", late=READER)
    body = "import early; early.peek(); os.environ['SETTING'] = 'same'; import late"
    job = Job(lab, script(lab, body, "seen=late.SEEN")).ready()
    assert seen(job.restart()) == [("same", ["early", "late"])] * 2
    job.finish()


def test_a_worker_that_has_met_its_peers_is_not_started_again(lab):
    install(lab, late=READER)
    body = "import socket; peer = socket.socket(); os.environ['SETTING'] = str(ROUND); import late"
    job = Job(lab, script(lab, body, "seen=late.SEEN"), workers=1).ready()
    assert seen(job.restart()) == [("1", [])]
    job.agent.wait_said("rank 0 imported a preloaded module afresh: the script set SETTING")
    job.finish()


@pytest.mark.slow
def test_a_worker_that_cannot_import_a_module_afresh_has_the_round_start_again(lab):
    install(lab, late=f"{READER}; import numpy")
    body = "import socket; peer = socket.socket(); os.environ['SETTING'] = str(min(ROUND, 1)); import late"
    job = Job(lab, script(lab, body, "seen=late.SEEN"), workers=1).ready()
    os.kill(job.agent.told("up")[0]["pid"], signal.SIGKILL)
    (worker,) = job.agent.wait_told("up", round=2)
    assert (worker["seen"], worker["restarts"]) == ("1", 1) and not job.agent.told("up", round=1)
    assert "rank 0 has to import late afresh" in job.agent.stderr
    job.finish()


def test_the_users_own_code_is_read_afresh_in_a_warm_round(lab):
    install(lab, library="")
    lab.script("import library; VERSION = 'one'", "mine.py", "")
    job = Job(lab, script(lab, "import mine", "seen=[mine.VERSION, 'one']")).ready()
    lab.script("import library; VERSION = 'second'", "mine.py", "")
    script(lab, "import mine", "seen=[mine.VERSION, 'second']")
    assert seen(job.restart()) == [(["second", "second"], ["library"])] * 2
    job.finish()


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("site-packages/library/__init__.py", "library/__init__.py has changed"),
        ("site-packages/plugin.py", "plugin.py was installed or removed"),
        ("library.py", "library.py now hides a preloaded module"),
    ],
)
def test_a_changed_package_makes_the_next_round_cold(lab, path, why):
    install(lab, library="try:\n    from plugin import VERSION\nexcept ImportError:\n    VERSION = 1")
    job = Job(lab, script(lab, "import library", "seen=library.VERSION")).ready()
    lab.script("VERSION = 2", path, "")
    assert seen(job.restart()) == [(2, [])] * 2
    assert job.why_cold().endswith(why)
    assert [worker["seen"] for worker in job.ready().restart()] == [2, 2]
    assert job.started_warm()
    job.finish()


def test_an_edited_script_restarts_while_logging_is_still_hidden(lab):
    install(lab, early="", late="import logging")
    job = Job(lab, name := script(lab, "import early, late")).ready()
    with open(lab.folder / name, "a") as file:
        file.write("# edited\n")
    assert [worker["round"] for worker in job.restart()] == [1, 1]
    job.finish()
    assert "KeyError" not in job.agent.stderr
