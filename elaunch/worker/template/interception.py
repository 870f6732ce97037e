"""A way to stand around every first import."""

from __future__ import annotations

import sys
from _operator import getitem

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_POOLED_MODULES = 2048
MACHINERY = vars(sys.modules["_frozen_importlib"])
_PYTHONS_OWN = {name: MACHINERY[name] for name in ("_load_unlocked", "_find_and_load_unlocked")}


def intercept_loads(around: Callable[[Any, Callable[[Any], Any]], Any]) -> Callable[[], None]:
    """Has every first import call `around(spec, load)`, until the returned function is called.

    A finder would not do: it also sees mere probes, and never learns how or when an import ends.
    """
    load = MACHINERY["_load_unlocked"]
    MACHINERY["_load_unlocked"] = as_import_machinery(lambda spec: around(spec, load))
    return lambda: MACHINERY.update(_load_unlocked=load)


def stop_intercepting() -> None:
    MACHINERY.update(_PYTHONS_OWN)


def as_import_machinery(function: Any) -> Any:
    """Gives the function the import system's file name, which tracebacks and the `stacklevel` of warnings skip."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def is_ours(frame: Any) -> bool:
    return is_our_module(frame.f_globals)


def is_our_module(namespace: dict[str, Any]) -> bool:
    """Returns whether these are the globals of a module in this package, or in one below it."""
    package = namespace.get("__package__")
    return type(package) is str and package.startswith(__package__)


class BuiltinStandIn:
    """Passes for a built-in function: it is never bound as a method, and sets such as `os.supports_fd` find it."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = original, call
        self.__doc__, self.__module__ = original.__doc__, original.__module__

    @property
    def __call__(self) -> Callable[..., Any]:
        return self._call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self.__wrapped__], 0)


class Patches:
    """Replaces functions with stand-ins for a while."""

    def __init__(self) -> None:
        self._originals: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
        self._arounds: dict[tuple[int, str], Callable[..., Any]] = {}

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Has each call go to `around(original, ...)`. Nothing happens if there is no such function yet."""
        key = (id(owner), name)
        if key in self._originals or (original := getattr(owner, "__dict__", {}).get(name)) is None:
            return

        is_builtin = isinstance(original, (type(len), BuiltinStandIn))

        def stand_in(*arguments: Any, **options: Any) -> Any:
            try:
                if current := self._arounds.get(key):
                    return current(original, *arguments, **options)
                return original(*arguments, **options)
            except OSError as error:
                if is_builtin:
                    error.__traceback__ = None  # all frames below are ours
                raise

        stand_in.__name__ = stand_in.__qualname__ = name
        stand_in.__doc__, stand_in.__module__ = original.__doc__, original.__module__
        patched = as_import_machinery(stand_in)
        if is_builtin:
            patched = BuiltinStandIn(original, patched)
        self._originals[key], self._arounds[key] = (owner, original, patched), around
        setattr(owner, name, patched)

    def remove(self) -> None:
        """Puts the originals back. A stand-in that a module has copied or wrapped stays, and only passes calls on."""
        self._arounds.clear()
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
