"""Sends this worker's calls, and ends each with its reply, its time-out or its peer's loss.

A call is pending from before it is sent until after it has ended, and ends once: the first outcome wins.
`_next_deadline` is when the pending calls are next searched for those that have timed out.
"""

import itertools
import math
import pickle
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from elaunch.locks import Lock
from elaunch.rpc import profiler
from elaunch.rpc.backend.barriers import Barriers
from elaunch.rpc.errors import CapturedError, WorkerLost, timed_out
from elaunch.rpc.futures import run_callbacks
from elaunch.rpc.gradients import contexts
from elaunch.rpc.gradients.tracking import Tracked
from elaunch.rpc.messages import pickling, protocol
from elaunch.rpc.messages.batching import Reassembler
from elaunch.rpc.options import UNSET_TIMEOUT
from elaunch.rpc.profiler import torch_profiler
from elaunch.rpc.replies.call import Call
from elaunch.rpc.replies.pushes import Pushes
from elaunch.rpc.replies.reader import ReplyReader
from elaunch.rpc.rrefs.references import References
from elaunch.rpc.rrefs.rref import RRef
from elaunch.rpc.runtime import current
from elaunch.rpc.runtime.core import AgentCore
from elaunch.rpc.runtime.pool import blocking, this_thread
from elaunch.transport import MeshClosed, Message, PeerLost

Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None

_INTERRUPTED = CapturedError.saying(
    "The call was interrupted, by Ctrl-C or a signal handler. It may have run."
)


