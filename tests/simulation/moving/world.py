"""A world without a coordinator of its own, in which any two nodes can be cut off from each other."""

import math
from collections import Counter
from dataclasses import replace

from tests.simulation.moving.agent import MovingAgent
from tests.simulation.moving.checks import MovingChecks
from tests.simulation.world import World


class MovingWorld(World):
    def __init__(self, *sizes, **settings):
        super().__init__(*sizes, embedded=True, movable=True, **settings)
        self.checks, self.coordinator = MovingChecks(self), None
        self.endpoint = None  # the agent that last listened there
        self.proxied = False  # whether something relays all connections, so that none proves an end
        self.cuts = Counter()  # by pair of names and kind, since faults overlap
        self.healed_at = -math.inf  # when the last split ends

    def start(self, name=None, *, hosts_coordinator=False, **settings):
        """With `hosts_coordinator`, the agent starts at the endpoint's address."""
        agent = MovingAgent(self, replace(self.settings, name=name or f"n{len(self.agents)}", **settings))
        agent.owns_endpoint = hosts_coordinator
        self.agents.append(agent)
        self.checks.isolated.clear()  # No split so far concerns it.
        agent.turn()
        return agent

    def split(self, some, others, duration_s, kind="silent"):
        """Cuts the two groups off from each other. A firewall that resets and refuses is of the kind "rejected"."""
        pairs = [(one, other) for one in some for other in others if one is not other]
        self.note(
            "network", f"{list(some)} and {list(others)} are split ({kind}) for {duration_s:.1f} s", "!"
        )
        keys = Counter((frozenset((one.name, other.name)), kind) for one, other in pairs)
        self.cuts += keys
        self.healed_at = max(self.healed_at, self.now + duration_s)
        self.after(duration_s, self._heal, keys)
        if kind == "rejected":
            self.checks.isolated.clear()
            for one, other in pairs:
                one.lose_connections_to(other)
                other.lose_connections_to(one)

    def cut_off(self, agent, duration_s, kind="silent"):
        self.checks.cutting_off(agent, duration_s)
        self.split([agent], self.agents, duration_s, kind)

    def path(self, one, other):
        """Whether a packet gets through ("open"), is answered with a reset ("rejected"), or is lost ("silent")."""
        return self.cut_between(one, other) or ("open" if one.powered and other.powered else "silent")

    def cut_between(self, one, other):
        if not self.cuts:
            return ""
        pair = frozenset((one.name, other.name))
        return next((kind for kind in ("rejected", "silent") if self.cuts[pair, kind]), "")

    @property
    def host(self):
        return next((agent for agent in self.alive if agent.is_serving), None)

    def _heal(self, keys):
        self.cuts -= keys
