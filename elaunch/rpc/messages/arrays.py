"""How numpy arrays and torch's objects are pickled. torch is imported only to rebuild what torch made.

Only the elements of a view travel, in the order in which they lie in memory. The receiver restores it,
and leaves gaps if the view had any, so that code which asks about contiguity gets the sender's answer.
"""

import importlib
import io
import pickle
import re
from typing import Any

import numpy as np

from elaunch import arrays

IN_BAND_BYTES = 32 << 10  # smaller arrays are copied into the pickle
_NUMPY_DTYPES = {f"torch.{name}" for name in ("float32", "float64", "float16", "int64", "int32", "uint8")}


def _carry(memory: memoryview) -> bytearray | pickle.PickleBuffer:
    return bytearray(memory) if memory.nbytes <= IN_BAND_BYTES else pickle.PickleBuffer(memory)


def _writable(buffer: Any) -> Any:
    # pickle wraps a buffer that was read-only at the sender, but what lies under it is the receiver's own.
    if isinstance(buffer, memoryview) and buffer.readonly:
        buffer = buffer.obj
    return bytearray(buffer) if memoryview(buffer).readonly else buffer


def _with_gaps(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[slice, ...]]:
    """Returns a larger shape, and the index that cuts a non-contiguous view of `shape` out of it."""
    *outer, axis = (axis for axis, length in enumerate(shape) if length > 1)
    length = shape[axis]
    roomy, cut = (length + 1, slice(length)) if outer else (2 * length, slice(None, None, 2))
    return (*shape[:axis], roomy, *shape[axis + 1 :]), (*[slice(None)] * axis, cut)


def reduce_array(array: Any) -> Any:
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
    if array.nbytes == 0:
        return np.empty, (array.shape, dtype)
    if not array.flags.c_contiguous:
        return _reduce_view(array)
    if array.dtype.hasobject:
        return NotImplemented
    return rebuild_array, (_carry(arrays.as_bytes(array)), dtype, array.shape)


def rebuild_array(content: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool | None = None) -> Any:
    """Rebuilds a contiguous array. `requires_grad` is None for numpy's."""
    array = arrays.from_bytes(_writable(content), dtype, shape)
    return array if requires_grad is None else array.detach().requires_grad_(requires_grad)


def _reduce_view(view: Any, requires_grad: bool | None = None) -> Any:
    """Reduces an array that is not contiguous to one that is, which the pickler then reduces in turn."""
    order = arrays.memory_order(view)
    dense = arrays.permuted(view, order)
    if gaps := not arrays.is_contiguous(dense):
        dense = arrays.fill(arrays.empty(dense.dtype, dense.shape), dense)
    return rebuild_view, (dense, order, gaps, requires_grad)


def rebuild_view(dense: Any, order: list[int], gaps: bool, requires_grad: bool | None) -> Any:
    if gaps:
        roomy, cut = _with_gaps(tuple(dense.shape))
        dense = arrays.fill(arrays.empty(dense.dtype, roomy)[cut], dense)
    view = arrays.permuted(dense, sorted(range(len(order)), key=order.__getitem__))
    return view if requires_grad is None else view.detach().requires_grad_(requires_grad)


def reduce_torch(torch: Any, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if not value.is_cpu:
            raise RuntimeError(
                "RPC backend only supports CPU tensors. Move it with .cpu() before sending it. "
                f"Found tensor on device: {value.device}"
            )
        if arrays.is_plain_tensor(value):
            return _reduce_tensor(value)
    elif isinstance(value, torch.jit.ScriptFunction):
        return find_script_function, (value.qualified_name,)
    elif isinstance(value, torch.jit.ScriptModule):
        saved = io.BytesIO()
        torch.jit.save(value, saved)
        return load_script_module, (saved.getvalue(),)
    return NotImplemented


def _reduce_tensor(tensor: Any) -> Any:
    requires_grad = tensor.requires_grad
    # Each of torch's operators costs more than pickling a small array, and this way needs the fewest.
    if tensor.is_contiguous() and str(tensor.dtype) in _NUMPY_DTYPES and tensor.numel():
        array = tensor.numpy(force=True)
        return rebuild_dense_tensor, (_carry(array.data), array.dtype.char, array.shape, requires_grad)
    tensor = arrays.resolved(tensor)
    if not tensor.is_contiguous():
        return _reduce_view(tensor, requires_grad)
    content = _carry(arrays.as_bytes(tensor)) if tensor.numel() else bytearray()
    return rebuild_array, (content, tensor.dtype, tuple(tensor.shape), requires_grad)


def rebuild_dense_tensor(content: Any, dtype: str, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    tensor = torch.from_numpy(np.ndarray(shape, dtype, _writable(content)))
    return tensor.requires_grad_() if requires_grad else tensor


def find_script_function(qualified_name: str) -> Any:
    # TorchScript says `__torch__.MODULE.NAME`, leaves out `__main__`, and marks redefinitions.
    module, _, name = re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", qualified_name).rpartition(".")
    return getattr(importlib.import_module(module or "__main__"), name)


def load_script_module(saved: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(saved))
