"""From a seed to a job without etcd, a storm of faults around its coordinator, and the calm after it."""

import functools
import math
import random
import signal

from elaunch.agent.rules import Requested
from elaunch.rendezvous.protocol.records import Budget
from tests.simulation.moving.world import MovingWorld
from tests.simulation.violation import Violation
from tests.simulation.workers import Script

SIZES = [(1, 2), (1, 2), (2, 2), (1, 3), (1, 3), (2, 3), (3, 3), (1, 4), (2, 4), (1, 5), (1, 7)]
JOIN_TIMEOUT_S = 90


def run_seed(seed, transcript=None):
    """Raises `Violation`, or whatever the rules raise."""
    storm = Storm(seed, transcript)
    storm.rage()
    storm.converge()
    return storm.world


class Storm:
    def __init__(self, seed, transcript):
        rng = self.rng = random.Random(f"moving {seed}")
        ttl_s = self.ttl_s = rng.choice((2, 2, 5))
        script = Script(
            ends_at=rng.choice((math.inf, math.inf, math.inf, rng.uniform(0, 4 * ttl_s))),
            step_s=rng.choice((None, 0.1)),
            stop_s=rng.choice((0.02, 0.5, 1000)),
            follows=rng.random() < 0.3,
            grace_s=rng.choice((0, 1, 3)) * ttl_s,
        )
        world = self.world = MovingWorld(
            *rng.choice(SIZES),
            seed=seed,
            script=script,
            transcript=transcript,
            drift=rng.choice((0, 0.01)),
            fan_out=2,
            max_listed_nodes=rng.choice((32, 32, 32, 3)),
            page_nodes=2,
            budget=Budget(rng.choice((0, 9, 9, 9))),
            lease_ttl_s=ttl_s,
            quiet_window_s=rng.choice((0, 0.2 * ttl_s)),
            last_call_timeout_s=ttl_s,
            join_timeout_s=JOIN_TIMEOUT_S,
            takeover_delay_s=3 * ttl_s,
            cool_down_s=0.1,
        )
        world.latency_s = rng.choice((0.004, 0.004, 0.01 * ttl_s))
        world.proxied = rng.random() < 0.15
        world.note("settings", f"{world.settings} {script} proxied={world.proxied}")
        self.calm_at = 0.0
        self._hidden_until = 0.0  # when all nodes will be awake and in reach of each other again
        self._truce_until = 0.0  # while a replacement at the endpoint learns of the job
        self._unproven = []  # the agents whose end others may have no proof of
        self._strikes = rng.randint(1, 6)

    def rage(self):
        rng, world, size = self.rng, self.world, self.world.settings.size
        world.start(hosts_coordinator=True)
        for _ in range(rng.randint(max(2, size.smallest), size.max_nodes + 1) - 1):
            world.at(rng.random() ** 6 * self.ttl_s, world.start)
        world.at(self._lasts(rng.uniform(0.4, 1 + self.ttl_s)), self._strike)
        self._lasts(self.ttl_s)
        while world.now <= self.calm_at:
            world.run(self.calm_at - world.now + 0.001)
        for agent in world.agents:
            agent.fuse = None
        world.note("world", "the faults are over", "!")

    def converge(self):
        world = self.world
        if world.run_until(self._is_whole, JOIN_TIMEOUT_S / 2, 0.5) == math.inf and not self._may_stall():
            raise Violation("converges", f"{world.alive} are alive, but {world.running or 'none'} run")
        world.script.ends_at = min(world.script.ends_at, world.now)
        for agent in world.alive:
            if agent.crew:
                agent.crew.finish()
        if not world.running:  # Nothing is learned from waiting out the join time-out.
            for agent in world.alive:
                agent.signal()
        if world.run_until(lambda: not world.alive, 2 * JOIN_TIMEOUT_S, 0.5) == math.inf:
            raise Violation("converges", f"{world.alive} never exit")

    def _is_whole(self):
        world = self.world
        if not (able := [agent for agent in world.alive if not agent.rules.exit_signal]):
            return True
        # A newcomer finds the job only through the endpoint.
        known = [
            agent
            for agent in able
            if agent.participant.run.id is not None or (world.endpoint and world.endpoint.alive)
        ]
        running = [agent for agent in able if agent.crew and agent.crew.alive and not agent.crew.told]
        rounds = {agent.crew.round for agent in running}
        is_over = world.checks.verdicts or world.script.ends_at < math.inf
        size = world.settings.size.fit(len(known))
        size = min(size, 1) if world.job and world.job.sizes.refused else size
        return is_over or (len(rounds) <= 1 and len(running) >= size)

    def _may_stall(self):
        """Whether so many voters are gone without proof that the rest must take them for a job of their own."""
        replicas = [agent.standing.replica for agent in self.world.alive if agent.standing.replica]
        alive, endpoint = {agent.id for agent in self.world.alive}, self.world.endpoint
        if not any(alive & replica.everyone.keys() for replica in replicas) and not (
            endpoint and endpoint.alive
        ):
            return True  # Nodes without a vote need an agent at the endpoint.
        unproven = {agent.id for agent in self.world.agents if not agent.alive and agent in self._unproven}
        for voters in (voters for replica in replicas for voters in replica.electorates):
            ids = {member.id for member in voters}
            if ids & unproven and len(ids & alive) <= len(ids & unproven):
                return True
        return False

    def _lasts(self, duration_s):
        self.calm_at = max(self.calm_at, self.world.now + duration_s)
        return duration_s

    def _hides(self):
        """Returns how long a node is out of reach. That is mostly around a lease, where the races are."""
        duration_s = self.ttl_s * self.rng.choice((0.4, 1.3, 1.3, 2, 3, 5)) * self.rng.uniform(0.5, 1)
        self._hidden_until = max(self._hidden_until, self.world.now + duration_s)
        self._unproven += [agent for agent in self.world.alive if agent.rules.exit_signal]
        self._unproven += [
            each for each in self.world.agents if self.world.now < each.ended_at + 1 < math.inf
        ]
        return self._lasts(duration_s)

    def _strike(self):
        """Hits a node now, and perhaps another between two of its next commands."""
        rng, world = self.rng, self.world
        if alive := world.alive:
            self._hit(
                rng.choice(FAULTS), world.host if world.host and rng.random() < 0.6 else rng.choice(alive)
            )
            if rng.random() < 0.5:
                victim = rng.choice(alive)
                victim.fuse = [
                    rng.randrange(25),
                    functools.partial(self._hit, rng.choice(SUDDEN_FAULTS), victim),
                ]
        self._strikes -= 1
        if self._strikes:
            world.after(
                self._lasts(rng.choice((0.02, 0.3, 1.3, 3)) * self.ttl_s * rng.random()), self._strike
            )

    def _hit(self, fault, agent):
        if agent.alive and self.world.now >= self._truce_until:
            fault(self, agent)

    def _note_end(self, agent, may_prove):
        """Lifelines take a moment to be made, and do not outlast every split."""
        world = self.world
        is_watched = len(agent.held_lifelines) + 1 >= sum(1 for other in world.alive if other.lifelines)
        is_settled = (
            world.running and world.now > max(world.running[0].crew.started_at, self._hidden_until) + 1
        )
        if not (may_prove and is_watched and is_settled):
            self._unproven.append(agent)

    def _kill(self, agent):
        self._note_end(agent, not self.world.proxied)
        agent.crash()
        self._replace(agent)

    def _power_off(self, agent):
        self._note_end(agent, False)
        agent.crash(powered=False)
        self._replace(agent)

    def _kill_several(self, agent):
        for each in [agent, *self.rng.sample(self.world.alive, len(self.world.alive) // 2)]:
            self._hit(Storm._kill, each)

    def _drain(self, agent):
        self._note_end(agent, True)
        agent.signal(signal.SIGTERM)
        self.world.after(self._lasts(self.world.script.grace_s + 3), self._replace, agent)

    def _replace(self, agent):
        self._lasts(0)
        if self.rng.random() < 0.6:
            delay_s = 0.01 + self.rng.random() ** 2 * 2 * self.ttl_s
            self.world.after(self._lasts(delay_s), self._start_replacement, agent, self.rng.random() < 0.2)

    def _start_replacement(self, agent, is_blind):
        world = self.world
        if not agent.owns_endpoint or agent.alive:
            world.start()
        elif not is_blind and world.now < self._hidden_until + self.ttl_s:
            world.after(self._lasts(self.ttl_s), self._start_replacement, agent, False)
        else:
            world.checks.blind_replacement |= is_blind
            self._truce_until = world.now + (0 if is_blind else 1.5 * self.ttl_s)
            agent.owns_endpoint = False
            # A machine that has lost power takes a while to answer again.
            world.after(self._lasts(0 if agent.powered else self.ttl_s), self._boot, agent, is_blind)

    def _boot(self, agent, is_blind):
        self.world.endpoint = None  # It refuses from here on.
        self._truce_until = self.world.now + (0 if is_blind else 3 * self.ttl_s)
        delay_s = self._lasts(0.01 if agent.powered else 0.5 * self.ttl_s)
        self.world.after(delay_s, functools.partial(self.world.start, hosts_coordinator=True))

    def _join(self, _):
        self.world.start()

    def _freeze(self, agent):
        agent.freeze(self._hides())

    def _cut_off(self, agent):
        self.world.cut_off(agent, self._hides(), self._kind())

    def _split(self, agent):
        agents = self.world.agents
        some = [each for each in agents if each is agent or self.rng.random() < 0.35]
        self.world.split(some, [each for each in agents if each not in some], self._hides(), self._kind())

    def _cut_pairs(self, agent):
        """Some nodes still reach both sides."""
        others = self.rng.sample(self.world.alive, self.rng.randint(1, len(self.world.alive)))
        self.world.split([agent], others, self._hides(), self._kind())

    def _kind(self):
        return "rejected" if self.rng.random() < 0.3 else "silent"

    def _fail_worker(self, agent):
        if agent.crew:
            agent.crew.fail()

    def _request(self, agent):
        agent.post(Requested(self.rng.choice(("restart", "restart", "stop")), "an operator asked"))


SUDDEN_FAULTS = [Storm._kill, Storm._kill, Storm._power_off, Storm._freeze, Storm._cut_off, Storm._split]
FAULTS = [
    *SUDDEN_FAULTS,
    *[Storm._cut_off, Storm._split, Storm._drain, Storm._join, Storm._fail_worker] * 2,
    Storm._cut_pairs,
    Storm._kill_several,
    Storm._request,
]
