"""Arrays from peer to peer."""

import atexit
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import pairwise
from types import EllipsisType
from typing import Any, Self, TypeVar

import numpy as np

from elaunch.auth import refuse_open_listener, worker_key
from elaunch.collectives import algorithms
from elaunch.collectives.algorithms import UFUNCS, Reduction
from elaunch.collectives.arrays import Flat, HostArray
from elaunch.collectives.consumer import Consumer
from elaunch.collectives.errors import Cancelled
from elaunch.collectives.exchange import Exchange
from elaunch.collectives.health import check_health
from elaunch.collectives.producer import Producer
from elaunch.collectives.ranks import check_rank, rank_from_env
from elaunch.collectives.records import Problem
from elaunch.collectives.service_thread import ServiceThread
from elaunch.endpoints import is_loopback
from elaunch.errors import ConfigError
from elaunch.store import PrefixStore, Store, connect
from elaunch.store.base import DEFAULT_TIMEOUT, Timeout, to_key, to_seconds
from elaunch.transport import Mesh, MeshClosed, local_address

Array = TypeVar("Array")  # a numpy array or a torch tensor
# What the ranks must agree on, the steps to take, and the array that receives the result.
_Steps = tuple[str, Callable[[], None], HostArray | None]

_open_groups: set["Group"] = set()


