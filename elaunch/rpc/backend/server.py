"""Receives other workers' calls, runs them and replies."""

import pickle
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from elaunch.rpc import profiler
from elaunch.rpc.backend.barriers import Barriers
from elaunch.rpc.backend.failure_log import FailureLog
from elaunch.rpc.backend.open_group import OpenGroup
from elaunch.rpc.errors import BackwardAborted, CapturedError
from elaunch.rpc.functions import ASYNC_MARK
from elaunch.rpc.futures import Future, collect_all, run_callbacks
from elaunch.rpc.gradients import contexts
from elaunch.rpc.gradients.tracking import Tracked
from elaunch.rpc.messages import pickling, protocol
from elaunch.rpc.messages.batching import Reassembler
from elaunch.rpc.messages.pickling import Dumped
from elaunch.rpc.profiler.gil import GilMeter
from elaunch.rpc.rrefs.references import References, Slot
from elaunch.rpc.rrefs.rref import RRef
from elaunch.rpc.runtime.core import AgentCore
from elaunch.rpc.runtime.methods import Deferred
from elaunch.rpc.runtime.pool import Task
from elaunch.transport import MeshClosed, PeerLost

_NO_KWARGS: dict[str, Any] = {}


@dataclass
class _Scope:
    """What a call brings along besides its arguments. Most have none."""

    context: contexts.Context | None
    profiled: bool
    recording: Any = None


