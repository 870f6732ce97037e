"""Keeps preloaded modules, and what importing them did, out of sight until the script imports them.

A preloaded module is either hidden, or in `sys.modules`, or dropped. It is revealed together with all that it
imported, after `check`, and its effects then take place once, in the order of a real import.
"""

from __future__ import annotations

import _imp
import sys

from ..hints import Any, Callable, Changes, Snapshot
from ..interception import MACHINERY, as_import_machinery


class Step:
    """One outermost import in the template."""

    def __init__(self, changes: Changes, settings: dict[str, bytes], checked: bool) -> None:
        self.changes = changes  # as the journal gave them
        self.settings = settings
        self.checked = checked  # --preload overrules the checks
        self.effects: list[Any] = []  # those that cannot be traced to one of its modules
        self.applied = False


class PreloadedModule:
    def __init__(
        self, name: str, step: Step, surroundings: Snapshot, is_package: bool, is_native: bool
    ) -> None:
        self.name, self.step, self.surroundings = name, step, surroundings
        self.is_package, self.is_native = is_package, is_native  # installed, and written in C
        self.events: list[Any] = []  # in order: the names that it imported, and its effects
        self.reads: set[bytes] = set()  # variables, and the folder
        self.aliases: list[str] = []  # what else it put into sys.modules

    def absorb(self, other: PreloadedModule) -> None:
        """Counts all that the other module's import did as done by this one's."""
        self.events += other.events
        self.aliases += other.aliases
        self.reads |= other.reads


class ImportPlan:
    """The hidden modules that importing one would load, and their effects, in the order of a real import."""

    def __init__(
        self, records: list[PreloadedModule], effects: list[Any], names: list[str], assumed: list[str]
    ) -> None:
        self.records, self.effects = records, effects
        self.names = names  # with the aliases
        self.assumed = assumed  # what they import that was in sight already
        # The first installed module of each step that is checked.
        self.checked: dict[Step, PreloadedModule] = {}
        self.steps: dict[Step, None] = {}  # those whose own effects are due
        for record in records:
            if record.is_package and record.step.checked:
                self.checked.setdefault(record.step, record)
            if record.is_package or record is records[0]:
                self.steps[record.step] = None


class HiddenModules:
    """Holds the modules and their effects. An effect has `apply()`, and `undo()` if it took place in the template."""

    def __init__(self) -> None:
        self.records: dict[str, PreloadedModule] = {}
        self.outermost: list[str] = []  # in the order of their imports
        self.modules: dict[str, Any] = {}  # those that are hidden
        self.history: list[Any] = []  # the effects that took place, in order
        self.check: Callable[[ImportPlan], None] = lambda _: None  # it may drop some
        self.on_reveal: Callable[[list[str]], None] | None = None  # set once this is a worker
        self._postponed: list[tuple[list[str], list[Any]]] = []
        self._plans: dict[str, ImportPlan] = {}
        self._find_and_load = MACHINERY["_find_and_load_unlocked"]

    def hide(self) -> None:
        for effect in reversed(self.history):
            effect.undo()
        _forget_cached_decisions()
        # The names are copied so that they lie together: a worker copies each page on which it uses an object.
        for record in self.records.values():
            for name in (record.name, *record.aliases):
                if name in sys.modules:
                    self.modules[f"{name} "[:-1]] = sys.modules.pop(name)
        self._plan_ahead()
        MACHINERY["_find_and_load_unlocked"] = self._import

    def show_all(self) -> None:
        """Puts back every module and effect, so that a template can go on importing."""
        MACHINERY["_find_and_load_unlocked"] = self._find_and_load
        sys.modules.update(self.modules)
        self.modules, self._postponed = {}, []
        for effect in self.history:
            effect.apply()
        _forget_cached_decisions()

    def start(self, on_reveal: Callable[[list[str]], None]) -> None:
        """Lets effects take place in a worker, first those of what a library's fork handler has imported already."""
        self.on_reveal = on_reveal
        for names, effects in self._postponed:
            self._take_effect(names, effects)

    def importers_of(self, names: set[str]) -> set[str]:
        """Returns these modules, and every hidden one that imports them, directly or not."""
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
        """Forgets these modules, so that the script imports them afresh."""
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
        plan = self._plans.get(name)
        if not plan or not self._holds(plan.names) or any(map(self._is_hidden, plan.assumed)):
            plan = self._plan(name, self._is_hidden)
        if not plan.records:
            return
        self.check(plan)
        if name not in self.modules:  # the check has dropped it, as an importer of what it dropped
            return
        effects = list(plan.effects)
        for step in plan.steps:
            if not step.applied:
                step.applied = True
                effects += step.effects
        for revealed in plan.names:
            sys.modules.setdefault(revealed, self.modules.pop(revealed))
        if self.on_reveal:
            self._take_effect(plan.names, effects)
        else:
            self._postponed.append((plan.names, effects))

    def _holds(self, names: list[str]) -> bool:
        return all(map(self.modules.__contains__, names)) and sys.modules.keys().isdisjoint(names)

    def _plan_ahead(self) -> None:
        """Plans the imports in the order that was learned, since planning torch takes 8 ms in a fork."""
        copies, self._plans = {name: name for name in self.modules}, {}
        hidden = self.modules.keys() & self.records.keys()
        for name in self.outermost:
            plan = self._plans[name] = self._plan(name, hidden.__contains__)
            plan.names = [copies[one] for one in plan.names]
            plan.assumed = [copies[one] for one in plan.assumed]
            hidden.difference_update(plan.names)

    def _plan(self, name: str, is_hidden: Callable[[str], bool]) -> ImportPlan:
        records: dict[str, PreloadedModule] = {}
        effects, assumed, stack = [], set(), [iter([name])]
        while stack:
            for event in stack[-1]:
                if type(event) is not str:
                    effects.append(event)
                elif event in records:
                    continue
                elif is_hidden(event):
                    records[event] = self.records[event]
                    stack.append(iter(records[event].events))
                    break
                elif event in self.modules:
                    assumed.add(event)
            else:
                stack.pop()
        names = dict.fromkeys(one for record in records.values() for one in (record.name, *record.aliases))
        return ImportPlan(
            list(records.values()), effects, [one for one in names if one in self.modules], list(assumed)
        )

    def _take_effect(self, names: list[str], effects: list[Any]) -> None:
        """Applies the effects. A warning that the script has made an error is raised last, so none is left undone."""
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
    """Clears the caches in which `warnings` and `logging` remember what their settings implied."""
    if changed := getattr(sys.modules.get("warnings"), "_filters_mutated", None):
        changed()
    if root := getattr(sys.modules.get("logging"), "root", None):
        root.manager._clear_cache()
