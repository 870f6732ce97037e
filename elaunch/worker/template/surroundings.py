"""What a script may change before an import, and the imported module can see: environment, `sys.path`, folder."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    Snapshot = dict[bytes, bytes]
    Changes = dict[bytes, bytes | None]  # None: removed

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
    return key.lstrip(b"=").decode(errors="replace")


def is_package(path: str) -> bool:
    """Whether an installer put it there. An editable install leaves its files where the user keeps them."""
    return "/site-packages/" in path or "/dist-packages/" in path


def is_standard(path: str) -> bool:
    if path in ("built-in", "frozen"):
        return True
    return (path.startswith(_STANDARD_LIBRARY + "/") or "/lib-dynload/" in path) and not is_package(path)


def place_of(spec: object) -> str:
    """A module's file, or a namespace package's first folder. Empty for a module that a finder makes up."""
    folders = getattr(spec, "submodule_search_locations", None) or ()
    return str(getattr(spec, "origin", None) or next(iter(folders), ""))
