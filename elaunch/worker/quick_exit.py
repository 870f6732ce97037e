"""Ends a failed worker without the interpreter's teardown, which takes over a second once torch is loaded.

The bootstrap loads this file by path, under Python 3.7 or later. It imports only what is built in.
"""

from __future__ import annotations

import _io
import atexit
import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def open_files() -> list[Any]:
    """Of the objects that `gc.freeze()` has not put out of sight."""
    kinds, pending = set(), [_io._IOBase, getattr(sys.modules.get("zipfile"), "ZipFile", _io._IOBase)]
    while pending:
        kind = pending.pop()
        kinds.add(kind)
        pending += type.__subclasses__(kind)
    return [thing for thing in gc.get_objects() if type(thing) in kinds]


def finish(status: int, frozen_files: list[Any]) -> None:
    """Call it as the first exit handler. By then Python has shown the error and joined the threads.

    `frozen_files` are weak references.
    """
    atexit.unregister(finish)
    atexit._run_exitfuncs()
    files = sorted(open_files() + [reference() for reference in frozen_files], key=_depth)
    for file in files:
        _try(file, "flush")
        if type(file).__module__ != "_io" and not isinstance(file, _io._TextIOBase):
            _try(file, "close")  # a compressed file is whole only then
    for stream in (sys.stdout, sys.stderr):
        _try(stream, "flush")
    _flush_c_streams()
    os._exit(status)


def _depth(file: object) -> int:
    """A file comes before the one that it writes into."""
    if isinstance(file, _io._TextIOBase):
        return 0
    if type(file) in (_io.BufferedWriter, _io.BufferedRandom):
        return 3 if any(type(part) is _io.FileIO for part in gc.get_referents(file)) else 1
    return 2


def _try(file: object, method: str) -> None:
    try:  # noqa: SIM105 - the script's folder may shadow contextlib
        getattr(file, method)()
    except Exception:
        pass  # it is closed already, or its disk is full


def _flush_c_streams() -> None:
    try:
        calls = __import__("_ctypes")
        calls.call_function(calls.dlsym(calls.dlopen(None), "fflush"), (0,))
    except Exception:
        pass  # a Python that was built without it
