"""What must hold while the coordinator moves. The checks see only what agents are told, and their workers."""

from msgspec.structs import replace

from tests.simulation.checks import Checks
from tests.simulation.transcript import describe
from tests.simulation.violation import Violation


def _decided(job):
    """The record without what a move changes in it."""
    return replace(job, restores=0, clock_s=0.0, hold_until_s=0.0, vacated=None)


class MovingChecks(Checks):
    def __init__(self, world):
        super().__init__(world)
        self.blind_replacement = False  # an agent at the endpoint was out of the job's reach as it started
        self._records = {}  # by run and serial
        self._runs = []  # in the order of their first rounds
        self.isolated = {}  # the agents that nothing answers, and until when

    def cutting_off(self, agent, duration_s):
        """Watches a member of an untroubled round, which can have no reason to count on the others' absence."""
        world, lease_s = self.world, self.world.settings.lease_ttl_s
        troubles = [world.healed_at, *(each.frozen_until for each in world.agents)]
        troubles += [each.ended_at for each in world.agents if not each.alive]
        is_calm = world.now > max(troubles) + lease_s and not any(a.rules.exit_signal for a in world.alive)
        if is_calm and agent in world.running and len(world.running) > 1:
            self.isolated[agent] = world.now + duration_s
            world.after(lease_s, self._check_not_alone, agent)

    def _check_not_alone(self, agent):
        if self.world.now < self.isolated.get(agent, 0) and agent.crew.alive:
            raise Violation("never alone", f"{agent} is cut off, and runs round {agent.crew.job.round}")

    def endpoint_replaced(self):
        """A new agent at the endpoint proves the host's end, and not what it last did with other nodes."""
        held = [agent.standing.replica.job for agent in self.world.alive if agent.standing.replica]
        for run, serial in list(self._records):
            if not any(job and job.run == run and job.serial >= serial for job in held):
                del self._records[run, serial]
                self.job = None

    def job_seen(self, agent, job):
        first = self._records.setdefault((job.run, job.serial), _decided(job))
        if first != _decided(job) and not self.blind_replacement:
            raise Violation(
                "one history", f"{agent} sees {describe(job)}, where another node saw {describe(first)}"
            )
        if job.verdict:
            self.verdicts[job.run] = job.verdict
        last = self.job
        if not last or (
            job.serial > last.serial if job.run == last.run else job.node_count or not last.node_count
        ):
            self.job = job
            self.history.append((self.world.now, job))
            self.world.note("job", job, "=")

    def round_started(self, agent, crew):
        run, last = crew.job.run, agent.crew
        self.crews.setdefault(crew.round, []).append(crew)
        self._running.setdefault(crew.round, []).append(crew)
        if run not in self._runs:
            self._runs.append(run)
        if self.world.now < self.isolated.get(agent, 0):
            raise Violation("never alone", f"{agent} is cut off, and starts round {crew.job.round}")
        if self.blind_replacement:
            return
        if last and (last.alive or (last.job.run == run and last.job.round >= crew.job.round)):
            raise Violation(
                "one round a node", f"{agent} starts round {crew.job.round} after {last.job.round}"
            )
        if run != self._runs[-1]:
            raise Violation("one job", f"{agent} goes on with a run that another has replaced")
        self._check_overlap(crew)

    def mistaken_for_gone(self, question):
        """A firewall that refuses excuses no second round here."""

    def calls_released(self, crew):
        if not self.blind_replacement:
            super().calls_released(crew)

    def finished(self, agent, finished):
        if not self.blind_replacement:
            super().finished(agent, finished)
