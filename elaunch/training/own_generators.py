"""Finds, saves and restores the random generators that a script has made itself, from Python, numpy or torch."""

import os
import random
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import numpy as np

from elaunch.training import reach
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


def roots_among(variables: dict[str, Any]) -> dict[str, Any]:
    """Return those of a script's variables that are loaders or lead to a generator. No others are kept alive."""
    named = {f"the variable {name}": each for name, each in variables.items() if not name.startswith("__")}
    holders = {path[0] for path in find(named)}
    return {
        name: each
        for name, each in named.items()
        if name in holders or reach.LOADER in reach.lineage(type(each))
    }


@reach.by_class
def _may_hold_one(kind: type) -> bool:
    """Of a library's objects, only models, data and transforms count. A logger's generator should not repeat itself."""
    names = {name for base in kind.__mro__ for name in vars(base)}
    return bool(
        reach.scripts_classes(kind) or kind is ModuleType or names & {"__call__", "__getitem__", "__iter__"}
    )


class OwnGenerators:
    """Keeps the generators that can be reached from `roots`. Make it before any is restored."""

    def __init__(self, roots: Callable[[], dict[Any, Any]], say: Callable[[str], None]) -> None:
        self._roots, self._say = roots, say
        self.found = self._first_found = find(roots())  # Keeping these keeps their identities apart.
        self._firsts = {path: fingerprint(each) for path, each in self.found.items()}

    def look(self, leaving: Collection[Any] = ()) -> None:
        """Search again, since a script may make or replace a generator at any time. Others save `leaving`."""
        taken = set(map(id, leaving))
        self.found = {path: each for path, each in find(self._roots()).items() if id(each) not in taken}
        known = {id(each): self._firsts[path] for path, each in self._first_found.items()}
        for path in self.found.keys() - self._firsts.keys():
            self._firsts[path] = known.get(id(self.found[path])) or fingerprint(self.found[path])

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
        for path, saved in captured.items():
            generator = live[path] if live[path] is not None else _made(live.get(path[:-1]), path[-1], saved)
            if _fits(generator, saved):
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
    if not (attributes := reach.attributes_of(owner)) or not str(name).isidentifier():
        return None
    if _makes_its_own(owner):
        owner.create_rng()
    elif saved["kind"] == "python":
        attributes[name] = random.Random()
    elif saved["kind"] == "torch":
        attributes[name] = sys.modules["torch"].Generator(saved["device"])
    else:
        kind = np.random.Generator if saved["kind"] == "numpy" else np.random.RandomState
        attributes[name] = kind(_bits_for(saved["state"], 0))
    return attributes.get(name)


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
    for path, each in reach.follow(roots, _paths_in_worker[key], True).items():
        if kind_of(type(each)):
            seed(each, fresh_seed(path, number, 0))
