"""Imports modules into the template, and finds those that must stay out of it.

An import cannot be undone. So once a module has proved unsafe this process is spoiled: it goes on only to find
the other unsafe modules, and the agent then tries again without them.
"""

from __future__ import annotations

import gc
import os
import sys

from . import gpus, resources, surroundings
from .divergence_checks import DivergenceChecks
from .freshness import Freshness
from .import_probes import ImportProbes
from .interception import as_import_machinery, intercept_loads
from .pacing import Pacing
from .randomness import GlobalGenerators
from .surroundings import FOLDER, PATH, VARIES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .surroundings import Changes, Snapshot


class _StaysCold(BaseException):
    """Not an ImportError, since a library would take that for a missing package and carry on without it."""


class Preloader:
    def __init__(self, per_worker: list[str], forced: list[str]) -> None:
        self.origin = surroundings.snapshot()
        self.own_changes: Changes = {}  # made by preloaded modules, so a worker starts with them
        self.own_folders: list[str] = []  # which they added to sys.path
        self.loaded: list[str] = []
        self.freshness, self.checks = Freshness(), DivergenceChecks()
        self.probes = ImportProbes(self.is_per_worker, self._report)
        self._per_worker, self._forced = set(per_worker), forced
        self.freshness.note_search_path()

    def is_per_worker(self, variable: str) -> bool:
        return variable in self._per_worker

    def preload(
        self, imports: dict[str, Changes], cold: list[str], in_a_hurry: bool, tell: Callable[..., None]
    ) -> bool:
        """Whether this process is still fit to fork from."""
        self._imports, self._cold, self._tell = imports, set(cold), tell
        self._stack: list[str] = []
        self._spoiled = self._driver_started = False
        self._generators, self._pacing = GlobalGenerators(), None if in_a_hurry else Pacing()
        self._generators.newly_seeded()
        self.probes.install()
        stop_intercepting = intercept_loads(self._load)
        for name, changes in imports.items():
            if name not in sys.modules and not self._is_cold(name):
                tell("importing", name)
                self._import(name, changes)
        stop_intercepting()
        self.probes.remove()
        surroundings.restore(surroundings.changed(self.origin, self.own_changes))
        for folder in [folder for folder in sys.path_importer_cache if not _is_installed(folder + "/")]:
            del sys.path_importer_cache[folder]
        if not self._spoiled:
            gc.collect()  # or every worker would, and copy each page that it touches
        if self._pacing:
            self._pacing.end()
        return not self._spoiled

    def _import(self, name: str, changes: Changes) -> None:
        usual = surroundings.changed(self.origin, self.own_changes)
        self._before = surroundings.changed(usual, {k: v for k, v in changes.items() if v != VARIES})
        self._specs: list[Any] = []
        shared_memory = resources.shared_memory()
        try:
            surroundings.restore(self._before)
            self.freshness.note_search_path()
            __import__(name)
        except BaseException as error:
            self._keep_out(name, f"cannot be imported ({type(error).__name__}: {error})")
            self._spoiled |= bool(self._specs)
            # What is left of a package that failed would let its importers through.
            for orphan in [module for module in sys.modules if self._spoiled and self._is_cold(module)]:
                del sys.modules[orphan]
            return
        problem = self._keep_own_changes(usual)
        if problem or resources.shared_memory() - shared_memory:
            self._keep_out(name, f"{problem or 'maps shared memory'} at import")
            self._spoiled = True
        packages = [spec for spec in self._specs if surroundings.is_package(surroundings.place_of(spec))]
        if packages and not self._is_forced(name):
            self.checks.add(name, surroundings.difference(self.origin, self._before), packages)

    def _keep_own_changes(self, usual: Snapshot) -> str:
        """Or says why a worker cannot simply start with them."""
        made = surroundings.difference(self._before, surroundings.snapshot())
        if made.pop(PATH, None) is not None:
            before, path = surroundings.split_path(self._before[PATH]), surroundings.split_path(usual[PATH])
            for index, folder in enumerate(map(str, sys.path)):
                if folder not in before:
                    self.own_folders.append(folder)
                    path.insert(index if index < len(before) else len(path), folder)
            self.own_changes[PATH] = surroundings.join_path(path)
        for key in made:
            if key == FOLDER or self._before.get(key) != usual.get(key):  # the script would overwrite it
                return f"changes {surroundings.describe(key)}"
        self.own_changes.update(made)
        return ""

    def _load(self, spec: Any, load: Callable[[Any], Any]) -> Any:
        name, place = spec.name, surroundings.place_of(spec)
        if objection := self._objection(name, place):
            self._keep_out(name, objection)
        if self._is_cold(name):
            self._keep_importers_out(name)
            raise _StaysCold(name)
        self._check_generators()
        self.freshness.note_file(place)
        self._specs.append(spec)
        held = resources.Resources()
        self._stack.append(name)
        try:
            module = load(spec)
            self._check_generators()
            if name not in self._cold and (gained := held.gained() or self._gpu_use()):
                self._report(gained, True)
        finally:
            self._stack.pop()
        if name in self._cold:
            sys.modules.pop(name, None)
            raise _StaysCold(name)
        self.loaded.append(name)
        self.probes.install()
        if self._pacing:
            self._pacing.give_way()
        return module

    def _objection(self, name: str, place: str) -> str:
        if self._is_forced(name):
            return ""
        if os.path.exists(place) and not _is_installed(place):
            return "is your own code"
        varying = {key for key, value in self._imports.get(name, {}).items() if value == VARIES}
        if varying:
            varying -= {*self.own_changes, *surroundings.difference(self._before, surroundings.snapshot())}
        if varying:
            return f"is imported after a change to {surroundings.describe(min(varying))} that may vary"
        return ""

    def _gpu_use(self) -> str:
        """Only the first module to start the driver can be told. The next attempt finds the next."""
        if self._driver_started or not gpus.driver_was_started():
            return ""
        self._driver_started = True
        return "touches a GPU"

    def _check_generators(self) -> None:
        if generator := self._generators.newly_seeded():
            self._report(f"seeds {generator}'s global generator", True)

    def _report(self, deed: str, certain: bool) -> None:
        if self._stack and (certain or not self._is_forced(self._stack[-1])):
            self._keep_out(self._stack[-1], f"{deed} at import")
            self._keep_importers_out(self._stack[-1])

    def _keep_importers_out(self, name: str) -> None:
        for importer in self._stack:
            self._spoiled = True
            self._keep_out(importer, f"imports {name}")

    def _keep_out(self, name: str, reason: str) -> None:
        if not self._is_cold(name):
            self._cold.add(name)
            self._tell("cold", name, reason)

    def _is_cold(self, name: str) -> bool:
        return any(package in self._cold for package in _lineage(name))

    def _is_forced(self, name: str) -> bool:
        """Also the packages around a forced module, without which it cannot be imported."""
        return any(forced in _lineage(name) or name in _lineage(forced) for forced in self._forced)


as_import_machinery(Preloader._load)


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _is_installed(path: str) -> bool:
    """A link from site-packages to a working tree is an editable install too."""
    return surroundings.is_standard(path) or surroundings.is_package(os.path.realpath(path) + "/")
