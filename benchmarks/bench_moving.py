"""The host of the embedded coordinator is lost, until the workers of all other nodes run again.

Each node has a network namespace of its own and one plain worker, and all settings are the defaults. The figure is the
slowest of 5, with the fault at different moments of a lease. It needs root.
Under torchrun the job ends with its first node.
"""

import signal
import time

from benchmarks.launchers import ANNOUNCE, OURS, QUICK, scratch_lab, seconds_until_up
from benchmarks.results import Row
from tests.support.network import Network

LEASE_S = 5
RUNS = 1 if QUICK else 5

# The nodes, what happens to the first, and the target in seconds.
FAULTS = {
    "Host of three killed": (3, lambda network, host: host.signal_node(signal.SIGKILL), 2),
    "Host of two killed": (2, lambda network, host: host.signal_node(signal.SIGKILL), 2),
    "Cable of the host cut": (3, lambda network, host: network.unplug("a"), LEASE_S + 2),
    "Host frozen": (3, lambda network, host: host.signal_node(signal.SIGSTOP), LEASE_S + 2),
    "Host leaves on SIGTERM": (3, lambda network, host: host.signal(signal.SIGTERM), 2),
}


def measure_s(nodes, fault, pause_s):
    with Network("abc"[:nodes]) as network, scratch_lab() as lab:
        flags = [f"--nnodes=1:{nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint={network.address['a']}"]
        script, since = lab.script(f"{ANNOUNCE}\ntime.sleep(1000)", prelude=""), time.time()
        agents = [lab.spawn(*network.on(host), *OURS, *flags, script) for host in network.address]
        assert seconds_until_up(agents, nodes, since), agents
        time.sleep(pause_s)
        since = time.time()
        fault(network, agents[0])
        took_s = seconds_until_up(agents[1:], nodes - 1, since)
        assert took_s, agents
        return took_s


def run():
    for name, (nodes, fault, limit_s) in FAULTS.items():
        yield Row(
            name, "s", max(measure_s(nodes, fault, 1 + 0.3 * run) for run in range(RUNS)), limit=limit_s
        )
