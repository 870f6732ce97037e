"""Keeps a checkpoint from silently replacing a hyper-parameter that the user has changed.

A checkpoint records the settings that its script started with. Where this script starts with others, the user has
changed them. Where only the saved state differs from them, the training has.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from elaunch.training import trees
from elaunch.training.parts import Optimizer, Part, saves_itself
from elaunch.training.trees import Path

Settings = dict[Path, Any]

_MAX_ITEMS = 100  # longer lists are data
_MAX_ARRAY_ITEMS = 2**16  # larger arrays are weights or data
_MAX_DEPTH = 4  # Objects may refer to each other in circles.
_MAX_MESSAGES = 10
_REPLACED = "The checkpoint's value replaces it. To change that, set it inside the loop"
_SCHEDULED = ("lr", "momentum", "betas")  # how the settings end that a scheduler may drive


def collect(tree: Any, path: Path = ()) -> Settings:
    """Return the small plain values in a tree, by their paths."""
    return {
        inner: plain
        for inner, value in trees.walk(tree, path, _is_one_setting)
        if _is_one_setting(value) and (plain := _plain(value)) is not ...
    }


def collect_others(tree: Any, path: Path = (), depth: int = _MAX_DEPTH) -> Settings:
    """Describe the values that `collect` leaves out, such as a dataclass's fields, a path or a small array."""
    found = {}
    for inner, value in trees.walk(tree, path, lambda each: _plain(each) is not ...):
        if (plain := _plain(value)) is not ...:
            if depth < _MAX_DEPTH:
                found[inner] = plain
        elif trees.is_array(value):
            if trees.is_dense(value) and math.prod(value.shape) <= _MAX_ARRAY_ITEMS:
                found[inner] = _Contents(str(trees.digest(value)))
        elif trees.has_attributes(value) and not saves_itself(value):
            found |= collect_others(vars(value), inner, depth - 1) if depth else {}
        elif isinstance(value, set | frozenset):
            found[inner] = _plain(sorted(map(repr, value)))
        elif isinstance(value, Enum | PurePath | range) or trees.is_a(value, "torch", "dtype"):
            found[inner] = str(value)
    return {
        inner: each
        for inner, each in found.items()
        if each is not ... and all(type(key) in (str, int) for key in inner)
    }


class _Contents(str):
    """Stands for an array by its checksum."""

    def __repr__(self) -> str:
        return f"<checksum {self[:6]}>"


def _is_one_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not any(isinstance(each, dict) for each in value[:_MAX_ITEMS])
    # A Counter holds a scheduler's milestones.
    return not isinstance(value, dict) or isinstance(value, Counter)


def _plain(value: Any) -> Any:
    """Return a copy of the value that prints and compares well, or the ellipsis if it is no setting."""
    if isinstance(value, np.generic) or (trees.is_array(value) and _is_local_number(value)):
        value = value.item()
    if isinstance(value, Counter):
        value = list(value.elements()) if len(value) <= _MAX_ITEMS and value.total() <= _MAX_ITEMS else ...
    if isinstance(value, list | tuple) and len(value) <= _MAX_ITEMS:
        items = [_plain(each) for each in value]
        return ... if any(each is ... for each in items) else items
    return value if type(value) in (bool, int, float, str, type(None)) else ...


def _is_local_number(array: Any) -> bool:
    return not array.ndim and not hasattr(array, "device_mesh")


def _differ(one: Any, other: Any) -> bool:
    return bool(one != other) and repr(one) != repr(other)  # NaN equals nothing, but prints alike.


