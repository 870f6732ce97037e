"""The two nodes that join the autograd graphs of two workers. Their names in a profile are torch's."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch


class RunningPass(Protocol):
    def take_gradient(self, node: Any) -> Any: ...

    def return_gradients(self, sender: int, message: int, gradients: Sequence[Any]) -> None: ...


class _ThisThread(threading.local):
    running: RunningPass | None = None


this_thread = _ThisThread()


def recording() -> AbstractContextManager[Any]:
    """Has autograd record, even under `no_grad` or `inference_mode`."""
    return nullcontext() if torch.is_grad_enabled() else torch.inference_mode(False)


with recording():
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)  # a node needs an input that wants a gradient
    ZERO = torch.zeros((), device="cpu")


def _running() -> RunningPass:
    if this_thread.running is None:
        raise RuntimeError(
            "This tensor came through RPC inside an autograd context, and a local backward() cannot reach the "
            "other worker. Call elaunch.rpc.autograd.backward(context_id, [loss]), or detach() the tensor."
        )
    return this_thread.running


class SendRpc(torch.autograd.Function):  # type: ignore[misc]
    """Keeps a sent tensor's place in the graph, without its data."""

    @staticmethod
    def forward(node: Any, tensor: Any) -> Any:
        return ZERO.detach()

    @staticmethod
    def backward(node: Any, _: Any) -> Any:
        return _running().take_gradient(node)


class RecvRpc(torch.autograd.Function):  # type: ignore[misc]
    """The `grad_fn` of all tracked tensors of one message."""

    @staticmethod
    def forward(node: Any, _: Any, source: tuple[int, int, int], tensors: list[Any]) -> Any:
        node.set_materialize_grads(False)
        node.rpc_source = source
        return tuple(tensors)

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        _, sender, message = node.rpc_source
        _running().return_gradients(sender, message, gradients)
        return None, None, None


def mark_sent(tensors: list[Any]) -> list[Any]:
    with recording():
        return [SendRpc.apply(tensor) for tensor in tensors]


def mark_received(context_id: int, sender: int, message: int, tensors: list[Any]) -> None:
    """Gives these very objects their `grad_fn`, wherever in the message they are."""
    with recording():
        RecvRpc.apply(_ANCHOR, (context_id, sender, message), tensors)
