"""Which streams go to files, and which to the console."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntFlag
from typing import Any

from elaunch.errors import ConfigError

_REMEDY = "use 0 (none), 1 (stdout), 2 (stderr), 3 (both), or LOCAL_RANK:VALUE pairs such as 0:1,1:2"


class Std(IntFlag):
    """A choice among a worker's two output streams."""

    NONE = 0
    OUT = 1
    ERR = 2
    ALL = 3

    @classmethod
    def from_str(cls, vm: str) -> Std | dict[int, Std]:
        """Reads one value for all workers ("3"), or values by local rank ("0:1,1:2")."""
        try:
            if ":" not in vm:
                return _streams(int(vm))
            pairs = [pair.split(":") for pair in vm.split(",") if pair.strip()]
            by_rank = {_local_rank(int(rank)): _streams(int(value)) for rank, value in pairs}
        except ValueError:
            raise ConfigError(f"{vm!r} is not a choice of streams: {_REMEDY}") from None
        if len(by_rank) < len(pairs):
            raise ConfigError(f"{vm!r} names a local rank twice: give each rank one value (3 means both)")
        return by_rank


@dataclass
class DefaultLogsSpecs:
    """Says where output goes. `redirects` sends streams to files, and `tee` to both files and the console."""

    log_dir: str | None = None
    redirects: Std | dict[int, Std] = Std.NONE
    tee: Std | dict[int, Std] = Std.NONE
    local_ranks_filter: set[int] | None = None

    def __post_init__(self) -> None:
        self.log_dir = os.fspath(self.log_dir) if self.log_dir else None
        self.redirects = _choice(self.redirects)
        self.tee = _choice(self.tee)
        if self.local_ranks_filter is not None:
            self.local_ranks_filter = {_local_rank(rank) for rank in self.local_ranks_filter}

    @property
    def root_log_dir(self) -> str | None:
        return self.log_dir


def own_logs_specs(given: Any) -> DefaultLogsSpecs:
    """Returns elaunch's `DefaultLogsSpecs`. It also takes torch's, which a program may still import."""
    if given is None or isinstance(given, DefaultLogsSpecs):
        return given or DefaultLogsSpecs()
    try:
        return DefaultLogsSpecs(given._root_log_dir, given._redirects, given._tee, given._local_ranks_filter)
    except AttributeError:
        raise ConfigError(
            f"logs_specs is a {type(given).__name__}. Give an elaunch.DefaultLogsSpecs."
        ) from None


def choices_of_no_rank(specs: DefaultLogsSpecs, local_world_size: int) -> Iterator[str]:
    """Yields a warning for each flag that names no local rank. Nodes of several sizes may share their flags."""
    for flag, ranks, outcome in (
        ("--local-ranks-filter", specs.local_ranks_filter, "no worker's output is shown"),
        ("--redirects", specs.redirects, "it sends nothing to files"),
        ("--tee", specs.tee, "it sends nothing to files"),
    ):
        if isinstance(ranks, set | dict) and min(ranks, default=0) >= local_world_size:
            yield f"{flag} names none of this node's local ranks (0 to {local_world_size - 1}), so {outcome}"


def streams_of(choice: Std | dict[int, Std], local_rank: int) -> Std:
    return Std(choice.get(local_rank, Std.NONE) if isinstance(choice, dict) else choice)


def _choice(value: object) -> Std | dict[int, Std]:
    if isinstance(value, str):
        return Std.from_str(value)
    if isinstance(value, Mapping):
        return {_local_rank(rank): _streams(streams) for rank, streams in value.items()}
    return _streams(value)


def _streams(value: object) -> Std:
    if not isinstance(value, int) or not 0 <= value <= Std.ALL:
        raise ConfigError(f"{value!r} is not a choice of streams: {_REMEDY}")
    return Std(int(value))


def _local_rank(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ConfigError(f"{value!r} is not a local rank: use a whole number, 0 or more")
    return value
