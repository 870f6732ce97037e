"""Finds a run's files in log folders, and reads what is whole in them."""

import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from elaunch.agent.features import STATUSES
from elaunch.agent.reporting import records
from elaunch.agent.reporting.records import AgentEnded, AgentStarted, Record, Result
from elaunch.errors import ConfigError
from elaunch.text import count

MAX_LINE_LENGTH = 2**22
_MAX_LISTED_RUNS = 5
_LOGS_TO_TRY = 3
_STATUS_FIELDS: list[Any] = [(name, kind | None, None) for name, kind in STATUSES.items()]
_KINDS: list[Any] = [
    msgspec.defstruct(kind.__name__, _STATUS_FIELDS, bases=(kind,), tag=kind.__struct_config__.tag)
    if kind in (records.Alive, AgentEnded)
    else kind
    for kind in Record.__subclasses__()
]
_TAGS = {kind.__struct_config__.tag for kind in _KINDS}
_decode_record = msgspec.json.Decoder(functools.reduce(operator.or_, _KINDS)).decode
_Kind = TypeVar("_Kind", bound=Record)


class _Header(msgspec.Struct):
    version: int
    event: str = ""


@dataclass
class NodeLog:
    """One agent's records."""

    agent: AgentStarted
    records: list[Record]
    clock_offset_s: float = 0.0  # how far its clock is ahead of the job's

    def of(self, kind: type[_Kind]) -> list[_Kind]:
        return [record for record in self.records if isinstance(record, kind)]

    def at(self, time: float) -> float:
        return time - self.clock_offset_s

    @functools.cached_property
    def ended(self) -> AgentEnded | None:
        return next(iter(self.of(AgentEnded)), None)

    @functools.cached_property
    def last_sign(self) -> float:
        """Returns the time of the last record, on the node's own clock."""
        return max(record.time for record in self.records)


@dataclass
class RunFiles:
    job_id: str
    run: str
    began_at: float
    log_paths: list[Path] = field(default_factory=list)
    result: Result | None = None
    is_unit: bool = False  # of a job of roles
    # These two are filled in only for the run that is chosen.
    logs: list[NodeLog] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.job_id}_{self.run}"


def read_run(places: Sequence[Path], wanted: str | None) -> RunFiles:
    notes: list[str] = []
    with _naming_unreadable_files():
        runs = _find_runs(places, notes)
        runs = [run for run in runs if not run.is_unit] or runs
        chosen = _choose(runs, wanted) or _choose([u for run in runs for u in _find_units(run)], wanted)
        if chosen is None:
            raise ConfigError(_nothing_found(places, wanted, runs, notes))
        chosen = _with_logs(chosen, notes)
    if wanted is None and len(runs) > 1:
        notes.append(f"This is the latest of {len(runs)} runs. Choose another with --run: {_list(runs[1:])}.")
    return chosen


def read_units(job: RunFiles) -> list[RunFiles]:
    """Returns each run of each unit of a job of roles, by role and number."""
    with _naming_unreadable_files():
        units = [_with_logs(unit, []) for unit in _find_units(job)]
    return sorted(
        units, key=lambda unit: (re.sub(r"\d+$", lambda n: n[0].zfill(9), unit.job_id), unit.began_at)
    )


def read_earlier_runs(
    places: Sequence[Path], run: RunFiles, is_related: Callable[[NodeLog], bool]
) -> list[RunFiles]:
    """Returns the runs before this one in which one of the longest logs is related, the first one first."""
    related = []
    with _naming_unreadable_files():
        for other in reversed(_find_runs(places, [])):
            if other.began_at < run.began_at and other.is_unit == run.is_unit and str(other) != str(run):
                longest = sorted(other.log_paths, key=lambda path: -path.stat().st_size)[:_LOGS_TO_TRY]
                if any(is_related(_read_log(path, [])) for path in longest):
                    related.append(_with_logs(other, []))
    return related


@contextmanager
def _naming_unreadable_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename} ({error.strerror}): check its permissions") from None


def _choose(runs: list[RunFiles], wanted: str | None) -> RunFiles | None:
    return next((run for run in runs if wanted in (None, run.job_id, run.run, str(run))), None)


def _find_units(job: RunFiles) -> list[RunFiles]:
    folders = {path.parent.parent / records.ROLES_FOLDER for path in job.log_paths}
    return [run for run in _find_runs(list(filter(Path.is_dir, folders)), []) if run.is_unit]


