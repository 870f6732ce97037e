"""A seed picks the roles, the nodes and the faults. When those stop, the job must reach a verdict."""

import random

from elaunch.launcher.roles.rules import records as r
from elaunch.rendezvous.protocol.records import Size, Verdict
from tests.simulation.roles.checks import Checks, require
from tests.simulation.roles.world import LINGER_S, World

GPUS = 8
FAULTS = ["fail"] * 5 + [
    "finish",
    "agent",
    "kill",
    "cut",
    "cut",
    "drain",
    "arrive",
    "arrive",
    "scale",
    "halt",
]


def pick_job(rng):
    nodes, roles = rng.randint(1, 5), []
    for name in "abcd"[: rng.randint(1, 4)]:
        restart, least = (
            rng.choice(["role"] * 4 + ["worker"] * 4 + ["job"]),
            rng.choice([1, 1, rng.randint(1, nodes)]),
        )
        replicas = rng.choice([0, 0, 2]) if restart != "worker" else 0
        roles.append(
            r.RoleSpec(
                name,
                Size(least, rng.randint(least, nodes)),
                rng.randint(1, 2),
                restart,
                service=name != "a" and rng.random() < 0.6,
                replicas=replicas,
                gpus=rng.choice([0, 1, 1] if replicas else [0, 1, 2, 2, 6, (GPUS - 1 - len(roles),)]),
                shares_gpus=rng.random() < 0.3,
                max_restarts=rng.choice([1, 3, 100, 100]),
                needs=("a",) * (rng.random() < 0.15),
            )
        )
    return r.JobSpec(tuple(roles), rng.randint(1, nodes), nodes, rng.random() < 0.5, 200, LINGER_S)


class Faults:
    def __init__(self, world):
        self.world, self.rng, self.checks = world, world.rng, world.checks

    def strike(self):
        world, fault = self.world, self.rng.choice(FAULTS)
        well = [node for node in world.members if self._is_well(node)]
        agents = [agent for agent in self.checks.agents() if agent.has_workers]
        world.log(f"fault: {fault}")
        if fault == "arrive":
            world.add_node(GPUS)
        elif fault in ("fail", "finish", "agent") and agents:
            getattr(self, fault)(self.rng.choice(agents))
        elif (
            fault in ("kill", "cut", "drain") and len(well) > 1
        ):  # Some node must be left to carry the board on.
            self.lose(fault, self.rng.choice(well))
        elif (
            fault == "scale"
            and well
            and (roles := [role for role in world.spec.roles if role.has_many_units])
        ):
            role = self.rng.choice(roles)
            self._excuse(role)
            self.rng.choice(well).submit(r.Scale(role.name, self.rng.randint(1, 2 if role.replicas else 4)))
        elif fault == "halt" and well == world.members:
            self.checks.excused.update(role.name for role in world.spec.roles)
            round = world.round
            for node in well:
                node.submit(r.Halt(round, afresh=False))
            world.after(1, lambda: self._resume(round))
        for node in well:
            node.write(node.id)

    def fail(self, agent):
        self._count_failure(agent)
        agent.fail(follower=self.rng.random() < 0.2)

    def agent(self, agent):
        self._count_failure(agent)
        self._excuse_unit(agent)
        agent.end(r.Exited(agent.seat, "broken", -9, "which was killed"))

    def finish(self, agent):
        if not agent.role.service:
            self.checks.finished.add(agent.unit)
            agent.decide(Verdict("succeeded", 0))
            if self.rng.random() < 0.1:  # while it stores its last checkpoint
                self.agent(agent)

    def lose(self, how, node):
        if how == "kill":
            node.die()
        elif how == "drain":
            node.leave()
        else:
            node.is_cut = True
            self.world.after(1, self.world.regroup)
            self.world.after(self.rng.choice([1, 4, 7, 12, 30]), lambda: self._heal(node))

    def excuse_for_lost_nodes(self):
        """Excuses the roles that have a seat on a node that has had a fault, and only as far as they must restart."""
        for node in self.world.nodes:
            for unit, seat in node.board.seats():
                if not self._is_well(self.world.nodes[int(seat.node[1:])], synced=False):
                    self._excuse_unit_of(node.board.roles[unit.role].spec)
            for key, site in node.board.sites.items():
                if not self._is_well(self.world.nodes[int(site.node[1:])], synced=False):
                    self._excuse_unit_of(node.board.roles[key.partition(":")[0]].spec)

    def _resume(self, round):
        world = self.world
        if world.round == round and all(node.is_up and not node.is_cut for node in world.members):
            world.seal(world.members)
        elif world.round == round:
            world.after(1, lambda: self._resume(round))

    def _heal(self, node):
        node.is_cut = False
        self.world.regroup()

    def _is_well(self, node, synced=True):
        is_synced = node.replica.installed_round == self.world.round and node.board.has_started
        is_member = node in self.world.members
        return (
            node.is_up
            and is_member
            and not (node.is_cut or node.seats.is_leaving)
            and (is_synced or not synced)
        )

    def _count_failure(self, agent):
        role = agent.role
        self.checks.failures[role.name] += 1
        if role.restart == "job":
            self.checks.excused.update(each.name for each in self.world.spec.roles)
        elif self.checks.failures[role.name] > role.max_restarts:
            self.checks.excused.add(role.name)

    def _excuse_unit(self, agent):
        self._excuse_unit_of(agent.role)

    def _excuse_unit_of(self, role):
        if self.world.spec.embedded and role.restart != "worker" and role.size.max_nodes > 1:
            self.checks.excused.add(role.name)
        self.checks.excused.update(each.name for each in self.world.spec.roles if role.name in each.needs)

    def _excuse(self, role):
        self.checks.excused.add(role.name)
        self._excuse_unit_of(role)


def run_seed(seed, transcript=None):
    rng, checks = random.Random(seed), Checks()
    spec = pick_job(rng)
    world = checks.world = World(spec, rng, checks, transcript)
    world.log(spec)
    faults = Faults(world)
    for _ in range(rng.randint(spec.min_nodes, spec.max_nodes)):
        world.add_node(GPUS)
    for _ in range(rng.randint(1, 14)):
        world.run_until(world.now + rng.choice([0.002, 0.01, 0.2, 1, 2, 6]))
        faults.strike()
        faults.excuse_for_lost_nodes()

    def is_over():
        return world.members and all(node.board.final_outcome for node in world.members if node.is_up)

    world.run_until(world.now + 40, is_over)
    while sum(node.is_up for node in world.nodes) < spec.max_nodes:
        world.add_node(GPUS)
    deadline = world.now + 300
    while not is_over():
        require("converges", world.now < deadline, f"there is no verdict: {world.members[0].board}")
        world.run_until(world.now + 2, is_over)
        for agent in checks.agents():
            if agent.has_workers:
                faults.finish(agent)
    verdict = checks.outcome.verdict
    has_room = all(role.gpus in (0, 1, 2) for role in spec.roles)
    require("converges", verdict.status not in (2, 75) or not has_room, verdict.why)
    return world