class Calls:
    def __init__(self, agent: AgentCore, references: References, barriers: Barriers) -> None:
        self._agent = agent
        self._references = references
        self._barriers = barriers
        self._pending: dict[int, dict[int, Call]] = {}  # by rank and call id
        self._live: list[dict[int, Call]] = []  # the same, without the workers that are gone
        self._ids = itertools.count(1)
        self.last_id = 0
        self._refusals: dict[int, CapturedError] = {}  # by rank
        self._lock = Lock()
        self._next_deadline = math.inf
        self._room = threading.Condition()
        self._crowded = False
        self._reassembler = Reassembler()
        self.reader = ReplyReader(agent, self._live, self._on_message, self._on_interruption)
        self.pushes = Pushes(agent, self.reader)

    def add_peer(self, peer: int) -> None:
        with self._lock:
            self._pending[peer] = {}
            if peer not in self._refusals:
                self._live.append(self._pending[peer])

    def rpc_sync(self, peer: int, func: Any, args: Args, kwargs: Kwargs, timeout: float) -> Any:
        if (pool := this_thread.pool) is not None:
            pool.check_room_to_block()  # before the call goes out
        call = self._call("sync", peer, func, args, kwargs, timeout)
        if not call._done:
            self.reader.wait(call, 0)
        return call.value()

    def rpc_async(self, peer: int, func: Any, args: Args, kwargs: Kwargs, timeout: float) -> Call:
        return self._call("async", peer, func, args, kwargs, timeout)

    def remote(self, owner: int, func: Any, args: Args, kwargs: Kwargs, timeout: float) -> RRef[Any]:
        rref = self._references.create(owner)
        try:
            rref._creation = self._call("remote", owner, func, args, kwargs, timeout, rref._id[1])
        except BaseException:
            self._references.abandon(owner, rref._id)
            raise
        return rref

    def call_internal(self, peer: int, func: Any, args: Args, timeout: float = UNSET_TIMEOUT) -> Call:
        """Starts a call of RPC's own, which is in no autograd context and no profile, and goes out at once."""
        agent = self._agent
        call = Call(self.reader, protocol.CALL, func, agent.limit_s(timeout), time.monotonic())
        dumped = pickling.dump(call._pickler, (func, args, None), agent.options.max_message_bytes)
        self._send(peer, call, dumped, None, urgent=True)
        return call

    def fetch(self, rref: RRef[Any], limit_s: float, started: float, wants_value: bool) -> Call:
        call = Call(self.reader, protocol.FETCH, rref, limit_s, started)
        detail: object = (rref._id, wants_value)
        if (context := contexts.active.get()) is not None and context.add_callee(rref._owner):
            detail = _extended(detail, context, profiled=False)

        def send() -> None:
            self._send(rref._owner, call, (b"", (), ()), detail, urgent=True)

        if rref._confirmation is None or rref._confirmation.done():
            send()
        else:
            rref._confirmation.add_done_callback(lambda _: self._agent.pool.submit(send))
        return call

    def _call(
        self,
        mode: str,
        peer: int,
        func: Any,
        args: Args,
        kwargs: Kwargs,
        timeout: float,
        creates: int | None = None,
        in_torch_scope: bool = False,
        record: Any = None,
    ) -> Call:
        if not in_torch_scope and torch_profiler.is_on():
            return self._call_in_torch_scope(mode, peer, func, args, kwargs, timeout, creates)
        agent = self._agent
        options = agent.options
        if not callable(func):
            raise TypeError(f"func must be callable, and {func!r} is not")
        if args is not None and not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one argument, write (x,).")
        kind = protocol.CALL if creates is None else protocol.CREATE
        call = Call(self.reader, kind, func, agent.limit_s(timeout), time.monotonic())
        if (context := contexts.active.get()) is not None and context.add_callee(peer):
            tracked = Tracked((func, args, kwargs), context, agent.rank)
            dumped = pickling.dump(call._pickler, tracked, options.max_message_bytes)
        else:
            context = None
            dumped = pickling.dump_call(call._pickler, func, args, kwargs, options.max_message_bytes)
        detail: object = creates
        if context is not None or record is not None:
            detail, call.record = _extended(creates, context, profiled=record is not None), record
        if profiler.recording:
            call.span = profiler.begin_call(mode, func, args, agent.info.name, agent.workers.infos[peer].name)
        num_pending = len(self._pending[peer])
        # Sync calls need no limit: each takes a thread.
        if num_pending >= options.max_pending_calls and mode != "sync":
            self._wait_for_room(peer, call.deadline)
            if time.monotonic() >= call.deadline:
                if creates is not None:
                    self._references.abandon(peer, (agent.rank, creates))
                self._complete(call, CapturedError.local(self._timeout_error(peer, call)))
                return call
        self._send(peer, call, dumped, detail, urgent=mode == "sync" or not num_pending)
        return call

    def _call_in_torch_scope(
        self, mode: str, peer: int, func: Any, args: Args, kwargs: Kwargs, timeout: float, creates: int | None
    ) -> Call:
        own, callee = self._agent.info, self._agent.workers.infos[peer]
        name, record = f"rpc_{mode}#{torch_profiler.name_of(func, args)}({own.name} -> {callee.name})", None
        if torch_profiler.is_legacy():
            from elaunch.rpc.profiler.legacy_profiler import CallRecord

            record = CallRecord(name, own.id)
        with torch_profiler.scope(record.marker if record else name):
            if record is not None and mode != "sync":
                record.begin()
            call = self._call(mode, peer, func, args, kwargs, timeout, creates, True, record)
            if mode == "sync" and not call._done:
                self.reader.wait(call, 0)
        return call

    def _send(self, peer: int, call: Call, dumped: pickling.Dumped, detail: Any, urgent: bool) -> None:
        agent = self._agent
        body, buffers, rrefs = dumped
        self.last_id = number = next(self._ids)
        forks = self._references.lend(rrefs, peer) if rrefs and peer not in self._refusals else ()
        packet = (call.kind, number, body, forks, detail, buffers)
        try:
            self._pending[peer][number] = call
            if call.deadline < self._next_deadline:
                self._expire_by(call.deadline)
            agent.ticker.arm()
            if peer in self._refusals:
                self._finish(peer, number, self._refusals[peer])
            else:
                agent.send_request(peer, packet, urgent, call.deadline)
        except Exception as error:
            self.on_unsent(peer, packet, error)
        except BaseException:  # interrupted, so the packet may have gone: its forks must stay counted
            self._finish(peer, number, _INTERRUPTED)
            raise

    def on_unsent(self, peer: int, packet: protocol.Packet, error: Exception) -> None:
        kind, number, _, forks, detail, _ = packet
        self._references.recall(forks)
        if kind == protocol.CREATE:
            creates = detail[protocol.DETAIL] if type(detail) is dict else detail
            self._references.abandon(peer, (self._agent.rank, creates))
        if (call := self._pending[peer].get(number)) is None:
            return
        if isinstance(error, TimeoutError):
            error = self._timeout_error(peer, call)
        elif isinstance(error, PeerLost):
            error = self._loss_error(peer, error.reason)
        elif isinstance(error, MeshClosed):
            error = current.not_initialized()
        self._finish(peer, number, CapturedError.local(error))

    def _wait_for_room(self, peer: int, deadline: float) -> None:
        # Handlers get as much again, or a flood from the program could starve the calls that serve it.
        limit = self._agent.options.max_pending_calls * (1 if this_thread.pool is None else 2)
        if len(self._pending[peer]) < limit:
            return
        self._agent.requests.flush()
        self.reader.wake()
        with blocking(), self._room:
            while (left_s := deadline - time.monotonic()) > 0:
                self._crowded = True
                if len(self._pending[peer]) < limit:
                    return
                self._room.wait(min(left_s, threading.TIMEOUT_MAX))

    def _on_message(self, message: Message | PeerLost) -> None:
        if isinstance(message, PeerLost):
            self._reassembler.forget(message.rank)
            self._refuse(message.rank, CapturedError.local(self._loss_error(message.rank, message.reason)))
            self._references.on_channel_lost(message.rank)
        else:
            self._deliver(message.peer, self._reassembler.packets(message))
            self._announce_room()

    def _on_interruption(self) -> None:
        """Fails every pending call, since nobody knows which replies the interrupted reader had in hand."""
        self._barriers.on_replies_lost()
        self.pushes.cancel_all(_INTERRUPTED)
        for peer in list(self._pending):
            self._reassembler.forget(peer)
            self._fail_pending(peer, _INTERRUPTED)

    def _deliver(self, peer: int, packets: Sequence[protocol.Packet]) -> None:
        pending = self._pending[peer]
        for kind, number, body, forks, result, buffers in packets:
            if kind > protocol.FAILURE:
                if kind == protocol.ABORT:
                    self._reassembler.abort(peer, number)
                elif kind == protocol.PUSH:
                    self.pushes.on_packet(result, body, buffers)
                elif (call := pending.get(number)) is not None:
                    call.record.remote_events = result
                continue
            rrefs = self._references.borrow(forks) if forks else ()  # counted even if nobody waits any more
            if (call := pending.get(number)) is not None:
                call.answered = self.reader.delivered = True
                if kind == protocol.FAILURE:
                    result = pickle.loads(body)
                elif body != b"":
                    call._reply = (body, buffers, rrefs)
                self._complete(call, result)
                pending.pop(number, None)  # last, or shutdown could miss the call and its callbacks
            if forks:
                self._barriers.on_replied_rrefs_read(peer)

    def _complete(self, call: Call, outcome: object) -> None:
        if (span := call.span) is not None:
            call.span = None
            span.end()
        if call.record is not None:
            call.record.end()
        callbacks = call._settle(outcome, None)
        call.subject = None
        if callbacks:
            self._agent.pool.submit(run_callbacks, call, callbacks)

    def _finish(self, peer: int, number: int, failure: CapturedError) -> None:
        if (call := self._pending[peer].get(number)) is not None:
            self._complete(call, failure)
            self._pending[peer].pop(number, None)

    def _announce_room(self) -> None:
        if self._crowded:
            with self._room:
                self._crowded = False
                self._room.notify_all()

    def _refuse(self, peer: int, failure: CapturedError) -> None:
        with self._lock:
            self._refusals.setdefault(peer, failure)
        self._fail_pending(peer, failure)
        with self._lock:
            self._live[:] = [pending for pending in self._live if pending is not self._pending.get(peer)]

    def refuse_new(self, peer: int, reason: str) -> None:
        """Makes later calls to the peer fail. Those under way go on."""
        self._refusals.setdefault(peer, CapturedError.local(self._loss_error(peer, reason)))

    def _fail_pending(self, peer: int, failure: CapturedError) -> None:
        for number in list(self._pending.get(peer, ())):
            self._finish(peer, number, failure)
        self._announce_room()

    def _loss_error(self, peer: int, reason: str) -> WorkerLost:
        info = self._agent.workers.infos.get(peer)
        who = f"Worker {info.name} (rank {info.id})" if info and info.id >= 0 else "The worker"
        return WorkerLost(f"{who} is gone: {reason}.")

    def _timeout_error(self, peer: int, call: Call) -> Exception:
        what = "to_here()" if call.kind == protocol.FETCH else profiler.name_of(call.subject)
        return timed_out(f"{what} on {self._agent.workers.infos[peer].name}", call.limit_s)

    def tick(self, now: float, quiet: bool) -> float:
        self.reader.tick(now, quiet)
        if now >= self._next_deadline:
            self._expire(now)
        return self._next_deadline

    def _expire_by(self, deadline: float) -> None:
        with self._lock:
            self._next_deadline = min(self._next_deadline, deadline)

    def _expire(self, now: float) -> None:
        # One scan when the earliest deadline passes is cheaper than keeping every call in a heap.
        with self._lock:
            self._next_deadline = math.inf  # first, so that a call which the scan misses sets it
        calls = [
            (peer, *item) for peer, pending in self._pending.copy().items() for item in pending.copy().items()
        ]
        earliest = min((call.deadline for _, _, call in calls if call.deadline > now), default=math.inf)
        self._expire_by(max(earliest, now + len(calls) * 2e-6))
        expired = [entry for entry in calls if entry[2].deadline <= now]
        for peer, number, call in expired:
            self._finish(peer, number, CapturedError.local(self._timeout_error(peer, call)))
        if expired:
            self._announce_room()

    def is_idle(self) -> bool:
        return not any(self._live)

    def callees(self, up_to: float = math.inf) -> list[int]:
        """Returns the workers that have yet to answer a call, among those with ids `up_to` this one."""
        pending = self._pending.copy().items()
        return [peer for peer, calls in pending if any(number <= up_to for number in list(calls))]

    def count(self, kind: int | None = None) -> int:
        calls = [call for pending in list(self._live) for call in pending.copy().values()]
        return sum(not call.done() and kind in (None, call.kind) for call in calls)

    def close(self) -> None:
        for peer in list(self._pending):
            self._refuse(peer, CapturedError.saying("RPC was shut down before the call was answered."))
        self.reader.close()


def _extended(detail: object, context: contexts.Context | None, profiled: bool) -> dict[int, object]:
    origin_and_number = context and divmod(context.id, contexts.ORIGIN_UNIT)
    return {protocol.DETAIL: detail, protocol.CONTEXT: origin_and_number, protocol.PROFILED: profiled}
