"""Records what a worker has changed by the time it imports a package, beyond its environment, path and folder.

The journal stores these beside those changes, under keys that no variable can have. A template then replays the
settings, and keeps out any module that looks at the rest.
"""

from __future__ import annotations

import _imp
import os
import sys

from ..hints import Any, Changes, Path
from ..interception import BuiltinStandIn, is_our_module
from ..process import settings, shared_state, surroundings
from ..process.randomness import GlobalGenerators
from ..process.resources import read
from ..process.shared_state import Change, SharedState
from ..process.surroundings import VARIES
from .change_keys import CODE, IMPORT_HOOK, MODULE, SEEDED, SETTING, SIGNALS, STATE

# Every import looks at these. Its own additions are merged in, and its warnings are issued again.
_MERGED = (("sys", "meta_path"), ("sys", "path_hooks"), ("warnings", "filters"), ("warnings", "showwarning"))


def key_of(path: Path) -> bytes:
    return STATE + "\t".join(path).encode(errors="replace")


def loader_of(spec: Any) -> bytes | None:
    kind = spec.loader if isinstance(spec.loader, type) else type(spec.loader)
    patched = "exec_module" in getattr(spec.loader, "__dict__", ()) and kind is not spec.loader
    if spec.loader is None or ("importlib" in kind.__module__ and not patched):
        return None
    return shared_state.fingerprint(kind)


def signals_fingerprint() -> bytes:
    return shared_state.fingerprint(
        [f"{n}{shared_state.fingerprint(h)!r}" for n, h in settings.signal_handlers().items()]
    )


class Preconditions:
    def __init__(self, state: SharedState) -> None:
        self.state = state
        self.by_library: set[bytes] = set()
        self.seeded: set[str] = set()
        self.code = b""
        self.imported = set(sys.modules)
        self._generators = GlobalGenerators()
        self._defaults, self._signals = settings.current(), signals_fingerprint()
        for name in ("putenv", "unsetenv", "chdir"):  # `os.environ` calls the first two
            vars(os)[name] = self._noting_the_writer(name, vars(os)[name])

    def note_revealed(self, names: list[str]) -> None:
        self.imported.update(names)
        if self._generators.has_new_ones():
            self.note_seeding()
        if not settings.MODULES.isdisjoint(names):
            self._defaults = {**settings.current(), **self._defaults}

    def note_code(self, path: str) -> bytes:
        """Returns the file's contents."""
        self.code = _imp.source_hash(0, self.code + (source := read(path))).hex().encode()
        return source

    def note_seeding(self) -> None:
        self.seeded.update(self._generators.newly_seeded())

    def current(self) -> Changes:
        self.state.add_new_loggers()
        self.note_seeding()
        found: Changes = {CODE: self.code}
        for change in self.state.changes():
            for path in _paths_that_matter(change):
                found[key_of(path)] = shared_state.fingerprint(self.state.value_at(path))
        for name, value in settings.current().items():
            if self._defaults.setdefault(name, value) != value:
                found[SETTING + name.encode()] = VARIES if name in settings.NOT_REPLAYED else value
        for name in sys.modules.keys() - self.imported:
            if isinstance(name, str) and "." not in name and _is_the_users(sys.modules.get(name)):
                found[MODULE + os.fsencode(name)] = b""
        found.update({SEEDED + name.encode(): b"" for name in self.seeded})
        if (signals := signals_fingerprint()) != self._signals:
            found[SIGNALS] = signals
        if any(_is_the_users_hook(hook) for hook in sys.meta_path + sys.path_hooks):
            found[IMPORT_HOOK] = VARIES
        return found

    def _noting_the_writer(self, name: str, call: Any) -> Any:
        def write(*arguments: Any, **options: Any) -> None:
            try:
                call(*arguments, **options)
            except BaseException as error:
                error.__traceback__ = None  # without this frame
                raise
            key = surroundings.FOLDER if name == "chdir" else os.fsencode(arguments[0])
            if surroundings.is_called_by_a_library(sys._getframe(1)):
                self.by_library.add(key)
            else:
                self.by_library.discard(key)

        write.__name__ = write.__qualname__ = name
        write.__module__ = "os"
        return write


def _paths_that_matter(change: Change) -> list[Path]:
    part, paths = change.part, [change.part.path]
    if part.owner is not None:
        is_lazy = shared_state.makes_attributes_on_demand(part.owner)
        paths = [
            (*part.path, name)
            for name, old, new in change.entries
            if not _is_our_wrapper(new) and not (is_lazy and _is_on_demand(old, new))
        ]
    return [path for path in paths if path not in _MERGED]


def _is_our_wrapper(value: Any) -> bool:
    if type(value) is BuiltinStandIn:
        return True
    return type(value) is type(key_of) and is_our_module(value.__globals__)


def _is_on_demand(old: Any, new: Any) -> bool:
    """Returns whether the change is a lazy package's import of one of its own classes, functions or modules."""
    if old is not shared_state.MISSING or type(new) in shared_state.LITERALS:
        return False
    return issubclass(type(new), type(sys)) or not _is_the_users_hook(new)


def _is_the_users(module: object) -> bool:
    """Recognises the user's own module, or a stand-in such as None. A library's alias for its module is neither."""
    spec = shared_state.globals_of(module).get("__spec__") if issubclass(type(module), type(sys)) else None
    return not surroundings.is_installed(surroundings.place_of(spec))


def _is_the_users_hook(hook: Any) -> bool:
    home = getattr(hook if issubclass(type(hook), (type, type(key_of))) else type(hook), "__module__", "")
    return home == "__main__" or (home in sys.modules and _is_the_users(sys.modules[home]))
