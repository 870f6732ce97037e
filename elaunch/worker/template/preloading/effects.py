"""Each effect is something that an import did outside its module. A worker repeats it when its script gets there."""

from __future__ import annotations

import os
import sys

from ..hints import Any, Changes, Snapshot
from ..interception import is_ours
from ..process import settings, surroundings
from ..process.surroundings import PATH


class SetSurroundings:
    """Sets variables, and adds folders to or takes them from `sys.path` as it is then."""

    def __init__(self, before: Snapshot, after: Snapshot) -> None:
        self.variables: Changes = surroundings.difference(before, after)
        self.variables.pop(PATH, None)
        self._old_path, self._new_path = (surroundings.split_path(one[PATH]) for one in (before, after))

    def apply(self) -> None:
        for name, value in self.variables.items():
            if value is None:
                os.environb.pop(name, None)
            else:
                os.environb[name] = value
        old, new = self._old_path, self._new_path
        if sys.path == old:
            sys.path[:] = new
        elif old != new:
            sys.path[:] = [folder for folder in sys.path if folder in new or folder not in old]
            for place, folder in enumerate(new):
                if folder not in old:
                    sys.path.insert(place if place < len(old) else len(sys.path), folder)


class SetSignalHandlers:
    def __init__(self, old: dict[int, Any], new: dict[int, Any]) -> None:
        self.new = {number: handler for number, handler in new.items() if handler is not old[number]}
        self._old = {number: old[number] for number in self.new}

    def apply(self) -> None:
        settings.set_signal_handlers(self.new)

    def undo(self) -> None:
        settings.set_signal_handlers(self._old)


class BindSubmodule:
    """Makes a module its package's attribute. While it is one, `from package import module` imports nothing."""

    def __init__(self, namespace: dict[str, Any], name: str, module: object) -> None:
        self._namespace, self._name, self._module = namespace, name, module

    def apply(self) -> None:
        self._namespace.setdefault(self._name, self._module)

    def undo(self) -> None:
        if self._namespace.get(self._name) is self._module:
            del self._namespace[self._name]


class Call:
    """Calls a function in the worker, unless `cancelled` has been set."""

    def __init__(self, function: Any, /, *arguments: Any, **options: Any) -> None:
        self._function, self._arguments, self._options = function, arguments, options
        self.cancelled = False

    def apply(self) -> None:
        if not self.cancelled:
            self._function(*self._arguments, **self._options)


def enable_loggers(loggers: list[Any]) -> None:
    """Undoes `logging.config`, which disables the loggers that exist. In a cold worker, these did not yet."""
    for logger in loggers:
        logger.disabled = False


def print_again(fd: int, data: bytes) -> None:
    try:
        (sys.stdout if fd == 1 else sys.stderr).flush()
        with open(fd, "wb", closefd=False) as stream:
            stream.write(data)
    except (AttributeError, OSError, ValueError):
        pass  # the script has closed it


def warn_again(warning: Any, module: str | None) -> None:
    """Issues the warning through the script's filters. Without `module`, it is aimed at whoever did the import."""
    place = (warning.filename, warning.lineno, module)
    if module is None:
        frame = sys._getframe()
        while frame.f_back and (is_ours(frame) or "importlib._bootstrap" in frame.f_code.co_filename):
            frame = frame.f_back
        place = (frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"))
    sys.modules["warnings"].warn_explicit(warning.message, warning.category, *place)
