"""When a node's workers are started, asked to stop, signalled and killed. Like the protocol, it does no I/O.

A round goes from "running" to "sweeping" and back to "idle". A planned stop passes through "saving", "holding" and
"draining" on the way, and any other stop through "signalled". These invariants hold:

- Every round ends in one `Sweep`'s `Swept`, or at `SWEEP_LIMIT_S`, and only then gives the protocol its report.
- The keeper has the current deadline before any worker of a round starts.
- Once a stop has begun, a further signal or order never puts off the time at which the workers are killed. Only
  `StillWriting` does, and not on a node that leaves.
- `SignalWorkers` never comes while calls of should_stop() are held.
"""

import math
import signal
from collections import deque
from typing import Literal

from elaunch.rendezvous.protocol.messages import Message, StartRound, StopRound, Turn
from elaunch.rendezvous.protocol.participant import Participant
from elaunch.rendezvous.protocol.records import Amendment, Order, Outcome, Reason, Report
from elaunch.timing import AwakeClock

SAVING_SHARE = 2 / 3  # of the grace period may go to a last checkpoint
MAX_GRACE_PERIODS = 20  # A failed worker gets this many at most, however long it writes.
AGREEMENT_TIMEOUT_S = 3.0  # for the nodes to agree on a call of should_stop()
# What a worker started in its own process group may outlive it this long, to flush or clean up.
MIN_PATIENCE_AFTER_SUCCESS_S = 2.0  # While it works, it has the grace period.
PATIENCE_AFTER_STOP_S = 0.25
# A bug that has ended a rank on another node may be about to end ours, whose files a signal would leave unfinished.
PATIENCE_FOR_LIKE_FAILURES_S = 0.25
_EXITED_BY_ITSELF = " exited with code "  # These are the words of `describe_exit`.
# A node whose sweep does not end must leave, or the job would wait for its report for ever.
SWEEP_STEP_S = 5.0
SWEEP_LIMIT_S = 25.0

Stage = Literal["idle", "running", "saving", "holding", "draining", "signalled", "sweeping"]


class Observed(Message, frozen=True):
    """The monitor has found that the running workers succeeded or failed."""

    outcome: Literal["succeeded", "failed"]
    detail: str = ""


class WorkersExited(Message, frozen=True):
    pass


class StillWriting(Message, frozen=True):
    """A failed worker has just worked on its files, so its grace period begins again."""


class CallsCounted(Message, frozen=True):
    calls: int


class Swept(Message, frozen=True):
    report: Report


class Signalled(Message, frozen=True):
    """A signal has come that ends the agent."""

    signum: int


class Requested(Message, frozen=True):
    """An operator wants the round restarted or the job stopped."""

    reason: Reason
    detail: str
    amendment: Amendment | None = None


class Ordered(Message, frozen=True):
    """An operator wants the job that stands by resumed or stopped."""

    order: Order


class Abandoned(Message, frozen=True):
    """An operator wants the job stopped, and there is no coordinator to pass that on."""

    detail: str


class Unfit(Message, frozen=True):
    """This node must leave the job, because of its settings or because it is broken."""

    why: str
    problem: Literal["config", "node"]


class Fenced(Message, frozen=True):
    """The keeper has killed the workers at the deadline of `KillWorkersAt`."""


class KillWorkersAt(Message, frozen=True):
    """Have the keeper kill the workers then, in case the agent stands still. It replaces the last deadline."""

    deadline: float


class SaveFirst(Message, frozen=True):
    """Let the services prepare for a planned stop, and send `ReadyToStop`."""


class ReadyToStop(Message, frozen=True):
    pass


class HoldCalls(Message, frozen=True):
    """Keep should_stop() from returning, signal the workers that never called it, and send `CallsCounted`."""

    signum: int


class ReleaseCalls(Message, frozen=True):
    stop_at_call: int | None


class SignalWorkers(Message, frozen=True):
    signum: int
    after_failure: bool = False
    patience_s: float = 0  # The workers get this long to fail by themselves first.


class Sweep(Message, frozen=True):
    """Kill whatever is left after `patience_s`, and send `Swept`."""

    outcome: Outcome
    patience_s: float
    overdue: bool = False  # the workers' time to stop is up


