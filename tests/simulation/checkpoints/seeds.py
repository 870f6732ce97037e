"""From a seed to a job that saves, a storm of faults, and the calm in which all must be stored."""

import contextlib
import errno
import math
import random
import signal
from dataclasses import replace

from elaunch.agent.checkpoints.rules.messages import PinStep
from elaunch.agent.rules import Ordered, Requested
from elaunch.checkpoint.layout import Claim, step_name
from elaunch.checkpoint.records import CheckpointId, WritingRun
from elaunch.checkpoint.repository import Repository
from elaunch.rendezvous.protocol.records import Amendment, Budget, Order
from tests.simulation.checkpoints.agent import CheckpointingAgent
from tests.simulation.checkpoints.holder import write_arguments
from tests.simulation.checkpoints.promises import DEADLINES, LONGEST_WAIT_S, Promises, whole_in
from tests.simulation.checkpoints.script import Training
from tests.simulation.checkpoints.storage import MemoryStorage
from tests.simulation.violation import Violation
from tests.simulation.workers import Script
from tests.simulation.world import World

SIZES = [(1, 1), (1, 1), (1, 1), (1, 2), (1, 2), (2, 2), (2, 2), (1, 3), (2, 3)]
LEASE_S = 10
READS, WRITES = ("get", "list"), ("put", "delete")
STORAGE_ERRORS = [
    *((READS, errno.EIO), (("get",), errno.EACCES), (READS + WRITES, errno.EIO), (WRITES, errno.EROFS)),
    *((("put",), errno.ENOSPC), (("put",), errno.EIO), (("delete",), errno.EPERM)),
]

_CATCH_UP_S = 150
_POLL_S = 0.5


def run_seed(seed, transcript=None, kind=None):
    """Raise `Violation`, or whatever the rules raise."""
    storm = (kind or Storm)(seed, transcript)
    with contextlib.suppress(AnotherRun):
        storm.rage()
        storm.calm_down()
        storm.end()
    return storm.world


class AnotherRun(Exception):
    """All nodes were lost, and the job that came after has a default folder of its own."""


class CheckpointWorld(World):
    def __init__(self, seed, transcript, rng):
        budget = Budget(rng.choice((1, 99, 99)), None, (), rng.choice((None, None, 40.0)))
        script = Script(stop_s=0.02, follows=rng.random() < 0.5, grace_s=6)
        timing = {"lease_ttl_s": LEASE_S, "quiet_window_s": 0.3, "join_timeout_s": 30, "cool_down_s": 4}
        size, workers = rng.choice(SIZES), rng.choice((1, 1, 2))
        super().__init__(
            *size, seed=seed, script=script, transcript=transcript, budget=budget, workers=workers, **timing
        )
        self.training = Training(
            rng.choice((0.7, 1.5)), *(rng.random() < share for share in (0.3, 0.3, 0.7)), math.inf
        )
        self.training.in_background = seed % 4 == 1
        self.folder = rng.choice((b"/folder", b"/folder", b"s3://bucket")) if rng.random() < 0.85 else None
        self.has_secret, self.copies, self.every_s = (
            rng.random() < 0.75,
            rng.choice((1, 2, 2)),
            rng.choice((0, 3, 20)),
        )
        self.keep_every = 3 if seed % 10 == 7 else None
        self.most_buffers = rng.choice((*[math.inf] * 10, 0, 2, 4))
        self.copy_s, self.storage_s = rng.choice((0.05, 1.5)), rng.choice((0.02, 0.02, 0.3))
        self.storage = MemoryStorage(self.rng)
        self.storage.has_exclusive_put = self.folder != b"s3://bucket"
        self.diverged_rounds, self.poisoned = set(), set()  # rank 0's share of these checkpoints has NaN
        self.steps, self.highest_step = {}, 0
        self.crashes_on_purpose = self.memory_was_damaged = False
        self.is_harmless = True  # no fault so far excuses a last save that is not stored
        self.promises = Promises(self)
        self._elsewhere, self._folder_in_use = {}, None
        if transcript is not None:
            shown = ("folder", "has_secret", "copies", "every_s", "keep_every", "most_buffers")
            self.note("settings", f"{self.settings} {self.training} { {k: vars(self)[k] for k in shown} }")

    def start(self, name=None):
        self.agents.append(
            agent := CheckpointingAgent(self, replace(self.settings, name=f"n{len(self.agents)}"), False)
        )
        agent.turn()
        return agent

    def is_poisoned(self, checkpoint, rank):
        return rank == 0 and checkpoint in self.poisoned

    def holder_of(self, peer):
        return next(a for a in self.agents if a.id == peer.node or a.name == peer.endpoint.host).holder

    def check_folder(self, path):
        self._folder_in_use = self._folder_in_use or path
        if path != self._folder_in_use:
            raise AnotherRun

    def storage_at(self, place, holder):
        return self.storage_at_path(place.path, holder)

    def storage_at_path(self, path, holder):
        if path.startswith((b"/folder", b"/checkpoints", b"s3://")):
            self.check_folder(path)
            return self.storage
        key = path, holder if path in (b"/full", b"/rescued") else None
        return self._elsewhere.setdefault(key, MemoryStorage(self.rng, 0 if path == b"/full" else None))


