"""Turning calls and results into bytes."""

import pickle
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from elaunch.rpc.arrays import reduce_array, reduce_torch

if TYPE_CHECKING:
    from elaunch.rpc.rref import RRef

_PLAIN = frozenset({type(None), bool, int, float, str})
_REUSE_BYTES = 4096  # after more, a pickler's tables are large and slow to clear
_BY_NAME = frozenset({FunctionType, BuiltinFunctionType, type})


class _ArrayPickler(pickle.Pickler):
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(SimpleNamespace(write=self.pieces.append), 5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in _BY_NAME:
            return NotImplemented
        if kind is np.ndarray:
            return reduce_array(value)
        torch = sys.modules.get("torch")
        # Another thread may be halfway through importing torch.
        ready = hasattr(getattr(torch, "jit", None), "ScriptModule")
        return reduce_torch(torch, value) if ready else NotImplemented


_spare_picklers: list[_ArrayPickler] = []  # making one costs as much as pickling a small call


class Pickler:
    """The default pickler, and the interface of any other. Both methods are re-entrant."""

    def serialize(self, value: Any) -> tuple[bytes, Sequence[Any]]:
        """The pickle, and the contiguous buffers that travel beside it without a copy."""
        if type(value) in _PLAIN:
            return pickle.dumps(value, 5), ()
        try:
            pickler = _spare_picklers.pop()
        except IndexError:
            pickler = _ArrayPickler()
        pickler.dump(value)
        data = b"".join(pickler.pieces)
        if pickler.buffers or len(data) > _REUSE_BYTES:
            return data, pickler.buffers
        pickler.pieces.clear()
        pickler.clear_memo()
        _spare_picklers.append(pickler)
        return data, ()

    def deserialize(self, data: bytes, buffers: Sequence[Any]) -> Any:
        try:
            return pickle.loads(data, buffers=buffers)
        except (AttributeError, ModuleNotFoundError) as error:
            raise AttributeError(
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
    """A message lists its RRefs outside the pickle, so they are counted even if it is never unpickled."""

    outgoing: "list[RRef[Any]] | None" = None
    incoming: "Sequence[RRef[Any]]" = ()


message = _Message()


def dump(pickler: Pickler, value: Any) -> "tuple[bytes, Sequence[Any], list[RRef[Any]]]":
    outer = message.outgoing
    rrefs: list[RRef[Any]] = []
    message.outgoing = rrefs
    try:
        body, buffers = pickler.serialize(value)
    finally:
        message.outgoing = outer
    return body, buffers and [pickle.PickleBuffer(buffer).raw() for buffer in buffers], rrefs


def load(pickler: Pickler, body: bytes | None, buffers: Sequence[Any], rrefs: "Sequence[RRef[Any]]") -> Any:
    if body is None:
        raise MemoryError("there is no memory to receive this RPC message")
    if not rrefs:
        return pickler.deserialize(body, buffers)
    outer, message.incoming = message.incoming, rrefs
    try:
        return pickler.deserialize(body, buffers)
    finally:
        message.incoming = outer


def incoming_rref(index: int) -> "RRef[Any]":
    return message.incoming[index]
