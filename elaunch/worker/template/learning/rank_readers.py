"""Finds, in a worker, the packages that read its rank as they are imported.

A template would find them too, but only by importing them, after which it has to start over.
"""

from __future__ import annotations

import os
import sys

from ..hints import Any, Changes
from ..interception import Patches
from .change_keys import RANK_READER
from .set_up import NEVER_WANTED, OUR_PACKAGE

_VARIABLES = (b"RANK", b"LOCAL_RANK", b"WORLD_SIZE", b"LOCAL_WORLD_SIZE", NEVER_WANTED)


class RankReaders:
    """Watches one outermost import, until `mark`."""

    def __init__(self) -> None:
        self._reads: dict[tuple[str, ...], list[bytes]] = {}  # by the reading module and its importers
        self._patches = Patches()
        self._patches.wrap(os.environ, "encodekey", self._encode)  # `SetUp` may have wrapped `__getitem__`.

    def mark(self, imports: dict[str, Changes]) -> None:
        """Notes in the changes of each reader, and of the modules that were importing it, what it has read."""
        self._patches.remove()
        for modules, reads in self._reads.items():
            walks = reads.count(NEVER_WANTED)
            wanted = [name for name in _VARIABLES if reads.count(name) > walks]
            if wanted and imports.get(modules[0]):
                for name in filter(imports.get, modules):
                    imports[name] = {RANK_READER: wanted[0] + b" " + os.fsencode(modules[0]), **imports[name]}

    def _encode(self, call: Any, key: Any) -> Any:
        name, frame = call(key), sys._getframe(2)
        is_read = name in _VARIABLES and frame.f_code.co_name == "__getitem__"
        if is_read and (modules := _running_modules(frame)):
            self._reads.setdefault(modules, []).append(name)
        return name


def _running_modules(frame: Any) -> tuple[str, ...]:
    """Returns the modules that are being run, from the innermost out, or none if it is elaunch that reads."""
    modules: list[str] = []
    while frame:
        path = frame.f_code.co_filename
        if frame.f_code.co_name == "<module>":
            modules.append(str(frame.f_globals.get("__name__")))
        elif not modules and path.startswith(OUR_PACKAGE + "worker/"):
            return ()
        frame = frame.f_back
    return tuple(modules)
