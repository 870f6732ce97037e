"""When a template is built, used and given up."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.waiting import wait_until
from tests.warm.rig import (
    MARKER,
    Job,
    complete_template,
    idle_forks,
    install,
    only_template,
    script,
    templates,
)

# Blocks in a template, and nowhere else.
STUCK = """
    import os, time
    while "RANK" not in dict(os.environ) and not os.path.exists("release"):
        open("stuck", "w").close()
        time.sleep(0.01)
"""


@pytest.fixture
def job(lab):
    install(lab, library="")
    return Job(lab, script(lab, "import library")).ready()


def test_the_first_round_is_cold_and_later_ones_are_forked_from_one_template(job):
    assert [worker["preloaded"] for worker in job.up()] == [[], []]
    template = only_template(job.agent)
    for _ in range(3):
        workers = job.restart()
        assert [worker["preloaded"] for worker in workers] == [["library"]] * 2
        assert {psutil.Process(worker["pid"]).ppid() for worker in workers} == {template.ppid()}
    job.agent.wait_said(r"round 3 started: .*warm, after .*detect .*stop .*rendezvous .*start ")
    assert only_template(job.agent) == template
    job.finish()


def test_the_next_rounds_workers_are_forked_beforehand_and_end_with_their_round(job):
    def restart_uses_them():
        """One that comes just as they are forked does without them."""
        forks = idle_forks(job)
        return {worker["pid"] for worker in job.restart()} == {fork.pid for fork in forks} and forks

    forks = wait_until(restart_uses_them, "a round of idle forks")
    assert job.started_warm() and all("script.py" in fork.cmdline() for fork in forks)
    job.restart()
    assert not any(fork.is_running() for fork in forks)
    job.finish()


def test_an_idle_fork_that_was_killed_is_replaced(job):
    (fork := idle_forks(job)[0]).kill()
    wait_until(lambda: not fork.is_running(), "the fork's end")
    assert [worker["preloaded"] for worker in job.restart()] == [["library"]] * 2
    job.finish()
    assert "round 1 ended" not in job.agent.stderr


def test_idle_forks_of_a_template_that_is_out_of_date_are_not_used(lab, job):
    forks = idle_forks(job)
    install(lab, library="CHANGED = True")
    assert [worker["preloaded"] for worker in job.restart()] == [[], []]
    assert job.why_cold().endswith("library/__init__.py has changed")
    wait_until(lambda: not any(fork.is_running() for fork in forks), "the forks' end")
    job.finish()


@pytest.mark.slow
@pytest.mark.parametrize(("signum", "why"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "hangs")])
def test_a_lost_template_costs_one_cold_round(job, signum, why):
    only_template(job.agent).send_signal(signum)
    assert [worker["preloaded"] for worker in job.restart()] == [[], []]
    assert job.why_cold() == f"the template {why}"
    assert job.ready().restart()[0]["preloaded"] == ["library"]
    only_template(job.agent)
    job.finish()


def test_a_killed_keeper_takes_the_warm_workers_along_and_the_job_goes_on(job):
    workers = [psutil.Process(worker["pid"]) for worker in job.restart()]
    workers[0].parent().kill()
    job.round += 1
    job.up()
    wait_until(lambda: not any(worker.is_running() for worker in workers), "the old workers' end")
    assert job.ready().restart()[0]["preloaded"] == ["library"]
    job.finish()


def test_a_restart_never_waits_for_the_template_which_runs_at_low_priority(lab):
    install(lab, library=STUCK)
    job = Job(lab, script(lab, "import library"))
    wait_until((lab.folder / "stuck").exists, "the template's import")
    assert os.SCHED_BATCH in [os.sched_getscheduler(process.pid) for process in templates(job.agent)]
    job.restart()
    assert job.why_cold() == "the template is not ready yet"
    lab.touch("release")
    worker = job.ready().restart()[0]
    assert worker["preloaded"] == ["library"]
    assert os.sched_getscheduler(worker["pid"]) == os.SCHED_OTHER
    job.finish()


def test_the_template_goes_on_serving_while_a_late_import_is_added(lab):
    install(lab, library="", late=STUCK)
    job = Job(lab, script(lab, "import library\nif ROUND:\n    import late")).ready()
    job.restart()
    wait_until((lab.folder / "stuck").exists, "the template's import")
    assert job.restart()[0]["preloaded"] == ["library"]
    lab.touch("release")
    assert job.ready().restart()[0]["preloaded"] == ["late", "library"]
    job.finish()


def test_a_quick_failure_of_a_warm_round_makes_the_next_cold_but_sigkill_does_not(job):
    job.restart()
    job.restart(signal.SIGKILL)
    assert job.started_warm()
    job.restart(signal.SIGSEGV)
    assert "after a warm start" in job.why_cold()
    assert "in wait_for" in job.agent.stderr  # the Python stack of the warm worker
    job.restart(signal.SIGSEGV)
    assert job.started_warm()
    job.finish()


def test_the_report_of_a_failed_warm_round_names_the_way_out(lab):
    agent = lab.run("--warm=always", lab.script("raise KeyError('mine')"), status=1)
    assert "--warm off" in agent.stderr
    assert agent.stderr.rstrip().endswith("KeyError: 'mine'")


def test_nothing_outlives_a_warm_round_or_a_killed_agent(lab):
    body = """
        import subprocess
        stubborn = subprocess.Popen("trap '' TERM; exec sleep 999", shell=True, start_new_session=True)
    """
    job = Job(lab, "--warm=always", script(lab, body, "child=stubborn.pid"))
    children = [worker["child"] for worker in job.up()]
    job.restart()
    assert job.started_warm()
    assert not any(map(psutil.pid_exists, children))
    job.agent.signal(signal.SIGKILL)
    lab.wait_empty()


def test_a_signal_ends_an_agent_that_waits_for_its_first_template(lab):
    install(lab, library=STUCK)
    agent = lab.start("--warm=always", "--preload=library", script(lab, ""))
    wait_until((lab.folder / "stuck").exists, "the template's import")
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize("flags", [[], ["--max-restarts=3", "--warm=off"]], ids=["cannot restart", "off"])
def test_a_job_without_warm_starts_keeps_no_journal(lab, flags):
    body = "tell('up', files=os.listdir(os.environ['ELAUNCH_WORKER_DIR']))"
    assert "imports" not in lab.run(*flags, lab.script(body)).told("up")[0]["files"]
    assert "imports" in lab.run("--nnodes=1", "--max-restarts=1", "script.py").told("up")[0]["files"]


@pytest.mark.slow
def test_own_code_that_is_preloaded_does_not_count_as_an_edit(lab):
    job = Job(lab, "--preload=elaunch", script(lab, "from elaunch import checkpoint, roles, rpc"), workers=1)
    assert job.ready().restart()[0]["round"] == 1 and "started again" not in job.agent.stderr
    assert job.started_warm()
    job.finish()


def test_preload_takes_in_a_module_that_is_not_installed_but_not_an_unsafe_one(lab):
    install(lab, reader="import os; os.getenv('RANK')")
    lab.script("import posix; IMPORTED_BY = posix.getpid()", "editable.py", "")
    job = Job(
        lab, "--warm=always", "--preload=editable,reader,absent", script(lab, "import editable, reader")
    )
    assert job.up()[0]["preloaded"] == ["editable"]
    job.agent.wait_said("reader reads RANK at import; absent cannot be imported .*No module named 'absent'")
    job.finish()


@pytest.mark.parametrize("flag", ["--preload=pytorch-lightning", "--no-preload=src/model.py"])
def test_a_bad_module_name_is_refused(lab, flag):
    agent = lab.run(flag, lab.script("tell('up')"), status=2)
    assert "Name modules as `import` does" in agent.stderr
    assert "Traceback" not in agent.stderr


@pytest.mark.slow
def test_each_warm_worker_gets_its_own_arguments(lab):
    job = Job(lab, "--warm=always", script(lab, "", "argv=sys.argv[1:]"), "shard-${local_rank}", workers=70)
    assert [worker["argv"] for worker in job.up()] == [[f"shard-{rank}"] for rank in range(70)]
    assert "starts cold" not in job.agent.stderr
    job.finish()


@pytest.mark.parametrize(
    ("flags", "arguments", "expected"),
    [([], ["${local_rank}"], [["0"], ["1"]]), (["--restart-args=--resume"], [], [["--resume"]] * 2)],
)
def test_a_module_that_reads_the_arguments_stays_cold_if_they_vary(lab, flags, arguments, expected):
    install(lab, library="", parses="import sys; SAW = sys.argv[1:]")
    job = Job(lab, *flags, script(lab, "import library, parses", "saw=parses.SAW"), *arguments).ready()
    warm = job.restart()
    assert [(worker["saw"], worker["preloaded"]) for worker in warm] == [
        (saw, ["library"]) for saw in expected
    ]
    job.finish()


@pytest.mark.slow
def test_a_function_restarts_warm_and_returns_its_value(lab):
    install(lab, library="", marker=MARKER)
    body = """
        import os, sys, time
        from elaunch import LaunchConfig, elastic_launch
        def train():
            import library, marker
            if os.environ["ELAUNCH_ROUND"] == "0":
                while not os.path.exists("crash"):
                    time.sleep(0.01)
                os.kill(os.getpid(), 9)
            return library.IMPORTED_BY != os.getpid()
        print(elastic_launch(LaunchConfig(1, 1, 2, max_restarts=1), train)())
    """
    caller = lab.spawn(sys.executable, lab.script(body, prelude=""))
    complete_template(lab, caller)
    lab.touch("crash")
    assert caller.wait() == 0
    assert caller.stdout.strip() == "{0: True, 1: True}"


@pytest.mark.slow
def test_a_daemon_that_an_import_started_in_the_template_ends_with_a_successful_job(lab):
    starter = """
        import atexit, subprocess
        atexit.register(subprocess.Popen(["sleep", "999"], start_new_session=True).kill)
    """
    install(lab, starter=starter)
    job = Job(lab, script(lab, "import starter"), workers=1).ready()
    job.finish()
    assert lab.survivors() == [] and "leaving" not in job.agent.stderr
