"""How numpy arrays and torch's objects are pickled. torch is imported only to rebuild what torch made.

Only the elements of a view travel, in the order in which they lie in memory. The receiver restores it,
and leaves gaps if the view had any, so that code which asks about contiguity gets the sender's answer.
"""

import importlib
import io
import pickle
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

IN_BAND_BYTES = 32 << 10  # smaller arrays are copied into the pickle


_NUMPY_DTYPES = {
    "torch.float32",
    "torch.float64",
    "torch.float16",
    "torch.int64",
    "torch.int32",
    "torch.uint8",
}


def _carry(raw: NDArray[Any]) -> bytearray | pickle.PickleBuffer:
    return bytearray(raw.data) if raw.nbytes <= IN_BAND_BYTES else pickle.PickleBuffer(raw.data)


def _writable(buffer: Any) -> Any:
    # pickle wraps a buffer that was read-only at the sender, but what lies under it is the receiver's own.
    if isinstance(buffer, memoryview) and buffer.readonly:
        buffer = buffer.obj
    return bytearray(buffer) if memoryview(buffer).readonly else buffer


def _memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _with_gaps(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """A larger shape, and the index that cuts a non-contiguous view of `shape` out of it."""
    *outer, axis = (axis for axis, length in enumerate(shape) if length > 1)
    length = shape[axis]
    roomy, cut = (length + 1, slice(length)) if outer else (2 * length, slice(None, None, 2))
    return (*shape[:axis], roomy, *shape[axis + 1 :]), (*[slice(None)] * axis, cut)


def reduce_array(array: NDArray[Any]) -> Any:
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
    if array.nbytes == 0:
        return np.empty, (array.shape, dtype)
    order, gaps = None, False
    if not array.flags.c_contiguous:
        order = _memory_order(array.strides)
        array = array.transpose(order)
        gaps = not array.flags.c_contiguous
        array = np.ascontiguousarray(array)
    elif array.dtype.hasobject:
        return NotImplemented
    content = array if array.dtype.hasobject else _carry(array.reshape(-1).view(np.uint8))
    return rebuild_array, (content, dtype, array.shape, order, gaps)


def rebuild_array(
    content: Any, dtype: Any, shape: tuple[int, ...], order: list[int] | None, gaps: bool
) -> NDArray[Any]:
    array: NDArray[Any] = (
        content if np.dtype(dtype).hasobject else np.ndarray(shape, dtype, _writable(content))
    )
    if gaps:
        roomy, cut = _with_gaps(shape)
        dense, array = array, np.empty(roomy, dtype)[cut]
        array[...] = dense
    return array if order is None else array.transpose(_inverse(order))


def reduce_torch(torch: Any, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise RuntimeError(
                "RPC backend only supports CPU tensors. Move it with .cpu() before sending it. "
                f"Found tensor on device: {value.device}"
            )
        plain = type(value) is torch.Tensor and value.layout == torch.strided
        if plain and not (value.is_quantized or value.is_nested):
            return _reduce_tensor(torch, value)
    elif isinstance(value, torch.jit.ScriptFunction):
        return find_script_function, (value.qualified_name,)
    elif isinstance(value, torch.jit.ScriptModule):
        saved = io.BytesIO()
        torch.jit.save(value, saved)
        return load_script_module, (saved.getvalue(),)
    return NotImplemented


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    requires_grad = tensor.requires_grad
    # Each of torch's operators costs more than pickling a small array, and this way needs the fewest.
    if tensor.is_contiguous() and str(tensor.dtype) in _NUMPY_DTYPES and tensor.numel():
        array = tensor.numpy(force=True)
        return rebuild_dense_tensor, (_carry(array), array.dtype.char, array.shape, requires_grad)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    content, order, gaps = None, None, False
    if not tensor.is_contiguous():
        order = _memory_order(tensor.stride())
        tensor = tensor.permute(order)
        gaps = not tensor.is_contiguous()
        tensor = tensor.contiguous()
    if count := tensor.numel():
        content = _carry(tensor.as_strided((count,), (1,)).view(torch.uint8).numpy())
    return rebuild_tensor, (content, tensor.dtype, tuple(tensor.shape), order, gaps, requires_grad)


def rebuild_dense_tensor(content: Any, dtype: str, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    tensor = torch.from_numpy(np.ndarray(shape, dtype, _writable(content)))
    return tensor.requires_grad_() if requires_grad else tensor


def rebuild_tensor(
    content: Any, dtype: Any, shape: tuple[int, ...], order: list[int] | None, gaps: bool, requires_grad: bool
) -> Any:
    import torch

    if content is None:
        tensor = torch.empty(shape, dtype=dtype)
    else:
        tensor = torch.frombuffer(_writable(content), dtype=dtype).view(shape)
    if gaps:
        roomy, cut = _with_gaps(shape)
        tensor = torch.empty(roomy, dtype=dtype)[cut].copy_(tensor)
    if order is not None:
        tensor = tensor.permute(_inverse(order))
    return tensor.detach().requires_grad_(requires_grad)


def find_script_function(qualified_name: str) -> Any:
    """TorchScript says `__torch__.MODULE.NAME`, leaves out `__main__`, and marks redefinitions."""
    module, _, name = re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", qualified_name).rpartition(".")
    return getattr(importlib.import_module(module or "__main__"), name)


def load_script_module(saved: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(saved))
