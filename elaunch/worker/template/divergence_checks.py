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


class DivergenceChecks:
    def __init__(self) -> None:
        self.on_import: Callable[[str, Changes, bool], None] | None = None  # set in a worker
        self._list: list[_Check] = []
        self._passed = 0

    def add(self, name: str, changes: Changes, specs: list[Any]) -> None:
        """`specs` are those of the modules that importing `name` loaded.

        `from package import module` runs no check of a module that is already an attribute of its package, so
        a submodule shares the check before it where it can.
        """
        if not ("." in name and self._list and self._list[-1].changes == changes):
            self._list.append(_Check(self, len(self._list), name, changes))
        for spec in specs:
            spec._initializing = self._list[-1]

    def run(self, check: _Check) -> None:
        if self.on_import and check.number >= self._passed:
            frame = sys._getframe(2)  # a failed attribute look-up on the module comes here too
            code = frame.f_code
            if code.co_name == "_find_and_load" or code.co_code[frame.f_lasti] == _IMPORT_NAME:
                while frame.f_back and frame.f_globals.get("__name__") in _MACHINERY:
                    frame = frame.f_back
                by_library = is_package(frame.f_code.co_filename)
                if by_library:  # perhaps out of turn, so the checks before it stay
                    check.number = -1
                else:
                    self._passed = check.number + 1
                self.on_import(check.name, check.changes, by_library)


class _Check:
    """Stands in for False as a spec's `_initializing`, which every import of a loaded module tests."""

    def __init__(self, checks: DivergenceChecks, number: int, name: str, changes: Changes) -> None:
        self._checks, self.number, self.name, self.changes = checks, number, name, changes

    def __bool__(self) -> bool:
        self._checks.run(self)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()
