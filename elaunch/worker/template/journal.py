"""A worker's record of what it imports, written as it goes, since it may be killed at any moment.

The file is a series of marshalled tuples:
("started",), ("importing",), ("imported", [(module, changes), ...]) and ("diverged", module, keys, started_again).
"""

from __future__ import annotations

import marshal
import os
from _thread import get_ident

from . import surroundings
from .interception import as_import_machinery, intercept_loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .surroundings import Changes, Snapshot


class Journal:
    def __init__(self, folder: str, origin: Snapshot) -> None:
        self._path, self._pid = os.path.join(folder, "imports"), os.getpid()
        self._cut_short = False  # by a full disk: a later record would be read as the rest of that one
        self._origin = self._last = origin
        self._changes: Changes = {}
        self._tried: set[str] = set()  # an import that fails at every step must not fill the disk
        self._unwritten: dict[int, dict[str, Changes]] = {}  # by thread, in the order that imports began
        intercept_loads(self._load)
        self.write("started")

    def write(self, *record: Any) -> None:
        """The file is not kept open, since a script may close descriptors that it does not know."""
        if self._cut_short or os.getpid() != self._pid:  # or this is a fork of the worker
            return
        try:
            fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            try:
                data = marshal.dumps(record, 4)
                self._cut_short |= os.write(fd, data) < len(data)
            finally:
                os.close(fd)
        except OSError:
            pass  # the next start is colder, and the script is unharmed

    def _load(self, spec: Any, load: Callable[[Any], Any]) -> Any:
        place, thread = surroundings.place_of(spec), get_ident()
        is_package = surroundings.is_package(place)
        if spec.name in self._tried or not (is_package or surroundings.is_standard(place)):
            return load(spec)
        self._tried.add(spec.name)
        outermost = thread not in self._unwritten
        if outermost:
            self.write("importing")
        imports = self._unwritten.setdefault(thread, {})
        imports[spec.name] = self._changes_so_far() if is_package else {}
        try:
            return load(spec)
        except BaseException:
            imports.pop(spec.name, None)
            raise
        finally:
            if outermost:
                self.write("imported", list(self._unwritten.pop(thread).items()))

    def _changes_so_far(self) -> Changes:
        now = surroundings.snapshot()
        if now != self._last:
            self._last, self._changes = now, surroundings.difference(self._origin, now)
        return self._changes


as_import_machinery(Journal._load)


def begin(folder: str) -> None:
    Journal(folder, surroundings.snapshot())