class NodeRules:
    def __init__(self, participant: Participant, grace_s: float, time_limit_at: float = math.inf) -> None:
        self._time_limit_at = time_limit_at
        self.participant = participant
        self.exit_signal: int | None = None
        self.stage: Stage = "idle"
        self.saves_first = False  # in this round, a planned stop begins with a last checkpoint
        self.extra_saving_s = 0.0  # how much longer than its share of the grace period that may take
        self._grace_s = grace_s
        self._outcome: Outcome = "stopped"
        self._kill_at = self._write_by = self._save_by = self._agree_by = math.inf
        self._keeper_deadline = self._sweep_step_ends_at = math.inf
        self._sweep_clock = AwakeClock(SWEEP_STEP_S)  # It starts when the sweep's patience is over.
        self._calls_counted = False
        self._stop_at_call: int | None = None
        self._commands: deque[Message] = deque()

    def take(self, event: Message, now: float) -> None:
        match event:
            case Observed(outcome, detail) if self.stage == "running":
                self._outcome = outcome
                if outcome == "succeeded":
                    self._sweep(max(MIN_PATIENCE_AFTER_SUCCESS_S, self._grace_s), now)
                else:
                    self.participant.raise_alarm("failure", detail)
                    self._signal(signal.SIGTERM, now, after_failure=True)
            case WorkersExited() if self.stage in ("saving", "holding", "draining", "signalled"):
                # When a wrapper script dies of the signal, the program beneath it may still be saving.
                leaving = self.exit_signal is not None
                self._sweep(
                    max(0, self._kill_at - now) if leaving else min(PATIENCE_AFTER_STOP_S, self._grace_s), now
                )
            case StillWriting() if self.stage == "signalled" and self.exit_signal is None:
                self._kill_at = max(self._kill_at, min(now + self._grace_s, self._write_by))
            case ReadyToStop() if self.stage == "saving":
                self._hold(now)
            case CallsCounted(calls) if self.stage == "holding":
                self.participant.count_stop_calls(calls)
                self._calls_counted = True
                if not calls:
                    self._release(None, "signalled")
            case Swept(report) if self.stage == "sweeping":
                self.stage = "idle"
                self.participant.report(report)
            case Signalled(signum):
                self._take_signal(signum, now)
            case Requested(reason, detail, amendment):
                self.participant.raise_alarm(reason, detail, amendment)
            case Ordered(order):
                self.participant.give_order(order)
            case Abandoned(detail):
                self.participant.stop_without_coordinator(detail)
            case Unfit(why, problem):
                self.participant.fail(why, problem)
            case Fenced():
                self.participant.fenced_by_keeper()
            case _:
                self.participant.take(event, now)

    def advance(self, turn: Turn) -> None:
        self._enforce_time_limit(turn)
        self.participant.advance(turn)
        orders, turn.commands = turn.commands, []
        for order in orders:
            if isinstance(order, StopRound):
                self._obey(order, turn.now)
                continue
            if isinstance(order, StartRound):
                self.stage, self._outcome, self._kill_at = "running", "stopped", math.inf
                self.saves_first, self._write_by = False, math.inf
            turn.do(order)
        if self.stage == "saving" and turn.wait_until(self._save_by):
            self._hold(turn.now)
        if self.stage == "holding":
            if self._calls_counted and self._stop_at_call:
                self._release(self._stop_at_call, "draining")
            elif turn.wait_until(self._agree_by):
                self._signal(signal.SIGTERM, turn.now)
        if self.stage in ("holding", "draining", "signalled") and turn.wait_until(self._kill_at):
            self._sweep(0, turn.now, overdue=True)
        self._time_sweep(turn)
        if (deadline := self.participant.keeper_deadline) != self._keeper_deadline:
            self._keeper_deadline = deadline
            turn.commands.insert(0, KillWorkersAt(deadline))  # before any worker starts
        while self._commands:
            turn.do(self._commands.popleft())

    def _enforce_time_limit(self, turn: Turn) -> None:
        """Asks the lead to stop the job in time, and ends this node by itself if the lead is out of reach."""
        stop_at = self._time_limit_at - self._grace_s
        if not turn.wait_until(stop_at):
            return
        self.participant.run_out_of_time()
        if self.stage == "running" and turn.wait_until(stop_at + min(AGREEMENT_TIMEOUT_S, self._grace_s / 2)):
            self._begin_planned_stop(turn.now)
        if turn.wait_until(self._time_limit_at) and self.stage not in ("idle", "sweeping"):
            self._sweep(0, turn.now, overdue=True)
        if turn.wait_until(self._time_limit_at + AGREEMENT_TIMEOUT_S):
            self.participant.fail("this node reached its --time-limit", "timeout")

    def _time_sweep(self, turn: Turn) -> None:
        while self.stage == "sweeping" and turn.wait_until(self._sweep_step_ends_at):
            if self._sweep_clock.elapsed_s < SWEEP_LIMIT_S:
                self._sweep_step_ends_at = turn.now + SWEEP_STEP_S
                self._sweep_clock.tick()
                continue
            self.stage = "idle"
            why = f"this node could not stop its workers within {SWEEP_LIMIT_S:g} s, so it leaves the job"
            self.participant.fail(why, "node")
            self.participant.report(Report("stopped"))
            self.participant.advance(turn)

    def _obey(self, order: StopRound, now: float) -> None:
        ending = order.ending
        if ending is None:
            self._sweep(0, now)
        elif not ending.polite:
            if self.stage in ("running", "saving", "holding", "draining"):
                may_be_a_bug = ending.reason == "failure" and _EXITED_BY_ITSELF in ending.detail
                patience_s = min(PATIENCE_FOR_LIKE_FAILURES_S, self._grace_s / 2) if may_be_a_bug else 0
                self._signal(signal.SIGTERM, now, ending.reason in ("failure", "lost"), patience_s)
        else:
            if self.stage == "running":
                self._begin_planned_stop(now)
            self._stop_at_call = ending.stop_at_call

    def _take_signal(self, signum: int, now: float) -> None:
        first = self.exit_signal is None
        self.exit_signal = self.exit_signal or signum
        self.participant.leave()
        if self.stage == "idle":
            return
        if signum == signal.SIGKILL or (signum == signal.SIGINT and not first):
            self._sweep(0, now)
        elif signum == signal.SIGTERM and self.stage == "running":
            self._begin_planned_stop(now)
        elif not (signum == signal.SIGTERM and first and self.stage in ("saving", "holding", "draining")):
            self._signal(signum, now)

    def _begin_planned_stop(self, now: float) -> None:
        self._kill_at, self._stop_at_call = now + self._grace_s, None
        if self.saves_first:
            self.stage, self._save_by = "saving", now + SAVING_SHARE * self._grace_s + self.extra_saving_s
            self._kill_at += self.extra_saving_s
            self._commands.append(SaveFirst())
        else:
            self._hold(now)

    def _hold(self, now: float) -> None:
        self.stage, self._calls_counted = "holding", False
        self._agree_by = now + min(AGREEMENT_TIMEOUT_S, self._grace_s / 2)
        self._commands.append(HoldCalls(signal.SIGTERM))

    def _release(self, stop_at_call: int | None, stage: Literal["draining", "signalled"]) -> None:
        self.stage = stage
        self._commands.append(ReleaseCalls(stop_at_call))

    def _signal(self, signum: int, now: float, after_failure: bool = False, patience_s: float = 0) -> None:
        if self.stage in ("saving", "holding"):
            self.participant.count_stop_calls(0)
            self._release(None, "signalled")
        if self.stage != "sweeping":
            self.stage = "signalled"
        self._kill_at = min(self._kill_at, now + self._grace_s)
        self._write_by = min(self._write_by, now + MAX_GRACE_PERIODS * self._grace_s)
        self._commands.append(SignalWorkers(signum, after_failure, patience_s))

    def _sweep(self, patience_s: float, now: float, overdue: bool = False) -> None:
        if self.stage != "idle":
            # A second order must not give a sweep that hangs more time.
            if self.stage != "sweeping" or not self._sweep_clock.elapsed_s:
                self._sweep_step_ends_at = now + patience_s
                self._sweep_clock.reset()
            self.stage = "sweeping"
            self._commands.append(Sweep(self._outcome, patience_s, overdue))
