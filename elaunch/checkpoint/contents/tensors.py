"""Reads the named tensors of a stored checkpoint one at a time, from an object or from the files of all ranks."""

import io
import json
import math
import posixpath
import zipfile
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elaunch.checkpoint.contents import inert, stream, types
from elaunch.checkpoint.contents.types import ItemType

Open = Callable[[], io.BufferedReader]
Bits = NDArray[
    Any
]  # An array's items as unsigned whole numbers of their size, since numpy lacks some of the types.

_DCP_INDEX = ".metadata"


class Tensor(NamedTuple):
    type: ItemType
    shape: tuple[int, ...]
    read: Callable[[], Bits]


def of_object(rank: int, blobs: dict[int, tuple[Open, Open]]) -> Any:
    """Return the object that a rank saved, with a `Tensor` for each array and stand-ins for other objects.

    `blobs` has each rank's pickle and arrays.
    """
    file = io.BytesIO(blobs[rank][0]().read())
    _, table, views, *sharing = inert.load(file)[0]
    stored = list(_of_safetensors(blobs[rank][1]).values())

    @cache
    def lent_by(owner: int) -> dict[str, Tensor]:
        theirs = list(_of_safetensors(blobs[owner][1]).values())
        return {name: theirs[place] for name, place in inert.load(blobs[owner][0]())[0][3][2].items()}

    stored += [lent_by(owner)[name] for owner, name in (sharing[0][1] if sharing else ())]

    def tensor_for(value: inert.Inert) -> Tensor | None:
        if not inert.is_call(value, "stored_array"):
            return None
        place, view = views[value.arguments[0]]
        base, (_, dtype, _, strides) = stored[place], table[place]
        is_bytes = dtype.name == "torch.uint8" or getattr(dtype, "arguments", ())[:1] == ("u1",)
        if base.type.name == "U8" and not is_bytes:  # safetensors lacks its type
            return None
        return Tensor(base.type, tuple(view[0]), partial(_view, base, strides, *view)) if view else base

    return _converted(inert.load(file)[0], tensor_for, {})


def of_files(files: dict[str, Open]) -> Iterator[tuple[str, Any]]:
    """Yield each file or distributed checkpoint in a format that is known, with what it holds."""
    for name, open_file in sorted(files.items()):
        folder, base = posixpath.split(name)
        if base == _DCP_INDEX:
            beside = {posixpath.relpath(each, folder or "."): opener for each, opener in files.items()}
            yield name, _of_distributed(open_file, beside)
        elif base.endswith(".safetensors"):
            yield name, _of_safetensors(open_file)
        elif not base.endswith(".distcp") and _is_torch_save(file := open_file()):
            yield name, _of_torch_save(file)


def _is_torch_save(file: IO[bytes]) -> bool:
    return zipfile.is_zipfile(file) and any(
        name.endswith("/data.pkl") for name in zipfile.ZipFile(file).namelist()
    )


def _of_safetensors(open_file: Open) -> dict[str, Tensor]:
    start, entries = stream.read_header(file := open_file())

    def read(entry: stream.Entry) -> Bits:
        file.seek(start + entry.start)
        return _bits(file.read(entry.size), types.TYPES[entry.type_name]).reshape(entry.shape)

    tensors = {
        each.name: Tensor(types.TYPES[each.type_name], each.shape, partial(read, each)) for each in entries
    }
    file.seek(8)
    # `save_model` leaves out a tied weight, and notes there which name has its values.
    notes = json.loads(file.read(start - 8)).get("__metadata__") or {}
    return tensors | {
        name: tensors[other] for name, other in notes.items() if other in tensors and name != "format"
    }