class Server:
    def __init__(
        self, agent: AgentCore, references: References, barriers: Barriers, membership: OpenGroup | None
    ) -> None:
        self.failure_log = FailureLog()
        self._membership = membership
        self._agent = agent
        self._references = references
        self._barriers = barriers
        self._reassembler = Reassembler()
        self.gil: GilMeter | None = None

    def receive(self) -> list[Task] | None:
        """Handles one message of the request channel. What may run the program's code comes back as tasks."""
        agent = self._agent
        if agent.replies.unsent:
            agent.replies.flush()
        try:
            message = agent.mesh.receive(protocol.REQUESTS)
        except MeshClosed:
            return None
        tasks: list[Task] = []
        if isinstance(message, PeerLost):
            self._reassembler.forget(message.rank)
            self._references.on_channel_lost(message.rank)
            self._barriers.on_loss(message)
            if self._membership is not None:
                self._membership.on_loss(message.rank)
            tasks.append((agent.contexts.on_loss, (message.rank,), 0))
        elif message is not None:
            peer = message.peer
            for kind, number, body, forks, detail, buffers in self._reassembler.packets(message):
                scope = None
                if type(detail) is dict:
                    scope, detail = self._scope(detail), detail[protocol.DETAIL]
                if kind <= protocol.CREATE:
                    rrefs = self._references.borrow(forks) if forks else ()
                    slot = None if kind == protocol.CALL else self._references.take_call((peer, detail))
                    size_bytes = len(body or b"") + (sum(map(len, buffers)) if buffers else 0)
                    task = (self._run, (peer, number, slot, (body, buffers, rrefs), scope), size_bytes)
                    if not (rrefs and self._defer_until_confirmed(task, rrefs)):
                        tasks.append(task)
                elif kind == protocol.FETCH:
                    slot = self._references.find(tuple(detail[0]))
                    tasks.append((self._fetch, (peer, number, slot, detail[1], scope), 0))
                elif kind == protocol.NOTE:
                    self._references.on_note(peer, number, detail)
                elif kind == protocol.NOTE_ACK:
                    self._references.on_acknowledgement(peer, number)
                elif kind == protocol.ABORT:
                    self._reassembler.abort(peer, number)
                elif kind == protocol.RELEASE:
                    tasks.append((agent.contexts.on_release, (contexts.Release(*detail),), 0))
                elif kind == protocol.SUBSCRIPTION:
                    agent.contexts.on_subscription(peer, number)
                elif kind == protocol.MEMBERSHIP and self._membership is not None:
                    self._membership.on_packet(peer, number)
                else:
                    self._barriers.on_packet(peer, kind, number, detail)
        return tasks

    def _scope(self, detail: dict[int, Any]) -> _Scope:
        agent, context = self._agent, None
        if detail[protocol.CONTEXT] is not None:
            origin, number = detail[protocol.CONTEXT]
            if origin in agent.workers.infos:  # else it left before this worker joined
                context = agent.contexts.join(origin, number)
        return _Scope(context, detail[protocol.PROFILED])

    def _defer_until_confirmed(self, task: Task, rrefs: Sequence[RRef[Any]]) -> bool:
        awaited = [rref._confirmation for rref in rrefs if rref._confirmation is not None]
        if awaited:
            function, args, size_bytes = task
            submit = self._agent.pool.submit
            collect_all(awaited).add_done_callback(lambda _: submit(function, *args, size_bytes=size_bytes))
        return bool(awaited)

    def _run(self, peer: int, number: int, slot: Slot | None, dumped: Dumped, scope: _Scope | None) -> None:
        if self._agent.closed:
            return
        if self.gil is not None:
            self.gil.sample()
        try:
            func, args, kwargs = pickling.load(pickling.active, dumped)
            if scope is not None or profiler.recording:
                with self._surroundings(peer, func, args, scope):
                    result = func(*args or (), **kwargs or _NO_KWARGS)
            else:
                result = func(*args or (), **kwargs or _NO_KWARGS)
            if type(result) is Deferred:
                func, result = result
            if hasattr(func, ASYNC_MARK):
                _check_future(func, result)
                result.add_done_callback(lambda future: self._resume(peer, number, slot, future, scope))
                return
        except BaseException as error:
            result = self._failure(peer, error)
        self._conclude(peer, number, slot, result, scope)

    def _surroundings(self, peer: int, func: Any, args: Any, scope: _Scope | None) -> ExitStack:
        agent = self._agent
        with ExitStack() as stack:
            if profiler.recording:
                stack.enter_context(
                    profiler.serving(func, args, agent.workers.infos[peer].name, agent.info.name)
                )
            if scope is not None:
                stack.enter_context(contexts.inside(scope.context))
                if scope.profiled:
                    from elaunch.rpc.profiler.legacy_profiler import Recording

                    scope.recording = Recording(agent.info.id)
                    stack.enter_context(scope.recording.running())
            return stack.pop_all()

    def _failure(self, peer: int, error: BaseException) -> CapturedError:
        agent = self._agent
        failure = CapturedError.of(error, agent.info)
        if not agent.closed and not isinstance(error, BackwardAborted):
            self.failure_log.add(agent.workers.infos[peer].name, failure.text)
        return failure

    def _resume(self, peer: int, number: int, slot: Slot | None, future: Any, scope: _Scope | None) -> None:
        try:
            result = future.wait()
        except BaseException as error:
            result = self._failure(peer, error)
        self._conclude(peer, number, slot, result, scope)

    def _conclude(self, peer: int, number: int, slot: Slot | None, result: Any, scope: _Scope | None) -> None:
        if slot is None:
            self._reply(peer, number, result, scope)
            return
        fetches = slot._settle(result, None)
        self._reply(peer, number, result if type(result) is CapturedError else None, scope)
        run_callbacks(slot, fetches or ())

    def _fetch(
        self, peer: int, number: int, slot: Slot | None, wants_value: bool, scope: _Scope | None
    ) -> None:
        def answer(filled: Slot) -> None:
            value = filled.value()
            self._reply(peer, number, value if wants_value or type(value) is CapturedError else None, scope)

        if slot is None:
            gone = CapturedError.saying(f"{self._agent.info.name} no longer has the RRef's value.")
            self._reply(peer, number, gone, None)
        else:
            slot.add_done_callback(answer)

    def _reply(self, peer: int, number: int, result: Any, scope: _Scope | None) -> None:
        agent = self._agent
        if pickling.needs_no_pickle(result):
            packet: protocol.Packet = (protocol.RESULT, number, b"", (), result, ())
        else:
            packet = self._pickle(peer, number, result, scope.context if scope else None)
        try:
            if scope is not None and scope.recording is not None:
                agent.replies.send(
                    peer, (protocol.PROFILE, number, b"", (), scope.recording.events(), ()), False
                )
            agent.replies.send(peer, packet, not agent.pool.queue)
        except (PeerLost, MeshClosed):  # a lost peer's forks are cleared with it
            return
        if packet[3]:
            self._barriers.on_rrefs_replied(peer)

    def _pickle(
        self, peer: int, number: int, result: Any, context: contexts.Context | None
    ) -> protocol.Packet:
        agent = self._agent
        if type(result) is not CapturedError:
            if context is not None:
                result = Tracked(result, context, agent.rank)
            try:
                body, buffers, rrefs = pickling.dump(pickling.active, result, agent.options.max_message_bytes)
                forks = self._references.lend(rrefs, peer) if rrefs else ()
                return (protocol.RESULT, number, body, forks, None, buffers)
            except BaseException as error:
                result = self._failure(peer, error)
        return (protocol.FAILURE, number, pickle.dumps(result), (), None, ())


def _check_future(func: object, result: object) -> None:
    torch = sys.modules.get("torch")
    if not isinstance(result, Future) and not (torch and isinstance(result, torch._C.Future)):
        raise RuntimeError(
            f"{profiler.name_of(func)} is marked with async_execution, so it must return a future, "
            f"not {type(result).__name__}."
        )
