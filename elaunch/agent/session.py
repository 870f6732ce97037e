"""One node's time in one job: it connects the rules to the coordinator, the workers and the features."""

import asyncio
import math
import random
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace

from elaunch.agent.declaration import Feature
from elaunch.agent.events import events_between
from elaunch.agent.host import Host
from elaunch.agent.isolation import Extensions
from elaunch.agent.monitor import Monitor
from elaunch.agent.round_runner import RoundRunner
from elaunch.agent.rounds import SessionState
from elaunch.agent.rules import Fenced, KillWorkersAt, NodeRules, Signalled, Unfit
from elaunch.agent.service import LocalNode
from elaunch.agent.snapshots import NodeFacts
from elaunch.errors import ConfigError
from elaunch.net.calls import Peers
from elaunch.net.tree import Tree
from elaunch.rendezvous.config import Plan
from elaunch.rendezvous.driver import Driver
from elaunch.rendezvous.protocol.keys.placements import position_of
from elaunch.rendezvous.protocol.messages import (
    Finished,
    JobChanged,
    Message,
    Prepare,
    RunCheck,
    Say,
    StartRound,
)
from elaunch.rendezvous.protocol.participant import Participant
from elaunch.rendezvous.protocol.records import Budget
from elaunch.rendezvous.round_ports import NodeEndpoints
from elaunch.timing import boot_time


class Session:
    def __init__(self, host: Host, plan: Plan, monitor: Monitor, features: Sequence[Feature]) -> None:
        spec = host.group.spec
        budget = Budget(
            spec.max_restarts,
            spec.restart_window,
            tuple(sorted(set(spec.fatal_exit_codes))),
            spec.hold_on_failure,
        )
        settings = replace(
            plan.settings,
            budget=budget,
            workers=spec.local_world_size,
            role=spec.role,
        )
        self._host, self._say = host, host.console.say
        gate = next(filter(None, (each.gate(host, settings) for each in features)), None)
        self.rules = rules = NodeRules(
            Participant(settings, random.Random(), gate), host.grace_s, host.time_limit_at
        )
        self.state = state = SessionState({name: None for each in features for name in each.statuses})
        peers, coordinator = Peers(plan.secret, self._say), plan.open_coordinator(self._say)
        # These three are for the choice of a secret.
        self.joins_at = -math.inf
        self.on_progress: Callable[[], None] = lambda: None
        self.rejoins_if: Callable[[Finished], bool] = lambda _: False
        self._leaves_to_rejoin = False
        secret = bytes(plan.secret) if plan.secret else None
        self._tree = Tree(peers)
        self.driver = driver = Driver(rules, coordinator, peers, self._perform)
        self._endpoints = NodeEndpoints(
            replace(plan, local_addr=spec.local_addr or plan.local_addr), coordinator, peers
        )
        notices = {name: kind for each in features for name, kind in each.notices.items()}
        self.facts = NodeFacts(rules.participant.record.id, settings, spec, bool(plan.secret), notices)
        node = LocalNode(
            self.facts,
            self._say,
            host.output.logs,
            state.statuses,
            host,
            state,
            rules,
            driver,
            secret,
            peers,
            self._endpoints,
            self._tree,
            coordinator,
            lambda: self._runner.check_workers(),
            lambda event: self._extensions.publish(event),
        )
        self._extensions: Extensions = Extensions(features, node)
        self._runner: RoundRunner = RoundRunner(
            host, state, rules, driver, self._endpoints, monitor, self._extensions, secret
        )
        self._problem = ""

    @property
    def other_mark(self) -> str | None:
        """The mark of the job's secret, if only that keeps this node out. Only etcd shows it to such a node."""
        job, settings = self.rules.participant.run.job, self.facts.settings
        differs = job and job.size == settings.size and job.token_mark != settings.token_mark
        return job.token_mark if job and differs else None

    async def run(self) -> Finished:
        finished = None
        self._host.keeper.on_fenced = lambda: self.driver.post(Fenced())
        try:
            await self._extensions.open()
            self._runner.start()
            finished = await self.driver.run()
            if self._leaves_to_rejoin:
                self.rules.exit_signal = None
            if not finished.verdict and (self._leaves_to_rejoin or self.rejoins_if(finished)):
                finished = Finished(rejoins=True)
            return finished
        finally:
            self.state.closing = True
            verdict = finished.verdict if finished and not self.rules.exit_signal else None
            await self._runner.close(has_succeeded=bool(verdict and verdict.outcome == "succeeded"))
            self._endpoints.close()
            await self._extensions.close(finished)
            await self._runner.leftovers.leave()

    def leave_to_rejoin(self) -> None:
        """Leaves as on SIGTERM. The agent then joins again."""
        if self.rules.exit_signal is None and not self.state.closing:
            self._leaves_to_rejoin = True
            self.driver.post(Signalled(signal.SIGTERM))

    def _perform(self, command: Message) -> None:
        self.on_progress()
        match command:
            case Say(text):
                self._say(text)
            case JobChanged(job):
                before, self.state.job = self.state.job, job
                for event in events_between(before, job):
                    self._extensions.publish(event)
                self._runner.check_leftovers()
                self._extensions.job_changed(job)
            case KillWorkersAt(deadline):
                self._host.keeper.kill_workers_at(deadline)
            case Prepare():
                self.driver.start(self._prepare(command))
            case RunCheck():
                self._extensions.run_check(command)
            case StartRound(job, placement):
                self._tree.position = position_of(job, placement)
                self._runner.order(command)
            case _:
                self._runner.order(command)

    async def _prepare(self, command: Prepare) -> None:
        problem = await self._runner.start_problem() or await self._extensions.check_node(
            command.check_health
        )
        if bool(problem) != bool(self._problem):
            self._say(problem or "this node's problem has cleared")
        self._problem = problem
        await self._runner.look_for_restart_file()
        await asyncio.sleep(max(0, self.joins_at - boot_time()))
        try:
            self.driver.post(await self._endpoints.prepare(healthy=not problem))
        except ConfigError as error:
            self.driver.post(Unfit(str(error), "config"))