def _of_torch_save(file: IO[bytes]) -> Any:
    archive = zipfile.ZipFile(file)
    root = archive.namelist()[0].partition("/")[0]

    def tensor_for(value: inert.Inert) -> Tensor | None:
        if not inert.is_call(value, "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return None
        (_, storage, key, *_), offset, shape, strides, *more = value.arguments
        if not (kind := types.of_torch((more[2] if value.name.endswith("3") else storage).name)):
            return None

        def read() -> Bits:
            data, in_bytes = archive.read(f"{root}/data/{key}"), [stride * kind.size for stride in strides]
            return np.ndarray(shape, f"<u{kind.size}", data, offset * kind.size, in_bytes)

        return Tensor(kind, tuple(shape), read)

    return _converted(inert.load(io.BytesIO(archive.read(f"{root}/data.pkl")))[0], tensor_for, {})


def _of_distributed(open_index: Open, files: dict[str, Open]) -> dict[Any, Any]:
    """Return the state in torch's distributed checkpoint. Each tensor is joined from its pieces."""
    index = inert.load(io.BytesIO(open_index().read()))[0].state
    pieces: dict[str, list[tuple[tuple[int, ...], dict[str, Any]]]] = {}
    for key, place in index["storage_data"].items():
        if offset := key.state.get("offset"):
            pieces.setdefault(key.state["fqn"], []).append((offset.arguments[0], place.state))

    def read(name: str, kind: ItemType, shape: tuple[int, ...]) -> Bits:
        whole, filled = np.empty(shape, f"<u{kind.size}"), 0
        for corner, place in pieces.get(name, ()):
            file = files[place["relative_path"]]()
            file.seek(place["offset"])
            piece = _of_torch_save(io.BytesIO(file.read(place["length"]))).read()
            whole[tuple(slice(at, at + size) for at, size in zip(corner, piece.shape, strict=True))] = piece
            filled += piece.size
        if filled != math.prod(shape):
            raise ValueError(f"{name} lacks some of its pieces")
        return whole

    state: dict[Any, Any] = {}
    for name, each in index["state_dict_metadata"].items():
        *parents, last = (index["planner_data"] or {}).get(name, [name])
        parent = reduce(lambda tree, key: tree.setdefault(key, {}), parents, state)
        parent[last] = None  # stands for a plain value
        if inert.is_call(each, "TensorStorageMetadata"):
            kind, shape = (
                types.of_torch(each.state["properties"].state[0].name),
                each.state["size"].arguments[0],
            )
            parent[last] = (
                Tensor(kind, tuple(shape), partial(read, name, kind, tuple(shape))) if kind else each
            )
    return state


def _converted(value: Any, tensor_for: Callable[[inert.Inert], Tensor | None], done: dict[int, Any]) -> Any:
    """Return a loaded pickle with tensors in place of their stand-ins, and with its lists and modules as dicts."""
    if id(value) in done:
        return done[id(value)]
    done[id(value)] = result = value  # an object may refer to itself
    if isinstance(value, dict):
        result = {key: _converted(each, tensor_for, done) for key, each in value.items()}
    elif isinstance(value, list | tuple) and any(
        isinstance(each, dict | list | tuple | inert.Inert) for each in value
    ):
        result = {number: _converted(each, tensor_for, done) for number, each in enumerate(value)}
    elif inert.is_call(value, "_rebuild_parameter", "_rebuild_parameter_with_state"):
        result = _converted(value.arguments[0], tensor_for, done)
    elif isinstance(value, inert.Inert) and isinstance(value.state, dict) and "_parameters" in value.state:
        state = value.state
        skipped = state.get("_non_persistent_buffers_set")
        skipped = skipped.arguments[0] if isinstance(skipped, inert.Inert) else skipped or ()
        inside = state["_parameters"] | state["_buffers"] | state["_modules"]
        kept = {key: each for key, each in inside.items() if each is not None and key not in skipped}
        result = {key: _converted(each, tensor_for, done) for key, each in kept.items()}
    elif isinstance(value, inert.Inert):
        result = tensor_for(value) or value
    done[id(value)] = result
    return result


def _view(base: Tensor, layout: tuple[int, ...] | None, shape: Any, strides: Any, offset: int) -> Bits:
    """Return a view of a stored array. Its strides refer to the order in memory that the array had, `layout`."""
    bits = base.read()
    memory = bytearray(bits.nbytes)
    np.ndarray(bits.shape, bits.dtype, memory, 0, layout)[...] = bits
    return np.ndarray(shape, bits.dtype, memory, offset, strides)


def _bits(data: bytes, kind: ItemType) -> Bits:
    return np.frombuffer(data, f"<u{kind.size}")
