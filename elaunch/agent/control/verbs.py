"""Carries out elaunchctl's requests, and decides who may make which."""

import asyncio
import os
import shlex
import time
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from elaunch import codec
from elaunch.agent import amendments
from elaunch.agent.control import messages as m
from elaunch.agent.control.address import VERB
from elaunch.agent.control.feeds import Feeds
from elaunch.agent.control.local_calls import call_local
from elaunch.agent.control.records import decode_records, prefixes_of
from elaunch.agent.control.usage import measure
from elaunch.agent.inspection.look import look
from elaunch.agent.inspection.pace import Pace
from elaunch.agent.inspection.views import NodeView
from elaunch.agent.processes.condition import condition_of
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode
from elaunch.endpoints import Endpoint
from elaunch.errors import ConfigError
from elaunch.net.calls import PeerError, decode_body
from elaunch.net.channel import MAX_MESSAGE_BYTES
from elaunch.net.tree import Part, Query
from elaunch.rendezvous.coordinators.contract import Unreachable
from elaunch.rendezvous.protocol.records import RoundEnd
from elaunch.text import printable
from elaunch.threads import in_thread

NO_SECRET = (
    "this job has no secret, so it takes this command only from its own user on that node. "
    "Run elaunchctl there, or start the job with the same ELAUNCH_TOKEN on every node"
)

_RECORDS_TIMEOUT_S = 3.0
_TREE_TIMEOUT_S = 0.9 * m.CALL_TIMEOUT_S
_MAX_WHO_LENGTH = 100
_REMEMBERED_ACTIONS = 16
_LOCAL_REQUESTS = m.ForNode | m.Identify | m.ReadRecords | m.Relay | m.ListWorkers


