"""Throws random faults at a checkpointing DDP job on three nodes, with three etcd members or with none."""

import contextlib
import itertools
import random
import re
import signal
import time

import numpy as np
import psutil
from safetensors.numpy import load_file

from tests.checkpoints.rig import Mount, flip_byte, holder_of, metrics
from tests.support.agents import ROOT, embedded_flags, etcd_flags
from tests.support.ctl import Ctl
from tests.support.waiting import wait_until

EXAMPLE = ROOT / "examples/elastic_ddp.py"
NODES = 3
LEASE_S = 3
PLACES = ("memory", "storage")
RECOVERY_TIMEOUT_S = 180


class Storm:
    def __init__(self, lab, etcd, seed):
        self.lab, self.etcd, self.rng = lab, etcd, random.Random(seed)
        self._flags = [
            *(f"--nnodes=1:{NODES}", "--max-restarts=1000", "--shutdown-timeout=10"),
            *(etcd_flags(etcd) if etcd else embedded_flags()),
            f"--rdzv-conf=lease_ttl={LEASE_S},quiet_window=0.5,cool_down=1,takeover_delay=10",
            *("--checkpoint-dir=saved", "--checkpoint-every=5", "--metrics-port=0"),
        ]
        self._names = (f"n{number}" for number in itertools.count())
        self._mount = Mount(lab, "saved")
        self._ctl = Ctl(lab)
        self.nodes, self._by_name = [], {}
        self._promises = []  # before each fault: the round, and the step that one fault cannot undo
        lab.env |= {"ELAUNCH_TOKEN": "chaos", "OMP_NUM_THREADS": "1"}

    def faults(self):
        """With their weights."""
        return {
            self.kill_worker: 6,
            self.crash_worker: 2,
            self.kill_two_workers_in_a_row: 2,
            self.kill_holder: 2,
            self.kill_keeper: 1,
            self.break_storage: 1,
            self.break_storage_and_kill_worker: 1,
            self.break_storage_and_kill_node: 1,
            self.damage_newest_stored: 1,
            self.kill_agent: 1,
            self.kill_node: 1,
            self.drain_node: 2,
            self.freeze_node_briefly: 2,
            self.freeze_node_past_its_lease: 1,
            **self._coordinator_faults(),
        }

    def _coordinator_faults(self):
        if not self.etcd:
            return {self.kill_host: 4, self.drain_host: 2, self.freeze_host: 3, self.kill_worker_and_host: 2}
        return {
            self.kill_etcd_leader: 1,
            self.freeze_etcd_leader: 1,
            self.stop_all_of_etcd: 1,
            self.compact_etcd: 1,
        }

    def run(self, count, log):
        self._refill()
        self._wait_for_progress()
        for number in range(1, count + 1):
            [fault] = self.rng.choices(list(self.faults()), self.faults().values())
            began = time.monotonic()
            self._note_promise()
            fault()
            self._refill()
            self._wait_for_progress()
            log(
                f"{number:4} {fault.__name__:28} step {self.safe_step():6} after {time.monotonic() - began:5.1f} s"
            )
        for node in self.nodes:
            node.signal(signal.SIGTERM)
        assert [node.wait() for node in self.nodes] == [143] * NODES, self.nodes
        self.lab.wait_empty()

    def safe_step(self):
        return max(self._newest_status().get(f'checkpoint_step{{place="{place}"}}', 0) for place in PLACES)

    def broken_promises(self):
        """The rounds that began further back than the job had said that they could."""
        text = "".join(agent.stdout for agent in self.lab.agents)
        broken = []
        for round, step in re.findall(r"round (\d+): \d+ workers start at step (\d+)", text):
            promised = [0, *(safe for made_in, safe in self._promises if made_in < int(round))][-1]
            if int(step) < promised:
                broken.append(f"round {round} began at step {step}, when step {promised} was safe")
        return broken

    def rounds_run_twice(self):
        """A second job, or a coordinator that forgot a round, would use a round's number again."""
        text = "".join(agent.stdout for agent in self.lab.agents)
        rounds = re.findall(r"round (\d+): \d+ workers start at step", text)
        return sorted({round for round in rounds if rounds.count(round) > 1})

    def _note_promise(self):
        status = self._newest_status()
        place = "memory" if status.get("checkpoint_copies", 0) > 1 else "storage"
        self._promises.append((status["round"], status.get(f'checkpoint_step{{place="{place}"}}', 0)))

    def _newest_status(self):
        """The series of a node that runs workers in the latest round."""
        lines = (re.findall(r"^elaunch_(\S+) (\S+)$", metrics(node), re.MULTILINE) for node in self.nodes)
        statuses = [{"round": -1} | {name: int(float(value)) for name, value in each} for each in lines]
        return max(statuses, key=lambda status: (status["round"], status["workers_running"]))

    def kill_worker(self, signum=signal.SIGKILL):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.rng.choice(wait_until(self._workers, "a worker", RECOVERY_TIMEOUT_S)).send_signal(signum)

    def crash_worker(self):
        self.kill_worker(signal.SIGSEGV)

    def kill_two_workers_in_a_row(self):
        self.kill_worker()
        time.sleep(self.rng.uniform(0, 0.3))  # so that the second lands anywhere in the restart
        self.kill_worker()

    def kill_holder(self):
        self._any_holder().kill()

    def kill_keeper(self):
        self._any_holder().parent().kill()

    def break_storage(self, meanwhile=lambda: None):
        self._mount.fail()
        meanwhile()
        time.sleep(self.rng.uniform(1, 8))
        self._mount.mend()

    def break_storage_and_kill_worker(self):
        self.break_storage(self.kill_worker)

    def break_storage_and_kill_node(self):
        self.break_storage(self.kill_node)

    def damage_newest_stored(self):
        for path in sorted(self._mount.real.glob("step-*/rank-0.json"))[-1:]:
            with contextlib.suppress(FileNotFoundError):
                flip_byte(path.with_suffix(".safetensors"), 100)
        self.kill_worker()

    def kill_agent(self):
        self._take_node().signal(signal.SIGKILL)

    def kill_node(self, node=None):
        self._take_node(node).signal_node(signal.SIGKILL)

    def drain_node(self, node=None):
        node = self._take_node(node)
        node.signal(signal.SIGTERM)
        assert node.wait() == 143, node

    def freeze_node_briefly(self):
        self._freeze(self.rng.choice(self.nodes).signal_node, self.rng.uniform(0.1, LEASE_S / 2))

    def freeze_node_past_its_lease(self):
        self._freeze(self.rng.choice(self.nodes).signal_node, LEASE_S + self.rng.uniform(0, 2))

    def kill_host(self):
        self.kill_node(self._host())

    def drain_host(self):
        self.drain_node(self._host())

    def freeze_host(self):
        self._freeze(self._host().signal_node, self.rng.uniform(0.5, 3) * LEASE_S)

    def kill_worker_and_host(self):
        host = self._host()
        self.kill_worker()
        time.sleep(self.rng.uniform(0, 0.3))  # so that the host dies anywhere in the restart
        self.kill_node(host)

    def kill_etcd_leader(self):
        leader = self.etcd.leader()
        leader.kill()
        self.etcd.leader()
        leader.start()
        wait_until(leader.has_leader, "the member's return")

    def freeze_etcd_leader(self):
        self._freeze(self.etcd.leader().process.send_signal, self.rng.uniform(1, LEASE_S + 1))

    def stop_all_of_etcd(self):
        self.etcd.kill()
        time.sleep(self.rng.uniform(0, LEASE_S + 1))
        self.etcd.start()

    def compact_etcd(self):
        self.etcd.leader().compact()

    def _freeze(self, send, duration_s):
        send(signal.SIGSTOP)
        time.sleep(duration_s)
        send(signal.SIGCONT)

    def _any_holder(self):
        return self.rng.choice(wait_until(lambda: list(filter(None, map(holder_of, self.nodes))), "a holder"))

    def _take_node(self, node=None):
        return self.nodes.pop(self.nodes.index(node) if node else self.rng.randrange(len(self.nodes)))

    def _host(self):
        """The node that hosts the embedded coordinator."""

        def names(status):
            return [node["name"] for node in status["nodes"] + status["spares"] if node["hosts_coordinator"]]

        return self._by_name[names(self._ctl.status(until=lambda status: len(names(status)) == 1))[0]]

    def _workers(self):
        """Only a worker, cold or warm, holds its stack file open."""
        found = []
        for node in self.nodes:
            for process in node.tree():
                with contextlib.suppress(psutil.Error):
                    if any(file.path.endswith("/stacks") for file in process.open_files()):
                        found.append(process)
        return found

    def _refill(self):
        while len(self.nodes) < NODES:
            name, script = next(self._names), (ROOT / "tests/chaos/job.py", "--steps=1000000000")
            self._by_name[name] = self.lab.start(*self._flags, f"--node-name={name}", *script)
            self.nodes.append(self._by_name[name])

    def _wait_for_progress(self):
        """Twice, since what was saved before a fault may become safe after it."""
        for _ in range(2):
            self._wait_for_step(self.safe_step() + 10)

    def _wait_for_step(self, goal):
        def reached():
            assert all(node.process.poll() is None for node in self.nodes), self.nodes
            time.sleep(0.1)  # a scrape takes CPU from the job
            return self.safe_step() >= goal

        wait_until(reached, lambda: f"step {goal} from {self.nodes}", RECOVERY_TIMEOUT_S)


def newest_stored(folder):
    newest = max(folder.glob("step-*/rank-0.safetensors"))
    arrays = {
        name: each for name, each in load_file(newest).items() if name.startswith(("model", "optimizer"))
    }
    return int(newest.parent.name.split("-")[1]), arrays


def survive(lab, etcd, faults, seed, log):
    """Fails unless the job lost no safe step, left no process, and ended with an undisturbed run's weights."""
    storm = Storm(lab, etcd, seed)
    storm.run(faults, log)
    assert storm.broken_promises() == []
    assert storm.rounds_run_twice() == []
    step, ours = newest_stored(lab.folder / "saved")
    undisturbed = lab.start("--checkpoint-dir=undisturbed", EXAMPLE, f"--steps={step}")
    assert undisturbed.wait(600) == 0, undisturbed
    _, wanted = newest_stored(lab.folder / "undisturbed")
    assert ours.keys() == wanted.keys() and "model.0.weight" in ours
    for name in ours:
        np.testing.assert_allclose(ours[name], wanted[name], rtol=1e-6, atol=1e-8)
    log(
        f"{faults} faults, {step} steps: no safe step lost, no process left, weights as in an undisturbed run"
    )
