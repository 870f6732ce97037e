"""Scripts that use torch's `TCPStore` at MASTER_PORT by themselves, with torchrun as the oracle."""

import os
import signal
import socket
import sys

import psutil
import pytest

from tests.support.agents import embedded_flags
from tests.support.pythons import conda_python
from tests.warm.rig import Job, install, script

CONNECT = """\
import os, sys, time
from datetime import timedelta
import torch.distributed as dist
rank = int(os.environ["RANK"])
def connect(**options):
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), **options)
def wait_for(condition):
    while not condition():
        time.sleep(0.01)
def say(*values):
    os.write(1, f"{rank} {values}\\n".encode())
"""
PROGRAMS = {
    "outlives rank 0": """
        if rank == 0:
            connect().set("pid", str(os.getpid()))
        else:
            pid = connect().get("pid").decode()
            wait_for(lambda: not os.path.exists(f"/proc/{pid}"))
            say(connect(timeout=timedelta(seconds=60)).add("count", 2))
    """,
    "rank 0 comes late": """
        if rank:
            connect().set("early", "yes")
            open(f"stored-{os.environ['MASTER_PORT']}", "w").close()
        else:
            wait_for(lambda: os.path.exists(f"stored-{os.environ['MASTER_PORT']}"))
        dist.init_process_group("gloo")
        say(connect().get("early"))
        dist.barrier()
        dist.destroy_process_group()
    """,
    "rank 0 never comes": "if rank: say(connect(is_master=False, wait_for_workers=False).add('count', 1))",
    "rank 0 serves": """
        store = connect(world_size=2, is_master=rank == 0)
        store.set(f"from {rank}", "hello")
        say(store.get(f"from {1 - rank}"))
        store.set("done", "") if rank else store.wait(["done"])
    """,
    "in a child": """
        import subprocess
        if sys.argv[1:]:
            say(connect().add("count", 1))
        elif rank:
            subprocess.run([sys.executable, __file__, "child"], check=True)
    """,
}
# What torchrun prints, as an opt-in test checks.
OUTPUT = {
    "outlives rank 0": ["1 (2,)"],
    "rank 0 comes late": ["0 (b'yes',)", "1 (b'yes',)"],
    "rank 0 never comes": ["1 (1,)"],
    "rank 0 serves": ["0 (b'hello',)", "1 (b'hello',)"],
    "in a child": ["1 (1,)"],
}
QUICK = [("outlives rank 0", "two nodes"), ("rank 0 comes late", "wrapper")]
LAUNCHES = ("torchrun", "one node", "two nodes", "wrapper", "warm")


def start(lab, launch, program):
    if launch == "torchrun":
        flags = ["--nproc-per-node=2", "--local-addr=127.0.0.1"]
        return [lab.spawn(sys.executable, "-m", "torch.distributed.run", *flags, program)]
    if launch == "two nodes":
        flags = ["--nnodes=2", *embedded_flags()]
        return [lab.start(*flags, program) for _ in range(2)]
    arguments = {
        "one node": [program],
        "wrapper": ["--no-python", "sh", "-c", f"{sys.executable} {program}; exit $?"],
        "warm": ["--warm=always", "--preload=torch", program],
    }
    return [lab.start("--nproc-per-node=2", *arguments[launch])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "launch"),
    [
        pytest.param(name, launch, marks=[] if (name, launch) in QUICK else [pytest.mark.optin])
        for name in PROGRAMS
        for launch in LAUNCHES
    ],
)
def test_a_program_that_dials_the_store_runs_as_under_torchrun(lab, name, launch):
    agents = start(lab, launch, lab.script(PROGRAMS[name], prelude=CONNECT))
    assert [agent.wait(170) for agent in agents] == [0] * len(agents), agents
    assert sorted(line for agent in agents for line in agent.stdout.splitlines()) == OUTPUT[name]
    lab.wait_empty()


# It dials once. As a server, it tells each client its pid.
FAKE_STORE = """
    import os, socket, threading
    class TCPStore:
        def __init__(self, host_name, port, is_master=False, master_listen_fd=None, **_):
            if is_master:
                os.environ.get("BROKEN") and 1 / 0
                threading.Thread(target=self.serve, args=[socket.socket(fileno=master_listen_fd)]).start()
            else:
                self.server = int(socket.create_connection((host_name, port)).recv(20))
        def serve(self, listener):
            while True:
                listener.accept()[0].send(b"%d" % os.getpid())
    from . import rendezvous
"""
DIAL = "import torch.distributed; store = torch.distributed.TCPStore('localhost', int(os.environ['MASTER_PORT']))"


def install_fake_torch(lab):
    install(lab, torch="", torch__distributed=FAKE_STORE)
    install(lab, torch__distributed__rendezvous="from .. import TCPStore")


def test_each_round_has_its_own_server_which_listens_on_loopback_only(lab):
    install_fake_torch(lab)
    job = Job(lab, script(lab, DIAL, "server=store.server")).ready()
    (first,) = {worker["server"] for worker in job.up()}
    started_at = psutil.Process(first).create_time()
    listening = [c.laddr.ip for c in psutil.Process(first).net_connections() if c.status == "LISTEN"]
    (second,) = {worker["server"] for worker in job.restart()}
    servers = [p for p in job.agent.tree() if any("torch_store_server" in word for word in p.cmdline())]
    (template,) = [process for process in servers if process.pid != second]
    assert template.create_time() <= started_at  # It has not imported torch again.
    assert listening == ["127.0.0.1"] and job.started_warm()
    assert first != second and not psutil.pid_exists(first)
    os.kill(job.agent.pid, signal.SIGKILL)
    lab.wait_empty()


def test_the_agent_says_why_it_cannot_serve_the_store(lab):
    install_fake_torch(lab)
    agent = lab.run(lab.script(DIAL), env={"BROKEN": "1"}, status=1)
    assert "needs torch's store at MASTER_PORT, which is not served" in agent.stderr
    assert "exited with code 1: ZeroDivisionError" in agent.stderr


def test_only_the_jobs_own_processes_may_ask_for_a_server(lab):
    agent = lab.start(
        lab.script("tell('up', name=os.environ['ELAUNCH_TORCH_STORE_SOCKET']); wait_for('done')")
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        channel.settimeout(60)
        channel.connect("\0" + agent.wait_told("up")[0]["name"])
        assert channel.recv(10) == b""  # it hangs up without waiting for a request


@pytest.mark.parametrize(
    ("python", "python_path"),
    [("3.8", ""), ("3.14", "PYTHONPATH=$PYTHONPATH:/extra"), ("3.8", "PYTHONPATH=/extra:$PYTHONPATH")],
)
@pytest.mark.parametrize("inherited", [False, True])
def test_a_python_beneath_a_wrapper_starts_as_it_would_alone(lab, python, python_path, inherited):
    lab.env.pop("PYTHONPATH", None)
    if inherited:
        install(lab, sitecustomize="import sys; sys.path.append('/by-sitecustomize')")
    (lab.folder / "tools").mkdir()
    show = "import os, sys; print(sys.path, os.environ.get('PYTHONPATH'), sorted(sys.modules))"
    command = ["sh", "-c", f"{python_path} {conda_python(python)} {lab.script(show, 'tools/show.py', '')}"]
    alone = lab.spawn(*command)
    assert alone.wait() == 0
    assert lab.run("--no-python", *command).stdout == alone.stdout
