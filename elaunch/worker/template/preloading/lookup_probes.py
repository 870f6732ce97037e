"""Notices when a name is looked up in a module, a class or any other dict, by Python or by C.

The name's key is replaced with one that has the same hash, so the dict has to ask it whether the two are equal.
"""

from __future__ import annotations

import ctypes
import gc
import sys

from ..hints import Any, Callable

_type_modified = ctypes.pythonapi.PyType_Modified
_type_modified.argtypes, _type_modified.restype = [ctypes.py_object], None


class ProbeKey(str):
    """A key that notices look-ups of `name`. If the name is absent, its own text is another, and equals nothing."""

    name: str
    notice: Callable[[], None] | None = None

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        # Only code that walks the dict, as `inspect` walks `sys.modules`, has another such key.
        if self.notice and type(other) is str and str.__eq__(self.name, other):
            self.notice()
        return str.__eq__(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)


class LookupProbes:
    def __init__(self) -> None:
        self._keys: dict[int, tuple[dict[Any, Any], list[ProbeKey]]] = {}
        self._classes: list[type] = []

    def add(self, namespace: Any, owner: Any, notices: dict[str, Callable[[], None]]) -> None:
        """Puts probes on these names. Call it once for a namespace: a dict, or the `__dict__` of the class `owner`."""
        if issubclass(type(owner), type):
            namespace = gc.get_referents(namespace)[0]
            self._classes.append(owner)
        keys = {name: ProbeKey(name if name in namespace else f"_absent_{name}") for name in notices}
        for name, key in keys.items():
            key.name = name
        entries = {keys.get(name, name): value for name, value in namespace.items()}
        entries.update({key: type(sys)(key) for name, key in keys.items() if name not in namespace})
        _refill(namespace, entries)
        for name, key in keys.items():
            key.notice = notices[name]
        self._keys[id(namespace)] = namespace, list(keys.values())
        self.forget_cached_lookups()

    def forget_cached_lookups(self) -> None:
        """Tells Python that the probed classes have changed, since it would look each attribute up only once."""
        for cls in self._classes:
            _type_modified(cls)

    def remove(self) -> None:
        """Puts the plain keys back. One that a module has copied stays there, and behaves as a plain string."""
        for namespace, keys in self._keys.values():
            for key in keys:
                key.notice = None
            entries = {
                key.name if type(key) is ProbeKey else key: value
                for key, value in namespace.items()
                if type(key) is not ProbeKey or key == key.name
            }
            _refill(namespace, entries)
        self.forget_cached_lookups()
        self._keys, self._classes = {}, []


def _refill(namespace: dict[Any, Any], entries: dict[Any, Any]) -> None:
    # Nothing may run in between, since this may be `builtins` or `sys.modules`.
    namespace.clear()
    namespace.update(entries)
