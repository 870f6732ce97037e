"""What importing a module did outside itself. A worker does it again when its script imports that module."""

from __future__ import annotations

import os
import sys

from ..interception import is_ours
from ..process import settings, surroundings
from ..process.surroundings import PATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..process.surroundings import Changes, Snapshot


class SetSurroundings:
    """Variables are set, and folders are added to or taken from `sys.path` as it is then."""

    def __init__(self, before: Snapshot, after: Snapshot) -> None:
        self._variables: Changes = surroundings.difference(before, after)
        self._variables.pop(PATH, None)
        self._old_path, self._new_path = (surroundings.split_path(one[PATH]) for one in (before, after))

    def apply(self) -> None:
        for name, value in self._variables.items():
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

    def variables(self) -> list[bytes]:
        return list(self._variables)


class SetSettings:
    def __init__(self, old: dict[str, bytes], new: dict[str, bytes]) -> None:
        self.new = {name: value for name, value in new.items() if old.get(name, value) != value}

    def apply(self) -> None:
        settings.restore(self.new)


class SetSignalHandlers:
    def __init__(self, old: dict[int, Any], new: dict[int, Any]) -> None:
        self.new = {number: handler for number, handler in new.items() if handler is not old[number]}
        self._old = {number: old[number] for number in self.new}

    def apply(self) -> None:
        settings.set_signal_handlers(self.new)

    def undo(self) -> None:
        settings.set_signal_handlers(self._old)


class BindSubmodule:
    """`from package import module` imports nothing while the package has that attribute."""

    def __init__(self, namespace: dict[str, Any], name: str, module: object) -> None:
        self._namespace, self._name, self._module = namespace, name, module

    def apply(self) -> None:
        self._namespace.setdefault(self._name, self._module)

    def undo(self) -> None:
        if self._namespace.get(self._name) is self._module:
            del self._namespace[self._name]


class MakeLoggers:
    """`logging.config` disables the loggers that exist, and these did not."""

    def __init__(self, loggers: list[Any]) -> None:
        self._loggers = loggers

    def apply(self) -> None:
        for logger in self._loggers:
            logger.disabled = False


class RegisterExitHandler:
    def __init__(
        self, register: Any, handler: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self._register, self.handler, self._arguments, self._options = register, handler, arguments, options

    def apply(self) -> None:
        if self.handler:
            self._register(self.handler, *self._arguments, **self._options)


class PostponedCall:
    """One that the template left out."""

    def __init__(self, function: Any, /, *arguments: Any, **options: Any) -> None:
        self._function, self._arguments, self._options = function, arguments, options

    def apply(self) -> None:
        self._function(*self._arguments, **self._options)


class Print:
    def __init__(self, fd: int, data: bytes) -> None:
        self._fd, self._data = fd, data

    def apply(self) -> None:
        try:
            (sys.stdout if self._fd == 1 else sys.stderr).flush()
            with open(self._fd, "wb", closefd=False) as stream:
                stream.write(self._data)
        except (AttributeError, OSError, ValueError):
            pass  # the script has closed it


class Warn:
    """It goes through the script's filters. Without `module`, it was aimed at whoever did the import."""

    def __init__(self, warning: Any, module: str | None) -> None:
        self._warning, self._module = warning, module

    def apply(self) -> None:
        warning = self._warning
        place = (warning.filename, warning.lineno, self._module)
        if self._module is None:
            frame = sys._getframe()
            while frame.f_back and (is_ours(frame) or "importlib._bootstrap" in frame.f_code.co_filename):
                frame = frame.f_back
            place = (frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"))
        sys.modules["warnings"].warn_explicit(warning.message, warning.category, *place)
