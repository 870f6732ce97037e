"""A worker's record of what it imports, written as it goes, since it may be killed at any moment.

The file is a series of marshalled tuples:
("started",), ("importing",), ("imported", [(module, changes), ...]) and ("diverged", module, keys, outcome).
"""

from __future__ import annotations

import marshal
import os
import sys
import time
from _thread import get_ident

from ..files.freshness import Freshness
from ..hints import Any, Callable, Changes, Container, Snapshot
from ..interception import as_import_machinery, intercept_loads, stop_intercepting
from ..process import surroundings
from ..process.randomness import UnseededGenerators
from ..process.shared_state import SharedState
from . import preconditions
from .change_keys import BY_LIBRARY, LOADER
from .ending import Ending
from .preconditions import Preconditions
from .rank_readers import RankReaders
from .set_up import SetUp

# Looking at the shared state takes some 20 ms once torch is loaded. That is always spent when the user's code has
# moved on since the last import, and otherwise only within this allowance.
_ALLOWANCE_S, _ALLOWANCE_SHARE = 0.05, 0.01
_SAME_CALL_S = 0.2


class Journal:
    """Watches every first import, and writes the record. A warm worker need not report the `known` modules again."""

    def __init__(
        self,
        folder: str,
        origin: Snapshot | None = None,
        state: SharedState | None = None,
        known: Container[str] = (),
        unseeded: UnseededGenerators | None = None,
        preloaded: Freshness | None = None,
    ) -> None:
        self.origin = origin or surroundings.snapshot()
        self.preconditions = Preconditions(state or SharedState())
        is_expected = os.path.exists(os.path.join(folder, "watch-set-up"))
        self.set_up = SetUp(unseeded or UnseededGenerators(), preloaded, is_expected)
        self.ending = Ending()
        # For preloaded modules, which no finder sees.
        self.on_reveal: Callable[[list[str]], None] = lambda _: None
        self._is_learning = True
        self._open(folder)
        self._last = dict(self.origin)
        self._known, self._knows_main = known, False
        self._changes: Changes = {}
        self._observed: Changes = {}
        self._began_at, self._observing_s, self._idle_since = time.monotonic(), 0.0, 0.0
        self._place: object = None  # in the user's code, at the last look
        self._tried: set[str] = set()  # an import that fails at every step must not fill the disk
        self._unwritten: dict[int, dict[str, Changes]] = {}  # by thread, in the order that imports began
        intercept_loads(self._load)

    def resume_in(self, folder: str) -> None:
        """Goes on from a restart point, without learning: the first worker has noted what follows, and that is slow."""
        self._is_learning = False
        self._open(folder)

    def close(self) -> None:
        """Lets go of the modules, which Python's import system would otherwise keep alive through its teardown."""
        self.set_up.end()
        stop_intercepting()
        self.preconditions.state.forget()

    def _open(self, folder: str) -> None:
        self._path, self._pid = os.path.join(folder, "imports"), os.getpid()
        self._cut_short = False  # by a full disk: a later record would be read as the rest of that one
        self.write("started")

    def is_this_process(self) -> bool:
        return os.getpid() == self._pid

    def write(self, *record: Any) -> None:
        """Appends a record. The file is not kept open, since a script may close descriptors that it does not know."""
        if self._cut_short or not self.is_this_process():  # or this is a fork of the worker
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

    def note_revealed(self, names: list[str]) -> None:
        self.preconditions.note_revealed(names)
        self.set_up.watch()
        self.on_reveal(names)

    def note_main(self) -> None:
        """Notes the script's code, as soon as its file is known. Under -m, that is only once it runs."""
        if not self._knows_main and (path := getattr(sys.modules["__main__"], "__file__", None)):
            self._knows_main = True
            self.note_code(path)

    def note_code(self, path: str) -> None:
        self._place = None
        self.set_up.note_code(path, self.preconditions.note_code(path))

    @as_import_machinery
    def _load(self, spec: Any, load: Callable[[Any], Any]) -> Any:
        if not self._is_learning:
            return load(spec)
        self.note_main()
        place, thread = surroundings.place_of(spec), get_ident()
        is_package = surroundings.is_package(place)
        if not is_package and not surroundings.is_standard(place):
            self.note_code(place)
            return load(spec)
        if spec.name in self._tried or not self.is_this_process():
            return load(spec)
        self._tried.add(spec.name)
        outermost = thread not in self._unwritten
        if outermost:
            self.write("importing")
            modules_before, rank_readers = set(sys.modules), RankReaders()
        imports = self._unwritten.setdefault(thread, {})
        is_news = is_package and spec.name not in self._known
        if is_news and not any(imports.values()):
            self._observe()
        imports[spec.name] = self._changes_for(spec) if is_news else {}
        try:
            module = load(spec)
            self.preconditions.state.add_common(spec.name)
            self.set_up.watch()
            return module
        except BaseException:
            imports.pop(spec.name, None)
            raise
        finally:
            if outermost:
                self.preconditions.imported |= sys.modules.keys() - modules_before  # such as `cython_runtime`
                rank_readers.mark(imports)
                self._finish(self._unwritten.pop(thread))

    def _finish(self, imports: dict[str, Changes]) -> None:
        self.write("imported", [entry for entry in imports.items() if entry[0] not in self._known])
        try:
            self.preconditions.state.add_modules(list(imports))
            self.preconditions.note_revealed(list(imports))
        except Exception:
            self._cut_short = True  # what cannot be watched is not learned, and the script is unharmed
        self._idle_since = time.monotonic()

    def _observe(self) -> None:
        now, place = time.monotonic(), _users_call_into_a_library()
        is_due = place is None or place != self._place or now - self._idle_since > _SAME_CALL_S
        if is_due or self._observing_s < _ALLOWANCE_S + _ALLOWANCE_SHARE * (now - self._began_at):
            try:
                self._place, self._observed, self._last = place, self.preconditions.current(), {}
            except Exception:
                self._cut_short = True
            self._observing_s += time.monotonic() - now

    def _changes_for(self, spec: Any) -> Changes:
        now = surroundings.snapshot()
        if now != self._last:
            changes = surroundings.difference(self.origin, now)
            writers = {BY_LIBRARY + key: b"" for key in changes.keys() & self.preconditions.by_library}
            self._last, self._changes = now, {**changes, **writers, **self._observed}
        loader = preconditions.loader_of(spec)
        return {**self._changes, LOADER: loader} if loader else self._changes


def _users_call_into_a_library() -> object:
    """Returns the place at which the user's code called the library that imports, or None if it imports by itself."""
    frame, by_library = sys._getframe(3), False
    while frame.f_back and surroundings.is_installed(frame.f_code.co_filename):
        by_library |= surroundings.is_package(frame.f_code.co_filename)
        frame = frame.f_back
    return (frame.f_code, frame.f_lasti) if by_library else None
