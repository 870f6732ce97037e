import contextlib
import os
import re
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from elaunch.launcher.ssh.orders import _address_of_first, _exported
from tests.support.agents import UNTIL_DONE, etcd_flags
from tests.support.left_running import LEAVES_AN_UPLOAD, finish_upload
from tests.support.waiting import wait_until


@pytest.fixture
def lab(lab, sshd):
    lab.env["ELAUNCH_SSH"] = sshd.command(lab)
    return lab


def ssh_to(launcher, host):
    (found,) = [child for child in psutil.Process(launcher.pid).children() if host in child.cmdline()]
    return found


def test_a_hostfile_runs_one_job_with_exact_arguments_and_a_hidden_secret(lab):
    (lab.folder / "hosts").write_bytes(b"# cluster\r\na slots=2\r\n\r\nb\r\n")
    (lab.folder / ".bashrc").write_text("printf 'welcome\\nno newline'")
    arguments = [
        "",
        "two words",
        "'\"",
        "$HOME `id` $(id); *",
        "a\nb",
        "--hosts=x",
        "é",
        os.fsdecode(b"\xff"),
    ]
    script = lab.script("""
        from elaunch.collectives import Group
        import numpy
        total = int(Group.from_env().all_reduce(numpy.array(RANK + 1)))
        names = ("NCCL_DEBUG", "WANDB_X", "PRIVATE", "ELAUNCH_TOKEN", "GROUP_RANK")
        tell("up", args=sys.argv[1:], total=total, cwd=os.getcwd(), env=[os.environ.get(n) for n in names])
        print("to stderr", RANK, file=sys.stderr)
        wait_for("done")
        """)
    env = {"NCCL_DEBUG": "INFO", "WANDB_X": "a b", "PRIVATE": "1", "ELAUNCH_TOKEN": "hidden-secret"}
    launcher = lab.start("--hostfile", "hosts", "--export", "WANDB_*", script, *arguments, env=env)

    told = launcher.wait_told("up", 3)
    assert [line["env"] for line in told] == [["INFO", "a b", None, None, node] for node in "001"]
    assert all((line["args"], line["total"], line["cwd"]) == (arguments, 6, str(lab.folder)) for line in told)
    for process in lab.survivors():
        with contextlib.suppress(psutil.NoSuchProcess):  # helpers come and go
            assert "hidden-secret" not in " ".join(process.cmdline())
    assert "hidden-secret" not in ssh_to(launcher, "a").environ().values()
    lab.touch("done")
    assert launcher.wait() == 0
    assert launcher.stderr.count("to stderr") == 3
    assert "welcome" not in launcher.stdout


def test_a_restart_and_the_verdict_are_told_once_and_each_launch_is_authenticated(lab):
    script = lab.script("""
        tell("up", keyed="ELAUNCH_ROUND_KEY" in os.environ)
        wait_for(f"fail{ROUND}")
        sys.exit(7) if RANK == 1 else time.sleep(100)
        """)
    launcher = lab.start("--hosts", "a,b", "--max-restarts", 1, script)
    for round in (0, 1):
        launcher.wait_told("up", 2, round=round, keyed=True)
        lab.touch(f"fail{round}")
    assert launcher.wait() == 7
    assert launcher.stderr.count("round 0 ended: rank 1 on b") == 1
    assert launcher.stderr.count("root cause") == 1
    assert "elaunch: root cause: rank 1 on b" in launcher.stderr


def test_all_of_a_long_output_arrives_in_whole_lines(lab):
    script = lab.script("for n in range(20000): os.write(1, f'{RANK} {n} {\"x\" * 100}\\n'.encode())")
    lines = lab.run("--hosts", "a,b", script).stdout.splitlines()
    for rank in "01":
        assert [line for line in lines if line[0] == rank] == [
            f"{rank} {n} {'x' * 100}" for n in range(20000)
        ]


