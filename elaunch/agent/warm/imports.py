"""The list of what a job's workers import, as learned from their journals."""

import contextlib
import io
import marshal
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from elaunch.agent.processes.context import ProcessContext, WorkerProcess
from elaunch.threads import FileCalls
from elaunch.worker import folder
from elaunch.worker.template.learning.change_keys import CODE, SETTING, STARTED_AGAIN, names_under
from elaunch.worker.template.process.surroundings import VARIES, only_surroundings

Changes = dict[bytes, bytes | None]
Imports = dict[str, Changes]  # in order, each module with what had been changed by the time it was imported

MAX_MODULES = 50_000


class JournalReader:
    def __init__(self, worker: WorkerProcess) -> None:
        self.worker = worker
        self.open_imports = 1  # the interpreter's own start
        self._path, self._offset = os.path.join(worker.folder, folder.IMPORTS), 0

    def create(self) -> None:
        """Makes the journal's file, which tells the worker to keep one. It blocks."""
        os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))

    def fetch(self) -> tuple[int, bytes]:
        """Returns where the unread part begins, and that part. It blocks."""
        start = self._offset
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            file.seek(start)
            return start, file.read()
        return start, b""

    def new_records(self, start: int, data: bytes) -> Iterator[Any]:
        unread = io.BytesIO(data)
        unread.seek(self._offset - start)  # two fetches may overlap
        try:
            while True:
                record = marshal.load(unread)
                self._offset = start + unread.tell()
                self.open_imports += {"importing": 1, "imported": -1, "started": -1}.get(record[0], 0)
                yield record
        except (EOFError, ValueError, TypeError):
            return  # the end, or a record that is not whole yet


class Learner:
    """Merges journals into one list. Calls `on_divergence(worker, module, keys, outcome)` if a script leaves it."""

    def __init__(
        self, per_worker: set[str], on_divergence: Callable[[WorkerProcess, str, list[bytes], str], None]
    ) -> None:
        self.imports: Imports = {}
        self.version = 0  # goes up whenever `imports` changes
        self.is_own = False  # learned here, not taken from the cache or another node
        self._per_worker, self._on_divergence = per_worker, on_divergence
        self._readers: list[JournalReader] = []
        self._files = FileCalls()
        self._this_round: Imports = {}
        self._divergences: Counter[bytes] = Counter()

    def adopt(self, imports: Imports) -> None:
        if not self.is_own and imports != self.imports:
            self.imports, self.version = imports, self.version + 1

    async def follow(self, context: ProcessContext) -> None:
        """Has this round's workers keep journals. Call it before they start."""
        readers = [JournalReader(worker) for worker in context.workers]

        def create() -> None:
            for reader in readers:
                reader.create()

        self.stop_following()
        with contextlib.suppress(OSError):  # without journals the list merely stays as it is
            await context.files.run(create)
            self._readers, self._files = readers, context.files

    def stop_following(self) -> None:
        self._this_round, self._readers = {}, []

    def is_importing(self) -> bool:
        return any(reader.open_imports > 0 and reader.worker.exitcode is None for reader in self._readers)

    async def read(self) -> bool:
        """Learns from the journals, and returns whether any worker has been importing since the last call."""
        active, readers, fetched = False, self._readers, []
        if readers:
            with contextlib.suppress(TimeoutError):
                fetched = await self._files.run(lambda: [reader.fetch() for reader in readers])
        if readers is not self._readers:
            return False
        for reader, (start, data) in zip(readers, fetched, strict=False):
            for kind, *fields in reader.new_records(start, data):
                active = True
                if kind == "imported":
                    self._learn(reader.worker, fields[0])
                elif kind == "diverged":
                    reader.open_imports += fields[-1] == STARTED_AGAIN
                    self._on_divergence(reader.worker, *fields)
        return active

    def start_over(self, keys: list[bytes]) -> bool:
        """Forgets the list, and returns whether one of the keys has diverged before."""
        # Once may be an edit. A value that changes twice is never replayed again.
        self._divergences.update(keys)
        self.imports, self._this_round, self.version = {}, {}, self.version + 1
        return any(self._divergences[key] > 1 for key in keys)

    def _learn(self, worker: WorkerProcess, entries: list[tuple[str, Changes]]) -> None:
        if not self.is_own and not worker.warm:  # a cold worker shows all that it needs, and no more
            self.imports, self.version = {}, self.version + 1
        self.is_own, version = True, self.version
        self._add(entries)
        # A warm worker reports only what its template lacks, so the order of a cold one comes first.
        if not worker.warm and self.version != version:
            self.imports = {name: self.imports[name] for name in self._this_round} | self.imports

    def _add(self, entries: list[tuple[str, Changes]]) -> None:
        raw: Changes | None = None
        other: Changes | None = None
        for name, recorded in entries:
            if recorded is not raw:  # thousands of modules in a row share one, so each pair is merged once
                raw, replayable, other = recorded, self._replayable(recorded), None
            if len(self.imports) >= MAX_MODULES:
                return
            if (earlier := self._this_round.get(name, replayable)) is not other:
                other, changes = earlier, _common(earlier, replayable)
            self._this_round[name] = changes
            if self.imports.get(name) != changes:
                self.imports[name], self.version = changes, self.version + 1

    def _replayable(self, changes: Changes) -> Changes:
        """Marks the changes that vary, and leaves out per-worker variables, whose readers stay cold anyway."""
        return {
            key: VARIES if self._divergences[key] > 1 else value
            for key, value in changes.items()
            if os.fsdecode(key) not in self._per_worker
        }


def contradicts(old: Changes, new: Changes) -> bool:
    """Returns whether a module that was preloaded after `old` must be preloaded again. Fingerprints may vary."""
    if only_surroundings(old) != only_surroundings(new) or not new.keys() <= old.keys() | {CODE}:
        return True
    return names_under(SETTING, old) != names_under(SETTING, new)


def _common(one: Changes, other: Changes) -> Changes:
    if one == other:
        return one
    return {key: one[key] if one.get(key, 0) == other.get(key, 1) else VARIES for key in one | other}
