"""Remote references."""

import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from elaunch.rpc import porting
from elaunch.rpc.errors import CapturedError, timed_out
from elaunch.rpc.futures import Future
from elaunch.rpc.messages import pickling, protocol
from elaunch.rpc.options import UNSET_TIMEOUT
from elaunch.rpc.profiler import torch_profiler
from elaunch.rpc.replies.call import Call
from elaunch.rpc.rrefs.refcounts import Id, Note
from elaunch.rpc.runtime import current
from elaunch.rpc.runtime.core import AgentCore
from elaunch.rpc.runtime.methods import call_method, lacks_method
from elaunch.rpc.workers import WorkerInfo

T = TypeVar("T")


class _Calls(Protocol):
    def fetch(self, rref: "RRef[Any]", limit_s: float, started: float, wants_value: bool) -> Call: ...

    def call_internal(self, peer: int, func: Any, args: tuple[Any, ...], timeout: float = ...) -> Call: ...


class _References(Protocol):
    dropped: deque[Id]

    def new_id(self) -> Id: ...


class RRefAgent(AgentCore):
    """An agent as its RRefs see it. `Calls` and `References` make RRefs, so they import this module."""

    calls: _Calls
    references: _References

    def send_note(self, peer: int, sequence: int, note: Note, urgent: bool) -> None:
        self.requests.post(peer, protocol.NOTE, sequence, note, urgent)

    @abstractmethod
    def backward_from(self, rref: "RRef[Any]", context_id: int, retain_graph: bool) -> None: ...


def format_id(identity: Id) -> str:
    return f"GloballyUniqueId(created_on={identity[0]}, local_id={identity[1]})"