def test_signals_reach_the_workers_and_a_second_ctrl_c_kills_them(lab):
    script = lab.script(f"""
        signal.signal(signal.SIGUSR1, lambda *_: tell("warned"))
        signal.signal(signal.SIGINT, lambda *_: tell("interrupted"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        {UNTIL_DONE}
        """)
    launcher = lab.start("--hosts", "a,b", "--shutdown-timeout", 600, script)
    launcher.wait_told("up", 2)
    launcher.signal(signal.SIGUSR1)
    launcher.wait_told("warned", 2)
    os.killpg(launcher.pid, signal.SIGINT)  # as a terminal sends it
    launcher.wait_told("interrupted", 2)
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait() == 130
    lab.wait_empty()


def test_a_killed_launcher_leaves_nothing_behind(lab):
    launcher = lab.start("--hosts", "a,b", lab.script(UNTIL_DONE))
    workers = {line["pid"] for line in launcher.wait_told("up", 2)}
    assert workers < {process.pid for process in lab.survivors()}
    launcher.signal(signal.SIGKILL)
    lab.wait_empty()


def test_a_lost_connection_ends_a_fixed_job_on_every_host(lab):
    launcher = lab.start("--hosts", "a,b", lab.script(UNTIL_DONE))
    launcher.wait_told("up", 2)
    ssh_to(launcher, "b").kill()
    assert launcher.wait() == 75
    assert "b lost its connection, which leaves too few" in launcher.stderr
    lab.wait_empty()


def test_a_silent_connection_ends_the_remote_agent(lab):
    lab.env["ELAUNCH_SSH"] += " -o ConnectTimeout=60 -o ServerAliveInterval=60"
    launcher = lab.start("--hosts", "a", lab.script(UNTIL_DONE), env={"ELAUNCH_SSH_TIMEOUT": "3"})
    (worker,) = launcher.wait_told("up")
    ssh = ssh_to(launcher, "a")
    ssh.suspend()
    wait_until(lambda: not psutil.pid_exists(worker["pid"]), "the end of the worker")
    ssh.resume()
    assert launcher.wait() == 75


def test_an_elastic_job_on_etcd_goes_on_without_dead_and_lost_hosts(lab, etcd):
    flags = ["--nnodes", "1:3", *etcd_flags(etcd), "--rdzv-conf", "quiet_window=0.2"]
    launcher = lab.start("--hosts", "a,dead,b", *flags, lab.script(UNTIL_DONE))
    round = launcher.wait_told("up", 2, world=2)[0]["round"]
    ssh_to(launcher, "a").kill()
    launcher.wait_told("up", world=1, round=round + 1)
    lab.touch("done")
    assert launcher.wait() == 0
    assert "going on without dead" in launcher.stderr
    assert "a lost its connection; the job goes on" in launcher.stderr


@pytest.mark.slow
def test_an_elastic_job_without_etcd_goes_on_without_its_first_host(lab):
    launcher = lab.start("--hosts", "a,b", "--nnodes", "1:2", lab.script(UNTIL_DONE))
    first, _ = launcher.wait_told("up", 2, world=2)
    worker = psutil.Process(first["pid"])
    [agent, *_] = [each for each in worker.parents()[::-1] if "elaunch.launcher.ssh.remote" in each.cmdline()]
    agent.kill()
    launcher.wait_told("up", world=1, round=first["round"] + 1)
    lab.touch("done")
    assert launcher.wait() == 0
    assert "the coordinator has moved to node b" in launcher.stderr and "the job goes on" in launcher.stderr


def test_a_shared_connection_through_a_jump_host_does_not_hold_up_the_end(lab):
    ssh = lab.env["ELAUNCH_SSH"]
    shared = f"{ssh} -J jump -o ControlMaster=auto -o ControlPersist=600 -o ControlPath=master"
    env = {"ELAUNCH_SSH": shared, "ELAUNCH_SSH_TIMEOUT": "600"}
    for _ in ("opens it", "uses it"):
        assert lab.run("--hosts", "a", lab.script("tell('up')"), env=env).told("up")
    assert lab.spawn("sh", "-c", f"{shared} -O exit a").wait() == 0


