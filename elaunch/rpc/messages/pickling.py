"""Turns calls and results into bytes, and back."""

import functools
import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from elaunch.rpc.errors import MissingCode
from elaunch.rpc.gradients.tracking import Tracked
from elaunch.rpc.messages.arrays import reduce_array, reduce_torch

# The pickle, its buffers and its RRefs. The pickle is None if there was no memory to receive it.
Dumped = tuple[bytes | None, Sequence[Any], Sequence[Any]]

_NATIVE = frozenset({type(None), bool, float})
_PLAIN = _NATIVE | {int, str}
_CALL_END = pickle.NONE + pickle.TUPLE3 + pickle.STOP
_BY_NAME = frozenset({FunctionType, BuiltinFunctionType, type})


class _ArrayPickler(pickle.Pickler):
    def __init__(self) -> None:
        self.tracked: Tracked | None = None
        self.pieces: list[bytes] = []
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(SimpleNamespace(write=self.pieces.append), 5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in _BY_NAME:
            return NotImplemented
        if kind is np.ndarray:
            return reduce_array(value)
        if kind is Tracked:
            self.tracked = value
            return value.reduce_message()
        torch = sys.modules.get("torch")
        # Another thread may be halfway through importing torch.
        if not hasattr(getattr(torch, "jit", None), "ScriptModule"):
            return NotImplemented
        if self.tracked is not None and (reduced := self.tracked.reduce_part(torch, value)):
            return reduced
        return reduce_torch(torch, value)


class Pickler:
    """The default pickler, and the interface of any other. Both methods are re-entrant."""

    def serialize(self, value: Any) -> tuple[bytes, Sequence[Any]]:
        """Returns the pickle, and the contiguous buffers that travel beside it without a copy."""
        # None is reused: clear_memo() frees objects that the garbage collector can still reach, which crashes it.
        pickler = _ArrayPickler()
        pickler.dump(value)
        return b"".join(pickler.pieces), pickler.buffers

    def deserialize(self, data: bytes, buffers: Sequence[Any]) -> Any:
        try:
            return pickle.loads(data, buffers=buffers)
        except (AttributeError, ModuleNotFoundError) as error:
            raise MissingCode(
                f"{error}. The RPC pickler does not serialize code: define each function and class in a "
                "module that both workers can import."
            ) from error


active = Pickler()


@contextmanager
def use_pickler(pickler: Pickler) -> Iterator[None]:
    """Makes this process write and read its messages with `pickler`, on all threads."""
    global active
    previous, active = active, pickler
    try:
        yield
    finally:
        active = previous


class _Message(threading.local):
    """Holds the RRefs of this thread's message. They travel outside the pickle, to be counted even if it is unread."""

    outgoing: list[Any] | None = None
    incoming: Sequence[Any] = ()


message = _Message()


def dump(pickler: Pickler, value: Any, max_bytes: int) -> Dumped:
    outer = message.outgoing
    rrefs: list[Any] = []
    message.outgoing = rrefs
    try:
        body, buffers = pickler.serialize(value)
    finally:
        message.outgoing = outer
    size_bytes = len(body)
    if buffers:
        buffers = [pickle.PickleBuffer(buffer).raw() for buffer in buffers]
        size_bytes += sum(map(len, buffers))
    if size_bytes > max_bytes:
        raise RuntimeError(
            f"The RPC message has {size_bytes:,} bytes, and the limit is {max_bytes:,}. "
            "Send it in parts, or raise max_message_bytes."
        )
    return body, buffers, rrefs


def dump_call(pickler: Pickler, func: Any, args: Any, kwargs: Any, max_bytes: int) -> Dumped:
    """Pickles a call as `dump` would. Finding the function's name is most of a plain call's cost, so it is cached."""
    if type(func) is FunctionType and type(pickler) is Pickler and not kwargs:
        args = tuple(args or ())
        if _PLAIN.issuperset(map(type, args)):
            body = _opcodes_of_function(func) + pickle.dumps(args, 3)[:-1] + _CALL_END
            if len(body) <= max_bytes:
                return body, (), ()
    return dump(pickler, (func, args, kwargs), max_bytes)


@functools.lru_cache(maxsize=256)
def _opcodes_of_function(func: FunctionType) -> bytes:
    # Protocol 3 has no frames and numbers its memo itself, so pickles without their STOP can be joined.
    return pickle.dumps(func, 3)[:-1]


def needs_no_pickle(value: Any) -> bool:
    """Returns whether a packet can carry this result as it is."""
    if type(active) is not Pickler:
        return value is None
    return type(value) in _NATIVE or (type(value) is int and value.bit_length() < 64)


def load(pickler: Pickler, dumped: Dumped) -> Any:
    body, buffers, rrefs = dumped
    if body is None:
        raise MemoryError("there is no memory to receive this RPC message")
    if not rrefs:
        return pickler.deserialize(body, buffers)
    outer, message.incoming = message.incoming, rrefs
    try:
        return pickler.deserialize(body, buffers)
    finally:
        message.incoming = outer


def incoming_rref(index: int) -> Any:
    return message.incoming[index]
