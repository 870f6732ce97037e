"""Changes of membership in a `1:3` job with one plain worker a node, until all workers of the new size run.

elaunch runs on etcd with default settings, and its figure is the slowest of 3. A worker exits when its connection
to the other one closes, as in a collective; without that, torchrun never notices a lost node. torchrun runs on c10d,
once with its defaults and once tuned (`last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=5`,
`--monitor-interval 0.01`), for up to 70 s. Its runs mostly wait, so they overlap, with their faults 4 s apart.
"""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.launchers import ANNOUNCE, OURS, QUICK, TORCHRUN, scratch_lab, seconds_until_up
from benchmarks.results import Row
from tests.support.agents import embedded_flags, etcd_flags
from tests.support.etcd import EtcdCluster

LIMIT_S = 70
LEASE_S = 5
TUNED = [
    "--monitor-interval=0.01",
    "--rdzv-conf=last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=5",
]
WORKER = f"""{ANNOUNCE}
import socket
address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
if os.environ["WORLD_SIZE"] == "1":
    time.sleep(1000)
elif os.environ["RANK"] == "0":
    link = socket.create_server(address).accept()[0]
else:
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.02)
link.recv(1)
raise SystemExit(1)
"""

# The nodes before, what happens to them (the first leads), the nodes after, and the target in seconds.
CHANGES = {
    "Node killed": (2, lambda agents: agents[1].signal_node(signal.SIGKILL), 1, 1.0),
    "The lead's node killed": (2, lambda agents: agents[0].signal_node(signal.SIGKILL), 1, 1.0),
    "Node frozen": (2, lambda agents: agents[1].signal_node(signal.SIGSTOP), 1, LEASE_S + 1.5),
    "Node leaves on SIGTERM": (2, lambda agents: agents[1].signal(signal.SIGTERM), 1, 1.0),
    "Node joins": (1, None, 2, 3.5),
    "First start below MAX": (0, None, 1, 3.5),
}


def measure_s(command, change, wait_for_turn=lambda: time.sleep(1)):
    before, fault, after, _ = CHANGES[change]
    with scratch_lab() as lab:
        script = lab.script(WORKER, prelude="")

        def start():
            lab.spawn(*command, "--nnodes=1:3", "--max-restarts=10", script)

        for nodes in range(1, before + 1):  # one by one, so that the first hosts torchrun's store
            since = time.time()
            start()
            assert seconds_until_up(lab.agents, nodes, since, 300), lab.agents
        wait_for_turn()
        since = time.time()
        fault(lab.agents) if fault else start()
        return seconds_until_up(lab.agents, after, since, LIMIT_S)


def torchrun_times_s():
    runs = [(change, tuned) for tuned in (False, True) for change in CHANGES if "lead" not in change]
    all_up = threading.Barrier(len(runs), timeout=600)

    def one(place):
        change, tuned = runs[place]
        command = [*TORCHRUN, *embedded_flags(), *(TUNED if tuned else [])]
        return measure_s(command, change, lambda: (all_up.wait(), time.sleep(1 + 4 * place)))

    with ThreadPoolExecutor(len(runs)) as pool:
        return dict(zip(runs, pool.map(one, range(len(runs))), strict=True))


def run():
    with scratch_lab() as lab, EtcdCluster(lab.folder) as etcd:
        ours = {
            change: max(measure_s([*OURS, *etcd_flags(etcd)], change) for _ in range(1 if QUICK else 3))
            for change in CHANGES
        }
    peer = torchrun_times_s()
    for change, (*_, limit_s) in CHANGES.items():
        if (change, True) not in peer:  # torchrun's first node hosts its store, so the job would end with it
            yield Row(change, "s", ours[change], limit=limit_s)
            continue
        default_s, tuned_s = peer[change, False], peer[change, True]
        never = f"no recovery in {LIMIT_S} s"
        note = f"torchrun's defaults: {f'{default_s:.1f} s' if default_s else never}" + (
            "" if tuned_s else f"; tuned: {never}"
        )
        yield Row(change, "s", ours[change], tuned_s, "torchrun, tuned", limit=limit_s, note=note)
