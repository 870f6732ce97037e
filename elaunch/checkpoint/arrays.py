"""Where the arrays of a saved state lie in memory, and how views of them are made again."""

import contextlib
import ctypes
import functools
import math
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from elaunch import arrays, linux
from elaunch.checkpoint.contents import types
from elaunch.checkpoint.records import in_chunks
from elaunch.checkpoint.storage import on_thread

_HUGE_PAGE_BYTES = 2 * 2**20
_POPULATE_BYTES = 16 * 2**20  # in one call


class Array:
    """Describes one array of a state that is being saved. Strides are in bytes, and items are saved in C order."""

    def __init__(self, value: Any) -> None:
        """Every save makes one for each of its arrays, so this is kept short."""
        if arrays.is_tensor(value):
            if value.requires_grad or value.is_conj() or value.is_neg():
                value = arrays.resolved(value)
            self.library, self.device = "torch", "cpu" if value.is_cpu else str(value.device)
            self.address, layout = value.data_ptr(), _layout_of(value.dtype, value.shape, value.stride())
        else:
            self.library, self.device = "numpy", "cpu"
            self.address, layout = value.ctypes.data, _layout_of(value.dtype, value.shape, value.strides)
        self.value, self.dtype = value, value.dtype
        self.shape, self.strides, self.item_size, self.size, self.stored_type, self.contiguous = layout

    @property
    def is_on_gpu(self) -> bool:
        return self.device.startswith("cuda")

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

    def let_go(self) -> None:
        """Stop keeping the array's memory alive. Whoever still copies it holds a reference of its own."""
        self.value = None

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
        arrays.fill(arrays.from_bytes(target, self.dtype, self.shape), self.value)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item_size: int
    size: int
    stored_type: types.ItemType | None  # With None, safetensors shows it as bytes.
    contiguous: bool


@functools.lru_cache(maxsize=4096)
def _layout_of(dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> _Layout:
    """torch counts strides in items, and numpy in bytes."""
    empty = arrays.empty(dtype, (0,))
    is_tensor = arrays.is_tensor(empty)
    item_size = empty.element_size() if is_tensor else empty.itemsize
    shape, strides = tuple(shape), tuple(each * item_size if is_tensor else each for each in strides)
    stored_type = types.of_torch(arrays.dtype_name(empty)) if getattr(dtype, "isnative", True) else None
    contiguous = strides == _c_strides(shape, item_size, strides)
    return _Layout(shape, strides, item_size, math.prod(shape) * item_size, stored_type, contiguous)


def is_freed(value: Any) -> bool:
    """Return whether this is a tensor whose storage lacks some of its items, as FSDP leaves a parameter."""
    if not arrays.is_tensor(value) or value.layout != (torch := sys.modules["torch"]).strided:
        return False
    if value.is_meta or value.is_nested or value.is_quantized or not value.numel():
        return False
    if type(value) is torch.Tensor and not value.data_ptr():
        return True
    if hasattr(value, "__tensor_flatten__"):  # The inner tensors of a wrapper come by themselves.
        return False
    reach = sum((length - 1) * stride for length, stride in zip(value.shape, value.stride(), strict=True))
    return bool(
        value.untyped_storage().nbytes() < (value.storage_offset() + reach + 1) * value.element_size()
    )


def is_whole(array: Array) -> bool:
    """Return whether the array surely has all its memory. This is quicker than `is_freed`, which decides otherwise."""
    if array.library != "torch" or not (array.contiguous and array.address):
        return array.library != "torch"
    storage = array.value.untyped_storage()
    return bool(storage.nbytes() >= array.value.storage_offset() * array.item_size + array.size)


def array_of(value: Any) -> Array | None:
    """Describe a plain array, or return None. Sparse tensors, parameters and DTensors pickle as wrapped plain ones."""
    if (numpy := sys.modules.get("numpy")) and type(value) is numpy.ndarray:
        return Array(value) if value.itemsize and not value.dtype.hasobject else None
    return Array(value) if arrays.is_plain_tensor(value) else None


class Allocated(NamedTuple):
    array: Any
    data: memoryview


def allocate(dtype: Any, shape: tuple[int, ...]) -> Allocated:
    """Make an empty array in C order, on the CPU."""
    array = arrays.empty(dtype, shape)
    if arrays.is_tensor(array) and array.nbytes >= _HUGE_PAGE_BYTES:
        # numpy does this itself. Page faults would take most of a load's time.
        linux.prefer_huge_pages(array.data_ptr(), array.nbytes)
    return Allocated(array, bytes_of(array))


def bytes_of(array: Any) -> memoryview:
    """Return the memory of a contiguous array on the CPU."""
    return _bytes_at(_address_of(array), array.nbytes)


@contextlib.contextmanager
def populating(buffers: list[memoryview]) -> Iterator[None]:
    """Have a thread get the pages of new buffers from the last backwards, while the block fills them from the first.

    Page faults take most of a load's time, and this shares them between two cores.
    """
    large, is_filled = [each for each in buffers if len(each) >= _HUGE_PAGE_BYTES], threading.Event()

    def populate() -> None:
        for buffer in reversed(large):
            address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            for start in reversed(range(0, len(buffer), _POPULATE_BYTES)):
                if is_filled.is_set():
                    return
                linux.populate(address + start, min(_POPULATE_BYTES, len(buffer) - start))

    populated = on_thread(populate) if sum(map(len, large)) > 2 * _POPULATE_BYTES else None
    try:
        yield
    finally:
        is_filled.set()
        if populated:
            populated.result()


def with_strides(array: Any, strides: tuple[int, ...]) -> Any:
    """Return a copy of the array with its axes in another order in memory, such as channels last."""
    room = allocate(array.dtype, array.shape).array
    return arrays.fill(view_of(room, array.shape, strides, 0), array)


def view_of(base: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    """Return a view into the dense array `base`. The strides and the offset are in bytes."""
    if not arrays.is_tensor(base):
        return sys.modules["numpy"].ndarray(shape, base.dtype, base.ravel("K"), offset, strides)
    item_size = base.element_size()
    start = base.storage_offset() + offset // item_size
    return base.as_strided(shape, [stride // item_size for stride in strides], start).detach()


def _c_strides(shape: tuple[int, ...], item_size: int, given: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of C order. An axis of one item may have any stride, so it keeps the given one."""
    strides, step = [], item_size
    for length, stride in zip(reversed(shape), reversed(given), strict=True):
        strides.append(stride if length == 1 else step)
        step *= length
    return tuple(reversed(strides))


def _address_of(array: Any) -> int:
    return int(array.data_ptr() if arrays.is_tensor(array) else array.ctypes.data)


def _bytes_at(address: int, size: int) -> memoryview:
    """Return the memory there. After `arrays.as_bytes`, FSDP could no longer free a tensor's storage."""
    if not size:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")
