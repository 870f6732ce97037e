"""The state that all parts of one worker's RPC agent share."""

import threading
import time
from abc import ABC, abstractmethod

from elaunch.rpc.errors import RpcTimeout
from elaunch.rpc.gradients.contexts import Contexts, Release
from elaunch.rpc.messages import protocol
from elaunch.rpc.messages.batching import BatchSender
from elaunch.rpc.options import UNSET_TIMEOUT, RpcBackendOptions, to_limit
from elaunch.rpc.runtime import current
from elaunch.rpc.runtime.pool import Pool
from elaunch.rpc.runtime.ticker import Ticker
from elaunch.rpc.workers import Directory, WorkerInfo
from elaunch.transport import Mesh


class AgentCore(ABC):
    """The base of `Agent`, which sets these attributes. Its parts import this class, and `Agent` imports them."""

    reorders = False  # whether a request can overtake an earlier one

    options: RpcBackendOptions
    rank: int  # in the mesh: without a world_size, it differs from `info.id`
    info: WorkerInfo
    workers: Directory
    timeout_s: float
    closed: bool
    mesh: Mesh
    requests: BatchSender
    replies: BatchSender
    pool: Pool
    ticker: Ticker
    contexts: Contexts

    def limit_s(self, timeout: float) -> float:
        return self.timeout_s if timeout == UNSET_TIMEOUT else to_limit(timeout)

    def send_request(self, peer: int, packet: protocol.Packet, urgent: bool, deadline: float) -> None:
        """Sends a request, or raises. A backend that learns only later that it was not sent calls `on_unsent`."""
        self.requests.send(peer, packet, urgent, deadline)

    def send_release(self, peer: int, release: Release) -> None:
        self.requests.post(peer, protocol.RELEASE, 0, release, urgent=False)

    def time_left_for(self, ranks: list[int], deadline: float, what: str) -> float:
        """Returns the seconds left to wait for these workers. Raises if there are none, or the agent has closed."""
        if self.closed:
            raise current.not_initialized()
        if (left_s := deadline - time.monotonic()) <= 0:
            names = ", ".join(self.workers.infos[rank].name for rank in ranks)
            raise RpcTimeout(f"{what} timed out waiting for {names}.")
        return min(left_s, threading.TIMEOUT_MAX)

    @abstractmethod
    def add_worker(self, peer: int, info: WorkerInfo) -> None:
        """Prepares every part for traffic with this worker."""

    @abstractmethod
    def add_departed(self, peer: int) -> None:
        """Adds a worker that a message mentions, and that left before this one joined."""

    @abstractmethod
    def is_idle(self) -> bool:
        """Returns whether no call, callback or reference-counting note is under way on this worker."""

    @abstractmethod
    def activity(self) -> object:
        """Returns a value that changes whenever this worker does anything."""
