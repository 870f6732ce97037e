"""The slow and the healthy jobs of the fault set, and how one is run."""

import contextlib
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.agents import ELAUNCH, embedded_flags
from tests.support.network import Network
from tests.support.waiting import wait_until

JOB = Path(__file__).with_name("job.py")
LIMIT_S = 60  # A slow job must be explained in this time, and a healthy one runs for this long.
ALARMS = ("elaunch.straggler", "elaunch.slowdown")


@dataclass(frozen=True)
class Case:
    kind: str
    ranks: tuple  # those that are slow, or look odd
    traits: tuple = ()
    nodes: tuple = (3,)  # the workers of each
    line: str = ""  # the comment on the line that must be named
    script: Path = JOB

    @property
    def lines(self):
        numbered = enumerate(self.script.read_text().split("\n"), 1)
        return [f"{self.script.name}:{n} " for n, code in numbered if code.endswith(f"# {self.line}")]


SLOW = {
    "a loader under DDP": Case("loader", (1,), ("ddp",), line="the loader"),
    "a loader's process on another node": Case("loader", (2,), ("ddp", "children"), (2, 1), "the loader"),
    "a loader under steps()": Case("loader", (0,), ("ddp", "steps()"), (2,), "the loader"),
    "a loader without heartbeats": Case("loader", (2,), ("silent",), line="the loader"),
    "a loader while the others wait at device lines": Case("loader", (1,), ("device",), line="the loader"),
    "a mildly slow loader of two ranks": Case("mild loader", (0,), nodes=(2,), line="the loader"),
    "a loader that turns slow later": Case("loader", (2,), ("late",), (2, 1), "the loader"),
    "a loader with steps of seconds": Case("mild loader", (1,), ("long steps",), line="the loader"),
    "the loaders of a whole node": Case("loader", (2, 3), nodes=(2, 2, 2), line="the loader"),
    "a loader of ranks that never meet": Case("loader", (1,), ("apart",), line="the loader"),
    "a throttled CPU": Case("throttled", (2,)),
    "a throttled CPU under DDP": Case("throttled", (1,), ("ddp",), (1, 1)),
    "a core that is shared with a busy process": Case("shared core", (0,), line="computing"),
    "a disk that reads slowly": Case("reading", (1,), line="reading"),
    "a disk that writes a log slowly": Case("writing", (2,), ("steps()",), (2, 1), "writing"),
    "a disk that stalls in every eighth step": Case("stalls", (1,), line="the loader"),
    "collector pauses on a large heap": Case("collector", (1,), line="the collector"),
    "collector pauses in finalizers": Case("finalizers", (0,), line="a finalizer"),
    "a slow link under gloo": Case("link", (1,), ("gloo",), (1, 1, 1)),
    "a slow link under elaunch's collectives": Case("link", (3,), ("arrays",), (1, 1, 1, 1)),
}
HEALTHY = {
    "evaluation on rank 0": Case("evaluation", (0,), ("ddp",), (2,)),
    "evaluation on rank 0 without heartbeats": Case("evaluation", (0,), ("silent",)),
    "short checks on rank 0 in every tenth step": Case("checks", (0,)),
    "long checks on rank 0 without heartbeats": Case("long checks", (0,), ("silent",)),
    "saving on rank 0": Case("saving", (0,), nodes=(2, 1)),
    "a large state on rank 0 under steps()": Case("large state", (0,), ("steps()",)),
    "compiling on one rank": Case("compiling", (1,)),
    "preparing data on rank 0": Case("preparing", (0,), ("silent",)),
    "uneven batches": Case("uneven", (0, 1, 2)),
    "a slightly larger batch on one rank": Case("larger", (2,)),
    "a noisy machine": Case("noise", (0, 1, 2)),
    "ranks that wait at different device lines": Case("none", (), ("device",), (2,)),
    "a slow loader on every rank": Case("loader", (0, 1, 2)),
    "a short slow spell on every rank": Case("blip", (0, 1, 2), ("late",)),
    "a server that waits for two trainers": Case("server", (0,)),
    "slow links on every node": Case("link", (0, 1, 2), ("arrays",), (1, 1, 1)),
}


def throttle(network, host):
    """Limits a host's cable in both directions."""
    for place, device in ((host, "eth0"), ("switch", f"to-{host}")):
        command = f"tc qdisc add dev {device} root tbf rate 20mbit burst 32k latency 400ms"
        subprocess.run([*network.on(place), *command.split()], check=True, timeout=30)


def alarms_in(folder):
    lines = (
        line for log in folder.glob("logs/*/events/*.jsonl") for line in log.read_text().split("\n")[:-1]
    )
    return [event for event in map(json.loads, lines) if event.get("name") in ALARMS]


def run(lab, case, is_slow):
    """Returns the job's alarms, each with the seconds since its fault began. A slow job ends at its first straggler."""
    names = [f"node{number}" for number in range(len(case.nodes))]
    with contextlib.ExitStack() as stack:
        stack.callback(lab.close)
        network = stack.enter_context(Network(names)) if case.kind == "link" else None
        for rank in case.ranks if network else ():
            throttle(network, names[rank])
        flags = embedded_flags(network.address[names[0]] if network else "127.0.0.1")
        flags += [f"--nnodes={len(names)}", "--warm=off", "--log-dir=logs", "--checkpoint-dir=saved"]
        agents = [
            lab.spawn(
                *(network.on(name) if network else ()),
                *(ELAUNCH, *flags, f"--node-rank={number}", f"--node-name={name}"),
                *(f"--nproc-per-node={workers}", case.script, case.kind, ",".join(map(str, case.ranks))),
                *case.traits,
                env={"ELAUNCH_TOKEN": "slow" * 8, "GLOO_SOCKET_IFNAME": "eth0" if network else "lo"},
            )
            for number, (name, workers) in enumerate(zip(names, case.nodes, strict=True))
        ]
        began = wait_until(lambda: re.search(r"BEGINS (.*)\n", agents[0].stdout), lambda: agents, 240)
        while time.time() < float(began[1]) + LIMIT_S:
            time.sleep(1)
            if is_slow and any(each["name"] == ALARMS[0] for each in alarms_in(lab.folder)):
                break
        assert all(agent.process.poll() is None and "failed with" not in agent.stderr for agent in agents), (
            agents
        )
        return [each | {"after_s": each["time"] - float(began[1])} for each in alarms_in(lab.folder)]


def check_named(name, case, alarms):
    named = [each for each in alarms if each["name"] == ALARMS[0]]
    for each in named:
        print(f"SLOW {name}: after {each['after_s']:.0f} s, {each['metadata']['summary']}", file=sys.stderr)
    assert named, "nobody was named"
    facts = named[0]["metadata"]
    assert tuple(facts.get("ranks", [facts["rank"]])) == case.ranks, "a wrong rank was named"
    assert 0 < named[0]["after_s"] <= LIMIT_S
    assert not case.line or any(line in facts["summary"] for line in case.lines), "the line is not named"
