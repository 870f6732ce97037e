"""The Python objects through which a script and an import can meet, and what has changed in them.

They are each module's globals, the attributes of its classes and of its own objects, and the dicts, lists and sets
that any of these hold. Values are compared by identity, so no library's code runs.
"""

from __future__ import annotations

import _imp
import os
import sys
from _operator import is_
from itertools import chain

from ..hints import Any, Path
from . import surroundings

MISSING = object()

_MODULE, _FUNCTION = type(sys), type(lambda: None)
globals_of, _attributes_of = vars(_MODULE)["__dict__"].__get__, vars(type)["__dict__"].__get__
LITERALS = (type(None), bool, int, float, str, bytes)
_HEAP_TYPE = 1 << 9
_MAX_ITEMS = 20_000  # anything larger is data
_DESCRIBED_ITEMS = 200
_CLASS, _CONTAINER, _OBJECT, _OTHER = range(4)

# Python keeps these up to date by itself.
_BOOKKEEPING = frozenset(
    [
        "__warningregistry__",
        "__slotnames__",
        "__annotations__",
        "__abstractmethods__",
        "__builtins__",
        "__path__",
        "__all__",
        "__spec__",
        "__loader__",
        "__dataclass_fields__",
        "_member_map_",
        "_value2member_map_",
        "_member_names_",
    ]
)
_FILLED_ON_FIRST_USE = ("mimetypes", "sysconfig", "platform", "copyreg", "threading", "weakref", "_strptime")
_CACHES_OF_REGEX = ("_locale_sensitive", "_named_args")
_SCRIPT = ("__main__", "__mp_main__")  # multiprocessing adds the second name
_NEW_LOGGER = {"level": 0, "propagate": True, "disabled": False}


class Part:
    """One dict, list or set. `owner` is the module, class or object whose attributes it holds, if any."""

    __slots__ = ("holders", "items", "owner", "path", "standard")

    def __init__(self, path: Path, items: Any, owner: Any = None, standard: bool = False) -> None:
        self.path, self.items, self.owner, self.standard = path, items, owner, standard
        self.holders: list[tuple[Part, str]] = []  # the attributes that lead to a plain container

    @property
    def is_mapping(self) -> bool:
        return not isinstance(self.items, (list, set))

    def values(self) -> Any:
        if isinstance(self.items, dict):
            return dict.values(self.items)
        return self.items.values() if self.is_mapping else self.items

    def keys(self) -> Any:
        return dict.keys(self.items) if isinstance(self.items, dict) else self.items


class Change:
    """A change to one part. For a mapping, `entries` gives each changed key's old and new value."""

    def __init__(self, part: Part, old_keys: list[Any], old_values: list[Any]) -> None:
        self.part, self.old, self.new = part, old_values, list(part.values())
        self.entries: list[tuple[Any, Any, Any]] = []
        if part.is_mapping:
            before = {_identity(k): (k, v) for k, v in zip(old_keys, old_values)}
            for key, value in zip(list(part.keys()), self.new):
                old = before.pop(_identity(key), (key, MISSING))[1]
                if old is not value:
                    self.entries.append((key, old, value))
            self.entries += [(key, old, MISSING) for key, old in before.values()]
            if part.owner is not None:
                named = [(_identity(key), old, new) for key, old, new in self.entries]
                self.entries = [entry for entry in named if _counts(part, *entry)]
            self.old = self.new = []

    def __bool__(self) -> bool:
        return bool(self.entries or self.old or self.new)

    def apply(self) -> None:
        """Makes the change again, on top of whatever the part holds now."""
        for key, _, new in self.entries:
            _assign(self.part, key, new)
        if not self.part.is_mapping:
            _merge(self.part.items, self.old, self.new)

    def undo(self) -> None:
        for key, old, _ in self.entries:
            _assign(self.part, key, old)
        if isinstance(self.part.items, list):
            self.part.items[:] = self.old
        elif isinstance(self.part.items, set):
            _merge(self.part.items, self.new, self.old)


