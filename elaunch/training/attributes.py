"""Saves what training has changed in a model outside its `state_dict`: non-persistent buffers and plain attributes.

A value is saved only if it differs from what it was when the training began. So masks and tables take no room, and an
edit to the script applies. The same goes for the script's own helpers and callbacks that the roots lead to.
"""

import io
import pickle
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from elaunch.arrays import is_tensor
from elaunch.checkpoint.arrays import is_freed
from elaunch.training import own_generators, reach, sharded, trees
from elaunch.training.in_place import overwritten, refilled
from elaunch.training.trees import Path

_CONTAINERS = (dict, list, set, deque, OrderedDict, defaultdict, Counter)
_PLAIN_CLASSES = (*_CONTAINERS, tuple, int, float, bool, str, complex, range)
_TORCH_VALUES = {"torch.Size", "torch.dtype", "torch.device"}
# The attributes of these wrappers describe this process, and not the training.
_MACHINERY = (
    "torch.distributed.fsdp.fully_sharded",
    "torch.distributed.algorithms.",
    "torch.jit.",
    "deepspeed.",
)
_NEUTRAL_BASES = {"object", "ABC", "Generic", "Callback", "TrainerCallback"}
_SAMPLED_ITEMS = 256


def _array(number: int) -> Any:
    """Stand for an array in a pickle, where `_unpacked` answers the call."""
    raise pickle.UnpicklingError(f"array {number} is stored beside this pickle")


class _Packer(pickle.Pickler):
    """Pickles plain data, and keeps its arrays aside. Any other object is only told apart by its identity."""

    def __init__(self, value: Any) -> None:
        super().__init__(file := io.BytesIO())
        self.arrays: list[Any] = []
        self.is_plain = True
        self.dump(value)
        self.data = file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        kind = value if type(value) is type else type(value)
        is_numpys = kind is value and issubclass(kind, np.generic)
        if value is _array or is_numpys or kind in _PLAIN_CLASSES or reach.lineage(kind) & _TORCH_VALUES:
            return NotImplemented
        if issubclass(kind, np.generic) and type(value.item()) in (bool, int, float, complex):
            return type(value), (value.item(),)
        if trees.is_dense(value) and not is_freed(value):
            self.arrays.append(value)
            return _array, (len(self.arrays) - 1,)
        self.is_plain = False
        return int, (id(value),)

    def mark(self) -> Any:
        return xxhash.xxh3_128_digest(self.data), [trees.digest(each) for each in self.arrays]


class _First(NamedTuple):
    """Describes a value as it was when the training began, without keeping an array alive."""

    mark: Any  # a scalar itself, or else checksums
    container: Any = None
    arrays: Collection[Callable[[], Any]] = ()