class Changes:
    """Finds the settings that differ between the script that saved a checkpoint and this one."""

    def __init__(self, then: Settings, now: Settings, parts: dict[Path, Part]) -> None:
        self._then, self._now, self._parts = then, now, parts
        self._paths = [path for path in now if path in then and _differ(then[path], now[path])]
        self._outcomes: dict[Path, str] = {}
        # These are the settings for later checkpoints to record.
        self.recorded = dict(now)

    def ignore(self) -> None:
        """Keep all saved values. This is for a resize, where the script has computed the new ones from the size."""
        self._outcomes = dict.fromkeys(self._paths, "It follows the world size, so the job keeps what it had")

    def apply(self, saved: Any) -> Any:
        """Return the saved tree with the script's changes in it. Call this before any part is loaded."""
        changes: dict[Path, Any] = {}
        for root, part in self._parts.items():
            if isinstance(part, Optimizer):
                changes |= self._follow_new_schedule(root, part, saved)
        for path in self._paths:
            if path not in self._outcomes:
                changes |= self._apply_one(path, saved)
        return trees.replaced(saved, changes)

    def note_others(self, then: Settings, now: Settings, saved: Any) -> Settings:
        """Add the changes among what `collect_others` found, which the checkpoint undoes. Return what to record."""
        paths = [path for path in now if path in then and _differ(then[path], now[path])]
        if paths:
            # An array that training has changed is no setting, and may well have begun at random.
            old = collect_others({name: saved[name] for name in {path[0] for path in paths} & saved.keys()})
            paths = [
                path for path in paths if not isinstance(now[path], _Contents) or old.get(path) == then[path]
            ]
        # A setting may also have been removed, or have become a value of another kind.
        self._then, self._now = self._then | then, self._now | now
        names = {path[0] for path in self._now}
        gone = [
            path
            for path in self._then
            if path not in self._now and path[0] in names and not self._root_of(path)
        ]
        for path in paths + gone:
            self._paths.append(path)
            self._outcomes[path] = _REPLACED
        return now | {path: then[path] for path in paths}

    def tell(self, say: Callable[[str], None]) -> None:
        """Say what has become of each change. Call this after all parts are loaded."""
        for path, part in self._parts.items():
            if trees.is_a(part.value, "torch.optim.lr_scheduler", "LambdaLR"):
                self._tell_of_new_function(trees.name_of(path), part.value, say)
        # A scheduler repeats the rates under private names.
        paths = [
            path
            for path in self._paths
            if self._outcomes[path] == _REPLACED or not str(path[-1]).startswith("_")
        ] or self._paths
        for path in paths[:_MAX_MESSAGES]:
            then, now = (
                repr(each[path])[:60] if path in each else "something else"
                for each in (self._then, self._now)
            )
            say(f"the script has changed {trees.name_of(path)} from {then} to {now}. {self._outcomes[path]}.")
        rest: dict[str, list[str]] = {}
        for path in paths[_MAX_MESSAGES:]:
            rest.setdefault(self._outcomes[path], []).append(trees.name_of(path))
        for outcome, names in rest.items():
            say(f"the script has also changed each of {', '.join(names)[:1000]}. {outcome}.")

    def _tell_of_new_function(self, name: str, scheduler: Any, say: Callable[[str], None]) -> None:
        """Say if a LambdaLR's function has changed. A checkpoint lacks it, but has the rate that it gave last."""
        saved = float(scheduler.get_last_lr()[0])
        new = float(scheduler.base_lrs[0] * scheduler.lr_lambdas[0](scheduler.last_epoch))
        if not math.isclose(saved, new, rel_tol=1e-6):
            say(
                f"the script has changed the function of {name}, which now gives a rate of {new:g}. "
                f"The checkpoint's {saved:g} is used until the scheduler's next step."
            )

    def _root_of(self, path: Path) -> Path | None:
        return next((root for root in self._parts if path[: len(root)] == root), None)

    def _apply_one(self, path: Path, saved: Any) -> dict[Path, Any]:
        root = self._root_of(path)
        if root is not None and (part := self._parts[root]).is_tunable:
            old, then, now = _plain(trees.at(saved, path)), self._then[path], self._now[path]
            # A script that loads a checkpoint of its own first may have the saved value already.
            if not _differ(old, then) or not _differ(old, now):
                self._outcomes[path] = "The new value is used"
                return {path: trees.at(part.state(), path[len(root) :])}
            if path[-1] == "lr" and then and now is not None:
                rate = old * now / then
                self._outcomes[path] = f"Training had made it {old:g}, so it is now {rate:g}"
                return {path: rate}
        self._outcomes[path] = _REPLACED
        self.recorded[path] = self._then[path]
        return {}

    def _follow_new_schedule(self, root: Path, optimizer: Optimizer, saved: Any) -> dict[Path, Any]:
        """Step the script's own schedulers up to the checkpoint, if their settings or the rates have changed.

        Most schedulers compute each rate from the one before, so the old settings would live on in the saved rate.
        """
        schedulers = {
            path: part
            for path, part in self._parts.items()
            if trees.is_a(part.value, "torch.optim.lr_scheduler", "LRScheduler")
            and not trees.is_a(part.value, "torch.optim.lr_scheduler", "ReduceLROnPlateau")
            and part.value.optimizer is optimizer.value
            and any(each[: len(path)] == path for each in self._then)
        }
        rates = [
            path for path in self._paths if path[: len(root)] == root and str(path[-1]).endswith(_SCHEDULED)
        ]
        own = [path for path in self._paths for each in schedulers if path[: len(each)] == each]
        if not schedulers or not (rates or own):
            return {}
        behind = {
            path: _steps_taken(trees.at(saved, path)) - _steps_taken(part.state())
            for path, part in schedulers.items()
        }
        if min(behind.values()) < 0:
            # The script has loaded a later checkpoint of its own, so it changed nothing.
            self._outcomes |= dict.fromkeys(rates + own, "The checkpoint's value replaces it")
            return {}
        with warnings.catch_warnings(action="ignore"):  # Torch warns that the optimizer has not stepped.
            for path, part in schedulers.items():
                for _ in range(behind[path]):
                    part.value.step()
        groups = optimizer.state()["param_groups"]
        outcome = f"The rate is now {float(groups[0]['lr']):g}, as the new schedule has it at this step"
        changed = [path for path in self._paths if path[: len(root)] == root]
        self._outcomes |= dict.fromkeys(changed, "The new value is used") | dict.fromkeys(
            rates + own, outcome
        )
        return {(*root, "param_groups"): groups} | {path: part.state() for path, part in schedulers.items()}


def _steps_taken(scheduler: dict[str, Any]) -> int:
    """Return a scheduler's count of steps, which a ChainedScheduler leaves to its members."""
    if "last_epoch" in scheduler:
        return int(scheduler["last_epoch"])
    return _steps_taken(scheduler["_schedulers"][0])
