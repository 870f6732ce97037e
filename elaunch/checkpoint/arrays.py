"""Treats numpy arrays and torch tensors alike. Neither library is imported unless the state has its kind."""

import ctypes
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from elaunch import linux
from elaunch.checkpoint.records import in_chunks

_HUGE_PAGE_BYTES = 2 * 2**20
_SAFETENSORS_TYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class Array:
    """Describes one array of a state that is being saved. Strides are in bytes, and items are saved in C order."""

    library = ""

    def __init__(
        self, value: Any, type_name: str, item_size: int, address: int, strides: tuple[int, ...], device: str
    ) -> None:
        self.value, self.item_size, self.address, self.strides = value, item_size, address, strides
        self.device, self.dtype, self.shape = device, value.dtype, tuple(value.shape)
        self.size = math.prod(self.shape) * item_size
        self.stored_type = _SAFETENSORS_TYPES.get(type_name)  # None: safetensors shows it as bytes
        self.contiguous = strides == _c_strides(self.shape, item_size, strides)

    @property
    def span(self) -> tuple[int, int]:
        """Return the addresses between which its items lie."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        below, above = (sum(pick(0, reach) for reach in reaches) for pick in (min, max))
        return self.address + below, self.address + above + self.item_size

    @property
    def dense(self) -> bool:
        """Return whether its items fill its span, in any order of the axes."""
        axes = sorted(zip(self.strides, self.shape, strict=True), reverse=True)
        strides, shape = (tuple(axis[column] for axis in axes) for column in (0, 1))
        return strides == _c_strides(shape, self.item_size, strides)

    def copy_to(self, target: memoryview) -> None:
        if self.contiguous and self.device == "cpu":
            ctypes.memmove(ctypes.addressof(ctypes.c_char.from_buffer(target)), self.address, self.size)
        else:
            self._gather_to(target)

    def chunks(self) -> Iterator[memoryview]:
        if self.contiguous and self.device == "cpu":
            return in_chunks(_bytes_at(self.address, self.size))
        self._gather_to(gathered := memoryview(bytearray(self.size)))
        return in_chunks(gathered)

    def _gather_to(self, target: memoryview) -> None:
        raise NotImplementedError


class _NumpyArray(Array):
    library = "numpy"

    def __init__(self, value: Any) -> None:
        type_name = value.dtype.name if value.dtype.isnative else ""
        super().__init__(value, type_name, value.itemsize, value.ctypes.data, value.strides, "cpu")

    def _gather_to(self, target: memoryview) -> None:
        sys.modules["numpy"].ndarray(self.shape, self.dtype, target)[...] = self.value


class _Tensor(Array):
    library = "torch"

    def __init__(self, value: Any) -> None:
        value = value.detach().resolve_conj().resolve_neg()
        item_size, type_name = value.element_size(), str(value.dtype).removeprefix("torch.")
        strides = tuple(stride * item_size for stride in value.stride())
        super().__init__(value, type_name, item_size, value.data_ptr(), strides, str(value.device))

    def _gather_to(self, target: memoryview) -> None:
        sys.modules["torch"].frombuffer(target, dtype=self.dtype).view(self.shape).copy_(self.value)


def is_freed(value: Any) -> bool:
    """Return whether this is a tensor whose storage lacks some of its items, as FSDP leaves a parameter."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(value, torch.Tensor)) or value.layout != torch.strided:
        return False
    if value.is_meta or value.is_nested or value.is_quantized or not value.numel():
        return False
    if type(value) is torch.Tensor and not value.data_ptr():
        return True
    if hasattr(
        value, "__tensor_flatten__"
    ):  # a wrapper such as DTensor, whose inner tensors come by themselves
        return False
    reach = sum((length - 1) * stride for length, stride in zip(value.shape, value.stride(), strict=True))
    return bool(
        value.untyped_storage().nbytes() < (value.storage_offset() + reach + 1) * value.element_size()
    )


def array_of(value: Any) -> Array | None:
    """Describe a plain array, or return None. Sparse tensors, parameters and DTensors pickle as wrapped plain ones."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and type(value) is numpy.ndarray and value.itemsize and not value.dtype.hasobject:
        return _NumpyArray(value)
    if torch and type(value) is torch.Tensor and value.layout == torch.strided:
        return None if value.is_meta or value.is_quantized or value.is_nested else _Tensor(value)
    return None


class Allocated(NamedTuple):
    array: Any
    data: memoryview


def allocate(library: str, dtype: Any, shape: tuple[int, ...]) -> Allocated:
    """Make an empty array in C order, on the CPU."""
    import numpy

    if library == "numpy":
        array = numpy.empty(shape, dtype)
        return Allocated(array, _bytes_at(array.ctypes.data, array.nbytes))
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE_BYTES:  # as numpy does. Page faults would take most of a load's time.
        linux.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return Allocated(tensor, _bytes_at(tensor.data_ptr(), tensor.nbytes))


def with_strides(library: str, array: Any, strides: tuple[int, ...]) -> Any:
    """Return a copy of the array with its axes in another order in memory, such as channels last."""
    copy = view_of(library, allocate(library, array.dtype, array.shape).array, array.shape, strides, 0)
    copy[...] = array
    return copy


def view_of(library: str, base: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    """Return a view into the dense array `base`. The strides and the offset are in bytes."""
    if library == "numpy":
        return sys.modules["numpy"].ndarray(shape, base.dtype, base.ravel("K"), offset, strides)
    item_size = base.element_size()
    return base.as_strided(shape, [stride // item_size for stride in strides], offset // item_size).detach()


def _c_strides(shape: tuple[int, ...], item_size: int, given: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of C order. An axis of one item may have any stride, so it keeps the given one."""
    strides, step = [], item_size
    for length, stride in zip(reversed(shape), reversed(given), strict=True):
        strides.append(stride if length == 1 else step)
        step *= length
    return tuple(reversed(strides))


def _bytes_at(address: int, size: int) -> memoryview:
    return (
        memoryview((ctypes.c_char * size).from_address(address)).cast("B")
        if size
        else memoryview(bytearray())
    )
