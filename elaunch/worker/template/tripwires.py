"""Checks in a warm worker that the script reaches each import in the surroundings in which it was preloaded.

They were the same when the list was learned. But the script may have been edited since, or may set a variable
from its arguments, its rank or the round.
"""

from __future__ import annotations

import sys
from opcode import opmap

from .surroundings import is_package

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .surroundings import Changes

_IMPORT_NAME = opmap["IMPORT_NAME"]
_MACHINERY = ("importlib", "importlib._bootstrap", "_frozen_importlib")


class Tripwires:
    def __init__(self) -> None:
        self.on_import: Callable[[str, Changes, bool], None] | None = None  # set in a worker
        self._wires: list[_Wire] = []
        self._passed = 0

    def lay(self, name: str, changes: Changes, specs: list[Any]) -> None:
        """`specs` are those of the modules that importing `name` loaded.

        `from package import module` trips no wire of a module that is already an attribute of its package, so
        a submodule shares the wire before it where it can.
        """
        if not ("." in name and self._wires and self._wires[-1].changes == changes):
            self._wires.append(_Wire(self, len(self._wires), name, changes))
        for spec in specs:
            spec._initializing = self._wires[-1]

    def trip(self, wire: _Wire) -> None:
        if self.on_import and wire.number >= self._passed:
            frame = sys._getframe(2)  # a failed attribute look-up on the module comes here too
            code = frame.f_code
            if code.co_name == "_find_and_load" or code.co_code[frame.f_lasti] == _IMPORT_NAME:
                while frame.f_back and frame.f_globals.get("__name__") in _MACHINERY:
                    frame = frame.f_back
                by_library = is_package(frame.f_code.co_filename)
                if by_library:  # perhaps out of turn, so the wires before it stay
                    wire.number = -1
                else:
                    self._passed = wire.number + 1
                self.on_import(wire.name, wire.changes, by_library)


class _Wire:
    """Stands in for False as a spec's `_initializing`, which every import of a loaded module tests."""

    def __init__(self, tripwires: Tripwires, number: int, name: str, changes: Changes) -> None:
        self._tripwires, self.number, self.name, self.changes = tripwires, number, name, changes

    def __bool__(self) -> bool:
        self._tripwires.trip(self)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()
