"""Reads and restores the environment, `sys.path` and the working directory, which an imported module can see."""

from __future__ import annotations

import os
import sys

from ..hints import Any, Changes, Snapshot

# Neither can be a variable's name, nor the last a variable's value.
PATH = b"=sys.path"
FOLDER = b"=the working directory"
VARIES = b"\0"  # stands for a value that is not the same everywhere, or that is withheld

# Reading the mapping's own store is fifty times faster than walking it, and we look at every import.
_variables: Snapshot = vars(os.environ)["_data"]
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def snapshot() -> Snapshot:
    try:
        folder = os.getcwdb()
    except OSError:
        folder = b""
    return {**_variables, PATH: join_path(sys.path), FOLDER: folder}


def difference(before: Snapshot, after: Snapshot) -> Changes:
    return {key: after.get(key) for key, _ in before.items() ^ after.items()}


def changed(before: Snapshot, changes: Changes) -> Snapshot:
    return {key: value for key, value in {**before, **changes}.items() if value is not None}


def restore(wanted: Snapshot) -> None:
    for key, value in difference(snapshot(), wanted).items():
        if value is None:
            del os.environb[key]
        elif key == PATH:
            sys.path[:] = split_path(value)
        elif key == FOLDER:
            os.chdir(value)
        else:
            os.environb[key] = value


def join_path(folders: list[str]) -> bytes:
    return os.fsencode("\0".join(map(str, folders)))


def split_path(joined: bytes) -> list[str]:
    return os.fsdecode(joined).split("\0")


def describe(key: bytes) -> str:
    text = key.decode(errors="replace")
    kind, _, name = text.partition(" ")
    if kind == "=seeded":
        return f"the seed of {name}"
    if kind in ("=state", "=setting"):
        return name.replace("\t", ".")
    return text.lstrip("=")


def only_surroundings(changes: Changes) -> Changes:
    """Leaves out the other preconditions of an import, which the journal keeps beside the surroundings."""
    return {key: value for key, value in changes.items() if key[:1] != b"=" or key in (PATH, FOLDER)}


def environment_of(snapshot: Snapshot) -> Snapshot:
    return {key: value for key, value in snapshot.items() if key not in (PATH, FOLDER)}


def is_package(path: str) -> bool:
    """Returns whether an installer put it there. An editable install leaves its files where the user keeps them."""
    return "/site-packages/" in path or "/dist-packages/" in path


def is_standard(path: str) -> bool:
    if path in ("built-in", "frozen") or path.startswith("<frozen "):
        return True
    return (path.startswith(_STANDARD_LIBRARY + "/") or "/lib-dynload/" in path) and not is_package(path)


def is_installed(path: str) -> bool:
    return is_package(path) or is_standard(path)


def is_in_worker_folder(path: str) -> bool:
    folder = _variables.get(b"ELAUNCH_WORKER_DIR")
    return bool(folder and os.fsencode(path + "/").startswith(folder + b"/"))


def is_called_by_a_library(frame: Any) -> bool:
    """Judges by the nearest caller outside the standard library. A package that runs with -m is the user's code."""
    while frame.f_back and is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    return is_package(frame.f_code.co_filename) and frame.f_globals.get("__name__") != "__main__"


def is_any_kept(values: list[str]) -> bool:
    """Returns whether anything else refers to one of these values of `os.environ`, which are new at each read."""
    values.append(f"unknown to others {len(values)}")
    *counts, alone = map(sys.getrefcount, values)
    values.pop()
    return any(count > alone for count in counts)


def is_importing(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))


def place_of(spec: object) -> str:
    """Returns a module's file, a namespace package's first folder, or nothing for a module that a finder makes up."""
    folders = getattr(spec, "submodule_search_locations", None) or ()
    return str(getattr(spec, "origin", None) or next(iter(folders), ""))
