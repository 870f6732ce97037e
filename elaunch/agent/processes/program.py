"""Describes what the workers run: any command, a Python script or module through the bootstrap, or a function."""

import io
import os
import pickle
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

import elaunch.worker
from elaunch.agent.processes.debugger import with_debugger
from elaunch.agent.processes.scratch import Scratch
from elaunch.errors import ConfigError

BOOTSTRAP = os.path.join(os.path.dirname(elaunch.worker.__file__), "start.py")
_CALL_SCRIPT = os.path.join(os.path.dirname(BOOTSTRAP), "call.py")
_PYTHON = re.compile(r"python(3(\.([7-9]|\d\d)t?)?)?")


class PickledCall(Struct, frozen=True):
    """A function with its arguments. The agent passes it on unopened, so it imports none of the user's modules."""

    name: str
    data: bytes
    python: str = ""  # the interpreter that runs it, if that is not the caller's

    @classmethod
    def of(cls, function: Callable[..., Any], arguments: Sequence[Any], python: str = "") -> "PickledCall":
        name = getattr(function, "__qualname__", repr(function))
        try:
            call = _pickle_call(function, tuple(arguments))
        except Exception as error:
            raise ConfigError(
                f"{name} and its arguments cannot be sent to the workers ({type(error).__name__}: {error}). "
                "Make locks, sockets and open files inside the function, and share queues through a Manager."
            ) from None
        path = [os.path.abspath(folder) for folder in sys.path]
        if python:  # It has its own library and packages.
            import site
            import sysconfig

            installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
            path = [folder for folder in path if not folder.startswith(installed)]
        return cls(name, pickle.dumps((path, bool(python), sys.argv)) + call, python)

    def save(self, path: str) -> None:
        with open(path, "wb") as file:
            file.write(self.data)

    def __call__(self) -> None:
        raise TypeError("only a worker can run a pickled call")


def _pickle_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    """Returns two pickles: the call, then what it uses of the main script, which plain pickle looks up by name."""
    import cloudpickle

    from elaunch.worker.shared_tensors import reduce_if_shared

    main = sys.modules["__main__"]
    defined: dict[str, object] = {}

    class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            name = value.__name__ if isinstance(value, type | FunctionType) else ""
            if name in vars(main) and vars(main)[name] is value:
                defined[name] = value
            return reduce_if_shared(value) or super().reducer_override(value)

    pickler = FunctionPickler(buffer := io.BytesIO())
    pickler.dump((function, arguments))
    pickler.dump(dict(defined))
    return buffer.getvalue()


class Program(Struct, frozen=True):
    """The workers' command. `interpreter` is Python with its options, or empty, and `arguments` is the rest."""

    interpreter: tuple[str, ...]
    arguments: tuple[str, ...]
    returns_value: bool = False

    @classmethod
    def of(cls, entrypoint: Callable[..., Any] | str, args: Sequence[Any], scratch: Scratch) -> "Program":
        if callable(entrypoint):
            call = entrypoint if isinstance(entrypoint, PickledCall) else PickledCall.of(entrypoint, args)
            path = scratch.keep("call", call.save)
            return cls((call.python or sys.executable, "-u"), (_CALL_SCRIPT, path), returns_value=True)
        command = (os.fspath(entrypoint), *map(str, args))
        _check_executable(command[0])
        split = 2 if command[1:2] == ("-u",) else 1
        interpreter, rest = command[:split], command[split:]
        is_python = command[0] == sys.executable or _PYTHON.fullmatch(os.path.basename(command[0]))
        if is_python and rest and (not rest[0].startswith("-") or (rest[0] == "-m" and rest[1:])):
            if rest[0] != "-m" and "${local_rank}" not in rest[0]:
                _check_script(rest[0])
            return cls(interpreter, rest)
        return cls((), command)

    def with_arguments(self, more: Sequence[str]) -> "Program":
        return replace(self, arguments=(*self.arguments, *more))

    def arguments_of(self, local_rank: int) -> list[str]:
        return [word.replace("${local_rank}", str(local_rank)) for word in self.arguments]

    def command(self, local_rank: int) -> list[str]:
        start = [*self.interpreter, BOOTSTRAP] if self.interpreter else []
        return with_debugger([*start, *self.arguments_of(local_rank)])


def _check_executable(program: str) -> None:
    if shutil.which(program):
        return
    if os.path.isfile(program):
        remedy = f"Run: chmod +x {program}" if "/" in program else f"Write it as ./{program}"
        if program.endswith(".py"):
            remedy = (
                "Have Python run it: leave --no-python out, "
                f"or write elastic_launch(config, sys.executable)({program!r}, ...)."
            )
        raise ConfigError(f"{program} cannot be run as a program. {remedy}")
    raise ConfigError(f"there is no program {program}. Check its name, and PATH.")


def _check_script(path: str) -> None:
    if os.path.exists(path) and not os.access(path, os.R_OK):
        raise ConfigError(f"may not read the script {path}. Check its permissions.")
    if path.endswith((".sh", ".bash")):
        raise ConfigError(f"{path} is no Python script. Put --no-python before it.")
    if not os.path.exists(path):
        remedy = (
            "For a program on PATH, put --no-python before it."
            if shutil.which(path)
            else "Check its path; for a module, use -m."
        )
        raise ConfigError(f"there is no script {path}. {remedy}")
