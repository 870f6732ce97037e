"""Walks nested dicts, lists and tuples. A value's path is the keys that lead to it."""

import copy
import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from elaunch.arrays import is_plain_tensor, is_tensor, resolved

Path = tuple[Any, ...]

_MAX_WALKED_ITEMS = 10_000  # longer lists are data, and walking them would be slow


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if type(value) in (list, tuple) and len(value) <= _MAX_WALKED_ITEMS:
        return enumerate(value)
    return ()


def walk(
    tree: Any, path: Path = (), is_leaf: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[Path, Any]]:
    """Yield the tree and every value in it, each with its path."""
    yield path, tree
    if not is_leaf(tree):
        for key, child in children(tree):
            yield from walk(child, (*path, key), is_leaf)


def at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def replaced(tree: Any, changes: dict[Path, Any]) -> Any:
    """Return the tree with other values at these paths. Only the containers on the way to them are copied."""
    if not changes or () in changes:
        return changes.get((), tree)
    by_key: dict[Any, dict[Path, Any]] = {}
    for path, value in changes.items():
        by_key.setdefault(path[0], {})[path[1:]] = value
    result = list(tree) if type(tree) is tuple else copy.copy(tree)
    for key, inner in by_key.items():
        result[key] = inner[()] if () in inner else replaced(tree[key], inner)
    return tuple(result) if type(tree) is tuple else result


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def is_a(value: Any, module: str, name: str) -> bool:
    """Return whether the value is of this class. Nothing is imported, since a value's module is loaded already."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def has_attributes(value: Any) -> bool:
    """Return whether the value is an object that keeps its state in attributes, as a dataclass does."""
    return bool(
        not (isinstance(value, dict | type | Enum | FunctionType | ModuleType) or is_array(value))
        and type(value).__dictoffset__
    )


def is_dense(array: Any) -> bool:
    return (type(array) is np.ndarray and not array.dtype.hasobject) or is_plain_tensor(array)


def digest(value: Any) -> str | None:
    """Return a checksum of a dense array's type, shape and items, or None for any other value."""
    data: Any
    if type(value) is np.ndarray and not value.dtype.hasobject:
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif is_plain_tensor(value):
        value = resolved(value).cpu().contiguous()
        # Tensor.numpy() would forbid the script to resize the tensor ever after.
        data = (ctypes.c_char * value.nbytes).from_address(value.data_ptr())
    else:
        return None
    checksum = xxhash.xxh3_128(f"{value.dtype} {tuple(value.shape)}".encode())
    checksum.update(data)
    return checksum.hexdigest()