class Attributes:
    """Every rank must make this when the training begins, and call `capture` between two steps.

    `taken` has the objects that are saved by other means.
    """

    def __init__(
        self, roots: Callable[[], dict[Any, Any]], taken: Collection[Any], say: Callable[[str], None]
    ) -> None:
        self._roots, self._say = roots, say
        self._taken = {id(each) for each in taken if type(each) not in reach.SCALARS and not _is_module(each)}
        owners = {
            path: each
            for path, each in reach.walk(roots(), _is_owner)
            if _is_owner(type(each)) and id(each) not in self._taken
        }
        self._firsts = {
            path: {name: _first(value) for name, value in self._values(owner)}
            for path, owner in owners.items()
        }
        models = [each for each in roots().values() if _is_module(each)]
        inside = {id(each) for model in models for each in model.modules()}
        self._hooks = {path: _count_hooks(owner) for path, owner in owners.items()}
        # A model that no root has registered, such as a callback's average, has weights that nobody saves.
        self._samples = {
            path: _sample_weights(owner)
            for path, owner in owners.items()
            if _is_module(owner) and id(owner) not in inside
        }

    def capture(self) -> dict[str, Any]:
        owners = {path: each for path, each in self._owners().items() if _is_owner(type(each))}
        hooked = [path for path, owner in owners.items() if _count_hooks(owner) > self._hooks[path]]
        values, left, lost = {}, [], []
        for path, owner in owners.items():
            changed = {
                name: saved
                for name, value in self._values(owner)
                if (saved := _saved(value, self._firsts[path].get(name))) is not ...
            }
            unsaved = [name for name, saved in changed.items() if saved is None]
            # A flag that says "set up" must not come back without the object or the hook that was set up.
            has_new_hooks = any(each[: len(path)] == path for each in hooked)
            for name, saved in changed.items():
                is_buffer = name in _buffers(owner)
                is_flag = saved is not None and type(saved.get("value")) is bool
                if saved is None or (unsaved and not is_buffer) or (is_flag and has_new_hooks):
                    left.append((*path, name))
                else:
                    values[(*path, name)] = saved | {"is_buffer": is_buffer}
            if reach.scripts_classes(type(owner)):
                lost += [trees.name_of((*path, name)) for name in unsaved]
            if path in self._samples and _sample_weights(owner) != self._samples[path]:
                lost.append(f"the weights of {trees.name_of(path)}")
        self._tell_of(lost)
        return {"values": values, "left": left, "lost": lost}

    def restore(self, captured: dict[str, Any] | None, is_resized: bool) -> None:
        """Make the values what they were at the save. It may be called again, after a hook has changed them."""
        if not captured:
            return
        owners, values, left = self._owners(), captured["values"], set(captured["left"])
        for path, owner in owners.items():
            for name, value in list(self._values(owner)):
                first, key = self._firsts[path].get(name), (*path, name)
                is_changed = first and type(first.mark) in reach.SCALARS and value is not first.mark
                if first and is_changed and key not in values and key not in left:
                    _assign(owner, name, first.mark, name in _buffers(owner))
        lost = list(captured["lost"])
        for key, saved in values.items():
            if (owner := owners.get(key[:-1])) is None:  # The script has been edited since.
                continue
            first = self._firsts[key[:-1]].get(key[-1]) or _First(...)
            if "whole" in saved:
                if not _restore_sharded(getattr(owner, key[-1], None), saved["whole"]):
                    lost.append(trees.name_of(key))
                continue
            if "value" in saved and not is_resized:
                self._tell_of_edit(key, first.mark, saved)
            value = saved["value"] if "value" in saved else _unpacked(saved, first, owner)
            _assign(owner, key[-1], value, saved["is_buffer"])
        self._tell_of(lost)

    def _owners(self) -> dict[Path, Any]:
        return reach.follow(self._roots(), self._firsts)

    def _values(self, owner: Any) -> Iterator[tuple[str, Any]]:
        if not _is_owner(type(owner)):
            return
        found, internals = reach.attributes_of(owner), _internals(type(owner))
        is_scripts = bool(reach.scripts_classes(type(owner)))
        for name in sorted(found.get("_non_persistent_buffers_set", ())):
            if name in owner._buffers:
                yield name, owner._buffers[name]
        for name, value in list(found.items()):
            is_librarys_flag = not is_scripts and name.startswith("_") and type(value) is bool
            if not (
                name in internals
                or is_librarys_flag
                or callable(getattr(type(owner), name, None))  # Frameworks wrap methods anew at each step.
                or id(value) in self._taken
                or own_generators.kind_of(type(value))
                or "_fsdp_flattened" in reach.attributes_of(value)  # FSDP's view of a parameter
            ):
                yield name, value

    def _tell_of(self, lost: list[str]) -> None:
        if lost:
            self._say(
                f"a resume is not exact if later steps depend on {', '.join(lost)[:300]}. Training changes that, and "
                "only numbers, arrays and containers of them are saved. Put it into a state_dict."
            )

    def _tell_of_edit(self, key: Path, now: Any, saved: dict[str, Any]) -> None:
        then = saved["first"]
        if {type(then), type(now)} <= reach.SCALARS and repr(now) not in (repr(then), repr(saved["value"])):
            self._say(
                f"{trees.name_of(key)} starts as {now!r:.60}, and started as {then!r:.60} before. Training has changed "
                "it, so the checkpoint's value replaces it."
            )


def _is_module(value: Any) -> bool:
    return reach.MODULE in reach.lineage(type(value))


@reach.by_class
def _is_owner(kind: type) -> bool:
    """Return whether objects of this class are modules, or wholly the script's and neither data nor samplers."""
    if reach.MODULE in (names := reach.lineage(kind)):
        return not any(name.startswith(_MACHINERY) for name in names)
    own = reach.scripts_classes(kind)
    is_whole = all(each in own or each.__name__ in _NEUTRAL_BASES for each in kind.__mro__)
    return bool(own) and is_whole and not any(vars(each).keys() & {"__getitem__", "__iter__"} for each in own)


