"""`--preflight` on 8 real agents, each in a network namespace of its own, with etcd in a ninth. It needs root.

One node is slow (its link is held to 50 Mbit/s), computes a wrong sum, or reaches etcd but no other node. Each fault is
put on the first and on the last node. The time runs from the launch of the agents until all have named that node, and
no other. A healthy run is a whole job, and it is a false alarm if any node is named or a pair is tested twice.
"""

import re
import subprocess
import time
import uuid

from benchmarks.launchers import QUICK, scratch_lab
from benchmarks.results import Row
from tests.support.agents import ELAUNCH
from tests.support.network import Network
from tests.support.waiting import wait_until

NODES = [f"n{number}" for number in range(8)]
HEALTHY_RUNS = 3 if QUICK else 100
NAMED = r"node (\w+) (?:failed|was slow in) preflight"
WRONG_SUMS = "import math; math.fsum = lambda terms: sum(terms) + 2**-30"


def start(lab, network, bad=None, env=None):
    flags = ["--nnodes=7:8", "--preflight", "--rdzv-backend=etcd", f"--rdzv-id={uuid.uuid4().hex}"]
    flags += [f"--rdzv-endpoint={network.address['etcd']}", "--no-python", "true"]
    return [
        lab.spawn(*network.on(name), ELAUNCH, f"--node-name={name}", *flags, env=env if name == bad else None)
        for name in NODES
    ]


def start_etcd(lab, network):
    url = f"http://{network.address['etcd']}:2379"
    etcd = lab.spawn(
        *network.on("etcd"), "etcd", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"
    )
    etcd.wait_said("serving .*client")


def seconds_to_find(fault, bad):
    with Network([*NODES, "etcd"]) as network, scratch_lab() as lab:
        start_etcd(lab, network)
        if fault == "slow":
            limit = "tc qdisc add dev eth0 root tbf rate 50mbit burst 64kb latency 100ms"
            subprocess.run([*network.on(bad), *limit.split()], check=True, timeout=30)
        elif fault == "cut off":
            network.cut(bad, *(name for name in NODES if name != bad))
        lab.script(WRONG_SUMS if fault == "wrong" else "", "sitecustomize.py", prelude="")
        began_at, agents = time.monotonic(), start(lab, network, bad, {"PYTHONPATH": str(lab.folder)})
        wait_until(lambda: all(re.search(NAMED, agent.stderr) for agent in agents), lambda: agents)
        assert {name for agent in agents for name in re.findall(NAMED, agent.stderr)} == {bad}, agents
        return time.monotonic() - began_at


def false_alarms():
    count = 0
    with Network([*NODES, "etcd"]) as network, scratch_lab() as lab:
        start_etcd(lab, network)
        for _ in range(HEALTHY_RUNS):
            agents = start(lab, network)
            ends = [(a.wait(), a.stderr.count("preflight with"), re.findall(NAMED, a.stderr)) for a in agents]
            count += ends != [(0, 1, [])] * len(NODES)
    return count


def run():
    for fault in ("slow", "wrong", "cut off"):
        slowest_s = max(seconds_to_find(fault, bad) for bad in (NODES[0], NODES[-1]))
        yield Row(f"Finding the node that is {fault}, slowest", "s", slowest_s, limit=10)
    yield Row("False alarms", f"of {HEALTHY_RUNS}", false_alarms(), limit=0)
