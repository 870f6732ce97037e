"""Turns numpy arrays and torch tensors into bytes and back, for RPC, collectives and checkpoints.

An array's library is that of its dtype. Neither is imported until an array of its kind is to be made.
"""

import sys
from typing import Any

__all__: list[str] = []


def is_tensor(value: Any) -> bool:
    # Another thread may be halfway through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: Any) -> bool:
    """Returns whether the value is a tensor that its dtype, shape, strides and bytes describe in full."""
    if not is_tensor(value) or type(value) is not (torch := sys.modules["torch"]).Tensor:
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)


def resolved(array: Any) -> Any:
    """Returns the array without autograd, and with any lazy conjugation or negation applied to its memory."""
    return array.detach().resolve_conj().resolve_neg() if is_tensor(array) else array


def dtype_name(array: Any) -> str:
    """Returns a name such as "float32", which is the same in both libraries."""
    return str(array.dtype).removeprefix("torch.") if is_tensor(array) else str(array.dtype.name)


def strides_of(array: Any) -> tuple[int, ...]:
    """Returns the strides in bytes."""
    return (
        tuple(step * array.element_size() for step in array.stride()) if is_tensor(array) else array.strides
    )


def is_contiguous(array: Any) -> bool:
    return bool(array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous)


def permuted(array: Any, order: list[int]) -> Any:
    return array.permute(order) if is_tensor(array) else array.transpose(order)


def memory_order(array: Any) -> list[int]:
    """Returns the axes in the order in which they lie in memory, the outermost first."""
    strides = strides_of(array)
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def empty(dtype: Any, shape: tuple[int, ...]) -> Any:
    """Makes an array in C order, on the CPU."""
    if _is_of_torch(dtype):
        return sys.modules["torch"].empty(shape, dtype=dtype, device="cpu")
    import numpy

    return numpy.empty(shape, dtype)


def fill(target: Any, source: Any) -> Any:
    """Copies the source's items, from any layout or device, and returns the target."""
    if is_tensor(target):
        return target.copy_(source)
    target[...] = source
    return target


def as_bytes(array: Any) -> memoryview:
    """Returns the memory of a contiguous array on the CPU. A tensor's storage can no longer be resized afterwards."""
    if not hasattr(array, "flags"):  # This is quicker than `is_tensor`, and each all-reduce comes here.
        array = array.as_strided((array.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy()
    memory: memoryview = array.ravel().view("B").data
    return memory


def from_bytes(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """Returns an array in C order whose memory is the writable buffer."""
    if 0 in shape:
        return empty(dtype, shape)
    if _is_of_torch(dtype):
        return sys.modules["torch"].frombuffer(buffer, dtype=dtype).view(shape)
    import numpy

    return numpy.ndarray(shape, dtype, buffer)


def _is_of_torch(dtype: Any) -> bool:
    return type(dtype).__module__ == "torch"