def _with_logs(chosen: RunFiles, notes: list[str]) -> RunFiles:
    logs = sorted((_read_log(path, notes) for path in chosen.log_paths), key=lambda log: len(log.records))
    fullest = {log.agent.node_id: log for log in logs}  # the same log may have been copied twice
    return replace(chosen, logs=list(fullest.values()), notes=notes)


def _nothing_found(places: Sequence[Path], wanted: str | None, runs: list[RunFiles], notes: list[str]) -> str:
    where = ", ".join(str(place.absolute()) for place in places)
    if runs:
        return f"there is no run {wanted!r} in {where}. Give --run one of {_list(runs)}."
    return " ".join(
        [f"there is no event log in {where}. Give the folder that the job had as --log-dir.", *notes[:1]]
    )


def _list(runs: list[RunFiles]) -> str:
    more = len(runs) - _MAX_LISTED_RUNS
    listed = ", ".join(map(str, runs[:_MAX_LISTED_RUNS]))
    return f"{listed} and {more} more" if more > 0 else listed


def _find_runs(places: Sequence[Path], notes: list[str]) -> list[RunFiles]:
    """Returns the runs that have files in these places, the latest first."""
    runs: dict[tuple[str, str], RunFiles] = {}

    def run_of(job_id: str, run: str, began_at: float) -> RunFiles:
        found = runs.setdefault((job_id, run), RunFiles(job_id, run, began_at))
        found.began_at = min(found.began_at, began_at)
        return found

    for path in sorted({path.resolve() for place in places for path in _files_in(place)}):
        if path.name == records.RESULT_FILE:
            if result := _read_result(path):
                found = run_of(result.job_id, result.run, result.started_at)
                found.result = found.result if found.result and found.result.verdict else result
        elif isinstance(first := next(_read_records(path), None), AgentStarted):
            found = run_of(first.job_id, first.run, first.time)
            found.log_paths.append(path)
            found.is_unit = bool(first.unit)
        else:
            notes.append(f"{path} was left out, because it does not begin as an event log does.")
    return sorted(runs.values(), key=lambda run: -run.began_at)


def _files_in(place: Path) -> Iterator[Path]:
    """Yields the results and logs in a file, a run's folder, a log folder, or a folder of log folders."""
    place = place.expanduser()
    if not place.exists():
        raise ConfigError(f"{place} does not exist. Give the folder that the job had as --log-dir.")
    if place.name == records.RESULT_FILE or place.name == records.EVENTS_FOLDER:
        place = place.parent
    if place.is_file():
        yield place
    for depth in range(3):
        for name in (records.RESULT_FILE, f"{records.EVENTS_FOLDER}/*{records.LOG_SUFFIX}"):
            yield from filter(Path.is_file, place.glob("*/" * depth + name))


def _read_result(path: Path) -> Result | None:
    """Reads a result.json, or returns None for another program's file of that name."""
    with suppress(msgspec.DecodeError, RecursionError, FileNotFoundError):
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            fields = msgspec.json.decode(file.read(MAX_LINE_LENGTH), type=dict)
        if {"version", "job_id", "run"} <= fields.keys():
            _check_version(path, msgspec.convert(fields, _Header))
            return msgspec.convert(fields, Result)
    return None


def _read_log(path: Path, notes: list[str]) -> NodeLog:
    lines = list(_read_records(path))
    whole = list(filter(None, lines))
    if damaged := len(lines) - len(whole):
        notes.append(f"{path.name} has {count(damaged, 'cut or damaged line')}, left out here.")
    with suppress(FileNotFoundError):
        whole += filter(None, _read_records(path.with_suffix(records.LATEST_SUFFIX)))
    assert isinstance(whole[0], AgentStarted)
    return NodeLog(whole[0], whole)


def _read_records(path: Path) -> Iterator[Record | None]:
    """Yields each record, or None for a damaged line. It skips kinds that a later release has added."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in filter(str.strip, iter(lambda: file.readline(MAX_LINE_LENGTH), "")):
            try:
                header = msgspec.json.decode(line, type=_Header)
                _check_version(path, header)
                if header.event in _TAGS:
                    yield _decode_record(line)
            except (msgspec.DecodeError, RecursionError):
                yield None


def _check_version(path: Path, header: _Header) -> None:
    if header.version != records.FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format version {header.version}, and this elaunch reads version "
            f"{records.FORMAT_VERSION}. Upgrade elaunch."
        )
