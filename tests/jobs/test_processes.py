"""Orphans, signals and standard streams."""

import os
import pty
import re
import signal
import subprocess
import sys

import psutil
import pytest

from elaunch.agent.processes import tree
from tests.support.agents import ELAUNCH, UNTIL_DONE
from tests.support.waiting import freeze, wait_until

ESCAPE = """
import subprocess
command = "trap '' TERM; (setsid sh -c 'echo $$; exec sleep 500' &)"
daemon = subprocess.Popen(command, shell=True, stdout=subprocess.PIPE)
tell("up", daemon=int(daemon.stdout.readline()), folder=os.environ["ELAUNCH_WORKER_DIR"])
"""
COUNT_SIGNALS = """
for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
    if signal.getsignal(signum) != signal.SIG_IGN:
        signal.signal(signum, lambda signum, _: tell("signal", signum=signum))
tell("up", hup=str(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)); wait_for("done")
"""


def test_a_daemon_that_ignores_sigterm_outlives_neither_its_round_nor_a_failed_job(lab):
    agent = lab.start("--max-restarts=1", lab.script(ESCAPE + "ROUND and wait_for('done')\nsys.exit(1)"))
    first, second = agent.wait_told("up", 2)
    assert not psutil.pid_exists(first["daemon"])
    assert psutil.pid_exists(second["daemon"])
    lab.touch("done")
    assert agent.wait() == 1
    assert lab.survivors() == []
    assert not os.path.exists(os.path.dirname(os.path.dirname(second["folder"])))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_an_agent_that_is_killed(lab, kill):
    agent = lab.start("--nproc-per-node=2", lab.script(ESCAPE + "wait_for('done')"))
    told = agent.wait_told("up", 2)
    assert {t["daemon"] for t in told} < {process.pid for process in lab.survivors()}
    kill(agent.pid, signal.SIGKILL)
    agent.wait()
    lab.wait_empty()
    assert not os.path.exists(told[0]["folder"])


@pytest.mark.slow
def test_a_killed_keeper_costs_one_restart_and_leaves_nothing(lab):
    agent = lab.start("--max-restarts=1", lab.script(ESCAPE + "wait_for('done')"))
    [first] = agent.wait_told("up")
    psutil.Process(first["pid"]).parent().kill()
    [second] = agent.wait_told("up", restarts=1)
    wait_until(lambda: not psutil.pid_exists(first["daemon"]), "the daemon's end")
    os.kill(second["daemon"], signal.SIGKILL)
    lab.touch("done")
    assert agent.wait() == 0


def test_a_start_that_fails_in_a_later_round_costs_a_restart_and_not_the_job(lab):
    program = lab.folder / "program"
    program.write_text("#!/bin/sh\nrm program; exit 1")
    program.chmod(0o755)
    agent = lab.run("--max-restarts=2", "--no-python", "./program", status=127)
    assert re.search(r"round 1 ended: .* could not be started: No such file.*; restarting", agent.stderr)


def test_as_pid_1_it_reaps_orphans_that_are_not_its_workers(lab):
    namespaces = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    outer = lab.spawn(*namespaces, ELAUNCH, lab.script(UNTIL_DONE))
    outer.wait_told("up")
    agent = outer.tree()[1]
    before = set(agent.children())
    enter = ["nsenter", "--preserve-credentials", "--user", "--pid", f"--target={agent.pid}"]
    subprocess.run([*enter, "sh", "-c", "sleep 500 &"], check=True, timeout=60)
    [orphan] = set(agent.children()) - before
    orphan.kill()
    wait_until(lambda: set(agent.children()) == before, "the orphan to be reaped")
    agent.terminate()
    assert outer.wait() == 128 + signal.SIGTERM


def test_a_wrapper_scripts_program_ends_when_the_agent_and_the_keeper_are_killed_at_once(lab):
    script = lab.script("tell('up'); time.sleep(600)")
    agent = lab.start("--no-python", "sh", "-c", f"{sys.executable} {script}; true")
    program = psutil.Process(agent.wait_told("up")[0]["pid"])
    keeper = program.parent().parent()
    freeze(agent.pid)
    keeper.kill()
    agent.signal(signal.SIGKILL)
    wait_until(lambda: tree.state_of(program.pid) in ("", "Z"), "the program to end")


