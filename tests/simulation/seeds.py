"""From a seed to a job, a storm of faults, and the calm in which the job must converge."""

import functools
import math
import random
import signal
from dataclasses import replace

import msgspec

from elaunch.agent.rules import Requested
from elaunch.rendezvous.protocol.policy.sizes import TRIES
from elaunch.rendezvous.protocol.records import Budget, Size
from tests.simulation.checks import REPORT_LIMIT_S, Violation
from tests.simulation.workers import Script
from tests.simulation.world import World

SIZES = [(1, 1), (1, 2), (1, 2), (1, 3), (2, 2), (2, 2), (2, 3), (2, 3), (2, 4), (2, 4, 2), (3, 3)]
DEEP_SIZES = [(4, 4), (1, 4), (2, 5), (2, 7), (8, 8)]  # with two children a node: three levels, or four
DRIFT = 0.01
CONVERGENCE_LIMIT_S = 150
_POLL_S = 0.5


def run_seed(seed, transcript=None):
    """Raises `Violation`, or whatever the rules raise."""
    storm = Storm(seed, transcript)
    if (
        storm.rng.random() < 0.15
        and not storm.world.settings.embedded
        and storm.world.settings.size.max_nodes > 1
    ):
        storm.drizzle()
    else:
        storm.rage()
    storm.converge()
    return storm.world


