"""Restores plain data in place, since the script holds references to it."""

import copy
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from elaunch.arrays import is_tensor
from elaunch.training import trees
from elaunch.training.parts import Misfit
from elaunch.training.trees import Path


class PlainData:
    """Restores the script's dicts, lists and arrays, and all else in them that has no `state_dict`.

    A value that the loop changes in place is restored in place, so that the script's other names for it see that. One
    that the loop replaces is replaced: writing into a first batch, say, would change the data set that it is a view of.
    """

    def __init__(self, first: dict[Path, Any]) -> None:
        self._first = {path: _reference(value) for path, value in first.items()}
        self._shapes = {path: tuple(value.shape) for path, value in first.items() if trees.is_array(value)}

    def record(self, now: dict[Path, Any]) -> dict[str, Any]:
        """Return what `check` and `restore` need to know, beside the values."""
        same = {path: path in now and now[path] is first() for path, first in self._first.items()}
        return {"is_first_object": same, "first_shapes": self._shapes}

    def check(self, saved: dict[Path, Any], record: dict[str, Any]) -> None:
        """Raise `Misfit` for an array that kept its shape in training, and has another in this script."""
        for path, shape in self._shapes.items():
            then = record["first_shapes"].get(path, shape)
            if then != shape and trees.is_array(saved.get(path)) and tuple(saved[path].shape) == then:
                raise Misfit(f"{trees.name_of(path)} has the shape {shape}, and was saved as {then}")

    def restore(
        self, live: Any, saved: Any, path: Path, record: dict[str, Any], parts: Collection[Path]
    ) -> Any:
        """Return the value to keep at this path. `parts` are the paths of objects that restore themselves."""
        if path in parts:
            return live
        known = record["is_first_object"]
        in_place = known.get(path, False)

        def inner(key: Any) -> Any:
            return self.restore(live[key], saved[key], (*path, key), record, parts)

        if isinstance(live, dict) and isinstance(saved, dict):
            items = {key: inner(key) if key in live else saved[key] for key in saved}
            # The script has gained these keys since. It had the others before, and training has removed them.
            items |= {key: live[key] for key in live if key not in saved and (*path, key) not in known}
            return refilled(live if in_place else copy.copy(saved), items)
        if type(live) in (list, tuple) and type(saved) is type(live):
            shared = min(len(live), len(saved)) if trees.children(live) else 0
            values = [*map(inner, range(shared)), *saved[shared:]]
            return refilled(live, values) if in_place and type(live) is list else type(live)(values)
        if not in_place or live is saved:
            return saved
        if trees.is_array(live) and trees.is_array(saved) and live.shape == saved.shape:
            return overwritten(live, saved)
        if type(live) is type(saved):
            if isinstance(live, list | set | deque | bytearray):
                return refilled(live, saved)
            if hasattr(live, "__dict__") and vars(saved) and not trees.is_array(live):
                vars(live).update(vars(saved))
                return live
        return saved


def _reference(value: Any) -> Callable[[], Any]:
    """Return a function that gives the value back. It does not keep alive an array that the loop replaces."""
    return weakref.ref(value) if trees.is_array(value) else lambda: value


def refilled(container: Any, items: Any) -> Any:
    container.clear()
    if isinstance(container, dict):
        for key, value in items.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return container


def overwritten(live: Any, saved: Any) -> Any:
    if not is_tensor(live):
        if live.flags.writeable:  # Otherwise the loop cannot have changed it either.
            live[...] = saved
        return live
    with sys.modules["torch"].no_grad():
        return live.copy_(saved)
