"""The callee's side: receiving calls, running them and replying."""

import pickle
import sys
from collections.abc import Sequence
from typing import Any

from elaunch.rpc import pickling, profiler, protocol
from elaunch.rpc.barriers import Barriers
from elaunch.rpc.batching import Reassembler
from elaunch.rpc.core import AgentCore
from elaunch.rpc.errors import Failure
from elaunch.rpc.functions import ASYNC_MARK
from elaunch.rpc.futures import Future, collect_all, run_callbacks
from elaunch.rpc.gil import GilMeter
from elaunch.rpc.methods import Deferred
from elaunch.rpc.pool import Task
from elaunch.rpc.references import References, Slot
from elaunch.rpc.rref import RRef
from elaunch.transport import MeshClosed, PeerLost

_NO_KWARGS: dict[str, Any] = {}


class Server:
    def __init__(self, agent: AgentCore, references: References, barriers: Barriers) -> None:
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
        elif message is not None:
            peer = message.peer
            for kind, number, body, forks, detail, buffers in self._reassembler.packets(message):
                if kind <= protocol.CREATE:
                    rrefs = self._references.borrow(forks) if forks else ()
                    slot = None if kind == protocol.CALL else self._references.take_call((peer, detail))
                    size_bytes = len(body or b"") + (sum(map(len, buffers)) if buffers else 0)
                    task = (self._run, (peer, number, slot, body, buffers, rrefs), size_bytes)
                    if not (rrefs and self._defer_until_confirmed(task, rrefs)):
                        tasks.append(task)
                elif kind == protocol.FETCH:
                    slot = self._references.find(tuple(detail[0]))
                    tasks.append((self._fetch, (peer, number, slot, detail[1]), 0))
                elif kind == protocol.NOTE:
                    self._references.on_note(peer, number, detail)
                elif kind == protocol.NOTE_ACK:
                    self._references.on_acknowledgement(peer, number)
                elif kind == protocol.ABORT:
                    self._reassembler.abort(peer, number)
                else:
                    self._barriers.on_packet(peer, kind, number, detail)
        return tasks

    def _defer_until_confirmed(self, task: Task, rrefs: Sequence[RRef[Any]]) -> bool:
        awaited = [rref._confirmation for rref in rrefs if rref._confirmation is not None]
        if awaited:
            function, args, size_bytes = task
            submit = self._agent.pool.submit
            collect_all(awaited).add_done_callback(lambda _: submit(function, *args, size_bytes=size_bytes))
        return bool(awaited)

    def _run(
        self,
        peer: int,
        number: int,
        slot: Slot | None,
        body: bytes | None,
        buffers: Sequence[Any],
        rrefs: Sequence[RRef[Any]],
    ) -> None:
        agent = self._agent
        if agent.closed:
            return
        if self.gil is not None:
            self.gil.sample()
        try:
            func, args, kwargs = pickling.load(pickling.active, body, buffers, rrefs)
            if profiler.recording:
                with profiler.serving(func, args, agent.workers.infos[peer].name, agent.info.name):
                    result = func(*args or (), **kwargs or _NO_KWARGS)
            else:
                result = func(*args or (), **kwargs or _NO_KWARGS)
            if type(result) is Deferred:
                func, result = result
            if hasattr(func, ASYNC_MARK):
                _check_future(func, result)
                result.add_done_callback(lambda future: self._resume(peer, number, slot, future))
                return
        except BaseException as error:
            result = Failure.of(error, agent.info)
        self._conclude(peer, number, slot, result)

    def _resume(self, peer: int, number: int, slot: Slot | None, future: Any) -> None:
        try:
            result = future.wait()
        except BaseException as error:
            result = Failure.of(error, self._agent.info)
        self._conclude(peer, number, slot, result)

    def _conclude(self, peer: int, number: int, slot: Slot | None, result: Any) -> None:
        if slot is None:
            self._reply(peer, number, result)
            return
        fetches = slot._settle(result, None)
        self._reply(peer, number, result if type(result) is Failure else None)
        run_callbacks(slot, fetches or ())

    def _fetch(self, peer: int, number: int, slot: Slot | None, wants_value: bool) -> None:
        def answer(filled: Slot) -> None:
            value = filled.value()
            self._reply(peer, number, value if wants_value or type(value) is Failure else None)

        if slot is None:
            self._reply(
                peer, number, Failure.saying(f"{self._agent.info.name} no longer has the RRef's value.")
            )
        else:
            slot.add_done_callback(answer)

    def _reply(self, peer: int, number: int, result: Any) -> None:
        agent = self._agent
        plain = pickling.needs_no_pickle(result)
        packet = (
            (protocol.RESULT, number, b"", (), result, ()) if plain else self._pickle(peer, number, result)
        )
        try:
            agent.replies.send(peer, packet, not agent.pool.queue)
        except (PeerLost, MeshClosed):  # a lost peer's forks are cleared with it
            return
        if packet[3]:
            self._barriers.on_rrefs_replied(peer)

    def _pickle(self, peer: int, number: int, result: Any) -> protocol.Packet:
        agent = self._agent
        if type(result) is not Failure:
            try:
                body, buffers, rrefs = pickling.dump(pickling.active, result, agent.options.max_message_bytes)
                forks = self._references.lend(rrefs, peer) if rrefs else ()
                return (protocol.RESULT, number, body, forks, None, buffers)
            except BaseException as error:
                result = Failure.of(error, agent.info)
        return (protocol.FAILURE, number, pickle.dumps(result), (), None, ())


def _check_future(func: object, result: object) -> None:
    torch = sys.modules.get("torch")
    if not isinstance(result, Future) and not (torch and isinstance(result, torch._C.Future)):
        raise RuntimeError(
            f"{profiler.name_of(func)} is marked with async_execution, so it must return a future, "
            f"not {type(result).__name__}."
        )
