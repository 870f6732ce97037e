"""Says what an idle node waits for, and gives up at the join time-out."""

import math
from typing import Literal

from elaunch.rendezvous.protocol.gate import Gate
from elaunch.rendezvous.protocol.joining.run import RELEASES_REMEDY, Run
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.messages import Finished, Say, Turn
from elaunch.rendezvous.protocol.policy.ranks import sits_out_until_s
from elaunch.rendezvous.protocol.policy.restarts import rank_ranges
from elaunch.rendezvous.protocol.records import Standby
from elaunch.rendezvous.protocol.settings import Settings

_SILENT_FOR_S = 1.0
_SETTLED_S = 0.1  # a state that passes sooner is not worth a line
_REPEAT_EVERY_S = 60.0


class Waiting:
    def __init__(self, settings: Settings, registration: Registration, run: Run, gate: Gate) -> None:
        self.what = ""
        self._settings, self._registration, self._run, self._gate = settings, registration, run, gate
        self._idle_since: float | None = None
        self._stuck_since = self._changed_at = -math.inf
        self._said, self._said_at = "", -math.inf
        self._warned_of_rank = False

    def reset(self) -> None:
        self._idle_since, self._said, self.what = None, "", ""

    def advance(self, turn: Turn, job_ran_at: float) -> Finished | None:
        """Takes a turn of a node without workers. `job_ran_at` is when a peer last said that it has some."""
        settings, registration, run = self._settings, self._registration, self._run
        if self._idle_since is None:
            self._idle_since = self._stuck_since = turn.now
        if registration.shares_rank and not self._warned_of_rank:
            self._warned_of_rank = True
            taken = f"another node has --node-rank {settings.node_rank} too"
            turn.do(Say(f"{taken}, so this one takes a free rank unless that one is gone"))
        error = registration.error or (run.shared.error if run.shared else "")
        if run.is_shut_out:
            what, job_goes_on = _describe_shut_out(settings.job_id), True
        elif registration.over_quota:
            what, job_goes_on = f"{settings.coordinator} is over its quota, and takes no writes", False
        elif error and run.stalemate:
            what, job_goes_on = f"too few nodes are in reach to run the coordinator; {run.stalemate}", False
        elif error:
            what, job_goes_on = f"cannot reach {settings.coordinator} ({error})", False
        else:
            what, job_goes_on = self._describe(turn)
        if what != self.what:
            self.what, self._changed_at = what, turn.now
        if job_goes_on or self._stuck_since == math.inf:
            self._stuck_since = math.inf if job_goes_on else turn.now
        if turn.wait_until(max(self._stuck_since, job_ran_at) + settings.join_timeout_s):
            return self._give_up(bool(error))
        if what != self._said:
            due_at = max(max(self._said_at, self._idle_since) + _SILENT_FOR_S, self._changed_at + _SETTLED_S)
        else:
            due_at = math.inf if job_goes_on else self._said_at + _REPEAT_EVERY_S
        if turn.wait_until(due_at):
            self._said, self._said_at = what, turn.now
            turn.do(Say(f"waiting: {what}"))
        return None

    def _describe(self, turn: Turn) -> tuple[str, bool]:
        """Returns what this node waits for, and whether the job needs no help meanwhile."""
        settings, record, run = self._settings, self._registration.record, self._run
        job, name = run.job, f"job {settings.job_id}"
        running = job is not None and job.phase != "forming" and run.current
        if self._registration.rank_taken_since is not None:
            return f"--node-rank {settings.node_rank} is taken, perhaps by a node that just died", False
        if job and job.standby and run.current:
            return _describe_standby(name, job.standby, job.budget.hold_s), True
        if not record.healthy:
            return "this node fails its health check", running
        if run.stale_verdict:
            return f"the nodes of an earlier run of {name} have yet to leave", False
        if run.other_release:
            return (
                f"{name} has records of elaunch {run.other_release}, whose agents may have been killed",
                False,
            )
        if run.awaits_takeover and job:
            return (
                f"the nodes of round {job.round} of {name} may be cut off and still running; "
                f"taking over when they are known to be gone, or after {settings.takeover_delay_s:g} s",
                True,
            )
        if job is None or not run.current or run.reads_placement:
            return f"joining {name} at {settings.coordinator}", False
        now_s = run.clock_s(turn.now)
        if not running:
            if not turn.wait_until(turn.now + job.ledger.not_before_s - now_s):
                pause_s = job.ledger.not_before_s - job.clock_s
                return (
                    f"{job.ledger.quick_failures} rounds in a row failed at once, "
                    f"so the next starts after {pause_s:.0f} s",
                    True,
                )
            joined = run.lead.joined if run.lead and run.lead.run == job.run else 0
            if record.gate and joined >= job.size.smallest:
                return f"{self._gate.title} tests the nodes of {name}", True
            if joined < job.size.smallest and (bad := self._gate.describe_unfit(job)):
                return f"{name} has {joined} of {job.size.smallest} good nodes, since {bad}", False
            count, least = (
                max(1, joined),
                max(job.size.smallest, settings.first_nodes if job.round < 0 else 1),
            )
            wanted = least if count < least else f"up to {job.size.max_nodes}"
            text = f"{count} of {wanted} nodes joined {name} at {settings.coordinator}"
            return text, joined >= least  # the last call has a deadline of its own
        if record.round == job.round and record.run == job.run:
            finished = (
                job.phase == "running" and record.report is not None and record.report.outcome == "succeeded"
            )
            return f"the other nodes have yet to {'finish' if finished else 'stop'} round {job.round}", True
        if record.id in job.bad_nodes:
            return (
                f"this node sits out until it passes {self._gate.title}, while {name} runs without it",
                True,
            )
        if record.resting or not turn.wait_until(turn.now + sits_out_until_s(job, record, False) - now_s):
            return f"this node sits out a cool-down while {name} runs without it", True
        refused = rank_ranges(size for size in job.sizes.refused if size > job.node_count)
        why = f", since the script failed to start on {refused}" if refused else ""
        return (
            f"{name} is in round {job.round} on {job.node_count} of up to {job.size.max_nodes} nodes{why}; "
            "this node is a spare",
            True,
        )

    def _give_up(self, unreachable: bool) -> Finished:
        settings = self._settings
        problem: Literal["config", "timeout", "unreachable"] = "unreachable" if unreachable else "timeout"
        if self._registration.over_quota:
            problem = "unreachable"
            remedy = (
                "Compact and defragment it or raise its --quota-backend-bytes, then run etcdctl alarm disarm."
            )
        elif self._run.other_release and not unreachable:
            problem, remedy = "config", RELEASES_REMEDY
        elif self._registration.rank_taken_since is not None and not unreachable:
            problem, remedy = "config", "Give each node its own --node-rank, or leave the flag out."
        elif self._run.job and self._gate.describe_unfit(self._run.job) and not unreachable:
            remedy = "Repair or replace the nodes that failed."
        elif not unreachable:
            remedy = (
                "Start the missing nodes with the same id and endpoint, or raise join_timeout in --rdzv-conf."
            )
        elif settings.embedded and self._run.id is not None:
            remedy = (
                "Make sure that the other nodes have ended, and start the job again. "
                "For a job that outlives the loss of half its nodes at once, use --rdzv-backend etcd."
            )
        else:
            remedy = "Check --rdzv-endpoint, and that the coordinator runs and no firewall is in the way."
        why = f"gave up after {settings.join_timeout_s:g} s: {self.what}. {remedy}"
        return Finished(problem=problem, why=why)


def _describe_shut_out(job_id: str) -> str:
    return (
        f"a caller says that job {job_id} runs on other nodes, with another secret, so this one starts no second job. "
        "To join it, give this node the same folder or token, and run it as the same user"
    )


def _describe_standby(name: str, standby: Standby, hold_s: float | None) -> str:
    state = f"is held for up to {hold_s:g} s" if standby.verdict else f"is paused ({standby.why})"
    return f"{name} {state}; go on with `elaunchctl resume`, or end it with `elaunchctl stop`"
