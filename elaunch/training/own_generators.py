"""Finds, saves and restores the random generators that a script has made itself, from Python, numpy or torch."""

import argparse
import os
import random
import sys
from collections.abc import Callable, Collection
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from elaunch.training import ranks, reach
from elaunch.training.generators import fresh_seed
from elaunch.training.trees import Path, name_of

_KINDS = {
    "random.Random": "python",
    "numpy.random._generator.Generator": "numpy",
    "numpy.random.mtrand.RandomState": "RandomState",
    "torch._C.Generator": "torch",
}

Captured = dict[Path, dict[str, Any]]

_paths_in_worker: dict[int, list[Path]] = {}  # by the worker's process id
_searched_twice: set[int] = set()


@reach.by_class
def kind_of(kind: type) -> str | None:
    """Return which kind of generator a class is, or None if it is none or has no state."""
    names = reach.lineage(kind)
    return None if "random.SystemRandom" in names else next(map(_KINDS.get, names & _KINDS.keys()), None)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def seed(generator: Any, number: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(number)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_bits_for(state_of(generator), number).state | {"has_gauss": 0, "gauss": 0.0})
    elif isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(number).state)
    else:
        generator.manual_seed(number)


def _bits_for(state: dict[str, Any], number: int) -> Any:
    return getattr(np.random, state["bit_generator"])(number)


def reseed(generator: Any, step: int, rank: int) -> None:
    """Give a generator a stream of this rank's own, which follows from its state and the step."""
    seed(generator, fresh_seed(state_of(generator), step, rank))


def fingerprint(generator: Any) -> int:
    return fresh_seed(state_of(generator), 0, 0)


def find(roots: dict[Any, Any]) -> dict[Path, Any]:
    """Return the generators that can be reached from these objects, except the global ones."""
    torch = sys.modules.get("torch")
    shared = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch and torch.default_generator]
    return {
        path: each
        for path, each in reach.walk(roots, _may_hold_one, into_code=True)
        if kind_of(type(each)) and not any(each is other for other in shared)
    }


def as_roots(variables: dict[str, Any]) -> dict[str, Any]:
    return {f"the variable {name}": each for name, each in variables.items() if not name.startswith("__")}


def roots_among(variables: dict[str, Any]) -> dict[str, Any]:
    """Return those of a script's variables that have a generator or may get one. No others are kept alive."""
    named = as_roots(variables)
    holders = {path[0] for path in find(named)}
    return {
        name: each
        for name, each in named.items()
        if name in holders or reach.scripts_classes(type(each)) or reach.LOADER in reach.lineage(type(each))
    }


@reach.by_class
def _may_hold_one(kind: type) -> bool:
    """Of a library's objects, only models, data and transforms count. A logger's generator should not repeat itself."""
    names = {name for base in kind.__mro__ for name in vars(base)}
    return bool(
        reach.scripts_classes(kind)
        or kind in (ModuleType, SimpleNamespace, argparse.Namespace)
        or names & {"__call__", "__getitem__", "__iter__"}
    )


