"""Names for annotations. They are placeholders at run time, since `typing` is slow to import."""

__all__ = ["Any", "Callable", "Changes", "CodeType", "Container", "Iterable", "Iterator", "Path", "Snapshot"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Iterator
    from types import CodeType
    from typing import Any

    Snapshot = dict[bytes, bytes]  # the environment, `sys.path` and the working directory
    Changes = dict[bytes, bytes | None]  # None stands for a removal
    Path = tuple[str, ...]  # a module's name, and the attributes that lead from it to an object
else:
    globals().update(dict.fromkeys(__all__))
