"""Carries out elaunchctl's requests, and decides who may make which."""

import os
import signal
from typing import TYPE_CHECKING

import msgspec

from elaunch.agent.control import messages as m
from elaunch.agent.control.address import VERB
from elaunch.agent.control.feeds import Feeds
from elaunch.agent.control.records import read_records
from elaunch.agent.hangs.watcher import Watcher
from elaunch.agent.inspection.capture import condition_of
from elaunch.agent.inspection.views import NodeView
from elaunch.agent.rules import Requested, Signalled
from elaunch.endpoints import Endpoint
from elaunch.errors import ConfigError
from elaunch.net.calls import PeerError
from elaunch.rendezvous.coordinators.contract import Unreachable
from elaunch.rendezvous.driver import clock
from elaunch.text import printable
from elaunch.threads import in_thread

if TYPE_CHECKING:
    from elaunch.agent.control.server import ControlServer

NO_SECRET = (
    "this job has no secret, so it takes this command only from its own user on that node. "
    "Run elaunchctl there, or start the job with the same ELAUNCH_TOKEN on every node"
)

_RECORDS_TIMEOUT_S = 3.0
_MAX_WHO_LENGTH = 100


class Verbs:
    def __init__(self, server: "ControlServer") -> None:
        session, self._server = server.session, server
        self.feeds = Feeds()
        self._session = session
        self._watcher = next(each for each in session.companions if isinstance(each, Watcher))

    async def answer(self, body: msgspec.Raw, local: bool) -> object:
        request = msgspec.msgpack.decode(
            body, type=m.ForNode | m.Identify | m.ReadRecords | m.Relay if local else m.ForNode
        )
        match request:
            case m.Identify():
                return self._identity()
            case m.ReadRecords():
                return await self._records()
            case m.Relay():
                return await self._relay(request)
        if request.node != self._session.participant.record.id:
            raise PeerError("it is gone, and another agent has its port")
        if not (local or self._session.plan.secret or isinstance(request.request, m.ListWorkers)):
            raise PeerError(NO_SECRET)
        return await self._carry_out(request.request)

    async def _carry_out(self, request: m.NodeRequest) -> object:
        session = self._session
        match request:
            case m.ListWorkers():
                return await self._workers()
            case m.RecallFailure():
                return self._server.last_failed_end
            case m.TakeStacks():
                round = session.round
                if not round or not round.started_at or round.swept_at:
                    return NodeView("between")
                return await self._watcher.survey.look(round, "stacks")
            case m.ReadOutput():
                return await self.feeds.read(session.round, request)
            case m.EndRound(number, reason, who):
                if session.participant.record.round != number:
                    return False
                session.driver.post(Requested(reason, f"{_name(who)} asked for a {reason} with elaunchctl"))
                alarm = session.participant.record.alarm
                return alarm is not None and alarm.reason == reason
            case m.Drain(who):
                if session.rules.exit_signal is None:  # a second signal would cut the grace short
                    session.say(f"leaving the job: {_name(who)} drained this node with elaunchctl")
                    session.driver.post(Signalled(signal.SIGTERM))
                return True

    def _identity(self) -> m.Identity:
        session = self._session
        program, settings = session.host.program, session.settings
        words = [session.spec.get_entrypoint_name()] if program.returns_value else program.arguments
        job_id, command = (printable(text) for text in (settings.job_id, " ".join(words)))
        return m.Identity(
            job_id, settings.coordinator, session.participant.record, os.getpid(), command, session.job
        )

    async def _records(self) -> m.Records:
        session = self._session
        remembered = m.Records(session.job, [session.participant.record])
        if self._server.closing or (session.job and session.job.verdict):
            return remembered  # a request now would open the coordinator again
        try:
            records = await read_records(session.coordinator, session.settings.keys, _RECORDS_TIMEOUT_S)
        except (Unreachable, ConfigError) as error:
            remembered.problem = f"cannot read {session.settings.coordinator} ({error})"
            return remembered
        records.nodes = records.nodes or remembered.nodes  # this node has yet to register
        return records

    async def _relay(self, relay: m.Relay) -> object:
        endpoint = Endpoint(relay.address, relay.port)
        try:
            return await self._session.peers.call(
                endpoint, VERB, relay.request, msgspec.Raw, m.CALL_TIMEOUT_S
            )
        except OSError as error:
            raise PeerError(f"no answer from {endpoint} ({str(error) or 'timed out'})") from None

    async def _workers(self) -> m.Workers:
        from elaunch.agent.control.usage import measure

        round, job = self._session.round, self._session.job
        if not round or not round.started_at or not job:
            return m.Workers()
        pids = [worker.pid for worker in round.context.running() if worker.pid]
        usages = await in_thread(lambda: measure(pids))
        workers = []
        for worker in round.context.workers:
            pace, usage = self._watcher.pace_of(round, worker), usages.get(worker.pid or 0)
            exited = worker.exitcode is not None
            workers.append(
                m.WorkerStatus(
                    worker.rank,
                    worker.local_rank,
                    worker.pid,
                    "exited" if exited else "stopped" if condition_of(worker).stopped else "running",
                    worker.exitcode,
                    usage.cpu_percent if usage else None,
                    usage.memory_bytes if usage else None,
                    pace.progress_age_s,
                    pace.file.step(),
                    pace.file.section or None,
                )
            )
        # Under --restart-window, restarts come back as time passes.
        now_s = self._session.participant.run.clock_s(clock())
        restarts_left, failed = job.restarts_left(now_s), self._server.last_failed_end
        return m.Workers(round.number, restarts_left, workers, failed.round if failed else -1)


def _name(who: str) -> str:
    return printable(" ".join(who.split()))[:_MAX_WHO_LENGTH]
