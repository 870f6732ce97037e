"""Reads the file in which a worker leaves torch's dumps, and writes them as torch's analyser reads them."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from elaunch.agent.flight_recorder.records import CollectiveCall, Log
from elaunch.rendezvous.protocol.policy.restarts import rank_spans

MAX_CALLS = 1000  # of each group, which bounds what a node sends

_DEFAULT_GROUP = "default_pg"


class _Entry(msgspec.Struct, gc=False):
    pg_id: int  # counts this process's groups, so it differs between ranks
    process_group: tuple[str, str]  # a name that the members share, and a description
    collective_seq_id: int
    profiling_name: str  # as "gloo:all_reduce"
    input_sizes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    time_created_ns: int = 0

    @property
    def has_returned(self) -> bool:
        return self.retired or self.state == "completed"


class _Trace(msgspec.Struct):
    entries: list[_Entry] = []


@dataclass
class Dump:
    exiting: bool = False
    traces: list[bytes] = field(default_factory=list)  # JSON, from each of torch's recorders
    groups: dict[str, list[int]] = field(default_factory=dict)  # the members of those that still exist

    @classmethod
    def parse(cls, data: bytes) -> "Dump | None":
        """Parses a worker's file, or returns None if it is not one of ours."""
        dump, lines = cls(), data.splitlines()
        try:
            for line in lines:
                word, _, rest = line.partition(b" ")
                if word == b"exiting":
                    dump.exiting = True
                elif word == b"trace":
                    dump.traces.append(rest)
                elif word == b"group":
                    name, _, ranks = rest.decode().rpartition(" ")
                    dump.groups[name] = sorted(map(int, ranks.split(",")))
        except ValueError:
            return None
        return dump if lines[:1] == [b"version 1"] else None


@dataclass
class RecordedCollectives:
    logs: list[Log]
    last_group: str
    has_open_call: bool


def collectives_of(dump: Dump, world_size: int) -> RecordedCollectives | None:
    """Returns the recorded collectives, or None if the recorder is off, is empty or has an unknown form."""
    try:
        entries = [e for trace in dump.traces for e in msgspec.json.decode(trace, type=_Trace).entries]
    except (msgspec.DecodeError, RecursionError):
        return None
    # By backend and name, then by id: after destroy_process_group(), names are used again.
    groups: dict[tuple[str, str], dict[int, list[_Entry]]] = {}
    for entry in entries:
        backend, _, name = entry.profiling_name.partition(":")
        if not entry.is_p2p and name != "coalesced":
            uses = groups.setdefault((backend, entry.process_group[0]), {})
            uses.setdefault(entry.pg_id, []).append(entry)
    if not entries:
        return None
    last, logs, last_group = max(reversed(entries), key=lambda entry: entry.time_created_ns), [], ""
    for (backend, name), uses in groups.items():
        latest = uses[max(uses)]
        is_default = latest[0].process_group[1] == _DEFAULT_GROUP
        members = dump.groups.get(name) or (range(world_size) if is_default else ())
        logs.append(_log(f"{backend}:{name}:{len(uses)}", latest, members))
        if latest[-1] is last:
            last_group = logs[-1].group
    has_open_call = not last.has_returned or any(log.returned < log.numbers[-1] for log in logs)
    return RecordedCollectives(logs, last_group, has_open_call)


def _log(group: str, entries: list[_Entry], members: Iterable[int]) -> Log:
    calls: dict[CollectiveCall, int] = {}
    indexes: dict[int, int] = {}
    for entry in entries[-MAX_CALLS:]:
        call = CollectiveCall(entry.profiling_name.partition(":")[2], entry.input_sizes, entry.input_dtypes)
        indexes.setdefault(entry.collective_seq_id, calls.setdefault(call, len(calls)))
    name, description = entries[0].process_group
    title = {_DEFAULT_GROUP: "", "undefined": name, "": name}.get(description, description)
    returned = max((entry.collective_seq_id for entry in entries if entry.has_returned), default=0)
    return Log(
        group, title, rank_spans(members), tuple(calls), tuple(indexes), tuple(indexes.values()), returned
    )


def for_analyser(dump: Dump, world_size: int) -> dict[str, bytes]:
    """Returns the pickle that `torchfrtrace` reads, for each backend."""
    files = {}
    for text in dump.traces:
        trace: dict[str, Any] = msgspec.json.decode(text)
        if not (entries := trace.get("entries")):
            continue
        known = trace["pg_config"] = {name: group for name, group in trace["pg_config"].items() if name}
        for entry in entries:
            name, description = entry["process_group"] = tuple(entry["process_group"])
            ranks = dump.groups.get(name) or (range(world_size) if description == _DEFAULT_GROUP else None)
            if name not in known and ranks:  # gloo does not record its groups, and the analyser needs them
                known[name] = {"name": name, "desc": description, "ranks": str(list(ranks))}
        trace["entries"] = [entry for entry in entries if entry["process_group"][0] in known]
        files[entries[0]["profiling_name"].partition(":")[0]] = pickle.dumps(trace)
    return files
