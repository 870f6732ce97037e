"""What the agent tells the user about rounds."""

import textwrap

from elaunch.agent.events import Event, RoundEnded, RoundStarted
from elaunch.agent.failures.last_words import last_words
from elaunch.agent.observer import Observer
from elaunch.agent.snapshots import RoundSnapshot
from elaunch.endpoints import is_loopback
from elaunch.rendezvous.protocol.policy.restarts import name_ranks
from elaunch.rendezvous.protocol.records import Job, RoundEnd
from elaunch.text import count, printable


class ConsoleMessages(Observer):
    title = "printing messages about rounds"
    _told_of_stdin = False

    async def open(self) -> None:
        if not self.node.facts.authenticated and self.node.facts.settings.size.max_nodes > 1:
            self.node.say(
                "this job is unauthenticated; to protect it, give every node the same ELAUNCH_TOKEN, "
                "or a folder for checkpoints that they share"
            )

    def read(self, event: Event) -> None:
        match event:
            case RoundStarted(round):
                self._round_started(round)
            case RoundEnded(job, end, is_news=True):
                self._round_ended(job, end)

    def _round_ended(self, job: Job, end: RoundEnd) -> None:
        if job.standby:
            held = job.standby.verdict and last_words(self.node.facts.settings.job_id, job)
            self.node.say(held or printable(f"round {end.round} ended: {end.detail}"))
        elif not job.verdict:
            left = job.restarts_left(job.clock_s)
            if end.charged and self.node.unit and self.node.unit.shares_budget:
                cost = "charging its role"
            elif end.charged:
                cost = f"restarting ({left} of {job.budget.max_restarts} restarts left after this)"
            else:
                cost = "regrouping (no restart spent)"
            # A signal leaves no traceback on stderr, so this is the only place to see the stack.
            detail = end.failure.detail if end.failure else ""
            stack = "\n" + textwrap.indent(detail, "    ") if "Fatal Python error" in detail else ""
            self.node.say(printable(f"round {end.round} ended: {end.detail}; {cost}{stack}"))

    def _round_started(self, round: RoundSnapshot) -> None:
        job, say = round.job, self.node.say
        if (self.node.facts.spec.stdin_rank or 0) >= job.world_size and not self._told_of_stdin:
            self._told_of_stdin = True
            say(
                f"--stdin-rank names none of this round's ranks (0 to {job.world_size - 1}), "
                "so no worker reads standard input"
            )
        if job.round == 0 and job.size.max_nodes == 1:
            return
        workers = round.workers
        text = (
            f"round {job.round} started: {count(job.world_size, 'worker')} on {count(job.node_count, 'node')}"
        )
        if job.node_count > 1:
            text += f", {name_ranks(worker.rank for worker in workers)} here"
        if any(worker.warm for worker in workers):
            text += ", warm"
        if times := round.restart_times_s:
            parts = ", ".join(f"{name} {time_s:.3f}" for name, time_s in times.items())
            text += f", after {sum(times.values()):.3f} s ({parts})"
        say(text)
        if is_loopback(job.first_member.address) and not is_loopback(round.address):
            say(
                f"node {job.first_member.name} published a loopback address, "
                "which other hosts cannot reach; give it --local-addr"
            )