@reach.by_class
def _internals(kind: type) -> frozenset[str]:
    """Return the attributes that torch and Lightning give each of their modules."""
    bases = [
        each
        for each in kind.__mro__
        if each.__name__ == "LightningModule" and not reach.scripts_classes(each)
    ]
    if bases:
        return frozenset(vars(bases[0]()))
    return reach.module_internals() if reach.MODULE in reach.lineage(kind) else frozenset()


def _buffers(owner: Any) -> Any:
    return owner._buffers if _is_module(owner) else {}


def _count_hooks(owner: Any) -> int:
    found = reach.attributes_of(owner) if _is_module(owner) else {}
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    parameters = [each for each in found.get("_parameters", {}).values() if each is not None]
    return sum(len(found.get(name, ())) for name in kinds) + sum(
        len(each._backward_hooks or ()) for each in parameters
    )


def _sample_weights(module: Any) -> list[str | None]:
    """Return checksums of the first items of a module's own weights. A frozen teacher may be too large to read."""
    weights = [each.data for each in module.parameters(recurse=False)]
    return [trees.digest(each.flatten()[:_SAMPLED_ITEMS]) for each in weights if not is_freed(each)]


def _first(value: Any) -> _First:
    if type(value) in reach.SCALARS:
        return _First(value)
    if (whole := _whole(value)) is not None:
        return _First([trees.digest(whole)])
    packer = _Packer(value)
    container = value if type(value) in _CONTAINERS else None
    return _First(packer.mark(), container, [weakref.ref(each) for each in packer.arrays])


def _saved(value: Any, first: _First | None) -> Any:
    """Return what to save of a value, the ellipsis if it is as it was at first, or None if it cannot be saved."""
    first = first or _First(...)
    if type(value) in reach.SCALARS:
        is_same = value is first.mark or (type(value) is type(first.mark) and value == first.mark)
        return (
            ...
            if is_same
            else {"value": value, "first": first.mark if type(first.mark) in reach.SCALARS else []}
        )
    if (whole := _whole(value)) is not None:
        return ... if [trees.digest(whole)] == first.mark else {"whole": whole}
    if (packer := _Packer(value)).mark() == first.mark:
        return ...
    if not packer.is_plain:
        return None
    numbers = {id(each()): number for number, each in enumerate(first.arrays)}
    return {
        "pickle": packer.data,
        "arrays": [each.detach() if is_tensor(each) else each for each in packer.arrays],
        "devices": [each.device.type if is_tensor(each) else None for each in packer.arrays],
        # What the training has changed in place is restored in place, since others may refer to it.
        "first_arrays": [numbers.get(id(each)) for each in packer.arrays],
        "is_first_container": value is first.container,
    }


def _unpacked(saved: dict[str, Any], first: _First, owner: Any) -> Any:
    firsts: dict[int, Any] = {number: each() for number, each in enumerate(first.arrays)}
    devices = {each.device.type: each.device for each in owner.parameters()} if _is_module(owner) else {}

    def array(number: int) -> Any:
        value, live = saved["arrays"][number], firsts.get(saved["first_arrays"][number], ...)
        if type(live) is type(value) and (live.shape, live.dtype) == (value.shape, value.dtype):
            return live if trees.digest(live) == trees.digest(value) else overwritten(live, value)
        kind = saved["devices"][number]
        return value.to(devices.get(kind, kind), copy=True) if kind else value.copy()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return array if name == _array.__name__ else super().find_class(module, name)

    value = Unpickler(io.BytesIO(saved["pickle"])).load()
    is_in_place = saved["is_first_container"] and type(first.container) is type(value)
    return refilled(first.container, value) if is_in_place else value


def _whole(value: Any) -> Any:
    """Gather a DTensor, together with the other ranks, so that any size can split it again."""
    is_split = sharded.is_sharded(value) and not trees.is_a(value, "torch.nn", "Parameter")
    return value.detach().full_tensor() if is_split and not value.is_meta else None


def _restore_sharded(live: Any, whole: Any) -> bool:
    if not is_tensor(live) or live.shape != whole.shape:
        return False
    if sharded.is_sharded(live):
        tensors = sys.modules["torch.distributed.tensor"]
        alike = tensors.distribute_tensor(whole, live.device_mesh, src_data_rank=None)
        live, whole = live.detach().to_local(), alike.redistribute(placements=live.placements).to_local()
    overwritten(live, whole)
    return True


def _assign(owner: Any, name: str, value: Any, is_buffer: bool) -> None:
    if is_buffer:
        reach.attributes_of(owner).pop(name, None)
        owner.register_buffer(name, value, persistent=False)
    else:
        reach.attributes_of(owner)[name] = value
