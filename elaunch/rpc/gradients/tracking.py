"""Pickling inside an autograd context: tensors that need gradients stay tied to the sender's graph."""

from collections.abc import Callable
from typing import Any, NoReturn

from elaunch.rpc.gradients.contexts import Context


class Tracked:
    """Wraps a message for the pickler. It unpickles as the message itself."""

    def __init__(self, value: Any, context: Context, sender: int) -> None:
        self._value = value
        self._context = context
        self._sender = sender
        self._tensors: list[Any] = []
        self._module_parameters: set[int] = set()

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "This pickler cannot carry gradients. Inside an autograd context, use the default one, or one whose "
            "serialize() ends in rpc.Pickler.serialize()."
        )

    def reduce_message(self) -> tuple[Any, ...]:
        # The last argument is pickled after the value, when all of its tensors are known.
        return _first, (self._value, _Late(self._reduce_record))

    def reduce_part(self, torch: Any, value: Any) -> Any:
        """Returns how to pickle one object of the message, or None if it is not tracked."""
        if isinstance(value, torch.Tensor):
            if value.requires_grad and id(value) not in self._module_parameters:
                self._tensors.append(value)
                return _trackable, (value.detach(),)
        elif isinstance(value, torch.nn.Module):
            # A module travels as a copy with parameters of its own, as in torch.
            self._module_parameters.update(map(id, vars(value).get("_parameters", {}).values()))
        return None

    def _reduce_record(self) -> tuple[Any, ...]:
        """Returns the call with which the receiver ties the message's tensors to this worker's graph."""
        if not self._tensors:
            return tuple, ()
        from elaunch.rpc.gradients.graph_nodes import mark_received, mark_sent

        context, stand_ins = self._context, mark_sent(self._tensors)
        with context.lock:
            message = next(context.message_numbers)
            if not context.released:
                context.sent[message] = stand_ins
        return mark_received, (context.id, self._sender, message, self._tensors)


class _Late:
    def __init__(self, reduce: Callable[[], tuple[Any, ...]]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce()


def _first(value: Any, _: object) -> Any:
    return value


def _trackable(tensor: Any) -> Any:
    if not tensor.is_inference():
        return tensor
    import torch

    with torch.inference_mode(False):  # the thread that unpickles it was in inference mode
        return tensor.clone()
