"""Saves what training has changed in a model outside its `state_dict`: non-persistent buffers and plain attributes.

A value is saved only if it differs from what it was when the training began. So masks and tables take no room, and an
edit to the script applies. The same goes for the script's own helpers and callbacks that the roots lead to.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from elaunch.arrays import is_tensor
from elaunch.checkpoint.arrays import is_freed
from elaunch.training import own_generators, reach, sharded, trees
from elaunch.training.in_place import overwritten
from elaunch.training.packing import First, Packer, Unpacker
from elaunch.training.trees import Path

# The attributes of these wrappers describe this process, and not the training.
_MACHINERY = (
    "torch.distributed.fsdp.fully_sharded",
    "torch.distributed.algorithms.",
    "torch.jit.",
    "deepspeed.",
)
_NEUTRAL_BASES = {"object", "ABC", "Generic", "Callback", "TrainerCallback"}
_NAMESPACES = {"types.SimpleNamespace", "argparse.Namespace"}
_SAMPLED_ITEMS = 256


class Attributes:
    """Every rank must make this when the training begins, and call `capture` between two steps.

    `taken` has the objects that are saved by other means.
    """

    def __init__(
        self, roots: Callable[[], dict[Any, Any]], taken: Collection[Any], say: Callable[[str], None]
    ) -> None:
        self._roots, self._say = roots, say
        self._taken = {
            id(each): reach.reference(each)
            for each in taken
            if type(each) not in reach.SCALARS and not _is_module(each)
        }
        owners = {
            path: each
            for path, each in reach.walk(roots(), _is_owner)
            if _is_owner(type(each)) and not self._is_taken(each)
        }
        models = [each for each in roots().values() if _is_module(each)]
        inside = {id(each) for model in models for each in model.modules()}
        self._registered = {path for path, owner in owners.items() if id(owner) in inside}
        packer = self._packer(owners)
        self._firsts = {
            path: {name: packer.first(value) for name, value in self._values(owner)}
            for path, owner in owners.items()
        }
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
        above_hooks = {path[:length] for path in hooked for length in range(len(path) + 1)}
        packer, values, left, lost = self._packer(owners), {}, [], []
        for path, owner in owners.items():
            changed = {
                name: saved
                for name, value in self._values(owner)
                if (saved := packer.pack(value, self._firsts[path].get(name, First()))) is not ...
            }
            unsaved = [name for name, saved in changed.items() if saved is None]
            # A flag that says "set up" must not come back without the object or the hook that was set up.
            has_new_hooks = path in above_hooks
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
        # The script may have been edited since.
        values = {key: saved for key, saved in values.items() if owners.get(key[:-1]) is not None}
        firsts = {key: self._firsts[key[:-1]].get(key[-1], First()) for key in values}
        lost, unpacker = list(captured["lost"]), Unpacker(_weights_of(owners), is_resized)
        for key, saved in values.items():
            if "pickle" in saved:
                unpacker.overwrite(saved, firsts[key])
        for key, saved in values.items():
            owner = owners[key[:-1]]
            if "whole" in saved:
                if not _restore_sharded(getattr(owner, key[-1], None), saved["whole"]):
                    lost.append(trees.name_of(key))
                continue
            if "value" in saved and not is_resized:
                self._tell_of_edit(key, firsts[key].mark, saved)
            try:
                value = saved["value"] if "value" in saved else unpacker.unpack(saved, _devices_of(owner))
            except KeyError:
                lost.append(trees.name_of(key))
                continue
            live = _buffers(owner).get(key[-1], reach.attributes_of(owner).get(key[-1]))
            # The script may have begun to shard it since.
            if not (sharded.is_sharded(live) and trees.is_dense(value) and _restore_sharded(live, value)):
                _assign(owner, key[-1], value, saved["is_buffer"])
        self._tell_of(lost)
        if is_resized:
            self._tell_of_caches(
                {key: firsts[key] for key in values if reach.scripts_classes(type(owners[key[:-1]]))}
            )

    def _owners(self) -> dict[Path, Any]:
        return reach.follow(self._roots(), self._firsts)

    def _packer(self, owners: dict[Path, Any]) -> Packer:
        registered = {path: each for path, each in owners.items() if path in self._registered}
        return Packer(functools.partial(_weights_of, registered))

    def _is_taken(self, value: Any) -> bool:
        """An identity alone would not do, since a new array often gets that of one which was freed."""
        return id(value) in self._taken and self._taken[id(value)]() is value

    def _values(self, owner: Any) -> Iterator[tuple[str, Any]]:
        if not _is_owner(type(owner)):
            return
        found, internals = reach.attributes_of(owner), _internals(type(owner))
        is_scripts = bool(reach.scripts_classes(type(owner)))
        for name in sorted(found.get("_non_persistent_buffers_set", ())):
            if name in owner._buffers:
                yield name, owner._buffers[name]
        for name, value in (found | reach.slots_of(owner)).items():
            is_librarys_flag = not is_scripts and name.startswith("_") and type(value) is bool
            if not (
                name in internals
                or is_librarys_flag
                or callable(getattr(type(owner), name, None))  # Frameworks wrap methods anew at each step.
                or self._is_taken(value)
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

    def _tell_of_caches(self, firsts: dict[Path, First]) -> None:
        """Name what the script makes at its first use. Nothing tells a running mean from a cache for one rank."""
        names = [
            trees.name_of(key)
            for key, first in firsts.items()
            if first.mark is None or first.mark is ... or isinstance(first.container, dict)
        ]
        if names:
            self._say(
                f"the job keeps {', '.join(names)[:300]}, which training has set at another size. If that depends on "
                "the rank, the world size or a batch's shape, have the script make it again when they change."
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
    """Return whether this is a module, a namespace, or a class that is wholly the script's and gives no data."""
    if reach.MODULE in (names := reach.lineage(kind)):
        return not any(name.startswith(_MACHINERY) for name in names)
    if names & _NAMESPACES:
        return True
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


def _devices_of(owner: Any) -> dict[str, Any]:
    return {each.device.type: each.device for each in owner.parameters()} if _is_module(owner) else {}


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


def _weights_of(owners: dict[Path, Any]) -> dict[Path, Any]:
    """Return the parameters and the persistent buffers of those owners that are modules."""
    return {
        (*path, name): each
        for path, owner in owners.items()
        if _is_module(owner) and _is_owner(type(owner))
        for name, each in (*owner._parameters.items(), *owner._buffers.items())
        if each is not None and name not in owner._non_persistent_buffers_set
    }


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
        reach.assign(owner, name, value)
