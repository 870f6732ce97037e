"""What the agent tells the user about rounds, and its last words about a failed job."""

import textwrap
from typing import TYPE_CHECKING

from elaunch.agent.companion import Companion, LocalRound
from elaunch.endpoints import is_loopback
from elaunch.rendezvous.protocol.records import Job, RoundEnd
from elaunch.text import count, printable

if TYPE_CHECKING:
    from elaunch.agent.session import Session


class Narrator(Companion):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._told_end: RoundEnd | None = None
        self._first_look = True
        self._told_of_stdin = False

    async def open(self) -> None:
        if self.session.plan.secret is None and self.session.settings.size.max_nodes > 1:
            self.session.say(
                "this job is unauthenticated; to protect it, give every node the same ELAUNCH_TOKEN"
            )

    def job_changed(self, job: Job) -> None:
        end, first_look, self._first_look = job.last_end, self._first_look, False
        if end and end != self._told_end and not first_look and not job.verdict:
            left = job.restarts_left(job.clock_s)
            cost = (
                f"restarting ({left} of {job.budget.max_restarts} restarts left after this)"
                if end.charged
                else "regrouping (no restart spent)"
            )
            # A signal leaves no traceback on stderr, so this is the only place to see the stack.
            stack = (
                f"\n{_indented(end.failure.detail)}"
                if end.failure and "Fatal Python error" in end.failure.detail
                else ""
            )
            self.session.say(printable(f"round {end.round} ended: {end.detail}; {cost}{stack}"))
        self._told_end = end

    def round_started(self, round: LocalRound) -> None:
        job, say = round.start.job, self.session.say
        if (self.session.spec.stdin_rank or 0) >= job.world_size and not self._told_of_stdin:
            self._told_of_stdin = True
            say(
                f"--stdin-rank names none of this round's ranks (0 to {job.world_size - 1}), "
                "so no worker reads standard input"
            )
        if job.round == 0 and job.size.max_nodes == 1:
            return
        workers = round.context.workers
        text = f"round {job.round} started: {count(job.world_size, 'worker')} on {count(len(job.members), 'node')}"
        if len(job.members) > 1:
            text += (
                f", rank {workers[0].rank} here"
                if len(workers) == 1
                else f", ranks {workers[0].rank}-{workers[-1].rank} here"
            )
        if any(worker.warm for worker in workers):
            text += ", warm"
        if times := round.restart_times_s:
            parts = ", ".join(f"{name} {time_s:.3f}" for name, time_s in times.items())
            text += f", after {sum(times.values()):.3f} s ({parts})"
        say(text)
        if is_loopback(job.members[0].address) and not is_loopback(self.session.site.address):
            say(
                f"node {job.members[0].name} published a loopback address, "
                "which other hosts cannot reach; give it --local-addr"
            )


def last_words(job_id: str, job: Job) -> str:
    """For a job that did not succeed. The root cause comes last, where a terminal leaves it in view."""
    verdict, end = job.verdict, job.last_end
    assert verdict
    if not end or not end.failure:
        return printable(f"job {job_id} was stopped: {verdict.why}")
    failure = end.failure
    lines = [f"job {job_id} failed in round {end.round} with status {verdict.status}: {verdict.why}"]
    others = [
        f"{_ranks(ranks)} {what}"
        for ranks, what in ((end.followed, "failed after it"), (end.stopped, "stopped by elaunch"))
        if ranks
    ]
    if others:
        lines.append(f"other workers: {'; '.join(others)}")
    if failure.warm:
        lines.append("this round was started warm; to rule that out, run with --warm off")
    if failure.follower and job.world_size > 1:
        lines.append(
            "every failed rank only reports a lost peer, so look for a rank that exited early, or at the network"
        )
    lines.append(f"root cause: rank {failure.rank} on {failure.host} (pid {failure.pid}) {failure.summary}")
    return printable("\nelaunch: ".join(lines) + (f"\n{_indented(failure.detail)}" if failure.detail else ""))


def _ranks(ranks: str) -> str:
    return f"rank {ranks}" if ranks.isdigit() else f"ranks {ranks}"


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")
