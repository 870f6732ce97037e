"""Walks from a script's objects to what they refer to, without running any of their code.

A path names the attributes, keys and indices on the way. It leaves out the wrappers of DDP and `torch.compile`.
"""

import contextlib
import functools
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

from elaunch.training.trees import Path

T = TypeVar("T")

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
MODULE = "torch.nn.modules.module.Module"
LOADER = "torch.utils.data.dataloader.DataLoader"

_MAX_ITEMS = 1000  # longer containers are data
_MAX_NESTED_ITEMS = 10_000  # and so are those that, with the ones beside them, have more items than this
_MAX_VALUES = 100_000
# These are never the script's, even if they are installed from a checkout or with `pip install --target`.
_LIBRARIES = {
    *("elaunch", "numpy", "torch", "torchdata", "torchmetrics", "deepspeed"),
    *("transformers", "accelerate", "peft", "datasets", "lightning", "pytorch_lightning", "lightning_fabric"),
}
_WRAPPERS = {
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
}


def by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember the answer for each class, since a walk asks for each of many objects."""
    return functools.cache(function)


@by_class
def lineage(kind: type) -> frozenset[str]:
    """Return the full names of a class and its bases. Unlike `isinstance`, this asks nothing of a proxy."""
    return frozenset(f"{each.__module__}.{each.__qualname__}" for each in kind.__mro__)


@functools.cache
def is_scripts(module: str | None) -> bool:
    """Return whether the module of this name is the script's own, and no installed library."""
    if module == "__main__":
        return True
    path = str(getattr(sys.modules.get(module or ""), "__file__", None) or "")
    is_installed = "-packages/" in path or path.startswith(sysconfig.get_path("stdlib") + "/")
    return bool(path) and not is_installed and str(module).partition(".")[0] not in _LIBRARIES


@by_class
def scripts_classes(kind: type) -> tuple[type, ...]:
    """Return those of a class and its bases that the script has defined."""
    return tuple(each for each in kind.__mro__ if is_scripts(each.__module__))


def walk(
    roots: dict[Any, Any], enters: Callable[[type], bool], into_code: bool = False
) -> Iterator[tuple[Path, Any]]:
    """Yield each value once, with its shortest path. `enters` says which objects to look into, besides containers.

    `into_code` also follows the variables that the script's functions and methods use.
    """
    # The number is how many values like this one the containers on the way hold.
    queue: deque[tuple[Path, Any, int]] = deque(((key,), each, 1) for key, each in roots.items())
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MAX_VALUES:
        path, value, alike = queue.popleft()
        if id(value := _unwrapped(value)) in seen:
            continue
        seen[id(value)] = value
        yield path, value
        base = _container_of(type(value))
        if alike * base.__len__(value) <= _MAX_NESTED_ITEMS if base else enters(type(value)):
            inner = [each for each in _members(value, into_code).items() if type(each[1]) not in SCALARS]
            alike *= len(inner) if base else 1
            queue.extend(((*path, key), each, alike) for key, each in inner)


def follow(roots: dict[Any, Any], paths: Iterable[Path], into_code: bool = False) -> dict[Path, Any]:
    """Return what is at the end of each path, or None where it leads nowhere."""

    def at(path: Path) -> Any:
        return _unwrapped(members(path[:-1]).get(path[-1]))

    def members(path: Path) -> dict[Any, Any]:
        if path not in known:
            known[path] = _members(at(path), into_code)
        return known[path]

    known: dict[Path, dict[Any, Any]] = {(): roots}
    found = {path: at(path) for path in paths}
    known.clear()  # The two functions are in a cycle, which would keep the values alive.
    return found


def attributes_of(value: Any) -> dict[str, Any]:
    has_dict = type(value).__dictoffset__ and not issubclass(type(value), type)
    return object.__getattribute__(value, "__dict__") if has_dict else {}


def slots_of(value: Any) -> dict[str, Any]:
    """Return the attributes that the script's classes keep in `__slots__`."""
    found = {}
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):  # It has no value yet.
            found[name] = slot.__get__(value)
    return found


def assign(owner: Any, name: str, value: Any) -> None:
    if slot := _slots(type(owner)).get(name):
        slot.__set__(owner, value)
    else:
        attributes_of(owner)[name] = value


def reference(value: Any) -> Callable[[], Any]:
    """Return a function that gives the value back. It keeps alive only a value that allows no weak reference."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value


def used_by(generator: "GeneratorType[Any, Any, Any]") -> list[Any]:
    """Return the values of the variables that an unfinished Python generator uses."""
    assert generator.gi_frame
    scope = generator.gi_frame.f_globals
    shared = [scope[name] for name in _names_in(generator.gi_code) if name in scope]
    return [*generator.gi_frame.f_locals.values(), *shared]


@by_class
def _slots(kind: type) -> dict[str, Any]:
    found = (each for base in scripts_classes(kind) for each in vars(base).items())
    return {name: each for name, each in found if type(each) is MemberDescriptorType}


@by_class
def _container_of(kind: type) -> Any:
    return next((base for base in (dict, list, tuple, deque) if issubclass(kind, base)), None)


def _unwrapped(value: Any) -> Any:
    for name in lineage(type(value)) & _WRAPPERS.keys():
        return _unwrapped(getattr(value, _WRAPPERS[name]))
    return value


def _members(value: Any, into_code: bool) -> dict[Any, Any]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= _MAX_ITEMS else []
        return {key: each for key, each in items if type(key) in (str, int)}
    if base := _container_of(kind):
        return dict(enumerate(base.__iter__(value))) if base.__len__(value) <= _MAX_ITEMS else {}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind is MethodType:
        return {"__self__": value.__self__}
    if kind is FunctionType:
        return _variables_of(value) if is_scripts(value.__globals__.get("__name__")) else {}
    found = attributes_of(value) | slots_of(value)
    if kind is ModuleType:
        is_own = is_scripts(found.get("__name__"))
        return {name: each for name, each in found.items() if is_own and not name.startswith("__")}
    if MODULE in lineage(kind):
        # Its parameters, buffers and hooks lead to nothing else, and would be most of the walk.
        found = {name: found[name] for name in found if name not in module_internals()}
        found |= dict(value._modules.items())
    elif LOADER in lineage(kind):
        found.pop("_iterator", None)
        if found.get("persistent_workers"):  # It seeds them once in each process, so it must start as it did.
            found.pop("generator", None)
    if into_code:
        found |= _methods_of(kind)
    return found


@functools.cache
def module_internals() -> frozenset[str]:
    """Return the names of the attributes that every torch module has."""
    return frozenset(vars(sys.modules["torch"].nn.Module()))


def _variables_of(function: FunctionType) -> dict[str, Any]:
    scope, code = function.__globals__, function.__code__
    found = {name: scope[name] for name in _names_in(code) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # It has no value yet.
            found.pop(name, None)
    return found


@by_class
def _methods_of(kind: type) -> dict[str, FunctionType]:
    found = (each for base in reversed(scripts_classes(kind)) for each in vars(base).items())
    return {f"{name}()": each for name, each in found if type(each) is FunctionType and name != "__init__"}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
