"""Jobs whose workers save known states, and ways to look into their holders."""

import contextlib
import os
import re
import signal
import urllib.request
from pathlib import Path

import psutil

from tests.support.agents import etcd_flags
from tests.support.waiting import wait_until

SECRET = {"ELAUNCH_TOKEN": "a secret of this test"}

# Any share that is mixed, damaged or another rank's fails the worker, which the tests do not allow for.
STATES = """
import numpy as np
from elaunch import checkpoint

def state(step, rank=RANK):
    return {"label": f"step {step} of rank {rank}", "data": np.full(50_000, 1000 * step + rank)}

def resume():
    saved = checkpoint.latest()
    for rank in range(saved.world_size if saved else 0):
        loaded, wanted = saved.load(rank=rank), state(saved.step, rank)
        assert loaded["label"] == wanted["label"] and (loaded["data"] == wanted["data"]).all()
    tell("up", step=saved and saved.step)
    return saved.step if saved else 0
"""
# Saves each step up to the highest for which this round has a file.
ON_REQUEST = f"""{STATES}
step = resume()
while not os.path.exists("done"):
    if os.path.exists(f"save-{{ROUND}}-{{step + 1}}"):
        checkpoint.save(step := step + 1, state(step))
        tell("saved", step=step)
    time.sleep(0.005)
"""
# Saves only when that is due. The ranks keep in step, as they do in training.
WHEN_DUE = f"""{STATES}
from elaunch.store import connect
from elaunch.worker import should_stop
step, store = resume(), connect()
while True:
    step += 1
    if store.add(f"at-{{step}}", 1) == WORLD:
        store.set(f"passed-{{step}}", b"")
    store.get(f"passed-{{step}}")
    time.sleep(0.01)
    if checkpoint.due():
        checkpoint.save(step, state(step))
        tell("saved", step=step)
    if "--should-stop" in sys.argv and should_stop():
        tell("stopped", step=step)
        break
"""


def start_node(lab, *arguments, **options):
    return lab.start("--metrics-port=0", "--warm=off", *arguments, **options)


def start_nodes(lab, etcd, count, *arguments, nnodes=None, env=SECRET):
    """Gives the nodes by rank, once they are all in one round, and a function that starts another."""
    conf = "--rdzv-conf=lease_ttl=3,quiet_window=0.2,cool_down=0"
    flags = [f"--nnodes={nnodes or count}", "--max-restarts=3", conf, *etcd_flags(etcd)]

    def another():
        return start_node(lab, f"--node-name=n{len(lab.agents)}", *flags, *arguments, env=env)

    nodes = [another() for _ in range(count)]
    ranks = {node: node.wait_told("up", world=count)[-1]["rank"] for node in nodes}
    return sorted(nodes, key=ranks.get), another


def metrics(agent):
    url = agent.wait_said(r"http://\S+:\d+")[0]
    with urllib.request.urlopen(f"{url}/metrics", timeout=30) as reply:
        return reply.read().decode()


def wait_safe(agent, step, place="memory"):
    line = f'elaunch_checkpoint_step{{place="{place}"}} {step}.0'
    wait_until(lambda: line in metrics(agent), lambda: f"{line} from {agent}")


def ask_for_save(lab, agent, step):
    lab.touch(f"save-{agent.told('up')[-1]['round']}-{step}")


def save(lab, agent, *steps, place="memory"):
    for step in steps:
        ask_for_save(lab, agent, step)
        wait_safe(agent, step, place)


def next_start(agent, disturb):
    """The step at which the agent's workers resume after the disturbance."""
    round = agent.told("up")[-1]["round"]
    disturb()
    return wait_until(lambda: [up for up in agent.told("up") if up["round"] > round], lambda: agent)[0][
        "step"
    ]


def kill_worker(agent):
    os.kill(agent.told("up")[-1]["pid"], signal.SIGKILL)


def holder_of(agent):
    for process in agent.tree():
        with contextlib.suppress(psutil.Error):
            if "holder.main()" in " ".join(process.cmdline()):
                return process
    return None


def buffers_of(process):
    """A path to each of its buffers."""
    found = {}
    for path in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:elaunch-checkpoint" in os.readlink(path):
                found[path.stat().st_ino] = path
    return list(found.values())


def damage_in_memory(agent, step, rank):
    label = f"step {step} of rank {rank}".encode()
    [buffer] = [path for path in buffers_of(holder_of(agent)) if label in path.read_bytes()]
    flip_byte(buffer, 100_000)


def flip_byte(path, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def stored_steps(folder):
    return sorted(int(re.search(r"step-(\d+)", path.name)[1]) for path in Path(folder).glob("step-*"))


def with_constants(lab, **constants):
    """Return the variables under which holders and workers have these values, so that a test need not wait so long."""
    (lab.folder / "site").mkdir(exist_ok=True)
    (lab.folder / "site/sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'holder.main()' in ' '.join(sys.orig_argv) or 'RANK' in os.environ:\n"
        "    import elaunch.checkpoint\n"
        "    for name, module in list(sys.modules.items()):\n"
        "        if name.startswith('elaunch.checkpoint'):\n"
        f"            vars(module).update((k, v) for k, v in {constants!r}.items() if k in vars(module))\n"
    )
    return {"PYTHONPATH": str(lab.folder / "site")}


class Mount:
    """A folder behind a link. While the link leads nowhere, every call fails and nothing is known."""

    def __init__(self, lab, name="stored"):
        self.path, self.real = lab.folder / name, lab.folder / f"{name}-real"
        self.real.mkdir()
        self.mend()

    def fail(self):
        self._point_at("nowhere")

    def mend(self):
        self._point_at(self.real.name)

    def _point_at(self, target):
        (link := self.path.with_suffix(".new")).symlink_to(target)
        link.replace(self.path)


def on_tmpfs(options, *command, afterwards="true"):
    """Return a command that runs this one with a tmpfs of its own at `stored`."""
    script = (
        f'mkdir -p stored && mount -t tmpfs -o {options} none stored && "$@"; s=$?; {afterwards}; exit $s'
    )
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *command]