def test_an_unreachable_host_starts_nothing(lab):
    launcher = lab.run("--hosts", "a,dead", lab.script("tell('up')"), status=75)
    assert "[dead] ssh: connect to host" in launcher.stderr
    assert launcher.stderr.endswith("Check that `ssh dead true` works without asking anything.\n")
    assert not launcher.stdout


def test_ctrl_c_ends_a_login_that_hangs(lab, sshd):
    with socket.create_server(("127.0.0.1", sshd.mute_port)) as server:
        server.settimeout(60)
        launcher = lab.start("--hosts", "a,mute", "script.py")
        with server.accept()[0]:
            launcher.signal(signal.SIGINT)
            assert launcher.wait(30) == 130
    assert "Traceback" not in launcher.stderr


@pytest.mark.parametrize(
    ("flags", "env", "status", "words"),
    [
        ([], {"ELAUNCH_SSH_PYTHON": "~/no python"}, 75, "Install elaunch there for ~/no python"),
        ([], {"ELAUNCH_SSH": "no-such-ssh"}, 2, "cannot run no-such-ssh"),
        (["--nproc-per-node", "many"], {}, 2, "[a] --nproc-per-node"),
        (["--nnodes", 2], {}, 2, "--nnodes is 2, with 1 host"),
        (["--node-rank", 0], {}, 2, "--node-rank is for one node"),
        (["--export", "NOT_SET"], {}, 2, "NOT_SET, which is not set"),
    ],
)
def test_mistakes_are_named(lab, flags, env, status, words):
    launcher = lab.run("--hosts", "a", *flags, lab.script("pass"), env=env, status=status)
    assert words in launcher.stderr
    assert "Traceback" not in launcher.stderr


def test_the_agents_own_settings_reach_the_hosts(monkeypatch):
    names = ("ELAUNCH_CHECKPOINT_DIR", "ELAUNCH_SILENCE_WARNING", "ELAUNCH_LINK_TIMEOUT")
    for name in names:
        monkeypatch.setenv(name, "7")
    assert [_exported([]).get(name) for name in names] == ["7"] * 3


def test_another_version_on_a_host_is_refused(lab):
    other = lab.folder / "python"
    other.write_text(f"""#!{sys.executable}
import elaunch, runpy
elaunch.__version__ = "99"
runpy.run_module("elaunch.launcher.ssh.remote", run_name="__main__")
""")
    other.chmod(0o755)
    launcher = lab.run("--hosts", "a", "script.py", env={"ELAUNCH_SSH_PYTHON": str(other)}, status=75)
    assert "[a] has elaunch 99; install" in launcher.stderr


@pytest.mark.parametrize(
    ("address", "other_hostname", "chosen"),
    [("10.0.0.1", "b", "10.0.0.1"), ("127.0.1.1", "b", "a"), ("127.0.0.1", "a", "127.0.0.1"), ("", "a", "a")],
)
def test_other_machines_are_not_sent_to_a_loopback_address(address, other_hostname, chosen):
    offers = [{"address": address, "hostname": "a"}, {"address": "10.0.0.2", "hostname": other_hostname}]
    assert _address_of_first(offers) == chosen


@pytest.mark.slow
def test_what_a_script_leaves_running_outlives_the_connection(lab):
    launcher = lab.run("--hosts=a", "--shutdown-timeout=0", lab.script(LEAVES_AN_UPLOAD))
    path = Path(re.search(r"\[a\] leaving python.* goes to (.*)", launcher.stderr)[1])
    finish_upload(lab)
    assert sorted(path.read_text().splitlines()) == ["late error", "late output"]
    path.unlink()
