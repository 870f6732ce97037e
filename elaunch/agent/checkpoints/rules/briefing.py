"""Decides what an agent tells its holder about the job, and tells again to a holder that replaces a dead one."""

import errno
import os
import re
import signal
from collections.abc import Callable

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.checkpoint.layout import parse_step_name
from elaunch.rendezvous.protocol.messages import Finished, StartRound
from elaunch.rendezvous.protocol.records import Job, Outcome, RoundEnd, peer_endpoint

_STORAGE_ERRORS = (
    errno.EIO,
    errno.ESTALE,
    errno.EACCES,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ENOSPC,
    errno.EROFS,
    errno.EDQUOT,
)


class Briefing:
    def __init__(self, send: Callable[[m.Instruction], object]) -> None:
        self.standing: dict[type, m.Instruction] = {}  # what a new holder must be told, in order
        self.key: m.RoundKey | None = None  # of the round that the holder is in
        self._send = send
        self._job: Job | None = None
        self._last_key: m.RoundKey | None = None

    def job_changed(self, job: Job) -> None:
        self._job = job
        runs = m.JobRuns(peer_endpoint(job.first_member) if job.phase in ("running", "ending") else None)
        if runs != self.standing.get(m.JobRuns):
            self.tell(runs)
        if (end := job.last_end) and not _was_planned(end):
            failed = m.RoundFailed((job.run, end.round))
            if failed != self.standing.get(m.RoundFailed):
                self.tell(failed)
        if m.WorkersSucceeded in self.standing and not self._still_runs():
            self._end_round()

    def round_began(
        self,
        start: StartRound,
        ranks: tuple[int, int],
        since: int,
        after_hold: bool,
        command: tuple[str, ...],
    ) -> None:
        job, root = start.job, peer_endpoint(start.job.first_member)
        self.key = self._last_key = job.run, job.round
        for kind in (m.RoundBegan, m.RoundNodes, m.WorkersSucceeded, m.RoundOver):
            self.standing.pop(kind, None)
        failed_on, end = _failed_on(job.last_end), job.last_end
        was_planned = bool(end and _was_planned(end))
        history = (since, failed_on, after_hold, was_planned, _rollback_of(job))
        self.tell(m.RoundBegan(self.key, start.group_rank, ranks, job.world_size, root, *history, command))

    def workers_ended(self, outcome: Outcome, is_leaving: bool) -> None:
        """Keep a node whose workers have succeeded in the round, since other nodes' workers may still need it."""
        if outcome == "succeeded":
            self.tell(m.WorkersSucceeded())
        if outcome != "succeeded" or is_leaving or not self._still_runs():
            self._end_round()

    def limit_memory(self, most_bytes: int) -> None:
        self.standing = {
            m.LimitMemory: m.LimitMemory(most_bytes)
        } | self.standing  # a new holder hears it first
        self.tell(m.LimitMemory(most_bytes))

    def leave(self, finished: Finished | None, is_leaving: bool) -> m.Leave:
        """End the round, and return the holder's last instruction."""
        job, verdict = self._job, finished.verdict if finished else None
        job_is_over = not finished or bool(
            verdict or finished.problem in ("timeout", "unreachable", "expired")
        )
        self._end_round()
        if job_is_over:
            self.tell(m.JobRuns(None))
        return m.Leave(
            job_is_over,
            succeeded=bool(verdict and verdict.outcome == "succeeded"),
            in_a_hurry=is_leaving or bool(verdict and verdict.outcome == "stopped"),
            was_in_last_round=bool(job and (job.run, job.round) == self._last_key),
            failed=bool(
                (verdict and verdict.outcome == "failed") or (job and job.standby and job.standby.verdict)
            ),
            rollback=_rollback_of(job) if job else None,
        )

    def tell(self, instruction: m.Instruction) -> None:
        self.standing[type(instruction)] = instruction
        self._send(instruction)

    def _still_runs(self) -> bool:
        job = self._job
        return bool(job and job.phase in ("running", "ending") and (job.run, job.round) == self.key)

    def _end_round(self) -> None:
        if self.key:
            self.key = None
            self.tell(m.RoundOver())


def _was_planned(end: RoundEnd) -> bool:
    return end.reason not in ("failure", "lost") and not end.failure


def _rollback_of(job: Job) -> m.Rollback | None:
    name, _, run = (job.amendment.rollback if job.amendment else "").partition(" ")
    checkpoint = parse_step_name(name)
    return m.Rollback(checkpoint, run) if checkpoint and re.fullmatch("[0-9a-f]{8}", run) else None


def _failed_on(end: RoundEnd | None) -> str | None:
    """Return the node to blame for a failure that the checkpoint could have caused, or "" if that is uncertain."""
    if not end or not end.charged or not (failure := end.failure):
        return None
    is_storage = any(os.strerror(code) in failure.summary for code in _STORAGE_ERRORS)
    if is_storage or failure.exitcode == -signal.SIGKILL:  # a kill comes from outside
        return None
    return "" if failure.uncertain else failure.node
