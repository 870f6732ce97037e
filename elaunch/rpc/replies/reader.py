"""Decides which thread reads the reply channel.

A thread that waits for a reply reads the channel itself for a moment if nobody else does, which saves waking
it. A background thread reads whenever other replies are due, and whenever the channel is neglected: it also
brings late replies and news of lost peers.

Only the thread that holds `_turn` reads. While a reply is due and nobody holds it, the next tick wakes the reader.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from elaunch.rpc.futures import Future
from elaunch.rpc.messages import protocol
from elaunch.rpc.runtime.core import AgentCore
from elaunch.rpc.runtime.pool import blocking
from elaunch.transport import MeshClosed, Message, PeerLost

log = logging.getLogger("elaunch.rpc")

_MAX_UNREAD_S = 0.05
# Later a wake-up hardly counts, and a thread that only sleeps can be interrupted without harm.
_OWN_READING_S = 0.002


class ReplyReader:
    def __init__(
        self,
        agent: AgentCore,
        pending: Sequence[Mapping[int, Future[Any]]],
        handle: Callable[[Message | PeerLost], None],
        on_interruption: Callable[[], None],
    ) -> None:
        # Both callbacks run on one thread at a time. After the second, one message may be missing.
        self._agent = agent
        self._pending = pending
        self.expected: dict[tuple[int, ...], Any] = {}  # the futures of pushes
        self._handle = handle
        self._on_interruption = on_interruption
        self.delivered = False  # `handle` sets it when it answers a call
        # A lock that knows its thread, even one that Ctrl-C strikes as it takes it.
        self._turn: dict[None, int] = {}
        self._read_at = 0.0
        self._sleepers: set[int] = set()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._read_in_background, name="elaunch-rpc-replies", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def wait(self, call: Future[Any], limit_s: float) -> bool:
        agent, me = self._agent, threading.get_ident()
        if agent.closed:
            return call._sleep(limit_s)  # `close` is about to fail it
        agent.mesh.check_usable()
        if self._turn:
            self.check_not_reading()
        if agent.requests.unsent:
            agent.requests.flush()
        with blocking():
            try:
                if not limit_s and self._turn.setdefault(None, me) == me:
                    until = time.monotonic() + _OWN_READING_S
                    while not call._done and (left_s := until - time.monotonic()) > 0:
                        if (message := agent.mesh.receive(protocol.REPLIES, left_s)) is not None:
                            self._handle(message)
                    self._stop_reading()
            except BaseException as error:
                closed = isinstance(error, MeshClosed)
                if self._turn.get(None) == me:
                    if not closed:
                        self._on_interruption()
                    self._stop_reading()
                if not closed:
                    raise
            if call._done:
                return True
            try:
                self._sleepers.add(me)
                self.wake()
                return call._sleep(limit_s)
            finally:
                self._sleepers.discard(me)

    def check_not_reading(self) -> None:
        if self._turn.get(None) == threading.get_ident():
            raise RuntimeError(
                "A signal handler cannot wait for RPC while the code that it interrupted reads a reply. "
                "Let the handler set a flag or raise, and use RPC afterwards."
            )

    def wake(self) -> None:
        """Has the background thread read, unless another does."""
        if not self._turn and self._wakeups.empty():
            self._wakeups.put(None)

    def tick(self, now: float, quiet: bool) -> None:
        if quiet or self._is_due() or now - self._read_at > _MAX_UNREAD_S:
            self.wake()

    def close(self) -> None:
        self._wakeups.put(None)

    def _is_due(self) -> bool:
        return any(self._pending) or bool(self.expected)

    def _stop_reading(self) -> None:
        self._read_at = time.monotonic()
        del self._turn[None]
        if self._sleepers and self._is_due():
            self.wake()
        self._agent.ticker.arm()

    def _read_in_background(self) -> None:
        agent, me = self._agent, threading.get_ident()
        while not agent.closed:
            self._wakeups.get()
            if self._turn.setdefault(None, me) != me:
                continue
            try:
                # Step back after the last reply, so that the next sync call reads its own.
                self.delivered = False
                while not self.delivered or self._is_due():
                    if (message := agent.mesh.receive(protocol.REPLIES)) is not None:
                        self._handle(message)
                        del message  # it keeps its ring mapped
            except MeshClosed:
                return
            except Exception:
                log.exception("receiving an RPC reply failed")
            finally:
                self._stop_reading()
