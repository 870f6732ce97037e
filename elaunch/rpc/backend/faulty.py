"""A backend that fails and delays messages on purpose, for tests."""

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from elaunch.locks import Lock
from elaunch.rpc.backend.agent import Agent
from elaunch.rpc.errors import RpcConfigError
from elaunch.rpc.gradients.contexts import Release
from elaunch.rpc.messages import protocol
from elaunch.rpc.options import RpcBackendOptions, to_limit
from elaunch.rpc.rrefs import refcounts
from elaunch.rpc.rrefs.refcounts import Note
from elaunch.store import Store

# The names are torch's.
_REQUESTS = {
    protocol.CALL: "PYTHON_CALL",
    protocol.CREATE: "PYTHON_REMOTE_CALL",
    protocol.FETCH: "PYTHON_RREF_FETCH_CALL",
}
_NOTES = {
    refcounts.REGISTER: "RREF_FORK_REQUEST",
    refcounts.CONFIRM: "RREF_USER_ACCEPT",
    refcounts.RELEASE: "RREF_CHILD_ACCEPT",
    refcounts.DELETE: "RREF_USER_DELETE",
}
_RELEASE = "CLEANUP_AUTOGRAD_CONTEXT_REQ"


@dataclass(kw_only=True, eq=False)
class FaultyRpcBackendOptions(RpcBackendOptions):
    """Makes the first `num_fail_sends` sends of each type in `messages_to_fail`, to each worker, fail.

    `messages_to_delay` maps types to seconds.
    """

    messages_to_fail: Iterable[str] = ()
    messages_to_delay: Mapping[str, float] = field(default_factory=dict)
    num_fail_sends: int = 1

    def __post_init__(self) -> None:
        to_fail = self.messages_to_fail
        self.messages_to_fail = [to_fail] if isinstance(to_fail, str) else list(to_fail)
        self.messages_to_delay = dict(self.messages_to_delay or {})
        super().__post_init__()

    def _check(self) -> None:
        super()._check()
        known = [*_REQUESTS.values(), *_NOTES.values(), _RELEASE]
        for name in (*self.messages_to_fail, *self.messages_to_delay):
            if name not in known:
                raise RpcConfigError(f"Unknown message type {name!r}. Choose from {', '.join(known)}.")
        for name, delay in self.messages_to_delay.items():
            to_limit(delay, f"the delay of {name}")


class FaultyAgent(Agent):
    reorders = True

    def __init__(
        self,
        store: Store,
        name: str,
        rank: int,
        world_size: int | None,
        rpc_backend_options: RpcBackendOptions,
    ) -> None:
        if not isinstance(rpc_backend_options, FaultyRpcBackendOptions):
            raise TypeError("the FAULTY backend takes FaultyRpcBackendOptions")
        self._faults = rpc_backend_options
        self._faults_lock = Lock()
        self._failed: Counter[tuple[str, int]] = Counter()
        self._delayed: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        super().__init__(store, name, rank, world_size, rpc_backend_options)

    def send_request(self, peer: int, packet: protocol.Packet, urgent: bool, deadline: float) -> None:
        name = _REQUESTS[packet[0]]
        if self._fails(name, peer):
            raise RuntimeError(
                f"Send attempt failed intentionally: {name} to {self.workers.infos[peer].name}."
            )
        if name not in self._faults.messages_to_delay:
            super().send_request(peer, packet, urgent, deadline)
            return
        copied = (*packet[:5], [np.array(buffer).data for buffer in packet[5]])

        def send() -> None:
            try:
                self.requests.send(peer, copied, urgent=True)
            except Exception as error:
                self.calls.on_unsent(peer, packet, error)

        self._delay(name, partial(self.pool.submit, send))

    def send_note(self, peer: int, sequence: int, note: Note, urgent: bool) -> None:
        name = _NOTES.get(note.kind, "")
        if not self._fails(name, peer):
            self._delay(name, partial(super().send_note, peer, sequence, note, urgent))

    def send_release(self, peer: int, release: Release) -> None:
        while self._fails(_RELEASE, peer):
            pass  # a send that fails is tried again at once
        self._delay(_RELEASE, partial(super().send_release, peer, release))

    def _fails(self, name: str, peer: int) -> bool:
        with self._faults_lock:
            limit = self._faults.num_fail_sends if name in self._faults.messages_to_fail else 0
            fails = self._failed[name, peer] < limit
            self._failed[name, peer] += fails
            return fails

    def _delay(self, name: str, send: Callable[[], None]) -> None:
        """Calls `send` after the delay of that type of message, or at once if it has none."""
        if name not in self._faults.messages_to_delay:
            send()
            return
        due = time.monotonic() + self._faults.messages_to_delay[name]
        with self._faults_lock:
            heapq.heappush(self._delayed, (due, next(self._order), send))
        self.ticker.arm()

    def _tick(self, now: float, quiet: bool) -> float:
        with self._faults_lock:
            while self._delayed and self._delayed[0][0] <= now:
                heapq.heappop(self._delayed)[2]()
            due = self._delayed[0][0] if self._delayed else math.inf
        return min(due, super()._tick(now, quiet))

    def is_idle(self) -> bool:
        with self._faults_lock:
            return not self._delayed and super().is_idle()

    def debug_info(self) -> dict[str, float]:
        return super().debug_info() | {"agent.num_failed_sends": self._failed.total()}
