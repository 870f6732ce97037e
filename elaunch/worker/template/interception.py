"""A way to stand around every first import."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_POOLED_MODULES = 2048
MACHINERY = vars(sys.modules["_frozen_importlib"])


def intercept_loads(around: Callable[[Any, Callable[[Any], Any]], Any]) -> Callable[[], None]:
    """Has every first import call `around(spec, load)`, until the returned function is called.

    A finder would not do: it also sees mere probes, and never learns how or when an import ends.
    """
    load = MACHINERY["_load_unlocked"]
    MACHINERY["_load_unlocked"] = as_import_machinery(lambda spec: around(spec, load))
    return lambda: MACHINERY.update(_load_unlocked=load)


def as_import_machinery(function: Any) -> Any:
    """Tracebacks and the `stacklevel` of warnings pass over frames that carry this file name."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


class Patches:
    """Functions that stand in for others for a while."""

    def __init__(self) -> None:
        self._originals: dict[tuple[int, str], tuple[Any, Any, Any]] = {}

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Has each call go to `around(original, ...)`. Nothing happens if there is no such function yet."""
        key = (id(owner), name)
        if key in self._originals or (original := getattr(owner, "__dict__", {}).get(name)) is None:
            return

        def stand_in(*arguments: Any, **options: Any) -> Any:
            if self._originals:
                return around(original, *arguments, **options)
            return original(*arguments, **options)

        stand_in.__name__ = stand_in.__qualname__ = name
        stand_in.__doc__, stand_in.__module__ = original.__doc__, original.__module__
        self._originals[key] = (owner, original, stand_in)
        setattr(owner, name, as_import_machinery(stand_in))

    def remove(self) -> None:
        """A stand-in that a module has copied or wrapped stays there, and only passes calls on."""
        while self._originals:
            (_, name), (owner, original, stand_in) = self._originals.popitem()
            if vars(owner).get(name) is stand_in:
                setattr(owner, name, original)


def pool_new_modules() -> Callable[[], None]:
    """Has module objects lie together, since a fork copies the page of each that it puts into `sys.modules`.

    Returns the function that ends this.
    """
    original, kind = MACHINERY["_new_module"], type(sys)
    pool: list[Any] = []

    def _new_module(name: str) -> Any:
        if not pool:
            pool.extend([kind.__new__(kind) for _ in range(_POOLED_MODULES)])
        module = pool.pop()
        module.__init__(name)
        return module

    MACHINERY["_new_module"] = _new_module
    return lambda: MACHINERY.update(_new_module=original)
