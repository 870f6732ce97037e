"""What must hold in a job of roles, judged by what the modelled agents really do."""

from collections import Counter

from elaunch import codec
from elaunch.agent.job_store.replication import Write
from elaunch.store.requests import Request
from tests.simulation.violation import Violation


def require(check, condition, detail):
    if not condition:
        raise Violation(check, detail)


class Checks:
    def __init__(self):
        self.world = None
        self.failures = Counter()  # by role
        self.excused = set()  # the roles whose units may be stopped
        self.finished = set()  # units
        self.unstored = set()  # finished units whose agents were all lost while they held a checkpoint
        self.writes = Counter()  # by key, those that have been confirmed
        self.outcome = None

    def agents(self):
        return [agent for node in self.world.nodes for agent in node.agents.values()]

    def started(self, new):
        for old in self.agents():
            if old is new:
                continue
            is_twin = old.unit == new.unit and (old.generation != new.generation or old.node is new.node)
            require("one copy", not is_twin, f"{new.unit} runs on {old.node.id} and on {new.node.id}")
            may_share = old.role.shares_gpus and new.role.shares_gpus
            are_siblings = old.role.name == new.role.name and new.role.restart == "worker"
            has_same_gpu = old.node is new.node and set(old.gpus) & set(new.gpus)
            require("own GPUs", not has_same_gpu or may_share or are_siblings, f"{old.unit} and {new.unit}")

    def workers_started(self, new):
        self.unstored.discard(new.unit)
        for old in self.agents():
            is_earlier = old.fresh_starts is not None and old.fresh_starts < new.fresh_starts
            require(
                "all anew", not is_earlier, f"{old.unit} outlasts the restart that has started {new.unit}"
            )

    def ended(self, agent, exited):
        run = agent.run
        run.is_stored |= bool(exited and exited.how == "done" and run.verdict)
        unit = next(unit for unit in agent.node.board.units() if unit.name == agent.unit)
        if run.verdict and run.size == 1 and not run.is_stored and unit.saves and agent.saves:
            self.unstored.add(agent.unit)

    def stopped(self, agent):
        board, role = agent.node.board, agent.role
        has_reason = (
            board.outcome or agent.node.seats.is_leaving or agent.run.verdict or role.name in self.excused
        )
        require("fails alone", has_reason, f"{agent.unit} is stopped for another's sake")

    def board_changed(self, node):
        board = node.board
        for name, role in board.roles.items():
            require(
                "charged once", role.restarts <= self.failures[name], f"{name} has {role.restarts} restarts"
            )
            is_shared = role.spec.has_many_units or role.spec.restart == "job"
            require("one budget", not is_shared or role.restarts <= role.spec.max_restarts, name)
        if outcome := board.final_outcome:
            self.outcome = self.outcome or outcome
            require("one verdict", outcome == self.outcome, f"{outcome} after {self.outcome}")
            self._judge(board, outcome)

    def settled(self, node, batch):
        for operation, reply in zip(batch.operations, node.replica.applied[node.id][1], strict=True):
            if isinstance(operation, Write) and not any(
                role.restart == "job" for role in node.board.spec.roles
            ):
                key = codec.decode(operation.request, Request).key
                self.writes[key] += 1
                require("no lost write", reply.number == self.writes[key], f"{key} is {reply.number}")
                for member in node.members:
                    value = int(member.replica.table.contents().get(key, 0))
                    require("no lost write", value >= self.writes[key], f"{member.id} has {key} at {value}")

    def _judge(self, board, outcome):
        require("one verdict", not self.agents(), "some agent still runs")
        if outcome.verdict.outcome == "succeeded":
            roles = [role for role in board.roles.values() if not role.spec.service]
            unfinished = {unit.name for role in roles for unit in role.active} - self.finished
            require("one verdict", not unfinished, f"{unfinished} never finished")
            lost = {unit.name for role in roles for unit in role.active} & self.unstored
            require("stored", not lost, f"the last checkpoint of {lost} may be lost")
        elif outcome.failure:
            role = board.roles[outcome.failure.role.partition(":")[0]].spec
            require(
                "one budget", self.failures[role.name] > role.max_restarts, f"{role.name} had restarts left"
            )
