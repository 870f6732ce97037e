"""Where each version of CPython keeps what a stack is made of, on 64-bit machines."""

from collections.abc import Callable
from typing import NamedTuple

VERSIONS = "3.11 to 3.14"


class Layout(NamedTuple):
    """Offsets in bytes. The comments give CPython's names."""

    interpreters: int  # _PyRuntimeState.interpreters.head, which `main` follows
    threads: int  # PyInterpreterState.threads.head
    gc: int  # PyInterpreterState.gc
    collecting: int  # within that
    next_thread: int  # PyThreadState.next
    frame: int  # PyThreadState.current_frame, or up to 3.12 its cframe
    previous: int  # _PyInterpreterFrame.previous, and so on
    code: int
    instruction: int
    owner: int
    filename: int  # PyCodeObject.co_filename, and so on
    name: int
    line_table: int
    first_line: int
    bytecode: int
    cframe_frame: int | None = None  # _PyCFrame.current_frame
    ascii_text: int = 40  # sizeof(PyASCIIObject)
    other_text: int = 56  # sizeof(PyCompactUnicodeObject)


_FIXED = {
    11: Layout(40, 16, 648, 200, 8, 56, 48, 32, 56, 69, 112, 120, 136, 72, 184, 8, 48, 72),
    12: Layout(40, 72, 112, 200, 8, 56, 8, 0, 56, 70, 112, 120, 136, 68, 192, 0),
}
# Later versions publish their offsets at the start of _PyRuntime, in _Py_DebugOffsets. These are the places there.
_PUBLISHED = {
    13: (40, 72, 80, 576, 168, 184, 232, 240, 248, 264, 280, 288, 304, 312, 344),
    14: (40, 72, 88, 656, 192, 208, 256, 264, 272, 288, 320, 328, 344, 352, 384),
}
_FREE_THREADED = 16


def layout_of(hex_version: int, runtime_word: Callable[[int], int]) -> Layout | None:
    """Returns the layout, or None for a version or a build that is not known. `runtime_word` reads `_PyRuntime`."""
    major, minor = hex_version >> 24 & 0xFF, hex_version >> 16 & 0xFF
    if major == 3 and minor in _PUBLISHED and not runtime_word(_FREE_THREADED):
        return Layout(*map(runtime_word, _PUBLISHED[minor]))
    return _FIXED.get(minor) if major == 3 else None
