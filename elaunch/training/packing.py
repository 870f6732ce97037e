"""Tells whether an attribute's value has changed since the training began, and packs and unpacks it if so.

What was one object before a restart is one object after it: a parameter, a view of one, or a value with two names.
"""

import io
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from elaunch.arrays import is_tensor
from elaunch.checkpoint.arrays import is_freed
from elaunch.training import id_keys, reach, sharded, trees
from elaunch.training.in_place import overwritten, refilled
from elaunch.training.trees import Path

_CONTAINERS = (dict, list, set, deque, OrderedDict, defaultdict, Counter)
_PLAIN_CLASSES = (*_CONTAINERS, tuple, int, float, bool, str, complex, range)
_TORCH_VALUES = {"torch.Size", "torch.dtype", "torch.device"}


class First(NamedTuple):
    """Describes a value as it was when the training began, without keeping an array alive."""

    mark: Any = ...  # a scalar itself, or else checksums, or the ellipsis if there was no such attribute
    container: Any = None
    arrays: Sequence[Callable[[], Any]] = ()
    objects: Sequence[Callable[[], Any]] = ()


def _array(number: int) -> Any:
    """Stand for an array in a pickle, where `Unpacker` answers the call."""
    raise pickle.UnpicklingError(f"array {number} is stored beside this pickle")


def _weight(path: Path, view: Any) -> Any:
    """Stand for a parameter or a persistent buffer in a pickle, or for a view of one."""
    raise pickle.UnpicklingError(f"{trees.name_of(path)} is stored with the model")


class _Pickler(pickle.Pickler):
    """Pickles plain data, and keeps its arrays and all other objects aside."""

    def __init__(self, value: Any, link_to: Callable[[Any], Any], is_fast: bool = False) -> None:
        super().__init__(file := io.BytesIO())
        self.arrays: list[Any] = []
        self.objects: list[Any] = []
        self._link_to, self.fast = link_to, is_fast
        self.dump(value)
        self.data = file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        kind = value if type(value) is type else type(value)
        is_numpys = kind is value and issubclass(kind, np.generic)
        is_stand_in = value is _array or value is _weight
        if is_stand_in or is_numpys or kind in _PLAIN_CLASSES or reach.lineage(kind) & _TORCH_VALUES:
            return NotImplemented
        if issubclass(kind, np.generic) and type(value.item()) in (bool, int, float, complex):
            return type(value), (value.item(),)
        if link := self._link_to(value):
            return _weight, link
        if trees.is_dense(value) and not is_freed(value):
            self.arrays.append(value)
            return _array, (len(self.arrays) - 1,)
        self.objects.append(value)
        # Such a pickle is never loaded. It has the items of a subclass of dict, so that a change to them is noticed.
        return int, (), list(dict.items(value)) if issubclass(type(value), dict) else None


class Packer:
    """Serves one pass over the attributes. `weights` gives the models' parameters and persistent buffers."""

    def __init__(self, weights: Callable[[], dict[Path, Any]]) -> None:
        self._weights = weights
        self._digests: dict[int, str | None] = {}
        self._numbers: dict[int, int] = {}

    def first(self, value: Any) -> First:
        if type(value) in reach.SCALARS:
            return First(value)
        if (whole := _whole(value)) is not None:
            return First([trees.digest(whole)])
        mark, pickler = self._mark(value)
        arrays, objects = (list(map(reach.reference, each)) for each in (pickler.arrays, pickler.objects))
        return First(mark, value if type(value) in _CONTAINERS else None, arrays, objects)

    def pack(self, value: Any, first: First) -> Any:
        """Return what to save of a value, the ellipsis if it is as it was at first, or None if it cannot be saved."""
        if type(value) in reach.SCALARS:
            if value is first.mark or (type(value) is type(first.mark) and value == first.mark):
                return ...
            return {"value": value, "first": first.mark if type(first.mark) in reach.SCALARS else []}
        if (whole := _whole(value)) is not None:
            return ... if [trees.digest(whole)] == first.mark else {"whole": whole}
        mark, pickler = self._mark(value)
        objects = zip(pickler.objects, first.objects, strict=True)
        if mark == first.mark and all(each is then() for each, then in objects):
            return ...
        if pickler.objects or any(key in self._places for key in id_keys.addresses_in(value)):
            return None
        pickler = _Pickler(value, self._link_to)
        numbers = {id(each()): number for number, each in enumerate(first.arrays)}
        return {
            "pickle": pickler.data,
            "arrays": [each.detach() if is_tensor(each) else each for each in pickler.arrays],
            "devices": [each.device.type if is_tensor(each) else None for each in pickler.arrays],
            # What the training has changed in place is restored in place, since others may refer to it.
            "first_arrays": [numbers.get(id(each)) for each in pickler.arrays],
            "is_first_container": value is first.container,
            "identities": [
                self._numbers.setdefault(id(each), len(self._numbers)) for each in (*pickler.arrays, value)
            ],
        }

    def _mark(self, value: Any) -> tuple[Any, _Pickler]:
        try:
            pickler = _Pickler(
                value, self._link_to, is_fast=True
            )  # This is several times faster on a data set.
        except (ValueError, RecursionError):  # The value contains itself.
            pickler = _Pickler(value, self._link_to)
        for each in pickler.arrays:
            if id(each) not in self._digests:  # All layers may share one large table.
                self._digests[id(each)] = trees.digest(each)
        digests = [self._digests[id(each)] for each in pickler.arrays]
        return (xxhash.xxh3_128_digest(pickler.data), digests, len(pickler.objects)), pickler

    def _link_to(self, value: Any) -> tuple[Path, Any] | None:
        if not is_tensor(value):
            return None
        if found := self._places.get(id(value)):
            return found[0], None
        if trees.is_dense(value) and not value.requires_grad and (found := self._places.get(_storage(value))):
            path, weight = found
            return path, (
                tuple(value.shape),
                value.stride(),
                value.storage_offset() - weight.storage_offset(),
            )
        return None

    @cached_property
    def _places(self) -> dict[Any, tuple[Path, Any]]:
        """Return the weights with their paths, by their identity and by their memory."""
        found = self._weights().items()
        by_memory = {key: (path, each) for path, each in found if (key := _storage(each))}
        return by_memory | {id(each): (path, each) for path, each in found}