class Verbs:
    def __init__(self, node: LocalNode, last_failed_end: Callable[[], RoundEnd | None]) -> None:
        self.feeds = Feeds()
        self._node, self._last_failed_end = node, last_failed_end
        self.query: Query[m.ListWorkers | m.TakeStacks, dict[str, msgspec.Raw]] = Query(
            VERB, m.ListWorkers | m.TakeStacks, dict[str, msgspec.Raw], self._answer_round, _as_many_as_fit
        )
        self._actions: dict[str, asyncio.Task[m.Acted]] = {}

    async def answer(self, body: msgspec.Raw, local: bool) -> object:
        request = decode_body(body, _LOCAL_REQUESTS if local else m.ForNode)
        match request:
            case m.Identify():
                return self._identity()
            case m.ReadRecords():
                return await self._records()
            case m.Relay():
                return await self._relay(request)
            case m.ListWorkers():
                return await self._workers()
        if request.node != self._node.record.id:
            raise PeerError("it is gone, and another agent has its port")
        if not local:
            self._check_allowed(request.request)
        return await self._carry_out(request.request)

    def _check_allowed(self, request: m.NodeRequest) -> None:
        """Refuses what a caller from the network may not ask of a job without a secret."""
        if isinstance(request, m.AskRound):
            request = request.request
        if not (self._node.secret or isinstance(request, m.ListWorkers | m.ReadRecords)):
            raise PeerError(NO_SECRET)

    async def _answer_round(self, request: m.ListWorkers | m.TakeStacks) -> dict[str, msgspec.Raw]:
        self._check_allowed(request)
        return {self._node.record.id: codec.raw(await self._carry_out(request))}

    async def _carry_out(self, request: m.NodeRequest) -> object:
        node = self._node
        match request:
            case m.ReadRecords():
                return await self._records()
            case m.ListWorkers(unit):
                return await (self._ask_unit(unit, m.ListWorkers()) if unit else self._workers())
            case m.ForUnit(unit, inner):
                return await self._ask_unit(unit, inner)
            case m.AskRound():
                if not node.round:
                    return m.RoundReplies()
                by_node, _, gaps = await node.gather(self.query, request.request, _TREE_TIMEOUT_S)
                return m.RoundReplies(by_node, gaps)
            case m.RecallFailure():
                return self._last_failed_end()
            case m.TakeStacks():
                round = node.round
                if not round or not round.started_at or round.swept_at:
                    return NodeView("between")
                return await look(node, round, "stacks", _began_at(round))
            case m.ReadOutput():
                return await self.feeds.read(node.round, request)
            case m.EndRound(number, reason, who):
                if node.record.round != number:
                    return False
                return node.end_round(reason, f"{_name(who)} asked for a {reason} with elaunchctl")
            case m.EndStandby(action, who):
                return node.end_standby(action, f"{_name(who)} asked for a {action} with elaunchctl")
            case m.Abandon(who):
                return node.stop_without_coordinator(f"{_name(who)} asked for a stop with elaunchctl")
            case m.Drain(who):
                if not node.is_leaving:
                    node.say(f"leaving the job: {_name(who)} drained this node with elaunchctl")
                    node.leave()
                return True
            case m.Act(name, ticket, argument):
                return await self._follow_action(name, ticket, argument)
            case m.Amend():
                return self._amend(request)

    def _amend(self, request: m.Amend) -> m.Amended:
        node, program = self._node, self._node.host.program
        if not (job := node.job) or job.round != request.round or node.is_leaving:
            return m.Amended("", "")
        words = request.replaces, request.words
        try:
            amendment = amendments.amended(job, program, node.secret, words, request.rollback)
        except ConfigError as error:
            raise PeerError(str(error)) from None
        what = "a rollback" if request.rollback else "a restart with new arguments"
        node.amend(amendment, f"{_name(request.who)} asked for {what} with elaunchctl")
        program = amendments.program_of(replace(job, amendment=amendment), program, node.secret)
        return m.Amended(amendment.id, printable(shlex.join(program.arguments)))

    async def _follow_action(self, name: str, ticket: str, argument: str) -> m.Acted | None:
        async def act() -> m.Acted:
            try:
                return m.Acted(True, await self._node.act(name, argument))
            except PeerError as error:
                return m.Acted(False, str(error))

        if ticket not in self._actions:
            if len(self._actions) >= _REMEMBERED_ACTIONS:
                self._actions.pop(next(iter(self._actions))).cancel()
            self._actions[ticket] = asyncio.create_task(act())
        acting = self._actions[ticket]
        await asyncio.wait([acting], timeout=m.CALL_TIMEOUT_S / 2)
        return acting.result() if acting.done() and not acting.cancelled() else None

    def _identity(self) -> m.Identity:
        node = self._node
        program, settings = node.host.program, node.facts.settings
        program = amendments.program_of(node.job, program, node.secret) if node.job else program
        words = [node.facts.spec.get_entrypoint_name()] if program.returns_value else program.arguments
        job_id, command = (printable(text) for text in (settings.job_id, " ".join(words)))
        return m.Identity(
            job_id, settings.coordinator, node.record, os.getpid(), command, node.job, node.lacks_coordinator
        )

    async def _records(self) -> m.Records:
        node = self._node
        remembered = m.Records(node.job, [node.record])
        if node.job and node.job.verdict:
            return remembered  # a request now would open the coordinator again
        if node.lacks_coordinator:
            problem = f"node {node.record.name} cannot reach the job's coordinator"
            return m.Records(node.job, [node.record], problem, lacks_coordinator=True)
        try:
            keys = node.facts.settings.keys
            records = decode_records(await node.read_keys(prefixes_of(keys), _RECORDS_TIMEOUT_S), keys)
        except (Unreachable, ConfigError) as error:
            remembered.problem = f"cannot read {node.facts.settings.coordinator} ({error})"
            remembered.lacks_coordinator = node.lacks_coordinator
            return remembered
        records.nodes = records.nodes or remembered.nodes  # this node has yet to register
        return records

    async def _relay(self, relay: m.Relay) -> object:
        endpoint = Endpoint(relay.address, relay.port)
        try:
            return await self._node.peers.call(endpoint, VERB, relay.request, msgspec.Raw, m.CALL_TIMEOUT_S)
        except OSError as error:
            raise PeerError(f"no answer from {endpoint} ({str(error) or 'timed out'})") from None

    async def _ask_unit(self, unit: str, request: object) -> msgspec.Raw:
        if not (address := self._node.units.get(unit)):
            raise PeerError(f"{printable(unit[:100])} does not run here just now")
        try:
            return await call_local(address, request, m.CALL_TIMEOUT_S)
        except OSError:
            raise PeerError(f"the agent of {unit} is starting, has ended or does not answer") from None

    async def _workers(self) -> m.Workers:
        round, job = self._node.round, self._node.job
        if not round or not round.started_at or not job:
            return m.Workers(statuses=dict(self._node.statuses))
        pids = [worker.pid for worker in round.context.running() if worker.pid]
        usages = await in_thread(lambda: measure(pids))
        await round.context.read_progress()
        workers = []
        for worker in round.context.workers:
            pace, usage = Pace(round, worker, _began_at(round)), usages.get(worker.pid or 0)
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
        restarts_left, failed = self._node.restarts_left or 0, self._last_failed_end()
        failed_round = failed.round if failed else -1
        return m.Workers(round.number, restarts_left, workers, failed_round, dict(self._node.statuses))


def _as_many_as_fit(parts: Sequence[Part[dict[str, msgspec.Raw]]]) -> dict[str, msgspec.Raw]:
    """Merges as many replies as fit into a message. elaunchctl asks the other nodes one by one."""
    kept, room_bytes = {}, MAX_MESSAGE_BYTES // 2
    for part in parts:
        for node, reply in part.value.items():
            if (room_bytes := room_bytes - len(node) - len(reply)) >= 0:
                kept[node] = reply
    return kept


def _began_at(round: LocalRound) -> float:
    """Returns the round's start by `time.monotonic`."""
    return time.monotonic() - (time.time() - round.started_at)


def _name(who: str) -> str:
    return printable(" ".join(who.split()))[:_MAX_WHO_LENGTH]