class Storm:
    def __init__(self, seed, transcript):
        rng = self.rng = random.Random(seed)
        ttl_s = self.ttl_s = rng.choice((2, 5, 5))
        self._operator_rng = random.Random(f"operator {seed}")
        script = Script(
            ends_at=rng.choice((math.inf, math.inf, rng.uniform(0, 3 * ttl_s))),
            step_s=rng.choice((None, 0.03, 0.3)),
            stop_s=rng.choice((0.02, 0.02, 0.5, 1000)),
            follows=rng.random() < 0.5,
            health_check_s=rng.choice((None, None, 0.2)),
            grace_s=rng.choice((0, 1, 1.5)) * ttl_s,
        )
        world = self.world = World(
            *rng.choice(DEEP_SIZES if rng.random() < 0.2 else SIZES),
            seed=seed,
            script=script,
            transcript=transcript,
            drift=rng.choice((0, DRIFT)),
            fan_out=2,
            max_listed_nodes=rng.choice((1, 3, 32)),
            page_nodes=2,
            embedded=rng.random() < 0.2,
            budget=Budget(
                rng.choice((0, 1, 9, 9)),
                rng.choice((None, 4.0)),
                (42,),
                self._operator_rng.choice((None, None, None, ttl_s, 4 * ttl_s)),
            ),
            lease_ttl_s=ttl_s,
            quiet_window_s=0.2 * ttl_s,
            last_call_timeout_s=ttl_s,
            join_timeout_s=rng.choice((2, 6)) * ttl_s,
            takeover_delay_s=rng.choice((1.5, 3)) * ttl_s,
            cool_down_s=ttl_s,
            preflight=seed % 8 == 7,
            preflight_timeout_s=ttl_s,
        )
        world.latency_s = rng.choice((0.004, 0.004, 0.02 * ttl_s))
        self._late_arrivals = []
        self._vary_sizes(seed)
        world.note("settings", f"{world.settings} {script}")
        self.calm_at = 0.0
        self._ranked = rng.random() < 0.1
        self._free_ranks = list(range(world.settings.size.max_nodes))

    def _vary_sizes(self, seed):
        """Give the job a list of sizes, a script that refuses some, or a --restart-file."""
        rng, world, script = random.Random(f"sizes {seed}"), self.world, self.world.script
        size = world.settings.size
        script.shows_steps, script.saves_file = rng.random() < 0.5, rng.random() < 0.3
        if seed % 8 == 4 and size.unit == 1 and size.max_nodes - size.min_nodes > 1:
            sizes = list(range(size.min_nodes, size.max_nodes + 1))
            sizes.remove(rng.choice(sizes[1:-1]))
            world.settings = replace(world.settings, size=Size(sizes[0], sizes[-1], allowed=tuple(sizes)))
        if seed % 4 == 2 and size.min_nodes < size.max_nodes:
            script.refuses = (rng.randint(size.min_nodes + 1, size.max_nodes),)
            # Under a restart window, a job that starts at a refused size would fail for ever.
            world.settings = replace(
                world.settings, budget=msgspec.structs.replace(world.settings.budget, window_s=None)
            )
            script.start_s = rng.choice((0.01, 0.3))
            self._late_arrivals = [rng.uniform(0.3, 2) * self.ttl_s for _ in range(rng.randint(1, 3))]

    def rage(self):
        rng, world, size = self.rng, self.world, self.world.settings.size
        self._start(hosts_coordinator=world.settings.embedded)
        for _ in range(rng.randint(size.smallest, size.max_nodes + (size.max_nodes != 4)) - 1):
            world.at(rng.random() ** 6 * self.ttl_s, self._start)
        for delay_s in self._late_arrivals:
            world.after(self._lasts(delay_s), self._start)
        self._lasts(self.ttl_s * 0.5)
        time = rng.uniform(0, 0.6) * self.ttl_s
        for _ in range(rng.randint(1, 5)):
            world.at(time, self._strike)
            self.calm_at = max(self.calm_at, time)
            time += rng.choice((0.02, 0.3, 1.5)) * self.ttl_s * rng.random()
        self._plan_operator()
        if world.preflight:
            world.at(rng.random() * self.ttl_s / 4, self._spoil_a_node)
        world.run(self.ttl_s)
        while world.now <= self.calm_at:
            world.run(self.calm_at - world.now + 0.001)
        for agent in world.agents:
            agent.fuse = None
        world.note("world", "the faults are over", "!")

    def _spoil_a_node(self):
        """One that no test has seen yet, so that none can have passed it."""
        if untested := [agent for agent in self.world.alive if not agent.tested_with]:
            self.rng.choice(untested).defect = self.rng.choice((None, "slow", "wrong", "cut off"))

    def _plan_operator(self):
        rng, world = self._operator_rng, self.world

        def on_any_node(action):
            if world.alive:
                action(rng.choice(world.alive))

        def give_orders():
            on_any_node(lambda agent: agent.order(rng.choice(("resume", "resume", "resume", "stop"))))
            if world.job and world.job.standby:
                self._lasts(0)
            world.after(2 * self.ttl_s * rng.random(), give_orders)

        if pauses := rng.random() < 0.15:
            pause = Requested("pause", "an operator asked")
            world.at(self.calm_at * rng.random(), on_any_node, lambda agent: agent.post(pause))
        if pauses or world.settings.budget.hold_s:
            give_orders()
        if rng.random() < 0.05:
            left_s = self._lasts(self.calm_at + world.script.grace_s + 1) - self.calm_at * rng.random()
            world.at(0.01, on_any_node, lambda agent: agent.limit_time(max(left_s, world.script.grace_s)))

    def drizzle(self):
        """Only the coordinator has trouble, or only a firewall, so a round of two or more must go on untouched."""
        rng, world, size = self.rng, self.world, self.world.settings.size
        world.script.ends_at, world.script.refuses = math.inf, ()
        for _ in range(size.max_nodes):
            self._start()
        if world.run_until(self._is_whole, CONVERGENCE_LIMIT_S) == math.inf:
            raise Violation("converges", "the job never starts")
        faults = COORDINATOR_FAULTS
        if rng.random() < 0.15:
            faults, world.latency_s = [Storm._reject_from_peers], min(world.latency_s, 0.04)
        elif rng.random() < 0.15:
            self._go_back_a_round()
        world.run(0.3)
        crews = [agent.crew for agent in world.running]
        if rng.random() < 0.6:
            self._start()
        for _ in range(rng.randint(1, 3)):
            world.run(rng.random() * self.ttl_s)
            rng.choice(faults)(self, rng.choice(world.alive))
        world.run(max(0, self.calm_at - world.now) + 2 * self.ttl_s)
        if any(crew.told or not crew.alive for crew in crews):
            raise Violation("no needless restart", "every member could confirm the round, and yet it ended")

    def _go_back_a_round(self):
        world = self.world
        copy = world.coordinator.keys.copy()
        world.running[-1].post(Requested("restart", "an operator asked"))
        if world.run_until(lambda: world.job.round > 0 and world.running, CONVERGENCE_LIMIT_S) == math.inf:
            raise Violation("converges", "the job never restarts")
        job, crews = world.job, [agent.crew for agent in world.running]
        self._restore(copy)
        world.run(self.calm_at - world.now + 3 * self.ttl_s)
        if (world.job.run, world.job.round) != (job.run, job.round) or any(crew.told for crew in crews):
            raise Violation(
                "no needless restart", "the coordinator was started from a copy, and the round ended"
            )

    def converge(self):
        world = self.world
        if world.run_until(self._is_whole, CONVERGENCE_LIMIT_S, _POLL_S) == math.inf:
            raise Violation("converges", f"{world.alive} are alive, but {world.running or 'none'} run")
        if world.script.ends_at == math.inf:
            world.script.ends_at = world.now
            for agent in world.alive:
                if agent.crew:
                    agent.crew.finish()
        if world.run_until(lambda: not world.alive, CONVERGENCE_LIMIT_S, _POLL_S) == math.inf:
            raise Violation("converges", f"{world.alive} never exit")
        for agent in world.agents:
            if agent.finished and agent.finished.problem:
                self._check_giving_up(agent)

    def _is_whole(self):
        """Whether the job runs on as many nodes as it can, or there is nothing left to wait for."""
        world = self.world
        bad = world.job.bad_nodes if world.job else ()
        staying = [agent for agent in world.alive if not agent.rules.exit_signal and agent.id not in bad]
        size = world.settings.size.fit(len(staying))
        refusal = world.job.sizes.refused.get(size) if world.job else None
        if size in world.script.refuses or (refusal and refusal.count >= TRIES):
            size = 1  # Any size that the script takes will do.
        runs = len(world.running) >= size and len(world.running) not in world.script.refuses
        return not size or world.script.ends_at < math.inf or runs

    def _check_giving_up(self, agent):
        world, time, problem = self.world, agent.finished_at, agent.finished.problem
        company = [other for other in world.agents if other.finished_at >= time and other.finished]
        if problem == "config":
            excused = self._ranked
        elif agent.participant.record.out_of_time:
            excused = True
        elif problem == "node":
            excused = agent.crew.never_reports
        elif problem == "expired":
            excused = time < self.calm_at + 2 * self.ttl_s or (agent.crew and agent.crew.never_reports)
        else:
            recent = time < self.calm_at + 3 * self.ttl_s + 2
            too_few = not world.settings.size.fit(sum(not other.rules.exit_signal for other in company))
            excused = (
                recent or too_few or "failed preflight" in agent.finished.why or not world.coordinator.hosted
            )
        if not excused:
            raise Violation("converges", f"{agent} gave up in the calm: {agent.finished.why}")

    def _lasts(self, duration_s):
        self.calm_at = max(self.calm_at, self.world.now + duration_s)
        return duration_s

    def _duration_s(self):
        """Mostly around a lease, where the races are."""
        return self._lasts(self.ttl_s * self.rng.choice((0.6, 1.3, 1.3, 2, 2, 6)) * self.rng.uniform(0.5, 1))

    def _start(self, name=None, hosts_coordinator=False):
        self._lasts(0)
        rank = self._free_ranks.pop(0) if self._ranked and self._free_ranks else None
        return self.world.start(name, hosts_coordinator=hosts_coordinator, node_rank=rank)

    def _strike(self):
        """Hits a node now, or between two of its next commands."""
        rng, world = self.rng, self.world
        if not (alive := world.alive):
            self._join(None)
            return
        agent = world.lead if world.lead in alive and rng.random() < 0.3 else rng.choice(alive)
        fault = functools.partial(rng.choice(FAULTS), self, agent)
        if rng.random() < 0.4:
            victim = rng.choice(alive)
            victim.fuse = [rng.randrange(6), functools.partial(rng.choice(SUDDEN_FAULTS), self, victim)]
        fault()

    def _crash(self, agent):
        if agent.alive:
            agent.crash(powered=self.rng.random() < 0.6)
            self._replace(agent)

    def _crash_all(self, _):
        for agent in self.world.alive:
            self._crash(agent)

    def _replace(self, agent):
        self._lasts(0)
        if self.rng.random() < 0.7:
            if agent.settings.node_rank is not None:
                self._free_ranks.append(agent.settings.node_rank)
            delay_s = self._lasts(0.01 + self.rng.random() ** 2 * 2 * self.ttl_s)
            self.world.after(delay_s, self._start, agent.name + "'", agent.hosts_coordinator)

    def _preempt(self, agent):
        agent.signal(self.rng.choice((signal.SIGTERM, signal.SIGTERM, signal.SIGINT)))
        if not agent.hosts_coordinator:
            self._replace(agent)
        self._lasts(self.world.script.grace_s)

    def _join(self, _):
        self._start()

    def _freeze(self, agent):
        agent.freeze(self._duration_s())

    def _cut(self, agent):
        agent.refused = self.rng.random() < 0.2
        agent.cut_from_coordinator(self._duration_s())

    def _cut_from_peers(self, agent):
        agent.cut_from_peers(self._duration_s())

    def _reject_from_peers(self, agent):
        agent.reject_from_peers(self._duration_s(), notices=self.rng.random() < 0.5)

    def _reject_from_everything(self, agent):
        agent.reject_from_everything(self._duration_s(), notices=self.rng.random() < 0.5)

    def _change_leaders(self, _):
        self.world.coordinator.change_leaders(self._duration_s())

    def _fill(self, _):
        self.world.coordinator.fill(self._duration_s())

    def _copy_and_restore(self, agent):
        if not self.world.settings.embedded:
            self.world.after(self._duration_s(), self._restore, self.world.coordinator.keys.copy())
            self._fail_worker(agent)

    def _restore(self, copy):
        down_s = self._lasts(self.ttl_s * self.rng.uniform(0.2, 2))
        self.world.coordinator.restore(copy, down_s, other_writes=self.rng.choice((0, 1000)))

    def _isolate(self, agent):
        agent.isolate(self._duration_s())

    def _cut_members(self, _):
        duration_s = self._duration_s()
        for agent in self.world.running or self.world.alive:
            agent.cut_from_coordinator(self._lasts(duration_s + self.rng.random()))
        return duration_s

    def _cut_round(self, agent):
        """The members keep each other, and may lose the rest."""
        duration_s, members = self._cut_members(agent), self.world.running
        if self.rng.random() < 0.5:
            for other in [*self.world.alive, self._start()]:
                if other not in members and self.rng.random() < 0.7:
                    other.cut_from_peers(duration_s)

    def _cut_branch(self, agent):
        """A member and its parent keep each other. They lose the coordinator, and another neighbour of the parent."""
        duration_s, members = self._duration_s(), self.world.running
        if len(members) > 2:
            parent = members[members[-1].crew.placement.neighbours[0][0]]
            members[-1].cut_from_coordinator(duration_s)
            parent.cut_from_coordinator(duration_s)
            agent = members[parent.crew.placement.neighbours[0][0]]
        agent.cut_from_peers(duration_s)

    def _outage(self, _):
        self.world.coordinator.go_down(self._duration_s())

    def _lose_messages(self, agent):
        agent.lose_messages(self._duration_s())

    def _stall_watches(self, agent):
        agent.stall_watches(self._lasts(min(self._duration_s(), self.ttl_s * 1.5)))

    def _compact(self, _):
        self.world.coordinator.compact(self._lasts(self.ttl_s * self.rng.random()))

    def _fail_worker(self, agent):
        if agent.crew:
            agent.crew.fail(self.rng.choice((1, 1, 1, 1, -signal.SIGKILL, 42)))
        if self.rng.random() < 0.3:
            agent.healthy = False
            self.world.after(self._lasts(self.ttl_s * self.rng.random()), setattr, agent, "healthy", True)
            self._lasts(self.ttl_s + 5)

    def _withhold_report(self, agent):
        if agent.crew and agent.crew.alive:
            self.world.note(agent.name, "will never report", "!")
            agent.crew.never_reports = True
            agent.post(Requested("restart", "an operator asked"))
            self._lasts(self.world.script.grace_s + REPORT_LIMIT_S)

    def _request(self, agent):
        agent.post(Requested(self.rng.choice(("restart", "restart", "stop")), "an operator asked"))


SUDDEN_FAULTS = [Storm._crash, Storm._crash, Storm._freeze, Storm._cut, Storm._isolate, Storm._lose_messages]
COORDINATOR_FAULTS = [
    Storm._cut,
    Storm._cut_members,
    Storm._outage,
    Storm._lose_messages,
    Storm._stall_watches,
    Storm._compact,
    Storm._change_leaders,
    Storm._fill,
]
FAULTS = [
    *SUDDEN_FAULTS,
    *COORDINATOR_FAULTS,
    *[Storm._fail_worker] * 6,
    *[Storm._preempt, Storm._join, Storm._cut_round] * 2,
    Storm._crash_all,
    Storm._cut_from_peers,
    Storm._cut_branch,
    Storm._reject_from_peers,
    Storm._reject_from_everything,
    Storm._copy_and_restore,
    Storm._request,
    Storm._withhold_report,
]
