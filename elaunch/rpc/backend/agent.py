"""One worker's RPC machinery, from `init_rpc` to `shutdown`."""

import contextlib
import gc
import math
import time
from typing import Any

from elaunch.locks import Lock
from elaunch.rpc.backend.barriers import Barriers
from elaunch.rpc.backend.calls import Args, Calls, Kwargs
from elaunch.rpc.backend.open_group import OpenGroup, card_info, read_card, take_mesh_rank
from elaunch.rpc.backend.server import Server
from elaunch.rpc.backend.startup import own_address, require_key
from elaunch.rpc.errors import RpcConfigError, RpcTimeout
from elaunch.rpc.futures import Future
from elaunch.rpc.gradients.contexts import Contexts
from elaunch.rpc.messages import protocol
from elaunch.rpc.messages.batching import BatchSender
from elaunch.rpc.options import RpcBackendOptions, to_limit
from elaunch.rpc.rrefs.references import References
from elaunch.rpc.rrefs.rref import RRef, RRefAgent, format_id
from elaunch.rpc.runtime.pool import Pool, blocking, this_thread
from elaunch.rpc.runtime.ticker import TICK_S, Ticker
from elaunch.rpc.workers import Destination, Directory, WorkerInfo
from elaunch.store import Store
from elaunch.transport import Mesh

_POLL_S = 0.001  # long enough for the other worker to run a small layer of a model
_FULL_WINDOW_RETRY_S = 0.01
NO_LIMIT_S = 365 * 86_400.0


