"""Records what a script has depended on so far, for `restart_from_here()`."""

from __future__ import annotations

import os
import sys

from ..files.file_probes import FileProbes
from ..files.file_stamps import FileStamps
from ..files.freshness import Freshness, stamp
from ..hints import Any
from ..interception import Patches, is_ours
from ..process import resources, surroundings
from ..process.randomness import UnseededGenerators

# Every worker has it and no script asks for it, so whoever reads it is walking the whole environment.
NEVER_WANTED = b"ELAUNCH_EXIT_TIMEOUT"
# These methods cannot be watched, and their effect depends on what a log holds already.
_CALLS_ON_LOGS = (b".tell(", b".truncate(")
OUR_PACKAGE = __file__.rpartition("/worker/")[0] + "/"


class SetUp:
    """Watches the set-up if the script's first file mentions that function, or `is_expected`.

    `preloaded` has the files of the preloaded modules, and those that they have used.
    """

    def __init__(self, unseeded: UnseededGenerators, preloaded: Freshness | None, is_expected: bool) -> None:
        self.unseeded, self._is_expected = unseeded, is_expected
        self.inputs = preloaded.inputs if preloaded else FileStamps()
        self.preloaded_files = preloaded.files if preloaded else {}
        self.was_watched = False
        self._file_probes = FileProbes(self.inputs)
        self.code: dict[str, object] = {}  # the user's files, as they were when they were loaded
        self.has_walked_environment = self.has_copied_environment = self.seeded_random = False
        self._may_measure_logs = False
        self._ports: list[str] = []  # These are what each read of MASTER_PORT has returned.
        self._reads: dict[bytes, int] = {}
        self._streams: set[tuple[int, str]] = set()
        self._patches, self._watching = Patches(), False

    def note_code(self, path: str, source: bytes) -> None:
        is_first = not self.code
        self.code.setdefault(os.path.abspath(path), stamp(path))
        if (is_first or self._watching) and not path.startswith(OUR_PACKAGE):
            self._may_measure_logs |= any(call in source for call in _CALLS_ON_LOGS)
        if is_first and (self._is_expected or b"restart_from_here" in source):
            self._watching = self.was_watched = True
            self._streams = _standard_streams()
            self._file_probes.install()
            self.watch()

    def watch(self) -> None:
        """Wraps the functions that have been imported so far. Call it again after each import."""
        if self._watching:
            self._patches.wrap(type(os.environ), "__getitem__", self._read)
            self._patches.wrap(sys.modules.get("random"), "seed", self._seed)
            self._patches.wrap(sys.modules.get("random"), "setstate", self._seed)
            self.unseeded.install(self._patches)

    def has_redirected_a_stream(self) -> bool:
        return self.was_watched and _standard_streams() != self._streams

    def note_native_reads(self) -> None:
        """Records the files that C code may have read. Call it at the restart point, whose callers may hold paths."""
        values: list[object] = [[word.rpartition("=")[2] for word in sys.argv[1:]]]
        frame = sys._getframe().f_back
        while frame:
            if not surroundings.is_installed(frame.f_code.co_filename) and not is_ours(frame):
                values.append(dict(frame.f_locals))
            frame = frame.f_back
        if self._watching:
            self._file_probes.note_native_reads(values)

    def end(self) -> set[str]:
        """Returns the variables that were asked for by name."""
        if self._watching and resources.locked_file():
            self.inputs.may_read_files = False
        self._watching = False
        self._file_probes.remove()
        self._file_probes.note_made_anew()
        if self._may_measure_logs:
            self._file_probes.note_logs()
        self._patches.remove()
        self.has_copied_environment |= surroundings.is_any_kept(self._ports)
        walks = self._reads.get(NEVER_WANTED, 0)
        return {os.fsdecode(name) for name, count in self._reads.items() if count > walks}

    def _read(self, call: Any, environment: object, key: Any) -> Any:
        if isinstance(key, (str, bytes)):
            name = os.fsencode(key)
            self._reads[name] = self._reads.get(name, 0) + 1
            if name == NEVER_WANTED:
                self.has_walked_environment = True
                self.has_copied_environment |= not surroundings.is_called_by_a_library(sys._getframe(2))
        value = call(environment, key)
        if key == "MASTER_PORT":
            self._ports.append(value)
        return value

    def _seed(self, call: Any, a: object = None, *arguments: Any, **options: Any) -> Any:
        self.seeded_random = a is not None
        return call(a, *arguments, **options)


def _standard_streams() -> set[tuple[int, str]]:
    return {(fd, target) for fd, target in resources.descriptors() if fd <= 2}