class _Group:
    """The parts of one module, laid end to end so that C code compares them."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts, self._views = parts, [part.values() for part in parts]
        self.save()

    def save(self) -> None:
        self.sizes = list(map(len, self._views))
        self.values = list(chain.from_iterable(self._views))
        self.keys = list(chain.from_iterable(map(Part.keys, self.parts)))

    def is_unchanged(self) -> bool:
        return list(map(len, self._views)) == self.sizes and all(
            map(is_, chain.from_iterable(self._views), self.values)
        )

    def changes(self) -> list[Change]:
        found, start = [], 0
        for part, view, size in zip(self.parts, self._views, self.sizes):
            old = self.values[start : start + size]
            if len(view) != size or not all(map(is_, view, old)):
                found.append(Change(part, self.keys[start : start + size], old))
            start += size
        return [change for change in found if change]


class SharedState:
    """Tracks all parts. The `common` ones, which any module may change, are few enough to check at each import."""

    def __init__(self) -> None:
        self.parts: dict[Path, Part] = {}
        self._common: list[_Group] = []
        self._rest: list[_Group] = []
        self._by_id: dict[int, Part] = {}
        self._kinds: dict[int, tuple[int, type]] = {}
        self._loggers: set[str] = set()
        for name in ("sys", "builtins", "warnings", "logging"):
            self.add_common(name)
        self.add_modules(list(sys.modules))

    def forget(self) -> None:
        """Lets go of every object, so that the interpreter's teardown can free them."""
        self.parts, self._by_id, self._kinds, self._common, self._rest = {}, {}, {}, [], []

    def changes(self, common_only: bool = False, save: bool = False) -> list[Change]:
        """Returns what has changed since each part was added, or since the last call that saved."""
        found = []
        for group in self._common if common_only else self._common + self._rest:
            if not group.is_unchanged():
                found += group.changes()
                if save:
                    group.save()
        return found

    def add_common(self, name: str) -> None:
        """Tracks the module's common parts, if it has any. Call it as soon as the module has been imported."""
        if name not in ("sys", "builtins", "warnings", "logging") or not (module := sys.modules.get(name)):
            return
        parts: list[Part] = []
        if name == "logging":
            self._add_logger("root", module.root, parts)
            self._add(parts, Part((name, "manager"), vars(module.root.manager), module.root.manager))
        elif name == "warnings":
            self._add(parts, Part((name, "filters"), module.filters))
        else:
            namespace = self._add(parts, Part((name,), vars(module), module, standard=True))
            for key in ("meta_path", "path_hooks", "argv") if name == "sys" else ():
                self._add_container(namespace, key, vars(module)[key], parts)
        self._common.append(_Group(parts))

    def add_modules(self, names: list[str]) -> None:
        """Tracks these modules. Later changes are measured from what they hold now."""
        for name in names:
            module = sys.modules.get(name)
            if not issubclass(type(module), _MODULE) or name in _SCRIPT or name.startswith("_elaunch"):
                continue
            namespace = globals_of(module)
            standard = surroundings.is_standard(surroundings.place_of(namespace.get("__spec__")))
            if id(namespace) in self._by_id or name in _FILLED_ON_FIRST_USE or "importlib" in name:
                continue
            parts: list[Part] = []
            self._add_contents(self._add(parts, Part((name,), namespace, module, standard)), parts)
            if name == "multiprocessing.context":  # it holds the start method
                self._add_object(parts[0], "_default_context", namespace["_default_context"], parts)
            self._rest.append(_Group(parts))

    def add_new_loggers(self) -> list[Any]:
        """Tracks and returns new loggers. Changes count from a logger's defaults, since anyone may be first to ask."""
        manager = self.parts.get(("logging", "manager"))  # the module itself may still be hidden
        loggers = manager.owner.loggerDict if manager else {}
        added = []
        for name, logger in list(loggers.items()):
            if name not in self._loggers and hasattr(logger, "handlers"):
                self._loggers.add(name)
                added.append(logger)
                self._add_logger(name, logger, parts := [])  # type: ignore[var-annotated]
                self._rest.append(group := _Group(parts))
                group.sizes[1:] = [0] * len(parts[1:])
                group.keys = list(vars(logger))
                group.values = [_NEW_LOGGER.get(key, value) for key, value in vars(logger).items()]
        return added

    def value_at(self, path: Path) -> Any:
        if (holder := self.parts.get(path[:-1])) and holder.owner is not None:
            return holder.items.get(path[-1], MISSING)
        return part.items if (part := self.parts.get(path)) else MISSING

    def _add(self, parts: list[Part], part: Part, identity: object = None) -> Part:
        self.parts[part.path] = self._by_id[id(part.items if identity is None else identity)] = part
        parts.append(part)
        return part

    def _add_logger(self, name: str, logger: Any, parts: list[Part]) -> None:
        namespace = self._add(parts, Part(("logging", name), vars(logger), logger))
        for key in ("handlers", "filters"):
            self._add_container(namespace, key, vars(logger)[key], parts)

    def _add_contents(self, holder: Part, parts: list[Part]) -> None:
        """Tracks what the part holds. Of the standard library only classes count: its containers are mostly caches."""
        is_module, kinds = len(holder.path) == 1, self._kinds
        for name, value in list(holder.items.items()):
            kind = (kinds.get(id(type(value))) or self._classify(type(value)))[0]
            if kind == _OTHER or type(name) is not str:
                continue
            if kind == _CLASS:
                if is_module and id(value) not in self._by_id:
                    self._add_class(value, holder.standard, parts)
            elif holder.standard or name in _BOOKKEEPING or _is_cache(holder, name):
                continue
            elif kind == _CONTAINER:
                self._add_container(holder, name, value, parts)
            elif is_module and _package_of(type(value)) == holder.path[0].partition(".")[0]:
                self._add_object(holder, name, value, parts)

    def _add_class(self, cls: type, standard: bool, parts: list[Part]) -> None:
        if vars(type)["__flags__"].__get__(cls) & _HEAP_TYPE:
            attributes = _attributes_of(cls)
            path = (str(attributes.get("__module__")), vars(type)["__qualname__"].__get__(cls))
            self._add_contents(self._add(parts, Part(path, attributes, cls, standard), cls), parts)

    def _add_object(self, holder: Part, name: str, value: object, parts: list[Part]) -> None:
        path = (*holder.path, name)
        if known := self._by_id.get(id(value)):
            self.parts[path] = known
        elif (attributes := _own_attributes(value)) is not None:
            self._add_contents(self._add(parts, Part(path, attributes, value), value), parts)

    def _add_container(self, holder: Part, name: str, value: Any, parts: list[Part]) -> None:
        if (
            value is sys.modules
            or value is sys.path
            or (isinstance(value, dict) and dict.get(value, "__spec__"))
        ):
            return
        path = (*holder.path, name)
        if not (part := self._by_id.get(id(value))):
            part = Part(path, value)
            if len(part.values()) > _MAX_ITEMS:
                return
            self._add(parts, part)
        self.parts[path] = part
        part.holders.append((holder, name))

    def _classify(self, cls: type) -> tuple[int, type]:
        if issubclass(cls, type):
            kind = _CLASS
        elif issubclass(cls, dict) or cls is list or cls is set:
            kind = _CONTAINER
        else:
            has_attributes = vars(type)["__dictoffset__"].__get__(cls)
            kind = _OBJECT if has_attributes and not issubclass(cls, (_MODULE, _FUNCTION)) else _OTHER
        self._kinds[id(cls)] = kind, cls  # the class is kept so that its id stays its own
        return kind, cls


