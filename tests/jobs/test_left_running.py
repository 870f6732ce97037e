"""What a script leaves running outlives a job that succeeds, as under plain Python, and no other."""

import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.agents import embedded_flags
from tests.support.left_running import LEAVES_AN_UPLOAD, SLOW_UPLOAD, finish_upload
from tests.support.roles import job_file

QUICK = "--shutdown-timeout=0"


def test_an_idle_upload_finishes_after_the_job_and_its_output_arrives(lab):
    hook = "--on-event=sleep 1000 &"
    script = lab.script("""
        from elaunch import checkpoint
        checkpoint.save(1, {})
        ROUND or sys.exit(1)
    """)
    with open(lab.folder / script, "a") as file:
        file.write(LEAVES_AN_UPLOAD)
    agent = lab.run(QUICK, "--max-restarts=1", "--log-dir=logs", "--tee=1", hook, script)
    assert re.search(rf"leaving python\S* \(pid {agent.told('left')[0]['upload']}\) running", agent.stderr)
    assert os.listdir(lab.env["TMPDIR"]) == []
    assert len(lab.survivors()) == 2  # The other one takes its output.
    finish_upload(lab)
    assert agent.stdout.endswith("[default0]:late output\n") and agent.stderr.endswith("late error\n")
    [log] = lab.folder.glob("logs/*/round_1/rank_0/stdout.log")
    assert log.read_text().endswith("}\nlate output\n")


@pytest.mark.slow
def test_a_busy_one_is_waited_for_since_a_container_would_end_with_the_job(lab):
    work = "for i in $(seq 30); do echo $i >> uploaded; sleep 0.1; done &"
    agent = lab.run("--shutdown-timeout=600", "--no-python", "sh", "-c", work)
    assert (lab.folder / "uploaded").read_text().split()[-1] == "30" and agent.stderr == ""


@pytest.mark.slow
def test_so_is_an_upload_that_only_waits_for_the_network(lab):
    upload = lab.script(SLOW_UPLOAD + "open('uploaded', 'w').close()", prelude="")
    agent = lab.run("--shutdown-timeout=600", "--no-python", "sh", "-c", f"{sys.executable} {upload} &")
    assert (lab.folder / "uploaded").exists() and agent.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("console", ["pipe", "closed pipe", "terminal", "closed terminal"])
def test_it_may_print_whatever_becomes_of_the_console(lab, console):
    ours, theirs = pty.openpty() if "terminal" in console else os.pipe()
    lab.run(QUICK, lab.script(LEAVES_AN_UPLOAD), stdout=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as reader:
        if "closed" in console:
            reader.close()
        finish_upload(lab)
        text = b""
        while not reader.closed and b"late output" not in text:
            more = reader.read(4096)
            assert more
            text += more


@pytest.mark.slow
def test_a_daemon_with_streams_of_its_own_keeps_nobody_waiting(lab):
    agent = lab.start(
        QUICK, "--no-python", "sh", "-c", "sleep 1000 >/dev/null 2>&1 &", stdout=subprocess.PIPE
    )
    assert agent.process.communicate(timeout=60)[0] == b""
    [daemon] = lab.survivors()
    assert daemon.name() == "sleep"
    daemon.kill()


@pytest.mark.slow
def test_shared_memory_lasts_as_long_as_the_process_that_uses_it(lab):
    script = """
        from multiprocessing.shared_memory import SharedMemory
        memory = SharedMemory(create=True, size=1)
        tell("up", name=memory.name)
        if not os.fork():
            wait_for("go")
            os._exit(0)
    """
    path = "/dev/shm/" + lab.run(QUICK, lab.script(script)).told("up")[0]["name"]
    assert os.path.exists(path)
    lab.touch("go")
    lab.wait_empty()
    assert not os.path.exists(path)


def test_a_loaders_helpers_end_by_themselves_and_are_not_named(lab):
    script = """
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                pool.apply(abs, [1])
    """
    assert lab.run(lab.script(script, prelude="")).stderr == ""
    assert lab.survivors() == []


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["success", "restart", "failure", "stop", "kill"])
def test_a_node_that_finishes_first_keeps_it_only_if_the_whole_job_succeeds(lab, ending):
    script = lab.script(f"""
if ROUND:
    tell("again", alive=os.path.exists(f"/proc/{{open('pid').read()}}"))
elif RANK:
    wait_for("end")
    sys.exit({int(ending != "success")})
else:
    exec({LEAVES_AN_UPLOAD!r})
""")
    flags = [QUICK, *embedded_flags(), "--nnodes=2", f"--max-restarts={int(ending == 'restart')}"]
    first, second = (lab.start(*flags, f"--node-rank={rank}", script) for rank in (0, 1))
    upload = first.wait_told("left")[0]["upload"]
    (lab.folder / "pid").write_text(str(upload))
    first.wait_said("have yet to finish")
    if ending in ("stop", "kill"):
        for agent in (first, second):
            agent.signal(signal.SIGTERM if ending == "stop" else signal.SIGKILL)
    else:
        lab.touch("end")
    statuses = {first.wait(), second.wait()}
    assert (statuses == {0}) == (ending in ("success", "restart"))
    if ending == "success":
        finish_upload(lab)
        assert "late output" in first.stdout
    if ending == "restart":
        assert not first.told("again")[0]["alive"]
    lab.wait_empty()
    assert (lab.folder / "uploaded").exists() == (ending == "success")


@pytest.mark.slow
@pytest.mark.parametrize("is_notebook", [False, True])
def test_elastic_launch_returns_before_it(lab, is_notebook):
    program = f"""
        import io, sys
        from elaunch import LaunchConfig, elastic_launch
        if {is_notebook}:
            sys.stdout = io.StringIO()
        elastic_launch(LaunchConfig(1, 1, 1, shutdown_timeout=0), sys.executable)({lab.script(LEAVES_AN_UPLOAD)!r})
    """
    caller = lab.spawn(sys.executable, lab.script(program, "caller.py", prelude=""))
    assert caller.wait() == 0
    finish_upload(lab)
    path = re.search("goes to (.*)", caller.stderr)[1] if is_notebook else caller.stdout_path
    with open(path) as file:
        assert "late output\n" in file.read()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["success", "failure", "restart", "restart by a role", "pause"])
def test_a_role_that_finishes_first_keeps_it_only_if_the_whole_job_succeeds(lab, ctl, ending):
    body = f"""
if ROLE == "export":
    exec({LEAVES_AN_UPLOAD!r})
else:
    if {ending == "restart by a role"} and not ROUND:
        wait_for("fail")
        sys.exit(1)
    wait_for("end")
    sys.exit({int(ending == "failure")})
"""
    train = {"restart": "job", "max_restarts": 1} if ending == "restart by a role" else {}
    job = lab.start(QUICK, job_file(lab, body, export={}, train=train))
    job.wait_said("export: leaving python")
    upload = psutil.Process(job.told("left")[0]["upload"])
    if ending == "pause":
        ctl("pause")
        ctl.status(until=lambda status: status["standby"])
        ctl("resume")
    elif ending == "restart":
        ctl("restart")
    lab.touch("fail")
    if "restart" in ending:
        job.wait_told("left", 2)
        assert not upload.is_running()
    lab.touch("end")
    assert job.wait() == int(ending == "failure")
    if ending != "failure":
        finish_upload(lab)
        assert job.stdout.count("late output") == 1
    lab.wait_empty()
