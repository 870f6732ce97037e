"""Imports modules into the template, and finds those that must stay out of it.

An import cannot be undone. So once a module has proved unsafe this process is spoiled: it goes on only to find
the other unsafe modules, and the agent then tries again without them.
"""

from __future__ import annotations

import gc
import os
import sys

from ... import teardown
from ..files.file_probes import FileProbes
from ..files.freshness import Freshness
from ..hints import Any, Callable, Changes
from ..interception import Patches, as_import_machinery, intercept_loads, pool_new_modules
from ..learning import preconditions
from ..learning.change_keys import BY_LIBRARY, IMPORT_HOOK, LOADER, RANK_READER, SEEDED, SETTING, names_under
from ..process import gpus, kernel, randomness, resources, settings, surroundings
from ..process.shared_state import SharedState
from ..process.surroundings import PATH, VARIES
from .conflicts import ImportConflicts
from .hidden_modules import HiddenModules, Step
from .import_probes import ImportProbes
from .kept_values import KeptValues
from .recorder import ImportRecorder

_MAY_RUN_PROGRAMS = ("ctypes.util", "platform", "uuid")


class _StaysCold(BaseException):
    """Ends the import of a cold module. A library would take an ImportError for a missing package, and carry on."""


class Preloader:
    def __init__(self, per_worker: list[str], forced: list[str], arguments_vary: bool) -> None:
        self.origin = surroundings.snapshot()
        self.per_worker = set(map(os.fsencode, per_worker))
        # What differs between this process and a worker, whatever the script does.
        self.given_changes: Changes = (
            {preconditions.key_of(("sys", "argv")): VARIES} if arguments_vary else {}
        )
        self.listed: set[str] = set()  # whether or not they stay cold
        self.freshness, self.hidden, self.state = Freshness(), HiddenModules(), SharedState()
        self.recorder = ImportRecorder(
            self.hidden, self.state, lambda effect: self._report(effect, certain=True)
        )
        self._kept_values, self._patches = KeptValues(), Patches()
        self.probes = ImportProbes(
            self._note_read, self._kept_values.note_variable, self.recorder.note_effect, self._report
        )
        self._file_probes = FileProbes(self.freshness.inputs, self._note_write, self._note_program)
        self._written: list[tuple[str, str]] = []  # each file with the module that is writing it
        self.has_finalisers = False  # whether a preloaded object may have work to do when it is freed
        self._conflicts = ImportConflicts(self.state, self.recorder.written, self._report)
        self._forced = forced
        self._defaults = settings.current()
        self._own_folders: list[str] = []  # which preloaded modules added to sys.path
        self.freshness.note_search_path()

    def preload(
        self, imports: dict[str, Changes], cold: list[str], in_a_hurry: bool, tell: Callable[..., None]
    ) -> bool:
        """Imports these modules, and returns whether this process is still fit to fork from."""
        self._imports, self._cold, self._tell = imports, set(cold), tell
        self._spoiled = self._driver_started = False
        self._real_paths: dict[str, str] = {}
        # A batch job never pre-empts a worker. Forks would inherit a nice value, and could not undo it.
        is_paced = not in_a_hurry and os.sched_getscheduler(0) == os.SCHED_OTHER
        if is_paced:
            kernel.schedule_as(os.SCHED_BATCH)
        self.listed.update(imports)
        self._parents = {name.rpartition(".")[0] for name, changes in imports.items() if changes}
        self._keep_out_rank_readers()
        self.hidden.show_all()
        self._generators = randomness.GlobalGenerators()
        self.probes.install(self._patches)
        self._file_probes.install()
        self._kept_values.install(self._patches)
        self.recorder.install(self._patches)
        self.state.changes(save=True)
        stop_intercepting, stop_pooling = intercept_loads(self._load), pool_new_modules()
        passed_over: list[str] = []
        for name, changes in imports.items():
            if name not in sys.modules and not self._is_cold(name):
                tell("importing", name)
                self._import(name, changes, passed_over)
            if "." not in name and name not in sys.modules and changes:
                passed_over.append(name)
        stop_pooling()
        stop_intercepting()
        self._patches.remove()
        gc.unfreeze()
        if not self._spoiled:
            self.probes.unseeded.find_numpys()
            self._file_probes.note_native_reads([])
        self._file_probes.remove()
        if not self._spoiled:
            self._tidy_up()
        if is_paced:
            kernel.schedule_as(os.SCHED_OTHER)
        return not self._spoiled

    def _keep_out_rank_readers(self) -> None:
        for name, changes in self._imports.items():
            variable, _, reader = os.fsdecode(changes.get(RANK_READER) or b"").partition(" ")
            if os.fsencode(variable) in self.per_worker:
                self._keep_out(name, f"reads {variable} at import" if name == reader else f"imports {reader}")

    def _tidy_up(self) -> None:
        self.state.changes(save=True)
        surroundings.restore(self.origin)
        settings.restore(self._defaults)
        for folder in [one for one in sys.path_importer_cache if not self._is_installed(one + "/")]:
            del sys.path_importer_cache[folder]
        gc.collect()
        self.has_finalisers = teardown.has_finalisers(gc.get_objects())
        self.freshness.pack()
        self.hidden.hide()
        gc.freeze()  # or every collection in a worker would walk the template, and copy each page that it touches

    def _import(self, name: str, changes: Changes, passed_over: list[str]) -> None:
        self._loaded_any = False
        self._seeded = {
            generator: randomness.position_of(generator) for generator in names_under(SEEDED, changes)
        }
        shared_memory = resources.shared_memory()
        try:
            self._replay(changes)
            self._conflicts.watch({**changes, **self.given_changes}, passed_over)
            self.recorder.begin_step(Step(changes, settings.current(), checked=not self._is_forced(name)))
            try:
                __import__(name)
            finally:
                self._conflicts.probes.remove()
                self.recorder.end_step()
        except BaseException as error:
            self._keep_out(name, f"cannot be imported ({type(error).__name__}: {error})")
            self._spoiled |= self._loaded_any
            # What is left of a package that failed would let its importers through.
            for orphan in [module for module in sys.modules if self._spoiled and self._is_cold(module)]:
                del sys.modules[orphan]
            return
        self._defaults = {**settings.current(), **self._defaults}
        self._own_folders += [
            str(one) for one in sys.path if one not in surroundings.split_path(self._before[PATH])
        ]
        if resources.shared_memory() - shared_memory:
            self._keep_out(name, "maps shared memory at import")
            self._spoiled = True

    def _replay(self, changes: Changes) -> None:
        """Sets the surroundings and settings in which the script does an import."""
        # What a library sets as it is imported may be its own in each process, so the template's value stands.
        own = self.recorder.own_variables
        wanted = surroundings.only_surroundings(changes)
        self._before = surroundings.changed(self.origin, {k: v for k, v in wanted.items() if v != VARIES})
        for key in own.keys() & wanted.keys() if changes else own:
            if not changes or BY_LIBRARY + key in changes:
                self._before = surroundings.changed(self._before, {key: own[key]})
        path = surroundings.split_path(self._before[PATH])
        self._before[PATH] = surroundings.join_path(
            path + [one for one in self._own_folders if one not in path]
        )
        surroundings.restore(self._before)
        replayed = {
            name: value for name, value in names_under(SETTING, changes).items() if value and value != VARIES
        }
        settings.restore({**self._defaults, **replayed})
        self.freshness.note_search_path()

    @as_import_machinery
    def _load(self, spec: Any, load: Callable[[Any], Any]) -> Any:
        name, place = spec.name, surroundings.place_of(spec)
        if objection := self._objection(spec, place):
            self._keep_out(name, objection)
        if self._is_cold(name):
            self._keep_importers_out(name)
            raise _StaysCold(name)
        # Full collections would walk all that has been loaded, again and again.
        gc.collect(1)
        gc.freeze()
        self._check_generators()
        self._conflicts.probes.forget_cached_lookups()
        self.freshness.note_module(name, place)
        self._loaded_any, loaded = True, False
        held = resources.Resources()
        self.recorder.begin_module(spec)
        try:
            module = self._load_and_look(spec, load)
            loaded = True
            self._check_generators()
            self._check_writes(name)
            if name not in self._cold and (gained := held.gained() or self._gpu_use(place)):
                self._report(gained, certain=True)
        finally:
            self.recorder.end_module(loaded)
        if name in self._cold:
            sys.modules.pop(name, None)
            raise _StaysCold(name)
        self.probes.install(self._patches)
        return module

    @as_import_machinery
    def _load_and_look(self, spec: Any, load: Callable[[Any], Any]) -> Any:
        module, self._file_probes.module = None, spec.name
        self._kept_values.begin_module()
        try:
            module = load(spec)
        finally:
            is_standard = surroundings.is_standard(surroundings.place_of(spec))
            kept = self._kept_values.end_module(spec.name, None if is_standard else module)
        if kept:
            self._report(kept)
        return module

    def _objection(self, spec: Any, place: str) -> str:
        if self._is_forced(spec.name):
            return ""
        if os.path.exists(place) and not self._is_installed(place):
            return "is your own code"
        if spec.name in self._parents and spec.name not in self._imports and os.path.isfile(place):
            return "is loaded lazily by another module (import it before that one)"
        if not (changes := self._imports.get(spec.name)):
            return ""
        if IMPORT_HOOK in changes or changes.get(LOADER) not in (None, preconditions.loader_of(spec)):
            return "is imported through a hook that the template lacks"
        if varying := self._varying(changes, is_native=place.endswith(".so")):
            return f"is imported after a change to {surroundings.describe(min(varying))} that may vary"
        return ""

    def _varying(self, changes: Changes, is_native: bool) -> set[bytes]:
        """Returns the changes that vary and that the module may depend on."""
        # What a library has set counts only for a module that reads it, or that is written in C and so might.
        if VARIES not in changes.values():
            return set()
        varying = {key for key, value in changes.items() if value == VARIES}
        found = {key for key in varying if key.startswith(SETTING)}
        for key in surroundings.only_surroundings(dict.fromkeys(varying)):
            if key == PATH:
                is_own = bool(self._own_folders) or self._before[PATH] != surroundings.join_path(sys.path)
            else:
                is_own = key in self.recorder.own_variables or os.environb.get(key) != self._before.get(key)
                is_own = BY_LIBRARY + key in changes and (is_own or not is_native)
            if not is_own:
                found.add(key)
        return found

    def _note_read(self, key: bytes) -> None:
        if not self.recorder.stack:
            return
        reader = self.recorder.stack[-1]
        reader.reads.add(key)
        if key in self.per_worker:
            self._report(f"reads {surroundings.describe(key)}", certain=True)
        elif key not in self.recorder.own_variables and reader.step.changes.get(key) == VARIES:
            self._report(f"reads {surroundings.describe(key)}, which may vary,")

    def _note_write(self, path: str) -> None:
        # A package may keep a cache in its own folder.
        if self.recorder.stack and not surroundings.is_installed(path):
            self._written.append((path, self.recorder.stack[-1].name))

    def _check_writes(self, name: str) -> None:
        """Reports the files that the module wrote. One that is gone again or empty is harmless while it stays so."""
        while self._written and self._written[-1][1] == name:
            if os.path.isfile(path := self._written.pop()[0]) and os.path.getsize(path):
                self._report(f"writes {path}")

    def _note_program(self) -> None:
        """Reports a module that runs a program, whose reads cannot be seen. The standard library's probes may."""
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            if frame.f_globals.get("__name__") in _MAY_RUN_PROGRAMS:
                return
            frame = frame.f_back
        self._report("runs a program")

    def _gpu_use(self, place: str) -> str:
        """Says so if this module was the first to start the driver. Only the next attempt can find the next."""
        if self._driver_started or surroundings.is_standard(place) or not gpus.driver_was_started():
            return ""
        self._driver_started = True
        return "touches a GPU"

    def _check_generators(self) -> None:
        for generator in self._generators.newly_seeded():
            self._report(f"seeds {generator}'s global generator", certain=True)
        for generator, before in self._seeded.items():
            self._seeded[generator] = now = randomness.position_of(generator)
            if before is not None and now != before:
                self._report(
                    f"draws from {generator}'s global generator, which has been seeded by then,", certain=True
                )

    def _report(self, effect: str, certain: bool = False) -> None:
        """Keeps the module that is being imported cold. `--preload` overrules what is not `certain`."""
        if stack := self.recorder.stack:
            name = stack[-1].name
            if certain or not self._is_forced(name):
                self._keep_out(name, f"{effect} at import")
                self._keep_importers_out(name)

    def _keep_importers_out(self, name: str) -> None:
        for importer in self.recorder.stack:
            self._spoiled = True
            self._keep_out(importer.name, f"imports {name}")

    def _keep_out(self, name: str, reason: str) -> None:
        if not self._is_cold(name):
            self._cold.add(name)
            self._tell("cold", name, reason)

    def _is_installed(self, path: str) -> bool:
        """Returns whether an installer put the file there. A link to a working tree does not count."""
        if surroundings.is_standard(path):
            return True
        folder = path if os.path.islink(path) or os.path.isdir(path) else os.path.dirname(path)
        if folder not in self._real_paths:
            self._real_paths[folder] = os.path.realpath(folder)
        return surroundings.is_package(self._real_paths[folder] + "/")

    def _is_cold(self, name: str) -> bool:
        return any(package in self._cold for package in _lineage(name))

    def _is_forced(self, name: str) -> bool:
        """Returns whether --preload names the module, a package around it, or a module that needs it as its package."""
        return any(forced in _lineage(name) or name in _lineage(forced) for forced in self._forced)


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]