def test_a_process_that_will_not_die_is_named_and_left_behind(tmp_path):
    program = """
import subprocess, time
from elaunch.agent.processes import keeper_main as keeper
import socket, os
ours, theirs = socket.socketpair(); os.dup2(theirs.fileno(), 3) if theirs.fileno() != 3 else None
keeper.KILL_TIMEOUT_S, keeper.tree.send_signal = 0.1, lambda *_: None  # as for a process in the D state
with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stuck:
    sweeper, began = keeper.Keeper(), time.monotonic()
    while (left := sweeper._sweep_once(set(), began)) is None:
        pass
    assert [pid for pid, _ in left] == [stuck.pid] and sweeper._sweep_once(set(), time.monotonic()) == []
print("named")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert result.stdout == "named\n", result.stderr


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_a_signal_is_forwarded_once_and_ends_the_agent_even_if_workers_exit_0(lab, signum):
    agent = lab.start("--nproc-per-node=2", lab.script(COUNT_SIGNALS))
    agent.wait_told("up", 2)
    os.killpg(agent.pid, signum)
    agent.wait_told("signal", 2)
    lab.touch("done")
    assert agent.wait() == 128 + signum
    assert [(told["rank"], told["signum"]) for told in agent.told("signal")] == [(0, signum), (1, signum)]


def test_the_grace_period_ends_in_sigkill(lab):
    agent = lab.start("--shutdown-timeout=0.2", lab.script(COUNT_SIGNALS))
    agent.wait_told("up")
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143


def test_the_grace_period_bounds_restarts_too(lab):
    script = lab.script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if ROUND == 0 and RANK == 0:
            open("ignoring", "w").close(); wait_for("never")
        wait_for("ignoring"); sys.exit(ROUND == 0)
    """)
    assert (
        "round 1 started"
        in lab.run("--nproc-per-node=2", "--max-restarts=1", "--shutdown-timeout=0.2", script).stderr
    )


def test_a_stopped_worker_does_not_sit_out_the_grace_period(lab):
    agent = lab.start("--shutdown-timeout=500", lab.script(UNTIL_DONE))
    freeze(agent.wait_told("up")[0]["pid"])
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 143


def test_a_second_ctrl_c_kills_at_once(lab):
    agent = lab.start("--shutdown-timeout=500", lab.script(COUNT_SIGNALS))
    agent.wait_told("up")
    agent.signal(signal.SIGINT)
    agent.wait_told("signal")
    agent.signal(signal.SIGINT)
    assert agent.wait() == 130


def test_a_program_under_a_wrapper_script_gets_the_grace_period(lab):
    script = lab.script(
        "signal.signal(signal.SIGTERM, lambda *_: tell('saving')); tell('up'); wait_for('done'); tell('saved')"
    )
    agent = lab.start("--no-python", "sh", "-c", f"{sys.executable} {script}; true")
    [told] = agent.wait_told("up")
    wrapper = psutil.Process(told["pid"]).parent()
    agent.signal(signal.SIGTERM)
    agent.wait_told("saving")
    wait_until(lambda: not wrapper.is_running(), "the wrapper's end")
    lab.touch("done")
    assert agent.wait() == 143
    assert agent.told("saved")


def test_usr1_is_forwarded_and_the_job_goes_on_and_nohup_stays(lab):
    agent = lab.spawn("nohup", ELAUNCH, lab.script(COUNT_SIGNALS))
    assert agent.wait_told("up")[0]["hup"] == "True"
    agent.signal(signal.SIGHUP)
    agent.signal(signal.SIGUSR1)
    agent.wait_told("signal")
    lab.touch("done")
    assert agent.wait() == 0
    assert [told["signum"] for told in agent.told("signal")] == [signal.SIGUSR1]


def test_usr1_ends_the_agent_when_listed(lab):
    agent = lab.start("--signals-to-handle=term, usr1", lab.script(UNTIL_DONE))
    agent.wait_told("up")
    agent.signal(signal.SIGUSR1)
    assert agent.wait() == 128 + signal.SIGUSR1


