"""Keeps preloaded modules, and what importing them did, out of sight until the script imports them."""

from __future__ import annotations

import _imp
import sys

from .interception import MACHINERY, as_import_machinery

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .surroundings import Changes, Snapshot


class Step:
    """One outermost import in the template."""

    def __init__(self, changes: Changes, settings: dict[str, bytes], checked: bool) -> None:
        self.changes = changes  # as the journal gave them
        self.settings = settings
        self.checked = checked  # --preload overrules the checks
        self.effects: list[Any] = []  # those that cannot be traced to one of its modules
        self.applied = False


class Record:
    """One preloaded module."""

    def __init__(
        self, name: str, step: Step, surroundings: Snapshot, is_package: bool, is_native: bool
    ) -> None:
        self.name, self.step, self.surroundings = name, step, surroundings
        self.is_package, self.is_native = is_package, is_native  # installed, and written in C
        self.events: list[Any] = []  # in order: the names that it imported, and its effects
        self.reads: set[bytes] = set()  # variables, and the folder
        self.aliases: list[str] = []  # what else it put into sys.modules


class HiddenModules:
    """An effect has `apply()`, and `undo()` if it took place in the template."""

    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.modules: dict[str, Any] = {}  # those that are hidden
        self.history: list[Any] = []  # the effects that took place, in order
        self.check: Callable[[list[Record]], None] = lambda _: None  # it may drop some
        self.on_reveal: Callable[[list[str]], None] | None = None  # set once this is a worker
        self._postponed: list[tuple[list[str], list[Any]]] = []
        self._find_and_load = MACHINERY["_find_and_load_unlocked"]

    def hide(self) -> None:
        for effect in reversed(self.history):
            effect.undo()
        _forget_cached_decisions()
        for record in self.records.values():
            for name in (record.name, *record.aliases):
                if name in sys.modules:
                    self.modules[name] = sys.modules.pop(name)
        MACHINERY["_find_and_load_unlocked"] = self._import

    def show_all(self) -> None:
        """So that a template can go on importing."""
        MACHINERY["_find_and_load_unlocked"] = self._find_and_load
        sys.modules.update(self.modules)
        self.modules, self._postponed = {}, []
        for effect in self.history:
            effect.apply()
        _forget_cached_decisions()

    def start(self, on_reveal: Callable[[list[str]], None]) -> None:
        """In a worker. A library's fork handler may have imported something already."""
        self.on_reveal = on_reveal
        for names, effects in self._postponed:
            self._take_effect(names, effects)

    def importers_of(self, names: set[str]) -> set[str]:
        """With those modules themselves, among the hidden ones."""
        importers: dict[str, list[str]] = {}
        for name in self.modules.keys() & self.records.keys():
            for event in self.records[name].events:
                if isinstance(event, str):
                    importers.setdefault(event, []).append(name)
        found, pending = set(names), list(names)
        while pending:
            fresh = set(importers.get(pending.pop(), ())) - found
            found |= fresh
            pending += fresh
        return found

    def drop(self, names: set[str]) -> None:
        """The script then imports them afresh."""
        for name in names:
            for alias in (name, *self.records[name].aliases):
                self.modules.pop(alias, None)

    @as_import_machinery
    def _import(self, name: str, import_: Any) -> Any:
        if self._is_hidden(name):
            parent = name.rpartition(".")[0]
            if parent and parent not in sys.modules:
                MACHINERY["_call_with_frames_removed"](import_, parent)
            _imp.acquire_lock()
            try:
                self._reveal(name)
            finally:
                _imp.release_lock()
            if name in sys.modules:
                return sys.modules[name]
        return self._find_and_load(name, import_)

    def _is_hidden(self, name: str) -> bool:
        return name in self.modules and name in self.records and name not in sys.modules

    def _reveal(self, name: str) -> None:
        records, effects = self._plan(name)
        if records:
            self.check(records)
        if not records or any(record.name not in self.modules for record in records):
            return
        names = []
        for record in records:
            if (record.is_package or record is records[0]) and not record.step.applied:
                record.step.applied = True
                effects += record.step.effects
            names.append(record.name)
            names += [alias for alias in record.aliases if alias in self.modules]
        for revealed in dict.fromkeys(names):
            sys.modules.setdefault(revealed, self.modules.pop(revealed))
        if self.on_reveal:
            self._take_effect(names, effects)
        else:
            self._postponed.append((names, effects))

    def _plan(self, name: str) -> tuple[list[Record], list[Any]]:
        """The hidden modules that importing this one would load, and their effects, in the order of a real import."""
        records: dict[str, Record] = {}
        effects, stack = [], [iter([name])]
        while stack:
            for event in stack[-1]:
                if type(event) is not str:
                    effects.append(event)
                elif event not in records and self._is_hidden(event):
                    records[event] = self.records[event]
                    stack.append(iter(records[event].events))
                    break
            else:
                stack.pop()
        return list(records.values()), effects

    def _take_effect(self, names: list[str], effects: list[Any]) -> None:
        """A warning that the script has made an error is raised last, so that nothing is left half done."""
        raised = None
        for effect in effects:
            try:
                effect.apply()
            except Warning as warning:
                raised = raised or warning
        if effects:
            _forget_cached_decisions()
        assert self.on_reveal
        self.on_reveal(names)
        if raised:
            raise raised


def _forget_cached_decisions() -> None:
    """Both modules remember what their settings implied."""
    if changed := getattr(sys.modules.get("warnings"), "_filters_mutated", None):
        changed()
    if root := getattr(sys.modules.get("logging"), "root", None):
        root.manager._clear_cache()
