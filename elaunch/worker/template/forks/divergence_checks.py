"""Checks in a warm worker that the script reaches each import as it did when the list was learned.

The script may have been edited since, or may set a variable from its arguments, its rank or the round.
"""

from __future__ import annotations

import os
import time

from ..hints import Snapshot
from ..learning.change_keys import (
    BY_LIBRARY,
    CODE,
    IMPORTED_AFRESH,
    KEPT,
    SETTING,
    SIGNALS,
    STARTED_AGAIN,
    STUCK,
)
from ..learning.journal import Journal
from ..learning.preconditions import key_of
from ..preloading.hidden_modules import ImportPlan, PreloadedModule
from ..preloading.preloader import Preloader
from ..process import resources, settings, surroundings
from ..process.surroundings import FOLDER, PATH

_RESTART_TIMEOUT_S = 60.0


class DivergenceChecks:
    def __init__(self, preloader: Preloader, origin: Snapshot, journal: Journal, command: list[str]) -> None:
        self._preloader, self._origin, self._journal, self._command = preloader, origin, journal, command

    def check(self, plan: ImportPlan) -> None:
        """Deals with any change that the plan's modules would have seen. Call it before they are revealed."""
        self._journal.note_main()
        records, firsts = plan.records, list(plan.checked.values())
        before = records.index(firsts[0]) if firsts else len(records)
        self._note_own_code(records[:before])
        if firsts and self._journal.is_this_process():
            self._check(records, firsts)
        self._note_own_code(records[before:])

    def _note_own_code(self, records: list[PreloadedModule]) -> None:
        """Notes the user's modules that --preload names, as a cold worker does, or the code would seem edited."""
        for record in records:
            if record.is_package and not record.step.checked:
                module = self._preloader.hidden.modules.get(record.name)
                place = surroundings.place_of(getattr(module, "__spec__", None))
                if not surroundings.is_installed(place):
                    self._journal.note_code(place)

    def _check(self, records: list[PreloadedModule], firsts: list[PreloadedModule]) -> None:
        by_script, by_library = self._differences(firsts, records)
        by_script |= self._differences_after_an_edit(firsts[0])
        changed = by_script | by_library
        readers = {record.name for record in records if record.reads & changed} if changed else set()
        if not by_script and not readers:
            return
        keys = sorted(by_script or {key for record in records for key in record.reads & by_library})
        if by_script and _is_alone():
            self._journal.write("diverged", records[0].name, keys, STARTED_AGAIN)
            os.chdir(self._origin[FOLDER])
            os.execvpe(self._command[0], self._command, surroundings.environment_of(self._origin))
        # Reads are known only of variables and the folder, and only for modules that are written in Python.
        are_readers_known = all(key == FOLDER or not key.startswith(b"=") for key in by_script) and not (
            by_script and any(record.is_native and record.is_package for record in records)
        )
        if are_readers_known and self._drop(readers):
            self._journal.write("diverged", records[0].name, keys, IMPORTED_AFRESH if readers else KEPT)
            return
        self._journal.write("diverged", records[0].name, keys, STUCK)
        time.sleep(_RESTART_TIMEOUT_S)  # the agent ends the round meanwhile
        raise RuntimeError(f"the preloaded {records[0].name} is out of date. Run the job with --warm off.")

    def _drop(self, readers: set[str]) -> bool:
        """Has these modules and their importers imported afresh. Returns False for C, which cannot load twice."""
        hidden = self._preloader.hidden
        dropped = hidden.importers_of(readers)
        if any(hidden.records[name].is_native for name in dropped):
            return False
        hidden.drop(dropped)
        return True

    def _differences(
        self, firsts: list[PreloadedModule], records: list[PreloadedModule]
    ) -> tuple[set[bytes], set[bytes]]:
        """Returns the changes that the user's code made or no longer makes, and those of libraries."""
        preloader, now = self._preloader, surroundings.snapshot()
        by_script, by_library = set(), set()
        for first in firsts:
            for key in surroundings.difference(first.surroundings, now).keys() - preloader.per_worker:
                if key == PATH:
                    if self._path_matters(first.surroundings[PATH], now[PATH], records):
                        by_script.add(key)
                elif key in self._journal.preconditions.by_library or self._was_a_librarys(key, first, now):
                    if first is firsts[0] or key not in preloader.recorder.own_variables:
                        by_library.add(key)
                else:
                    by_script.add(key)
        return by_script, by_library

    def _was_a_librarys(self, key: bytes, record: PreloadedModule, now: Snapshot) -> bool:
        """Returns whether a library had set it when the module was preloaded, and nobody has in this worker."""
        was_set = BY_LIBRARY + key in record.step.changes or key in self._preloader.recorder.own_variables
        return was_set and now.get(key) == self._origin.get(key)

    def _path_matters(self, expected: bytes, actual: bytes, records: list[PreloadedModule]) -> bool:
        """Returns whether a folder that is on only one path holds one of these modules. Libraries add others."""
        names = {record.name.partition(".")[0] for record in records} | self._preloader.recorder.missed
        for folder in set(surroundings.split_path(expected)) ^ set(surroundings.split_path(actual)):
            modules = {entry.partition(".")[0] for entry in resources.entries(folder or ".")}
            if not surroundings.is_package(folder) and modules & names:
                return True
        return False

    def _differences_after_an_edit(self, record: PreloadedModule) -> set[bytes]:
        """Returns the shared state that edited code changes anew."""
        # Looking at all shared state would double the time of a warm start, so code that is unchanged is trusted.
        preconditions, step = self._journal.preconditions, record.step
        if step.changes.get(CODE) == preconditions.code:
            return set()
        by_imports = {
            key_of((*part.path, name) if name else part.path)
            for part, name in self._preloader.recorder.written
        }
        keys = {key for key in preconditions.current() if not key.startswith(SETTING)}
        keys -= {CODE, *step.changes, *by_imports, *self._preloader.given_changes}
        if self._preloader.recorder.sets_signal_handlers:
            keys.discard(SIGNALS)
        for name, value in settings.current().items():
            if step.settings.get(name, value) != value:
                keys.add(SETTING + name.encode())
        return keys


def _is_alone() -> bool:
    """Returns whether the worker can start again: it has neither met its peers nor started processes."""
    return not resources.children() and not any(
        fd > 2 and resources.is_socket(target) for fd, target in resources.descriptors()
    )
