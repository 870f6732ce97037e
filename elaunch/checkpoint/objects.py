"""Saves an object as two blobs: its arrays in safetensors' format, and a pickle of all else.

The pickle blob holds two pickles. The first has the list of the arrays' blob, and says for each array of the object
which of those it is, or is a view of. The second is the object, with a call of `stored_array` in each array's place.
"""

import io
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

from elaunch.checkpoint import arrays
from elaunch.checkpoint.arrays import Array
from elaunch.checkpoint.contents import stream
from elaunch.checkpoint.pieces import BytesPiece, Payload, Piece
from elaunch.checkpoint.records import CheckpointError, arrays_name, pickle_name

_PROTOCOL = 5
_MAX_NAMED_ITEMS = 10_000  # longer lists are data, and walking them would be slow
_MAX_NAME_DEPTH = 12


def stored_array(number: int, requires_grad: bool) -> Any:
    """Stand for an array in a pickle, where `decode` answers the call. Saved pickles name it, so it cannot move."""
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
        if arrays.is_freed(value):
            name = _names(self._state, into_objects=True).get(id(value), "")
            raise CheckpointError(
                f"the tensor {name}{' ' * bool(name)}of shape {tuple(value.shape)} cannot be saved, since its storage "
                "has been freed. FSDP does that outside the forward pass: save the model's state_dict() instead."
            )
        if (array := arrays.array_of(value)) is None:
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


def encode(state: object, rank: int) -> Payload:
    """Return the state's two blobs. Their pieces point into the state's arrays."""
    pickler = _Pickler(body := io.BytesIO(), state)
    try:
        pickler.dump(state)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"the state cannot be pickled ({error}). Save state_dict()s and plain values, "
            "and no lambdas, generators or open files."
        ) from None
    found = pickler.arrays
    bases = _bases(found)
    # safetensors allows no gaps, so wide items come first to keep all aligned.
    stored = sorted(set(bases), key=lambda number: (-found[number].item_size, number))
    place = {number: index for index, number in enumerate(stored)}
    table = [
        (each.library, each.dtype, each.shape, each.strides if not each.contiguous and each.dense else None)
        for each in (found[number] for number in stored)
    ]
    views = [
        (
            place[base],
            None if base == number else (each.shape, each.strides, each.address - found[base].address),
        )
        for number, (each, base) in enumerate(zip(found, bases, strict=True))
    ]
    names = _names(state)
    header = _header([(names.get(pickler.ids[number], "array"), found[number]) for number in stored])
    preface = pickle.dumps((len(header), table, views), _PROTOCOL)
    blobs: dict[str, list[Piece]] = {
        arrays_name(rank): [BytesPiece(header), *(found[number] for number in stored)],
        pickle_name(rank): [BytesPiece(preface), BytesPiece(body.getbuffer())],
    }
    return Payload(rank, blobs, header=header)


def decode(pickled: bytearray, read_arrays: Callable[[list[memoryview]], None]) -> Any:
    """Return the saved object. `read_arrays` fills the buffers, one after another, with the arrays' blob."""
    file = io.BytesIO(pickled)
    header_size, table, views = pickle.load(file)
    allocated = [arrays.allocate(dtype, shape) for _, dtype, shape, _ in table]
    with arrays.populating(buffers := [each.data for each in allocated]):
        read_arrays([memoryview(bytearray(header_size)), *buffers])
    stored = [
        arrays.with_strides(each.array, strides) if strides else each.array
        for each, (*_, strides) in zip(allocated, table, strict=True)
    ]

    def array_at(number: int, requires_grad: bool) -> Any:
        place, view = views[number]
        array = arrays.view_of(stored[place], *view) if view else stored[place]
        return array.requires_grad_() if requires_grad else array

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            ours = (module, name) == (__name__, stored_array.__name__)
            return array_at if ours else super().find_class(module, name)

    try:
        return Unpickler(file).load()
    finally:
        stored.clear()  # the class is in a cycle, which would keep the arrays until the next collection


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


def _names(state: object, into_objects: bool = False) -> dict[int, str]:
    """Return by `id` the path to each value that may be an array, such as "model.layer.weight"."""
    names: dict[int, str] = {}

    def walk(value: Any, path: str, depth: int) -> None:
        if id(value) in names:
            return
        names[id(value)] = path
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


def _header(named: list[tuple[str, Array]]) -> bytes:
    return stream.header_for(
        (name, array.stored_type.name, array.shape, array.size)
        if array.stored_type
        else (name, "U8", (array.size,), array.size)
        for name, array in named
    )