class Group:
    """One rank's end of a group whose members exchange numpy arrays and torch tensors directly.

    Making one waits for nobody. `store` only introduces the ranks; a second group needs a `PrefixStore`,
    since a rank that appears twice in one store has restarted. `key` authenticates peers, as in `TCPStore`.
    `devices` names this rank's devices in reports of a restart, and defaults to CUDA_VISIBLE_DEVICES.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        timeout: Timeout = DEFAULT_TIMEOUT,
        *,
        key: bytes | EllipsisType | None = ...,
        devices: Sequence[str] | None = None,
    ) -> None:
        self.rank = check_rank(rank, world_size)
        self.world_size = int(world_size)
        self._timeout_s = to_seconds(timeout)
        self._own_store: Store | None = None
        if devices is None:
            devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
        address = local_address(_host_of(store))
        if isinstance(key, EllipsisType):
            key = worker_key()
            if not key and not is_loopback(address):
                refuse_open_listener("the group")
        self._mesh = mesh = Mesh(
            PrefixStore("group-v1", store),
            self.rank,
            self.world_size,
            key=key,
            channels=2,
            info=json.dumps([str(device) for device in devices]).encode(),
            address=address,
        )
        self._service_thread = service_thread = ServiceThread(mesh)
        self._producer, self._consumer = Producer(service_thread, self.rank), Consumer(service_thread, mesh)
        self._exchange = Exchange(service_thread, mesh)
        service_thread.start([self._producer, self._consumer, self._exchange.progress], self.abort)
        _open_groups.add(self)
        if multiprocessing_util := sys.modules.get("multiprocessing.util"):
            # Its forked children skip atexit, and would take their last messages with them.
            multiprocessing_util.Finalize(None, _close_all_in_child, exitpriority=0)

    @classmethod
    def from_env(cls, timeout: Timeout = DEFAULT_TIMEOUT) -> Self:
        """Makes a group of all workers of this round. Each rank's n-th call joins the same group."""
        rank, world_size = rank_from_env()
        store = connect(timeout)
        number = store.add(f"elaunch/groups-made/{rank}", 1)
        group = cls(PrefixStore(f"elaunch/groups/{number}", store), rank, world_size, timeout)
        group._own_store, group._exchange.supervised = store, True
        return group

    @property
    def incarnation(self) -> int:
        """Returns a random number that is new each time a rank starts."""
        return self._mesh.card.incarnation

    def all_reduce(self, array: Array, op: str = "sum", *, timeout: Timeout | None = None) -> Array:
        """Replaces `array` with the sum, mean, min, max or product over all ranks, and returns it."""

        def plan() -> _Steps:
            host, name = HostArray(array, writes=True, widen=True), _operation(op)
            flat, exchange, size = host.flat, self._exchange, self.world_size

            def steps() -> None:
                if name == "mean" and flat.dtype.kind in "biu":
                    parts = _divide(flat, size)
                    algorithms.all_reduce(exchange, parts, Reduction(np.add))
                    flat[:] = _floor_mean(parts, size)
                else:
                    algorithms.all_reduce(exchange, flat, self._reduction(name))

            return f"all_reduce({host}, {name})", steps, host

        self._collective("all_reduce", plan, timeout)
        return array

    def broadcast(self, array: Array, root: int = 0, *, timeout: Timeout | None = None) -> Array:
        """Replaces `array` with the root's, and returns it."""

        def plan() -> _Steps:
            receives = check_rank(root, self.world_size, "root") != self.rank
            host = HostArray(array, reads=not receives, writes=receives)
            return (
                f"broadcast({host}, root {root:d})",
                lambda: algorithms.broadcast(self._exchange, host.flat, root),
                host if receives else None,
            )

        self._collective("broadcast", plan, timeout)
        return array

    def all_gather(self, array: Array, out: Array | None = None, *, timeout: Timeout | None = None) -> Array:
        """Returns every rank's array, stacked in rank order along a new first axis."""

        def plan() -> _Steps:
            host = HostArray(array)
            result = host.result((self.world_size, *host.shape), out)
            rows = result.flat.view(host.flat.dtype)
            return (
                f"all_gather({host})",
                lambda: algorithms.all_gather(self._exchange, host.flat, rows),
                result,
            )

        gathered: Array = self._collective("all_gather", plan, timeout)
        return gathered

    def reduce_scatter(
        self, array: Array, op: str = "sum", out: Array | None = None, *, timeout: Timeout | None = None
    ) -> Array:
        """Returns this rank's share of the reduction, cut along the first axis as by `np.array_split`."""

        def plan() -> _Steps:
            host, name = HostArray(array, widen=True), _operation(op)
            if not host.shape:
                raise ConfigError(
                    "reduce_scatter cuts the first axis, and a scalar has none. Use all_reduce."
                )
            exchange, size, row_items = self._exchange, self.world_size, math.prod(host.shape[1:])
            bounds = algorithms.split_bounds(host.shape[0], size)
            result = host.result(
                (bounds[self.rank + 1] - bounds[self.rank], *host.shape[1:]), out, widen=True
            )
            flat = host.flat.copy() if np.may_share_memory(host.flat, result.flat) else host.flat
            shares = [flat[start * row_items : stop * row_items] for start, stop in pairwise(bounds)]

            def steps() -> None:
                if name == "mean" and flat.dtype.kind in "biu":
                    parts = [_divide(share, size) for share in shares]
                    algorithms.reduce_scatter(exchange, parts, parts[self.rank], Reduction(np.add))
                    result.flat[:] = _floor_mean(parts[self.rank], size)
                else:
                    algorithms.reduce_scatter(exchange, shares, result.flat, self._reduction(name))

            return f"reduce_scatter({host}, {name})", steps, result

        share: Array = self._collective("reduce_scatter", plan, timeout)
        return share

    def barrier(self, *, timeout: Timeout | None = None) -> None:
        """Waits for all ranks. Unlike a barrier in the store, it notices a dead one."""

        def steps() -> None:
            self._exchange.agree()

        self._collective("barrier", lambda: ("barrier()", steps, None), timeout)

    def provide(self, key: str, array: Any, *, timeout: Timeout | None = None) -> Future[None]:
        """Offers `array` to one `receive`. Leave it unchanged until the future says that it was consumed."""
        self._refuse_fork()
        return self._producer.provide(_buffer_key(key), HostArray(array), self._seconds(timeout))

    def receive(self, peer: int, key: str, out: Array, *, timeout: Timeout | None = None) -> Future[Array]:
        """Fills `out`, the future's result, with what `peer` provides under `key`, earlier or later."""
        self._refuse_fork()
        peer, host = check_rank(peer, self.world_size, "peer"), HostArray(out, reads=False, writes=True)
        return self._consumer.receive(peer, _buffer_key(key), host, self._seconds(timeout))

    def check_peer_health(self, peer: int, timeout: Timeout | None = None) -> None:
        """Raises Unavailable if the peer is dead, or FailedPrecondition if it has restarted. 0 sets no time limit."""
        try:
            check_health(self._mesh, check_rank(peer, self.world_size, "peer"), self._seconds(timeout))
        except MeshClosed:
            raise Cancelled(f"rank {self.rank} has closed the group", self.rank) from None

    def abort(self, cause: BaseException | str | None = None) -> None:
        """Fails all transfers and collectives, pending and future, with Cancelled, chained to `cause`.

        Peers that wait for this rank get Cancelled too. Any thread may call this.
        """
        self._refuse_fork()
        text = f"rank {self.rank} aborted the group" + ("" if cause is None else f": {cause!r:.2000}")
        problem = Problem("Cancelled", text, self.rank)
        error = cause if cause is None or isinstance(cause, BaseException) else RuntimeError(cause)
        with suppress(MeshClosed):
            self._exchange.progress.stop(problem, error)
        self._consumer.abort(problem, error)
        self._producer.abort(problem, error)

    def close(self) -> None:
        """Leaves the group, after delivering what was sent. Pending transfers are cancelled. Runs at exit."""
        try:
            _open_groups.remove(self)
        except KeyError:
            return
        text = f"rank {self.rank} has closed the group"
        self._exchange.progress.leave()
        self._consumer.abort(Problem("Cancelled", text, self.rank), None)
        self._producer.close(Problem("Cancelled", text, self.rank))
        self._service_thread.flush()
        self._mesh.close()
        if self._own_store is not None:
            self._own_store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Group rank {self.rank} of {self.world_size}>"

    def _collective(self, name: str, plan: Callable[[], _Steps], timeout: Timeout | None) -> Any:
        self._refuse_fork()
        try:
            timeout_s = self._seconds(timeout)
            call, steps, result = plan()
        except Exception as error:
            with suppress(MeshClosed):
                self._exchange.reject(name, error)
            raise
        # An overflow is inf on every rank, not a warning or an error on the one that met it.
        with np.errstate(all="ignore"):
            self._exchange.run(name, call, timeout_s, steps)
            if result is None:
                return None
            result.write_back()
        return result.original

    def _reduction(self, name: str) -> Reduction:
        return Reduction(UFUNCS[name], self.world_size if name == "mean" else 1)

    def _seconds(self, timeout: Timeout | None) -> float:
        return self._timeout_s if timeout is None else to_seconds(timeout)

    def _refuse_fork(self) -> None:
        if self not in _open_groups:
            with suppress(MeshClosed):
                self._mesh.check_usable()


def _operation(op: str) -> str:
    if (name := str(op).strip().lower()) not in UFUNCS:
        raise ConfigError(f"{op!r} is not a reduction. Use one of: {', '.join(UFUNCS)}.")
    return name


def _buffer_key(key: str) -> str:
    to_key(key).encode()  # fails here, not on the background thread
    return key


def _divide(flat: Flat, world_size: int) -> Flat:
    """Returns each integer's quotient and remainder, whose sums give an exact mean where a plain sum overflows."""
    wide = flat.astype(np.int64 if flat.dtype.kind == "i" else np.uint64)
    return np.stack(np.divmod(wide, wide.dtype.type(world_size)), axis=1).reshape(-1)


def _floor_mean(sums: Flat, world_size: int) -> Flat:
    mean: Flat = sums[0::2] + sums[1::2] // sums.dtype.type(world_size)
    return mean


def _host_of(store: Any) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def _close_all() -> None:
    for group in list(_open_groups):
        group.close()


def _close_all_in_child() -> None:
    if sys.modules["multiprocessing"].parent_process() is not None:
        _close_all()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_open_groups.clear)
