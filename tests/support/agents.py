"""Real agents as child processes, and what they and their workers print."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import uuid
from pathlib import Path

import psutil

from tests.support.waiting import free_port, wait_until

ELAUNCH = str(Path(sys.executable).with_name("elaunch"))
ROOT = Path(__file__).parents[2]
MARK = "ELAUNCH_TEST_MARK"

# Put before a test's script. `tell` prints a line that `Agent.told` reads back.
PRELUDE = """\
import json, os, signal, sys, time
RANK, ROUND, WORLD = (int(os.environ[name]) for name in ("RANK", "ELAUNCH_ROUND", "WORLD_SIZE"))
RESTARTS = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def tell(what, **facts):
    facts |= dict(what=what, rank=RANK, round=ROUND, world=WORLD, restarts=RESTARTS, pid=os.getpid(), at=time.time())
    os.write(1, f"TOLD {json.dumps(facts)}\\n".encode())
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
UNTIL_DONE = "tell('up'); wait_for('done')"


class Agent:
    def __init__(self, command, folder, name, env, **options):
        self.stdout_path, self.stderr_path = folder / f"{name}.out", folder / f"{name}.err"
        with open(self.stdout_path, "wb") as stdout, open(self.stderr_path, "wb") as stderr:
            defaults = {
                "stdin": subprocess.DEVNULL,
                "stdout": stdout,
                "stderr": stderr,
                "start_new_session": True,
            }
            self.process = subprocess.Popen(command, env=env, **defaults | {"cwd": folder} | options)
        self.pid = self.process.pid

    @property
    def stdout(self):
        return self.stdout_path.read_text(errors="replace")

    @property
    def stderr(self):
        return self.stderr_path.read_text(errors="replace")

    def __repr__(self):
        return (
            f"agent {self.pid} (status {self.process.poll()})\n{self.stdout[-2000:]}\n{self.stderr[-4000:]}"
        )

    def told(self, what, **facts):
        lines = [json.loads(line) for line in re.findall(r"TOLD (\{.*\})\n", self.stdout)]
        return sorted(
            (line for line in lines if (facts | {"what": what}).items() <= line.items()),
            key=lambda line: (line["round"], line["rank"]),
        )

    def wait_told(self, what, count=1, **facts):
        self._wait_for(lambda: len(self.told(what, **facts)) >= count, f"{count} of {what!r} {facts}")
        return self.told(what, **facts)

    def wait_said(self, pattern):
        return self._wait_for(lambda: re.search(pattern, self.stderr), repr(pattern))

    def wait(self, timeout_s=90):
        wait_until(lambda: self.process.poll() is not None, lambda: f"the end of {self}", timeout_s)
        return self.process.returncode

    def signal(self, signum):
        self.process.send_signal(signum)

    def tree(self):
        """The agent and all beneath it."""
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def signal_node(self, signum):
        """As if the whole machine died, froze or thawed."""
        for process in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signum)

    def _wait_for(self, condition, what):
        wait_until(lambda: self.process.poll() is not None or condition(), lambda: f"{what} from {self}", 90)
        assert condition(), f"ended without {what}: {self}"
        return condition()


class Lab:
    """A folder to run agents in. All that they start inherits a mark, by which leftovers are found."""

    def __init__(self, folder):
        self.folder, self.agents, self.mark = Path(folder), [], uuid.uuid4().hex
        # A node that is killed whole leaves its files. This path is short enough for sockets, unlike the lab's.
        self._tmpdir = tempfile.TemporaryDirectory(prefix="lab-", ignore_cleanup_errors=True)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PET_", "ELAUNCH_", "SLURM_"))}
        self.env = inherited | {
            MARK: self.mark,
            "GLOO_SOCKET_IFNAME": "lo",
            "TMPDIR": self._tmpdir.name,
            "XDG_CACHE_HOME": str(self.folder / "cache"),
        }

    def script(self, body, name="script.py", prelude=PRELUDE):
        (self.folder / name).write_text(prelude + textwrap.dedent(body) + "\n")
        return name

    def touch(self, name):
        (self.folder / name).touch()

    def spawn(self, *command, env=None, **options):
        name = f"agent{len(self.agents)}"
        self.agents.append(Agent([*map(str, command)], self.folder, name, self.env | (env or {}), **options))
        return self.agents[-1]

    def start(self, *arguments, **options):
        return self.spawn(ELAUNCH, *arguments, **options)

    def run(self, *arguments, status=0, **options):
        agent = self.start(*arguments, **options)
        assert agent.wait() == status, agent
        return agent

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark:
                    found.append(process)
        return found

    def wait_empty(self):
        wait_until(lambda: not self.survivors(), lambda: f"the end of {self.survivors()}", 30)

    def close(self):
        for process in self.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for agent in self.agents:
            agent.process.wait()
        self._tmpdir.cleanup()


def etcd_flags(cluster, job_id=None):
    return [
        "--rdzv-backend=etcd",
        f"--rdzv-endpoint={cluster.endpoint}",
        f"--rdzv-id={job_id or uuid.uuid4().hex}",
    ]


def embedded_flags(host="127.0.0.1"):
    return ["--rdzv-backend=c10d", f"--rdzv-endpoint={host}:{free_port()}", "--rdzv-id=job"]