def fingerprint(value: Any) -> bytes:
    """Returns a hash that is the same in two processes that came by the value in the same way."""
    return _imp.source_hash(0, _describe(value, 2).encode(errors="replace")).hex().encode()


def makes_attributes_on_demand(owner: Any) -> bool:
    if issubclass(type(owner), _MODULE) and "__getattr__" in globals_of(owner):
        return True
    return any("__getattr__" in _attributes_of(cls) for cls in type(owner).__mro__)


def _describe(value: Any, depth: int) -> str:
    cls = type(value)
    if cls in LITERALS:
        return hex(value) if cls is int else repr(value[:1000] if cls in (str, bytes) else value)
    if cls is _FUNCTION:
        return f"{value.__code__.co_name}:{value.__code__.co_firstlineno}"
    if issubclass(cls, type):
        return str(vars(type)["__qualname__"].__get__(value))
    if depth and (cls in (list, tuple, set, frozenset) or issubclass(cls, dict)):
        items = list(dict.values(value) if issubclass(cls, dict) else value)
        if len(items) > _DESCRIBED_ITEMS:
            return str(len(items))
        return ",".join(sorted(_describe(item, depth - 1) for item in items))
    if depth == 2 and not issubclass(cls, _MODULE) and (attributes := _own_attributes(value)):
        return cls.__name__ + _describe(attributes, 1)
    return cls.__name__