class OwnGenerators:
    """Keeps the generators that can be reached from `roots`. Make it before any is restored."""

    def __init__(self, roots: Callable[[], dict[Any, Any]], say: Callable[[str], None]) -> None:
        self._roots, self._say = roots, say
        self.found: dict[Path, Any] = {}
        self._firsts: dict[Path, int] = {}
        # A restart finds a generator where the set-up has put it. Keeping each keeps their identities apart.
        self._homes: dict[int, tuple[Path, Any]] = {}
        self.look(is_set_up=True)

    def look(self, leaving: Collection[Any] = (), is_set_up: bool = False) -> None:
        """Search again, since a script may make or replace a generator at any time. Others save `leaving`."""
        taken, roots = set(map(id, leaving)), self._roots()
        found = {path: each for path, each in find(roots).items() if id(each) not in taken}
        homes = {path: self._homes[id(each)][0] for path, each in found.items() if id(each) in self._homes}
        at_home = reach.follow(roots, [home for path, home in homes.items() if home != path], True)
        self.found = {
            homes[path] if path in homes and at_home.get(homes[path]) is each else path: each
            for path, each in found.items()
        }
        for path, each in self.found.items():
            if path not in self._firsts:
                home = self._homes.get(id(each))
                self._firsts[path] = self._firsts[home[0]] if home else fingerprint(each)
            if is_set_up:
                self._homes.setdefault(id(each), (path, each))

    def capture(self) -> Captured:
        """Return the states of the generators that the last search has found."""
        return {
            path: {
                "kind": kind_of(type(each)),
                "device": str(getattr(each, "device", "")),
                "state": state_of(each),
                "first": self._firsts[path],
            }
            for path, each in self.found.items()
        }

    def restore(self, captured: Captured, resize: tuple[int, int] | None = None) -> None:
        """Put the generators back. `resize` has the step and this rank, if another size has saved them.

        One that started as rank 0's did is meant to stay alike on all ranks. Any other then gets a stream of its own.
        """
        if not captured:
            return
        self.look()
        live = reach.follow(self._roots(), [*captured, *(path[:-1] for path in captured if path[1:])], True)
        restored: set[int] = set()
        for path, saved in captured.items():
            generator = live[path]
            if generator is None or id(generator) in restored:  # Two names may have parted since the set-up.
                generator = _made(live.get(path[:-1]), path[-1], saved)
            if _fits(generator, saved):
                restored.add(id(generator))
                set_state(generator, saved["state"])
                if resize and self._firsts.get(path, saved["first"]) != saved["first"]:
                    reseed(generator, *resize)
            elif not resize:
                self._say(
                    f"the resume is not exact if the script still draws from {name_of(path)}. That generator was "
                    "saved, and is not there when the training begins."
                )


def _fits(generator: Any, saved: dict[str, Any]) -> bool:
    if kind_of(type(generator)) != saved["kind"]:
        return False
    if saved["kind"] == "torch":
        return bool(generator.device.type == saved["device"].partition(":")[0])
    return bool(
        saved["kind"] == "python" or state_of(generator)["bit_generator"] == saved["state"]["bit_generator"]
    )


def _made(owner: Any, name: Any, saved: dict[str, Any]) -> Any:
    """Give an object the generator that it would make at its first use."""
    # A function's variables and a dict's keys are no attributes.
    has_attributes = type(owner).__dictoffset__ and not isinstance(owner, dict | type | FunctionType)
    if not (has_attributes or name in reach.slots_of(owner)) or not str(name).isidentifier():
        return None
    made: Any
    if _makes_its_own(owner):
        owner.create_rng()
        return reach.attributes_of(owner).get(name)
    if saved["kind"] == "python":
        made = random.Random()
    elif saved["kind"] == "torch":
        made = sys.modules["torch"].Generator(saved["device"])
    else:
        kind = np.random.Generator if saved["kind"] == "numpy" else np.random.RandomState
        made = kind(_bits_for(saved["state"], 0))
    reach.assign(owner, name, made)
    return made


def _makes_its_own(value: Any) -> bool:
    """Return whether this is a seeded collator of transformers, which accepts no generator that it has not made."""
    is_collator = "transformers.data.data_collator.DataCollatorForLanguageModeling" in reach.lineage(
        type(value)
    )
    return is_collator and getattr(value, "seed", None) is not None


def seed_in_worker(number: int) -> None:
    """Seed the generators of the data set and the collator. Call this in a loader's worker, as it takes a batch."""
    frame = sys._getframe()
    while (
        frame.f_back and frame.f_code.co_name != "_worker_loop"
    ):  # Torch gives no other way to the collator.
        frame = frame.f_back
    roots = {name: frame.f_locals.get(name) for name in ("dataset", "collate_fn")}
    if (key := os.getpid()) not in _paths_in_worker:
        for _, each in list(reach.walk(roots, _may_hold_one, into_code=True)):
            if _makes_its_own(each):
                each.create_rng()
        _paths_in_worker[key] = list(find(roots))
    elif key not in _searched_twice:
        _searched_twice.add(key)
        late = find(roots).keys() - _paths_in_worker[key]
        if late and ranks.place()[0] == frame.f_locals.get("worker_id") == 0:
            print(
                f"elaunch: a restart will not be exact if several batches draw from {min(map(name_of, late))}, which "
                "a loader's worker makes at its first use. Make it in __init__ or worker_init_fn.",
                file=sys.stderr,
                flush=True,
            )
    for path, each in reach.follow(roots, _paths_in_worker[key], True).items():
        if kind_of(type(each)):
            seed(each, fresh_seed(path, number, 0))
