"""Virtual time, and the agents and the coordinator that live in it."""

import heapq
import itertools
import math
import random
from dataclasses import replace

from elaunch.agent.processes.restart_file import LOOK_EVERY_S
from elaunch.rendezvous.protocol.records import Size
from elaunch.rendezvous.protocol.settings import Settings
from tests.simulation.agent import Agent
from tests.simulation.checks import Checks
from tests.simulation.coordinator import Coordinator
from tests.simulation.transcript import describe
from tests.simulation.workers import Script

POLL_S = 0.05


class World:
    """`settings` are those of `Settings`, for every node. All chance comes from `seed`."""

    def __init__(
        self,
        min_nodes,
        max_nodes,
        unit=1,
        allowed=(),
        *,
        seed=0,
        script=None,
        transcript=None,
        drift=0.0,
        preflight=False,
        preflight_timeout_s=300.0,
        **settings,
    ):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.settings = Settings(
            "job", Size(min_nodes, max_nodes, unit, allowed), "the coordinator", **settings
        )
        self.preflight, self.preflight_timeout_s = preflight, preflight_timeout_s
        self.script = script or Script()
        self.transcript = transcript  # a list, or None to save the time
        self.latency_s = 0.004  # the most that a message takes one way
        self.drift = drift  # each agent's clock is fast or slow by this share
        self.agents = []
        self.restart_file = False  # whether it exists, on a file system that all nodes share
        self.checks = Checks(self)
        self.coordinator = Coordinator(self)
        self._queue = []
        self._order = itertools.count()

    def at(self, time, action, *args):
        heapq.heappush(self._queue, (time, next(self._order), action, args))

    def after(self, delay_s, action, *args):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._order), action, args))

    def send(self, action, *args):
        arrival = self.now + self.latency_s * self.rng.random()
        heapq.heappush(self._queue, (arrival, next(self._order), action, args))

    def run(self, duration_s):
        end, queue = self.now + duration_s, self._queue
        while queue and queue[0][0] <= end:
            self.now, _, action, args = heapq.heappop(queue)
            action(*args)
        self.now = end

    def run_until(self, condition, limit_s=300, poll_s=POLL_S):
        """The time that it took, or infinity."""
        began_at = self.now
        while not condition():
            if self.now - began_at >= limit_s:
                return math.inf
            self.run(poll_s)
        return self.now - began_at

    def note(self, who, what, arrow=" "):
        if self.transcript is not None:
            self.transcript.append(f"{self.now:9.3f} {who:>11} {arrow} {describe(what)}")

    def start(self, name=None, *, hosts_coordinator=False, preflight=None, **settings):
        name = name or f"n{len(self.agents)}"
        preflight = self.preflight if preflight is None else preflight
        agent = Agent(self, replace(self.settings, name=name, **settings), hosts_coordinator, preflight)
        self.agents.append(agent)
        if hosts_coordinator:
            self.coordinator.come_back_empty()
        agent.turn()
        return agent

    def cut_between(self, one, other):
        """How the network fails between just these two agents. In this world, a fault hits all of a node's paths."""
        return ""

    def set_restart_file(self, exists):
        self.restart_file = exists
        for agent in self.alive:
            self.after(LOOK_EVERY_S, agent.when_awake, agent.look_if_idle)

    @property
    def job(self):
        """The last job record that the coordinator stored."""
        return self.checks.job

    @property
    def alive(self):
        return [agent for agent in self.agents if agent.alive]

    @property
    def running(self):
        """By group rank, the agents of the current round if all have untroubled workers. Else nothing."""
        job = self.job
        if not job or job.phase != "running":
            return []
        crews = self.checks.crews.get((job.run, job.round), ())
        if len(crews) < job.node_count:
            return []
        well = sorted((crew for crew in crews if crew.alive and not crew.told), key=lambda crew: crew.rank)
        return [crew.agent for crew in well] if len(well) == job.node_count else []

    @property
    def lead(self):
        holder = self.checks.lead
        return next((agent for agent in self.agents if agent.id == holder), None)