def _counts(part: Part, name: Any, old: Any, new: Any) -> bool:
    """Returns whether a changed attribute is more than a cache, or a submodule that has been imported."""
    if type(name) is not str or name in _BOOKKEEPING or _is_cache(part, name):
        return False
    if part.path[0] == "logging" and len(part.path) == 2 and name == "parent":
        return False
    if part.standard and name == "tempdir":
        return old is not None or new != os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    if part.standard and name.startswith("_") and not name.endswith("__") and type(old) in LITERALS:
        return False
    if old is not MISSING:
        return True
    if issubclass(type(new), _MODULE):
        imported_as = globals_of(new).get("__name__")
        return imported_as != f"{part.path[0]}.{name}" and sys.modules.get(imported_as) is new
    if makes_attributes_on_demand(part.owner):  # a lazy package's classes and functions stand for imports
        return len(part.path) == 1 and issubclass(type(new), (type, _FUNCTION, *LITERALS))
    return True


def _is_cache(part: Part, name: str) -> bool:
    if name in _CACHES_OF_REGEX and part.path[0].startswith("regex."):
        return True
    return name.startswith("_") and "cache" in name.lower() and "dir" not in name.lower()


def _identity(key: Any) -> object:
    """Returns a string itself, and the id of any other key, since hashing that could run a library's code."""
    return str.__str__(key) if issubclass(type(key), str) else id(key)


def _package_of(cls: type) -> str:
    return str(_attributes_of(cls).get("__module__")).partition(".")[0]


def _own_attributes(value: object) -> dict[str, Any] | None:
    """Returns the object's plain `__dict__`, if it has one. A proxy may compute its own, and import on the way."""
    for cls in type(value).__mro__:
        if (descriptor := _attributes_of(cls).get("__dict__")) is not None:
            if type(descriptor).__name__ != "getset_descriptor":
                return None
            attributes = descriptor.__get__(value)
            return attributes if type(attributes) is dict else None
    return None


def _assign(part: Part, key: Any, value: Any) -> None:
    if issubclass(type(part.owner), type):
        setter = next(cls for cls in type(part.owner).__mro__ if _has_native_setattr(cls))
        if value is not MISSING:
            setter.__setattr__(part.owner, key, value)  # type: ignore[call-arg]
        elif key in part.items:
            setter.__delattr__(part.owner, key)  # type: ignore[call-arg]
        return
    mapping: Any = next(
        cls for cls in type(part.items).__mro__ if cls.__module__ in ("builtins", "collections")
    )
    if value is not MISSING:
        mapping.__setitem__(part.items, key, value)
    elif mapping.__contains__(part.items, key):
        mapping.__delitem__(part.items, key)


def _has_native_setattr(metaclass: type) -> bool:
    return type(_attributes_of(metaclass).get("__setattr__")).__name__ == "wrapper_descriptor"


def _merge(items: Any, old: list[Any], new: list[Any]) -> None:
    """Takes out what is only in `old`, and adds what is only in `new`: at the end, if that is where it stood."""
    old_ids, new_ids = set(map(id, old)), set(map(id, new))
    if isinstance(items, set):
        items.difference_update(item for item in old if id(item) not in new_ids)
        items.update(item for item in new if id(item) not in old_ids)
    elif len(items) == len(old) and all(map(is_, items, old)):
        items[:] = new
    else:
        items[:] = [item for item in items if id(item) in new_ids or id(item) not in old_ids]
        last_kept = max((place for place, item in enumerate(new) if id(item) in old_ids), default=-1)
        for place, item in enumerate(new):
            if id(item) not in old_ids:
                items.insert(place if place < last_kept else len(items), item)