class Agent(RRefAgent):
    calls: Calls
    references: References

    def __init__(
        self,
        store: Store,
        name: str,
        rank: int,
        world_size: int | None,
        rpc_backend_options: RpcBackendOptions,
    ) -> None:
        """Returns once every worker has read all that it needs from the store. Then call `start`."""
        self.options = options = rpc_backend_options
        self.info = WorkerInfo(name, rank)
        self.rank = rank if world_size is not None else take_mesh_rank(store)
        self.workers = Directory(is_open=world_size is None)
        self.resources = contextlib.ExitStack()  # closed after the agent
        self.timeout_s = options.rpc_timeout
        self.closed = False
        self._closing = Lock()
        self._init_deadline = time.monotonic() + (to_limit(options.init_timeout) or NO_LIMIT_S)
        self.mesh = Mesh(
            store,
            self.rank,
            world_size,
            key=require_key(spans_roles=world_size is None),
            channels=2,
            info=card_info(self.info, world_size),
            address=own_address(store),
            options=options._link_options(),
            poll_s=_POLL_S,
        )
        self.ticker = Ticker(self._tick)
        self.requests = BatchSender(self.mesh, protocol.REQUESTS, self.ticker.arm, blocking)
        # A handler keeps its place while its reply waits, or results would pile up behind a slow caller.
        self.replies = BatchSender(self.mesh, protocol.REPLIES, self.ticker.arm, contextlib.nullcontext)
        self.contexts = Contexts(self.rank, self.send_release, self._subscribe)
        self.barriers = Barriers(self)
        self.references = References(self)
        self.calls = Calls(self, self.references, self.barriers)
        self.membership = OpenGroup(self, self.calls, store) if world_size is None else None
        self.server = Server(self, self.references, self.barriers, self.membership)
        self.pool = Pool(
            options.num_worker_threads, options.max_blocked_handlers, self.server.receive, self.ticker.arm
        )
        try:
            if self.membership is not None:
                self.membership.introduce(self._init_deadline)
            else:
                for peer in range(world_size or 0):
                    self.add_worker(peer, self._meet(peer))
                self.ticker.start()
                self.barriers.greet(0, self._init_deadline)
                self.workers.publish_all()  # only now, so that every worker sees a clash of names
            self.calls.reader.start()
        except BaseException:
            self.close()
            raise

    def _meet(self, peer: int) -> WorkerInfo:
        try:
            card = self.mesh.connect(peer, self._init_deadline - time.monotonic())
        except TimeoutError:
            raise RpcTimeout(
                f"init_rpc timed out after {self.options.init_timeout:g} s waiting for rank {peer}. "
                "Every rank must call it; raise init_timeout if some start late."
            ) from None
        info, world_size = read_card(card)
        if world_size != self.mesh.world_size:
            raise RpcConfigError(
                f"rank {peer} has world_size {world_size} and rank {self.rank} has {self.mesh.world_size}. "
                "Give every worker the same."
            )
        return info

    def add_worker(self, peer: int, info: WorkerInfo) -> None:
        self.workers.infos[peer] = info
        for part in (self.requests, self.replies, self.calls, self.references):
            part.add_peer(peer)

    def add_departed(self, peer: int) -> None:
        self.calls.refuse_new(peer, "it left before this one joined")
        self.calls.add_peer(peer)
        self.workers.infos[peer] = WorkerInfo("departed", -1)

    def start(self) -> None:
        """Waits until all workers can take calls. None sends one earlier. Call it once handlers can find us."""
        if self.membership is not None:
            self.membership.start(self._init_deadline)
        else:
            self.barriers.greet(1, self._init_deadline)

    def rpc_sync(self, to: Destination, func: Any, args: Args, kwargs: Kwargs, timeout: float) -> Any:
        return self.calls.rpc_sync(self.workers.rank_of(to), func, args, kwargs, timeout)

    def rpc_async(
        self, to: Destination, func: Any, args: Args, kwargs: Kwargs, timeout: float
    ) -> Future[Any]:
        return self.calls.rpc_async(self.workers.rank_of(to), func, args, kwargs, timeout)

    def remote(self, to: Destination, func: Any, args: Args, kwargs: Kwargs, timeout: float) -> RRef[Any]:
        return self.calls.remote(self.workers.rank_of(to), func, args, kwargs, timeout)

    def get_worker_info(self, name: Destination) -> WorkerInfo:
        return self.workers.infos[self.workers.rank_of(name)]

    def get_worker_infos(self) -> list[WorkerInfo]:
        return self.workers.members()

    def _subscribe(self, origin: int, context_number: int) -> None:
        self.requests.post(origin, protocol.SUBSCRIPTION, context_number)

    def backward_from(self, rref: RRef[Any], context_id: int, retain_graph: bool) -> None:
        from elaunch.rpc.autograd import _backward_from_value

        if rref.is_owner():
            _backward_from_value(rref, context_id, retain_graph)
        else:
            self.calls.call_internal(
                rref._owner, _backward_from_value, (rref, context_id, retain_graph)
            ).wait()

    def _tick(self, now: float, quiet: bool) -> float:
        if self.pool.queue or self.pool.running > 1 or self.requests.unsent or self.replies.unsent:
            self.ticker.hurry(now)
        due = min(self.calls.tick(now, quiet), self.references.tick(now))
        if self.membership is not None:
            due = min(due, self.membership.tick(now))
        if self.pool.tick(now):
            due = now + TICK_S
        for sender in (self.requests, self.replies):
            if sender.unsent:
                sender.flush()
                due = min(due, now + _FULL_WINDOW_RETRY_S if sender.unsent else math.inf)
        if self.server.gil is not None:
            self.server.gil.sample()
        self.barriers.recheck()
        return due

    def is_idle(self) -> bool:
        # In this order, since the first two hand their work on to the pool.
        return self.calls.is_idle() and self.references.is_idle() and self.pool.is_idle()

    def activity(self) -> object:
        return self.calls.last_id, self.pool.started, self.references.num_notes

    def debug_info(self) -> dict[str, float]:
        pool = self.pool
        info: dict[str, float] = {
            **self.references.counts(),
            "num_autograd_contexts": len(self.contexts),
            "agent.num_pending_requests": self.calls.count(),
            "agent.thread_pool_size": pool.size,
            "agent.num_idle_threads": max(pool.size - pool.running, 0),
            "agent.num_blocked_handlers": pool.num_blocked,
            "agent.num_queued_calls": len(pool.queue),
        }
        info["num_pending_users"] += self.calls.count(protocol.CREATE)
        if self.server.gil is not None:
            info["agent.gil_average_wait_time_us"] = self.server.gil.average_us
        return info

    def check_not_in_handler(self) -> None:
        if this_thread.pool is not None:
            raise RuntimeError(
                "A handler or callback cannot wait for all calls to end, since it is one of them. "
                "Call wait_all_workers() and shutdown() from the program's own thread."
            )

    def shutdown(self, graceful: bool, limit_s: float) -> None:
        strict = self.options.strict_rrefs
        try:
            if strict:
                gc.collect()  # garbage in cycles is no leak
            if graceful and self.membership is not None:
                self.membership.leave(limit_s)
            elif graceful:
                self.barriers.wait_until_all_idle(limit_s)
            # After the wait, each leak is reported by the worker that holds it.
            leaked = self.references.held(with_owned=not graceful) if strict else []
        finally:
            self.close()
        if leaked:
            raise RuntimeError(
                f"Leaking RRef {', '.join(map(format_id, leaked[:10]))}: "
                f"{len(leaked)} still held when {self.info.name} shut down."
            )

    def close(self) -> None:
        with self._closing:
            if self.closed:
                return
            self.closed = True
        if self.membership is not None:
            self.membership.close()
        self.ticker.stop()
        self.requests.flush()
        self.replies.flush()
        self.mesh.close()
        self.pool.close()
        self.calls.close()
        self.references.close()
        self.contexts.release_all()
        self.barriers.recheck()
        self.server.failure_log.report_skipped()
        self.resources.close()