class RRef(Generic[T]):
    """A reference to a value on some worker, its owner, which keeps the value while any reference exists."""

    _agent: RRefAgent
    _owner: int
    _id: Id
    _slot: Future[Any] | None  # on the owner
    _fork: Id | None = None  # on any other worker
    _creation: Call | None = None  # on the worker that called `remote`
    _confirmation: Future[None] | None = None  # where it came from a worker other than the owner
    _methods: frozenset[str] = frozenset()  # those that the value is known to have

    def __init__(self, value: T, type_hint: object = None) -> None:
        """Makes this worker the owner of `value`. `type_hint` is for TorchScript, and has no effect."""
        agent: RRefAgent = current.get()
        self._agent = agent
        self._owner, self._id, self._slot = agent.rank, agent.references.new_id(), Future()
        self._slot.set_result(value)

    @staticmethod
    def _make(
        agent: RRefAgent, owner: int, identity: Id, fork: Id | None, slot: Future[Any] | None
    ) -> "RRef[Any]":
        rref: RRef[Any] = object.__new__(RRef)
        rref._agent, rref._owner, rref._id, rref._fork, rref._slot = agent, owner, identity, fork, slot
        return rref

    def owner(self) -> WorkerInfo:
        porting.refuse_torch_caller(sys._getframe(1).f_globals)
        return self._agent.workers.infos[self._owner]

    def owner_name(self) -> str:
        return self.owner().name

    def is_owner(self) -> bool:
        return self._slot is not None

    def confirmed_by_owner(self) -> bool:
        """Returns whether the owner knows of this reference, or for the caller of `remote`, whether it has replied."""
        if self._creation is not None and self._slot is None:
            return self._creation.answered
        return self._confirmation is None or self._confirmation.done()

    def local_value(self) -> T:
        """Returns the value itself, once it exists. Only the owner may call it."""
        if self._slot is None:
            raise RuntimeError(
                f"{self} has no local value on {self._agent.info.name}. Call it on {self.owner_name()}, "
                "or use to_here()."
            )
        return self.to_here(0)

    def to_here(self, timeout: float = UNSET_TIMEOUT) -> T:
        """Returns a copy of the value, or on the owner the value itself. Raises what its creation raised."""
        agent, slot, creation = self._agent, self._slot, self._creation
        limit_s = agent.limit_s(timeout)
        if slot is None or not slot.done():
            if agent.closed:
                raise RuntimeError(
                    f"{self} was released at shutdown. Cannot call to_here() on it after deletion."
                )
            agent.mesh.check_usable()
        started = time.monotonic()
        # The fetch may follow the creating call at once, unless that could be overtaken or time out sooner.
        if creation is not None and (agent.reorders or creation.limit_s != limit_s):
            self._await(creation, limit_s, started)
        self._await(self._confirmation, limit_s, started)
        self._raise_if_creation_failed()
        if slot is None:
            value: T
            if torch_profiler.is_on():
                with torch_profiler.scope(f"to_here#({agent.info.name})->({self.owner_name()})"):
                    value = agent.calls.fetch(self, limit_s, started, wants_value=True).wait()
            else:
                value = agent.calls.fetch(self, limit_s, started, wants_value=True).wait()
            self._raise_if_creation_failed()
            return value
        self._await(slot, limit_s, started)
        value = slot.value()
        if isinstance(value, CapturedError):
            raise value.rebuild()
        return value

    def future(self) -> Future[None]:
        """Returns a future that completes when the value exists, or fails as its creation did."""
        if self._creation is not None:
            return self._creation
        if self._slot is not None:
            created: Future[None] = Future()
            self._slot.add_done_callback(lambda slot: _report_creation(slot.value(), created))
            return created
        return self._agent.calls.fetch(self, self._agent.timeout_s, time.monotonic(), wants_value=False)

    _get_future = future  # torch's name

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs backward from the value, a scalar tensor: in that autograd context, or locally on the owner."""
        if dist_autograd_ctx_id == -1 and self._slot is None:
            raise RuntimeError(
                "User RRefs require 'dist_autograd_ctx_id' to be specified. Call rref.backward(context_id)."
            )
        self._check_not_deleted()
        self._raise_if_creation_failed()
        self._agent.backward_from(self, dist_autograd_ctx_id, retain_graph)

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Returns a proxy, so that `rref.rpc_sync().method(...)` calls the value's method on the owner."""
        return _Proxy(self, "rpc_sync", timeout)

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        return _Proxy(self, "rpc_async", timeout)

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        return _Proxy(self, "remote", timeout)

    def _await(self, future: Future[Any] | None, limit_s: float, started: float) -> None:
        if future is not None and not future.done():
            left_s = max(started + limit_s - time.monotonic(), 1e-6) if limit_s else 0
            if not future._wait(left_s):
                raise timed_out(f"to_here() of {self} on {self.owner_name()}", limit_s)

    def _raise_if_creation_failed(self) -> None:
        if self._creation is not None and self._creation.done():
            self._creation.value()

    def _check_has_method(self, name: str, timeout: float) -> None:
        """Waits for the value. The owner is asked once for each name."""
        if name in self._methods:
            return
        if self._slot is not None and self._slot.done():
            problem = lacks_method(self, name)
        else:
            problem = self._agent.calls.call_internal(self._owner, lacks_method, (self, name), timeout).wait()
        if problem is not None:
            raise AttributeError(problem)
        self._methods |= {name}

    def _check_not_deleted(self) -> None:
        if self._agent.closed:
            raise RuntimeError(
                f"{self} was released at shutdown. Cannot call fork an UserRRef after deletion."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        outgoing = pickling.message.outgoing
        if outgoing is None:
            raise RuntimeError("Can not pickle rref in python pickler: it can only travel in an RPC.")
        self._check_not_deleted()
        self._agent.mesh.check_usable()
        outgoing.append(self)
        return pickling.incoming_rref, (len(outgoing) - 1,)

    def __repr__(self) -> str:
        if self._fork is None:
            return f"OwnerRRef({format_id(self._id)})"
        return f"UserRRef(RRefId = {format_id(self._id)}, ForkId = {format_id(self._fork)})"

    def __del__(self) -> None:
        if self._fork is not None:
            self._agent.references.dropped.append(self._fork)
            self._agent.ticker.arm()


def _report_creation(value: object, created: Future[None]) -> None:
    if isinstance(value, CapturedError):
        created.set_exception(value.rebuild())
    else:
        created.set_result(None)


class _Proxy:
    def __init__(self, rref: RRef[Any], mode: str, timeout: float) -> None:
        self.__target = (rref, mode, timeout)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name == "_Proxy__target":  # not set yet, while being copied
            raise AttributeError(name)
        rref, mode, timeout = self.__target

        def call(*args: Any, **kwargs: Any) -> Any:
            rref._check_not_deleted()
            rref._agent.mesh.check_usable()
            rref._raise_if_creation_failed()
            if mode == "remote":  # nobody may ever fetch its result, and see the error
                rref._check_has_method(name, timeout)
            start = getattr(rref._agent.calls, mode)
            return start(rref._owner, call_method, (rref, name, args, kwargs), None, timeout)

        return call
