"""Finds containers whose keys come from `id()`. Such a key names nothing in the next process."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

from elaunch.checkpoint import CheckpointError
from elaunch.training import reach, trees

_LOWEST_ADDRESS = 2**22
_SAMPLED_KEYS = 8


def addresses_in(value: Any) -> list[int]:
    """Return those of a dict's or a set's first keys that might be addresses."""
    base: Any = next((each for each in (dict, set, frozenset) if issubclass(type(value), each)), None)
    keys = islice(base.__iter__(value), _SAMPLED_KEYS) if base else ()
    return [key for key in keys if type(key) is int and key >= _LOWEST_ADDRESS and key % 8 == 0]


def refuse(saved: dict[str, Any], live: Callable[[], Collection[int]]) -> None:
    """Raise if what is about to be saved is keyed by ids that `live` returns."""
    walked = reach.walk(saved, lambda kind: bool(reach.scripts_classes(kind)))
    suspects = {path: keys for path, value in walked if (keys := addresses_in(value))}
    known = set(live()) if suspects else set()
    for path, keys in suspects.items():
        if known.intersection(keys):
            raise CheckpointError(
                f"{trees.name_of(path)} has an id() as a key, which a restart cannot recognize. Use names as keys."
            )