class Storm:
    def __init__(self, seed, transcript):
        self.rng = random.Random(f"checkpoints {seed}")
        self.world = CheckpointWorld(seed, transcript, self.rng)
        self.storage, self.calm_at = self.world.storage, 0.0
        self._stays_broken = False

    def rage(self):
        rng, world, size = self.rng, self.world, self.world.settings.size
        if world.folder and rng.random() < 0.5:
            self._leave_earlier_run()
        if rng.random() < 0.2 and not world.keep_every:
            self.storage.capacity = (
                self.storage.used() + size.max_nodes * world.settings.workers * rng.choice((2, 3))
            )
        for _ in range(rng.randint(size.min_nodes, size.max_nodes + 1)):
            world.start()
        time = rng.choice((0, 3, 3)) * rng.random()
        for _ in range(rng.randint(1, 4)):
            world.at(time, self._strike)
            self.calm_at = time
            time += rng.choice((0.05, 1, 4)) * rng.random()
        while world.now <= self.calm_at:
            world.run(min(self.calm_at - world.now + 0.001, 30))
            if not any(agent.holder.alive for agent in world.agents) and world.now > time:
                break

    def calm_down(self):
        """Wait until storage has caught up, since every failed write is tried again."""
        world = self.world
        wanted = max(filter(None, (agent.shown.safe for agent in world.alive)), default=None)
        if not wanted or self._stays_broken or self.storage.capacity is not None or self.rng.random() < 0.6:
            return

        def is_settled():
            safe = [
                agent.shown.safe for agent in world.alive if agent.shown.safe and agent.shown.safe >= wanted
            ]
            return not safe or any(each >= wanted for each in world.promises.ever_whole)

        if world.run_until(is_settled, _CATCH_UP_S, _POLL_S) == math.inf and not world.memory_was_damaged:
            raise Violation(DEADLINES, f"{wanted} is safe, and {_CATCH_UP_S} s of calm have not stored it")

    def end(self):
        rng, world = self.rng, self.world
        if rng.random() < 0.2:
            rng.choice((self._fail_storage, self._break_storage))()
        ending = rng.choice(("success", "success", "signal", "stop"))
        world.training.last_step = world.highest_step + 1
        for agent in world.alive:
            if ending == "signal":
                world.after(rng.random() ** 3, agent.signal)
            elif ending == "stop":
                agent.post(Requested("stop", "an operator asked"))
        for second in range(3 * LONGEST_WAIT_S):
            if not any(agent.holder.alive for agent in world.agents):
                return
            if second % 4 == 3:
                world.promises.check_waits()
            for agent in world.alive:
                agent.order("resume" if ending == "success" else "stop")
                if second == 70:  # a job that cannot read its checkpoint fails round after round
                    world.is_harmless = False
                    agent.signal()
            world.run(1)
        raise Violation(DEADLINES, f"{[a for a in world.agents if a.holder.alive]} never exit")

    def _leave_earlier_run(self):
        """Put a run's checkpoints in the folder, with a copy and a link from another folder, and a user's file."""
        rng, world, repository = self.rng, self.world, Repository(self.storage)
        own = WritingRun("0000000a", 2, "job", "0000000c")
        other = WritingRun("0000000b", 1, "job", "0000000c")
        world_size = rng.choice((1, 2))
        for run, serial in [(other, 1), (own, 1), (own, 2), (own, 3)][rng.randrange(4) :]:
            checkpoint = CheckpointId(run.generation, 0, serial, run.id, serial, world_size)
            for rank in range(world_size):
                repository.write(*write_arguments(checkpoint, run, rank))
            self.storage.files[name := step_name(checkpoint)]["notes.txt"] = b"mine"
            if run is other or rng.random() < 0.2:
                world.promises.foreign.add(name)
                if run is own:
                    self.storage.links.add(name)
        world.highest_step = 3
        repository.put_claim(
            Claim(own, "ended" if rng.random() < 0.96 else "writing", 0.0, "a host", "/folder")
        )

    def _lasts(self, duration_s):
        self.calm_at = max(self.calm_at, self.world.now + duration_s)
        return duration_s

    def _duration_s(self):
        return self._lasts(self.rng.choice((*[1, 3, 8] * 8, 75)) * self.rng.uniform(0.5, 1))

    def _strike(self):
        if self.rng.random() < 0.5 or not self.world.alive:
            self.rng.choice(STORAGE_FAULTS)(self)
        if self.world.alive and self.rng.random() < 0.8:
            self.rng.choice(NODE_FAULTS)(self, self.rng.choice(self.world.alive))

    def _fail_storage(self, duration_s=None):
        rng, world = self.rng, self.world
        verbs, code = rng.choice(STORAGE_ERRORS)
        self.storage.failing.append(fault := (verbs, code, rng.choice((1, 1, 0.15))))
        world.is_harmless = False
        world.note(
            "storage", f"fails {fault} for {(duration_s := duration_s or self._duration_s()):.1f} s", "!"
        )
        world.after(duration_s, self.storage.failing.remove, fault)

    def _break_storage(self):
        self._stays_broken = True
        self._fail_storage(math.inf)

    def _hang_storage(self):
        self.world.is_harmless = False
        self.storage.hangs += 1
        self.world.note("storage", "hangs", "!")
        self.world.after(self._duration_s(), lambda: setattr(self.storage, "hangs", self.storage.hangs - 1))

    def _garble_a_read(self):
        self.storage.garbles += 1

    def _damage_stored(self):
        promises = self.world.promises
        if (whole := whole_in(self.storage)) and len(promises.damaged_at) < 2:
            self.world.note("storage", f"damages {whole[-1]}", "!")
            self.world.is_harmless = False
            self.storage.files[step_name(whole[-1])]["rank-0.pickle"] = b"damaged"
            promises.damaged_at[whole[-1]] = self.world.now

    def _damage_memory(self, agent):
        if held := agent.holder.rules.state.holdings.all():
            self.world.note(agent.name, f"has {held[-1].checkpoint} damaged in memory", "!")
            self.world.memory_was_damaged, self.world.is_harmless = True, False
            agent.holder.damaged.add(held[-1].buffer.id)
            self._kill_worker(agent)

    def _kill_worker(self, agent):
        self._lasts(0.5)
        if agent.crew:
            agent.crew.fail(-signal.SIGKILL)

    def _crash_worker(self, agent):
        self.world.crashes_on_purpose = True
        for attempt in range(self.rng.choice((1, 3, 5))):
            self.world.after(self._lasts(0.3 * attempt), lambda: agent.crew and agent.crew.fail())

    def _diverge(self, agent):
        if agent.crew:
            self.world.note(agent.name, "diverges", "!")
            self.world.diverged_rounds.add(agent.crew.round)
            self.world.is_harmless &= self.storage.capacity is None  # the last finite step takes room
            self.world.after(self._lasts(8 * self.rng.random()), self._kill_worker, agent)

    def _roll_back(self, agent):
        """Do as elaunchctl does: have a node pin a stored step, and then ask for the amendment."""
        world = self.world
        if not (whole := whole_in(self.storage)) or not agent.holder.rules.state.memory.lineage:
            return
        name, id = step_name(self.rng.choice(whole)), f"{self.rng.getrandbits(32):08x}"

        def amend(error):
            amendment = Amendment(id, rollback=f"{name} {id}")
            if error or not agent.alive or not (job := agent.participant.run.job):
                return
            world.note(agent.name, f"rolls back to {name}", "!")
            if job.standby:
                world.checks.orders.add((job.run, job.round, "resume"))
                agent.post(Ordered(Order(job.run, job.round, "resume", "an operator asked", amendment)))
            else:
                agent.post(Requested("restart", "an operator asked", amendment))

        self._lasts(3)
        world.is_harmless = False  # a node that is leaving may hold a save that the job has given up
        agent.holder.run(agent.holder.rules.obey(PinStep(name)), amend)

    def _kill_holder(self, agent):
        self._lasts(0.5)
        agent.kill_holder()

    def _kill_node(self, agent):
        self.world.is_harmless = False
        agent.crash(powered=self.rng.random() < 0.8)
        if self.rng.random() < 0.7:
            self.world.after(self._lasts(2 * self.rng.random()), self.world.start)

    def _drain(self, agent):
        agent.signal()
        if self.rng.random() < 0.7:
            self.world.after(self._lasts(2 * self.rng.random()), self.world.start)

    def _join(self, _):
        self.world.start()

    def _freeze(self, agent):
        self.world.is_harmless = False
        agent.freeze(self._lasts(self.rng.choice((1, 1.5 * LEASE_S))))

    def _cut_from_peers(self, agent):
        self.world.is_harmless = False
        agent.cut_from_peers(self._duration_s())

    def _pause(self, agent):
        agent.post(Requested("pause", "an operator asked"))
        if self.rng.random() < 0.6:
            self.world.after(
                self._lasts(self.rng.choice((1, 5))), lambda: [a.order("resume") for a in self.world.alive]
            )


STORAGE_FAULTS = [
    *[Storm._fail_storage] * 6,
    Storm._hang_storage,
    Storm._garble_a_read,
    *[Storm._damage_stored] * 2,
]
NODE_FAULTS = [
    *[Storm._kill_worker, Storm._kill_node, Storm._drain] * 3,
    *[Storm._kill_holder, Storm._pause, Storm._diverge, Storm._roll_back] * 2,
    *(Storm._crash_worker, Storm._damage_memory, Storm._join, Storm._freeze, Storm._cut_from_peers),
]
