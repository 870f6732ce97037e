"""Saves an object as two blobs: its arrays in safetensors' format, and a pickle of all else.

The pickle blob holds two pickles. The first has the list of the arrays' blob, and says for each array of the object
which of those it is, or is a view of. The second is the object, with a call of `stored_array` in each array's place.

With `Sharing`, the first pickle has a fourth item: each listed array's name, device and size, the rank and name of
those at the list's end that another rank has stored, and the places of those that this rank has stored for others.
"""

import functools
import io
import pickle
from collections.abc import Container
from types import ModuleType
from typing import Any, NamedTuple

from elaunch.checkpoint import arrays
from elaunch.checkpoint.arrays import Array
from elaunch.checkpoint.contents import stream
from elaunch.checkpoint.contents.types import ItemType
from elaunch.checkpoint.pieces import BytesPiece, Payload, Piece
from elaunch.checkpoint.records import CheckpointError, arrays_name, pickle_name

_PROTOCOL = 5
_MAX_NAMED_ITEMS = 10_000  # longer lists are data, and walking them would be slow
_MAX_NAME_DEPTH = 12


class Sharing(NamedTuple):
    """Says how the ranks store what they have in common only once. Arrays go by their names."""

    borrowed: dict[str, int]  # those that are left out, each with the rank that stores it
    lent: dict[str, Array]  # those that this rank stores for the others, in its own state or not


def stored_array(number: int, requires_grad: bool) -> Any:
    """Stand for an array in a pickle, where a load answers the call. Saved pickles name it, so it cannot move."""
    raise CheckpointError(
        "this pickle's arrays are in another file. Read it with elaunch.checkpoint.latest()."
    )


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, state: object) -> None:
        super().__init__(file, _PROTOCOL)
        self._state = state
        self.arrays: list[Array] = []
        self.ids: list[int] = []

    def reducer_override(self, value: Any) -> Any:
        array = arrays.array_of(value)
        if not (array and arrays.is_whole(array)) and arrays.is_freed(value):
            name = _names(self._state, into_objects=True).get(id(value), "")
            raise CheckpointError(
                f"the tensor {name}{' ' * bool(name)}of shape {tuple(value.shape)} cannot be saved, since its storage "
                "has been freed. FSDP does that outside the forward pass: save the model's state_dict() instead."
            )
        if array is None:
            return NotImplemented
        self.arrays.append(array)
        self.ids.append(id(value))
        arguments = (len(self.arrays) - 1, getattr(value, "requires_grad", False))
        if attributes := getattr(value, "__dict__", None):
            return stored_array, arguments, attributes, None, None, set_attributes
        return stored_array, arguments


def set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    """Give a tensor its attributes back. Saved pickles name this function, so it cannot move."""
    vars(tensor).update(attributes)


class Encoded:
    """Holds a state's pickle, and points into its arrays. `named` has those whose bytes are saved, by their names."""

    def __init__(self, state: object) -> None:
        pickler = _Pickler(body := io.BytesIO(), state)
        try:
            pickler.dump(state)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(
                f"the state cannot be pickled ({error}). Save state_dict()s and plain values, "
                "and no lambdas, generators or open files."
            ) from None
        self._body, self.arrays = body, pickler.arrays
        self._bases = [self.arrays[number] for number in _bases(self.arrays)]
        names, bases = _names(state, set(pickler.ids)), set(self._bases)
        self._names = {
            array: names.get(key, "array")
            for array, key in zip(self.arrays, pickler.ids, strict=True)
            if array in bases
        }
        self.named = {name: array for array, name in self._names.items()}

    def payload(self, rank: int, sharing: Sharing | None = None) -> Payload:
        """Return the state's two blobs."""
        borrowed, lent = sharing or ({}, {})
        away = {self.named[name]: (owner, name) for name, owner in borrowed.items()}
        names = self._names | {array: name for name, array in lent.items()}
        # safetensors allows no gaps, so wide items come first to keep all aligned.
        own = sorted((each for each in names if each not in away), key=lambda each: -each.item_size)
        place = {array: index for index, array in enumerate([*own, *away])}
        table = [
            (
                each.library,
                each.dtype,
                each.shape,
                each.strides if not each.contiguous and each.dense else None,
            )
            for each in place
        ]
        views = [
            (place[base], None if base is each else (each.shape, each.strides, each.address - base.address))
            for each, base in zip(self.arrays, self._bases, strict=True)
        ]
        header = _header(tuple((names[each], each.stored_type, each.shape, each.size) for each in own))
        preface: tuple[Any, ...] = (len(header), table, views)
        if sharing is not None:
            details = [(names[each], each.device, each.size) for each in place]
            preface += ((details, list(away.values()), {name: place[each] for name, each in lent.items()}),)
        blobs: dict[str, list[Piece]] = {
            arrays_name(rank): [BytesPiece(header), *own],
            pickle_name(rank): [
                BytesPiece(pickle.dumps(preface, _PROTOCOL)),
                BytesPiece(self._body.getbuffer()),
            ],
        }
        gpu = next((each.device for each in own if each.is_on_gpu), None)
        return Payload(rank, blobs, header=header, gpu=gpu)


def _bases(found: list[Array]) -> list[int]:
    """Return for each array the one whose bytes are saved for it: itself, or a dense one that it lies in."""
    bases = list(range(len(found)))
    groups: dict[object, list[tuple[int, int, bool, int]]] = {}
    for number, array in enumerate(found):
        if array.size:
            start, end = (array.address, array.address + array.size) if array.contiguous else array.span
            sparse = not (array.contiguous or array.dense)
            groups.setdefault((array.library, array.device, array.dtype), []).append(
                (start, -end, sparse, number)
            )
    for group in groups.values():
        base, base_end = -1, 0
        for start, negative_end, sparse, number in sorted(group):
            if -negative_end <= base_end and (start - found[base].address) % found[base].item_size == 0:
                bases[number] = base
            elif not sparse:
                base, base_end = number, -negative_end
    return bases


def _names(state: object, leaves: Container[int] = (), into_objects: bool = False) -> dict[int, str]:
    """Return by `id` the path to each value that may be an array, such as "model.layer.weight"."""
    names: dict[int, str] = {}

    def walk(value: Any, path: str, depth: int) -> None:
        if id(value) in names:
            return
        names[id(value)] = path
        if id(value) in leaves:
            return
        if into_objects and not isinstance(value, dict | type | ModuleType):
            value = getattr(value, "__dict__", value)
        if (
            isinstance(value, dict | list | tuple)
            and len(value) <= _MAX_NAMED_ITEMS
            and depth < _MAX_NAME_DEPTH
        ):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in (int, float, str, bool):
                    walk(item, f"{path}.{key}" if depth else str(key), depth + 1)

    walk(state, "array", 0)
    return names


@functools.lru_cache(maxsize=2)
def _header(described: tuple[tuple[str, ItemType | None, tuple[int, ...], int], ...]) -> bytes:
    return stream.header_for(
        (name, kind.name, shape, size) if kind else (name, "U8", (size,), size)
        for name, kind, shape, size in described
    )
