"""A node's workers in one round, as the agent's rules see them."""

import math
from dataclasses import dataclass

from elaunch.agent.rules import (
    CallsCounted,
    HoldCalls,
    Observed,
    ReleaseCalls,
    SignalWorkers,
    Sweep,
    Swept,
    WorkersExited,
)
from elaunch.rendezvous.protocol.records import Failure, Report

KILL_S = 0.05  # from SIGKILL to the last process gone


@dataclass
class Script:
    """How the job's workers behave."""

    ends_at: float = math.inf  # from this time on, workers finish their work and exit 0
    step_s: float | None = None  # the time between calls of should_stop(), if it calls it
    stop_s: float = 0.02  # from a signal to the exit
    follows: bool = False  # whether workers crash when a peer's are gone, as under DDP
    health_check_s: float | None = None  # how long --health-check takes, if there is one
    grace_s: float = 30.0
    refuses: tuple[int, ...] = ()  # the numbers of nodes on which it fails as it starts
    start_s: float = 0.3  # how long that takes
    shows_steps: bool = False  # whether it sends heartbeats once it has started
    saves_file: bool = False  # whether rank 0 writes the --restart-file when it is told to stop


class Crew:
    def __init__(self, agent, start):
        self.agent, self.world, self.script = agent, agent.world, agent.world.script
        self.job, self.rank, self.restarts_left = start.job, start.group_rank, start.restarts_left
        self.placement = start.placement
        self.round = (start.job.run, start.job.round)
        self.started_at, self.ended_at = self.world.now, math.inf
        self.alive = True
        self.told = self.killed = self.succeeded = self.held = False
        self.failure = None
        self.own_fault = False
        self.signals = []
        self.calls = 0
        self.stopped_at_call = None
        self.report = None
        self.never_reports = False  # as when its keeper is stopped
        self._sweeping = False
        self.steps_from = self.started_at + self.script.start_s
        self.refuses = self.job.node_count in self.script.refuses
        if self.refuses:
            self.world.after(self.script.start_s, agent.when_awake, self.fail)
        elif self.script.ends_at < math.inf:
            self.finish(max(0, self.script.ends_at - self.world.now) + self.world.rng.random() ** 4 * 3)

    @property
    def has_told_of_steps(self):
        report = self.agent.participant.record.report
        return self.agent.crew is self and report is not None and report.stepped

    def finish(self, after_s=0):
        self.world.after(after_s, self.agent.when_awake, self._succeed)

    def fail(self, exitcode=1, *, own_fault=True, fatal=False):
        if self.alive and not self.told and not self.agent.frozen:
            agent, now = self.agent, self.world.now
            self.world.note(agent.name, f"a worker {'fails' if own_fault else 'loses a peer'}", "!")
            self.own_fault = own_fault
            # Followers are not marked as such, so that a fair budget cannot rest on recognising them.
            self.failure = Failure(
                self.rank, 0, agent.id, agent.name, 1, exitcode, now, "failed", fatal=fatal
            )
            self.die()
            agent.post(Observed("failed", f"rank {self.rank} failed"))
            agent.post(WorkersExited())

    def die(self):
        if not self.alive:
            return
        self.alive, self.ended_at = False, self.world.now
        if self.script.follows and not self.succeeded and not self.stopped_at_call:
            for crew in self.world.checks.crews[self.round]:
                self.world.after(0.2 * self.world.rng.random() ** 3, crew._lose_peer)

    def obey(self, command):
        world, agent, kind = self.world, self.agent, type(command)
        self.told |= not self.succeeded
        if kind is HoldCalls:
            step_s, self.held = self.script.step_s, True
            self.calls = int((world.now - self.started_at) / step_s) if step_s else 0
            if not self.calls:
                self._take_signal(command.signum)
            world.after(0.001, agent.post, CallsCounted(self.calls))
        elif kind is ReleaseCalls:
            self.held = False
            if command.stop_at_call and self.alive:
                self.stopped_at_call = command.stop_at_call
                world.checks.calls_released(self)
                steps = command.stop_at_call - self.calls
                world.after(steps * self.script.step_s, agent.when_awake, self._exit)
        elif kind is SignalWorkers:
            self._take_signal(command.signum)
        elif kind is Sweep:
            if not self._sweeping:
                self._sweeping, self.killed = True, self.killed or self.alive
                world.after(KILL_S * world.rng.random(), agent.when_awake, self._swept, command)
        else:
            raise TypeError(f"the simulator does not know the command {command!r}")
        if not self.alive and kind is not Sweep:
            world.after(0.002, self._tell_exit)

    def _lose_peer(self):
        self.fail(own_fault=False)

    def _take_signal(self, signum):
        self.signals.append(signum)
        self.world.after(self.script.stop_s, self.agent.when_awake, self._exit)

    def _succeed(self):
        if self.alive and not self.told and not self.refuses:
            self.succeeded = True
            self.die()
            self.agent.post(Observed("succeeded"))
        elif not self.held:
            self._exit()

    def _exit(self):
        if self.alive:
            if self.script.saves_file and self.rank == 0:
                self.world.set_restart_file(True)
            self.die()
            self._tell_exit()

    def _tell_exit(self):
        if not self._sweeping:
            self.agent.post(WorkersExited())

    def _swept(self, order):
        self.die()
        if self.never_reports:
            self.world.checks.report_withheld(self, order.patience_s)
            return
        started = not self.refuses and self.ended_at > self.steps_from
        failed_ranks, stepped = (self.rank,) if self.failure else (), started and self.script.shows_steps
        self.report = Report(order.outcome, self.failure, failed_ranks, stepped=stepped)
        self.agent.look_for_restart_file()
        self.agent.post(Swept(self.report))