class Unpacker:
    """Serves one restore. Show every value to `overwrite` before any is unpacked."""

    def __init__(self, weights: dict[Path, Any], is_resized: bool) -> None:
        self._weights, self._is_resized = weights, is_resized
        self._made: dict[int, Any] = {}
        self._containers: dict[int, Any] = {}

    def overwrite(self, saved: dict[str, Any], first: First) -> None:
        """Restore the arrays that the training has changed in place, and note such a container."""
        for value, number, identity in zip(
            saved["arrays"], saved["first_arrays"], saved["identities"], strict=False
        ):
            live: Any = first.arrays[number]() if number is not None and number < len(first.arrays) else None
            if type(live) is type(value) and (live.shape, live.dtype) == (value.shape, value.dtype):
                is_same = trees.digest(live) == trees.digest(value)
                self._made[identity] = live if is_same else overwritten(live, value)
        if saved["is_first_container"]:
            self._containers[saved["identities"][-1]] = first.container

    def unpack(self, saved: dict[str, Any], devices: dict[str, Any]) -> Any:
        """`devices` has the owner's device of each type. This raises `KeyError` if a weight is gone."""

        def array(number: int) -> Any:
            value, kind, identity = (saved[key][number] for key in ("arrays", "devices", "identities"))
            if identity not in self._made:
                self._made[identity] = value.to(devices.get(kind, kind), copy=True) if kind else value.copy()
            return self._made[identity]

        def device(kind: str, *_: int) -> Any:
            """Another rank has saved it, and had another GPU."""
            return devices.get(kind) or sys.modules["torch"].device(kind)

        own: dict[Any, Any] = {(__name__, "_array"): array, (__name__, "_weight"): self._weight}
        own |= {("torch", "device"): device} if self._is_resized else {}

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return own.get((module, name)) or super().find_class(module, name)

        if (identity := saved["identities"][-1]) not in self._made:
            value, live = Unpickler(io.BytesIO(saved["pickle"])).load(), self._containers.get(identity, ...)
            self._made[identity] = refilled(live, value) if type(live) is type(value) else value
        return self._made[identity]

    def _weight(self, path: Path, view: Any) -> Any:
        weight = self._weights[path]
        if view is None:
            return weight
        shape, strides, offset = view
        return weight.detach().as_strided(shape, strides, weight.storage_offset() + offset)


def _storage(tensor: Any) -> tuple[Any, ...] | None:
    if trees.is_a(tensor, "torch.nn.parameter", "UninitializedTensorMixin") or not trees.is_dense(
        tensor.data
    ):
        return None
    address = tensor.untyped_storage().data_ptr()
    return (address, tensor.device, tensor.dtype) if address else None


def _whole(value: Any) -> Any:
    """Gather a DTensor, together with the other ranks, so that any size can split it again."""
    is_split = sharded.is_sharded(value) and not trees.is_a(value, "torch.nn", "Parameter")
    return value.detach().full_tensor() if is_split and not value.is_meta else None
