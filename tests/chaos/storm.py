"""Throws random faults at a checkpointing DDP job on three nodes and three etcd members."""

import contextlib
import itertools
import random
import re
import signal
import time

import psutil

from tests.support.agents import ROOT, etcd_flags
from tests.support.waiting import wait_until

EXAMPLE = ROOT / "examples/elastic_ddp.py"
NODES = 3
LEASE_S = 3
RECOVERY_TIMEOUT_S = 180


class Storm:
    def __init__(self, lab, etcd, seed):
        self.lab, self.etcd, self.rng = lab, etcd, random.Random(seed)
        self._flags = [
            *(f"--nnodes=1:{NODES}", "--max-restarts=1000", "--shutdown-timeout=10", *etcd_flags(etcd)),
            f"--rdzv-conf=lease_ttl={LEASE_S},quiet_window=0.5,cool_down=1,takeover_delay=10",
        ]
        self._names = (f"n{number}" for number in itertools.count())
        self.nodes = []
        self._long_freezes = 0
        lab.env |= {"ELAUNCH_TOKEN": "chaos", "OMP_NUM_THREADS": "1"}

    def faults(self):
        """With their weights."""
        return {
            self.kill_worker: 6,
            self.crash_worker: 2,
            self.kill_two_workers_in_a_row: 2,
            self.kill_agent: 1,
            self.kill_node: 1,
            self.drain_node: 2,
            self.freeze_node_briefly: 2,
            self.freeze_node_past_its_lease: 1,
            self.kill_etcd_leader: 1,
            self.freeze_etcd_leader: 1,
            self.stop_all_of_etcd: 1,
            self.compact_etcd: 1,
        }

    def run(self, count, log):
        """Returns the last saved step."""
        self._refill()
        self._wait_for_progress()
        for number in range(1, count + 1):
            [fault] = self.rng.choices(list(self.faults()), self.faults().values())
            began = time.monotonic()
            fault()
            self._refill()
            self._wait_for_progress()
            log(
                f"{number:4} {fault.__name__:28} step {self.saved_step():6} after {time.monotonic() - began:5.1f} s"
            )
        for node in self.nodes:
            node.signal(signal.SIGTERM)
        assert [node.wait() for node in self.nodes] == [143] * NODES, self.nodes
        self.lab.wait_empty()
        return self.saved_step()

    def saved_step(self):
        return max((int(path.stem[5:]) for path in self.lab.folder.glob("saved/step-*")), default=0)

    def lost_steps(self):
        """Every step is saved, so a round that starts before the last saved one announces some a second time."""
        text = "".join(agent.stdout for agent in self.lab.agents)
        saved = sorted(map(int, re.findall(r"saved step (\d+):", text)))
        repeated = [step for step, following in itertools.pairwise(saved) if step == following]
        # A rank that wakes from a freeze may finish saving one step after its successor has redone it.
        redone_after_freeze = {int(step) + 1 for step in re.findall(r"start at step (\d+)", text)}
        excused = [step for step in repeated if step in redone_after_freeze][: self._long_freezes]
        return [step for step in repeated if step not in excused]

    def kill_worker(self, signum=signal.SIGKILL):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.rng.choice(wait_until(self._workers, "a worker", RECOVERY_TIMEOUT_S)).send_signal(signum)

    def crash_worker(self):
        self.kill_worker(signal.SIGSEGV)

    def kill_two_workers_in_a_row(self):
        self.kill_worker()
        time.sleep(self.rng.uniform(0, 0.3))  # so that the second lands anywhere in the restart
        self.kill_worker()

    def kill_agent(self):
        self._take_node().signal(signal.SIGKILL)

    def kill_node(self):
        self._take_node().signal_node(signal.SIGKILL)

    def drain_node(self):
        node = self._take_node()
        node.signal(signal.SIGTERM)
        assert node.wait() == 143, node

    def freeze_node_briefly(self):
        self._freeze(self.rng.choice(self.nodes).signal_node, self.rng.uniform(0.1, LEASE_S / 2))

    def freeze_node_past_its_lease(self):
        self._long_freezes += 1
        self._freeze(self.rng.choice(self.nodes).signal_node, LEASE_S + self.rng.uniform(0, 2))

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

    def _take_node(self):
        return self.nodes.pop(self.rng.randrange(len(self.nodes)))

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
            name = f"--node-name={next(self._names)}"
            self.nodes.append(
                self.lab.start(*self._flags, name, EXAMPLE, "saved", "--steps=1000000000", "--save-every=1")
            )

    def _wait_for_progress(self):
        goal = self.saved_step() + 10

        def progressed():
            assert all(node.process.poll() is None for node in self.nodes), self.nodes
            return self.saved_step() >= goal

        wait_until(progressed, lambda: f"step {goal} from {self.nodes}", RECOVERY_TIMEOUT_S)


def survive(lab, etcd, faults, seed, log):
    """Fails unless the job lost no saved step, left no process, and ended with an undisturbed run's weights."""
    import torch

    storm = Storm(lab, etcd, seed)
    step = storm.run(faults, log)
    assert storm.lost_steps() == []
    undisturbed = lab.start(EXAMPLE, "undisturbed", f"--steps={step}", f"--save-every={step}")
    assert undisturbed.wait(600) == 0, undisturbed
    ours, wanted = (
        torch.load(lab.folder / name / f"step-{step:09}.pt")["model"] for name in ("saved", "undisturbed")
    )
    torch.testing.assert_close(ours, wanted, rtol=1e-6, atol=1e-8)
    log(
        f"{faults} faults, {step} steps: no saved step lost, no process left, weights as in an undisturbed run"
    )