def test_workers_start_with_clean_signals_and_only_three_descriptors(lab):
    def state(text):
        blocked, ignored, *descriptors = text.split()
        return int(blocked, 16), int(ignored, 16) & ~(3 << 31), descriptors  # glibc keeps 32 and 33 to itself

    script = "grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -f2; ls /proc/$$/fd"
    plain = subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=60).stdout
    assert state(lab.run("--no-python", "sh", "-c", script).stdout) == state(plain)


def test_one_chosen_rank_owns_the_terminal_so_breakpoint_works(lab):
    ours, theirs = pty.openpty()
    script = lab.script(
        "secret = 6 * 7\nbreakpoint() if RANK == 1 else tell('read', text=sys.stdin.read())\npass"
    )
    agent = lab.start("--nproc-per-node=2", "--stdin-rank=1", script, stdin=theirs)
    wait_until(lambda: "(Pdb) " in agent.stdout, lambda: f"a prompt from {agent}")
    os.write(ours, b"p secret + 1000\nc\n")
    assert agent.wait() == 0
    os.close(ours), os.close(theirs)
    assert "1042" in agent.stdout
    assert agent.told("read")[0]["text"] == ""


def test_a_stalled_console_stalls_neither_restarts_nor_logs(lab):
    reader, writer = os.pipe()
    script = lab.script(
        "print('x' * 99); os.write(1, b'y\\n' * 100_000); os.write(2, b'last words'); sys.exit(ROUND == 0)"
    )
    agent = lab.start("--max-restarts=1", "--log-dir=logs", "--tee=3", script, stdout=writer, stderr=writer)
    assert agent.wait() == 0
    os.close(reader), os.close(writer)
    logs = sorted(lab.folder.glob("logs/*/round_*/rank_0/std*.log"))
    assert [path.read_bytes() for path in logs] == [b"last words", b"x" * 99 + b"\n" + b"y\n" * 100_000] * 2


def test_a_log_folder_that_fills_up_is_reported_once_and_harms_nothing(lab):
    (lab.folder / "logs").mkdir()
    script = lab.script("print('x' * 1_000_000); tell('end'); sys.exit(ROUND == 0)")
    inside = f"mount -t tmpfs -o size=64k none logs && exec {ELAUNCH} --max-restarts=1 --log-dir=logs --tee=3 {script}"
    agent = lab.spawn("unshare", "--user", "--map-root-user", "--mount", "sh", "-c", inside)
    assert agent.wait() == 0
    assert [told["round"] for told in agent.told("end")] == [0, 1]
    assert agent.stderr.count("No space left") == 1


@pytest.mark.slow
def test_a_function_and_its_metrics_survive_a_restart_after_tmpdir_was_wiped(lab):
    program = """
        import os, shutil, sys
        from elaunch import LaunchConfig, elastic_launch, metrics

        def work():
            if os.environ["ELAUNCH_ROUND"] == "0":
                shutil.rmtree("tmp")
                os._exit(1)
            metrics.put_metric("loss", 2, "train")
            return oct(os.stat(os.environ["ELAUNCH_WORKER_DIR"] + "/../..").st_mode)

        metrics.configure(metrics.ConsoleMetricHandler(), "train")
        print(elastic_launch(LaunchConfig(1, 1, 1, max_restarts=1), work)(), file=sys.stderr)
    """
    (lab.folder / "tmp").mkdir()
    caller = lab.spawn(sys.executable, lab.script(program, prelude=""), env={"TMPDIR": f"{lab.folder}/tmp"})
    assert caller.wait() == 0
    assert "{0: '0o40700'}" in caller.stderr and "loss=2 (rank 0)" in caller.stdout
    assert not list((lab.folder / "tmp").iterdir())


def test_a_temporary_folder_that_becomes_unusable_is_one_message(lab):
    (lab.folder / "tmp").mkdir()
    command = "rm -r tmp; touch tmp; exit 1"
    agent = lab.run(
        "--max-restarts=1", "--no-python", "sh", "-c", command, env={"TMPDIR": f"{lab.folder}/tmp"}, status=2
    )
    assert "set TMPDIR" in agent.stderr.splitlines()[-1] and "Traceback" not in agent.stderr
