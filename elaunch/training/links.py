"""Keeps the script's own objects attached to the state that they refer to, as a weight average refers to its model.

Such an object is pickled. A plain pickle would hold a copy of the model, and the restored object would go on with that.
"""

import io
import pickle
from typing import Any

from elaunch.arrays import is_tensor
from elaunch.training import trees
from elaunch.training.parts import Part
from elaunch.training.trees import Path


class DryPickler(pickle.Pickler):
    """Goes through a value as pickling does, without copying any array."""

    def reducer_override(self, value: Any) -> Any:
        holds_numbers = trees.is_array(value) and not getattr(value.dtype, "hasobject", False)
        return (int, ()) if holds_numbers else NotImplemented


def targets(parts: dict[Path, Part], plain: dict[Path, Any]) -> dict[Any, Any]:
    """Return what an object may refer to, under keys that are the same in each run. All of it is restored in place."""
    found: dict[Any, Any] = {
        (path, None): each
        for path, each in plain.items()
        if isinstance(each, dict | list) or trees.is_array(each) or trees.has_attributes(each)
    }
    for path, part in parts.items():
        found |= {(path, name): each for name, each in part.members().items()}
    return found


def keys_of(targets: dict[Any, Any]) -> dict[Any, Any]:
    """Return what `packed` finds the targets' keys in. A detached tensor is found by its memory."""
    by_memory = {memory: (key, True) for key, each in targets.items() if (memory := _memory(each))}
    return by_memory | {id(each): (key, False) for key, each in targets.items()}


def packed(value: Any, keys: dict[Any, Any]) -> bytes | None:
    """Pickle the value with the keys of the targets in it, or return None if a plain pickle will do."""
    seen = []

    def key_of(_: Any, each: Any) -> Any:
        if is_tensor(each) and each.grad_fn:  # It would come back as a leaf, which `+=` refuses.
            seen.append(each)
            return each.detach()
        if key := (None if each is value else keys.get(id(each)) or keys.get(_memory(each))):
            seen.append(key)
        return key and pickle.dumps(key)  # The objects in a key would be looked up too.

    for kind in (DryPickler, pickle.Pickler):
        type(kind.__name__, (kind,), {"persistent_id": key_of})(file := io.BytesIO()).dump(value)
        if not seen:
            return None
    return file.getvalue()


def unpacked(data: bytes, live: dict[Any, Any]) -> Any:
    """Return what `packed` was given, attached to this run's targets."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pickled: Any) -> Any:
            if is_tensor(pickled):
                return pickled
            key, is_detached = pickle.loads(pickled)
            return live[key].detach() if is_detached else live[key]

    return Unpickler(io.BytesIO(data)).load()


def _memory(value: Any) -> tuple[Any, ...] | None:
    if (
        is_tensor(value)
        and not trees.is_a(value, "torch.nn.parameter", "UninitializedTensorMixin")
        and trees.is_dense(value.data)
        and value.numel()
    ):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return None
