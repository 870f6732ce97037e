"""Reads the files in which a worker leaves torch's dumps, and writes them as torch's analyser reads them."""

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from elaunch.agent.flight_recorder.records import CollectiveCall, Log
from elaunch.rendezvous.protocol.policy.restarts import rank_spans

MAX_CALLS = 1000  # of each group, which bounds what a node sends

_DEFAULT_GROUP = "default_pg"


class _Entry(msgspec.Struct, gc=False):
    pg_id: int  # counts this process's groups, so it differs between ranks
    process_group: tuple[str, str]  # a name that the members share, and a description
    collective_seq_id: int
    profiling_name: str  # as "gloo:all_reduce"
    p2p_seq_id: int = 0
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


class _PlainUnpickler(pickle.Unpickler):
    """Reads only lists, dicts, tuples, strings and numbers, so the file cannot run any code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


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

    @classmethod
    def unpickle(cls, data: bytes) -> "Dump | None":
        """Parses what torch writes when NCCL times out, or returns None if it is cut short or is something else."""
        try:
            trace = _PlainUnpickler(io.BytesIO(data)).load()
            groups = {
                name: msgspec.json.decode(group["ranks"], type=list[int])
                for name, group in trace["pg_config"].items()
            }
            for entry in trace["entries"]:
                entry.pop("frames", None)  # They share their parts in a pickle, and would be huge as JSON.
            return cls(traces=[msgspec.json.encode(trace)], groups={n: sorted(r) for n, r in groups.items()})
        except Exception:  # A damaged pickle can raise anything.
            return None


@dataclass
class RecordedCollectives:
    logs: list[Log]
    last_group: str
    open_group: str  # that of the oldest call which has not come to an end, if there is one


def collectives_of(dump: Dump, world_size: int) -> RecordedCollectives | None:
    """Returns the recorded collectives, or None if the recorder is off, is empty or has an unknown form."""
    try:
        traces = [msgspec.json.decode(trace, type=_Trace) for trace in dump.traces]
    except (msgspec.DecodeError, RecursionError):
        return None
    if not (entries := [entry for trace in traces for entry in _join_coalesced(trace.entries)]):
        return None
    # By backend and name, then by id: after destroy_process_group(), names are used again.
    groups: dict[tuple[str, str], dict[int, list[_Entry]]] = {}
    for entry in entries:
        uses = groups.setdefault((entry.profiling_name.partition(":")[0], entry.process_group[0]), {})
        uses.setdefault(entry.pg_id, []).append(entry)
    last, logs, last_group = max(reversed(entries), key=lambda entry: entry.time_created_ns), [], ""
    open_calls: list[tuple[int, str]] = []
    for (backend, name), uses in groups.items():
        key, latest, returned = f"{backend}:{name}:{len(uses)}", uses[max(uses)], 0
        if calls := [entry for entry in latest if not entry.is_p2p]:
            is_default = latest[0].process_group[1] == _DEFAULT_GROUP
            logs.append(_log(key, calls, dump.groups.get(name) or (range(world_size) if is_default else ())))
            returned = logs[-1].returned
            if calls[-1] is last:
                last_group = key
        # Collectives end in order. A send or a receive can be overtaken by those with other peers.
        open_calls += [
            (entry.time_created_ns, key)
            for entry in latest
            if not entry.has_returned and (entry.is_p2p or entry.collective_seq_id > returned)
        ]
    oldest = min(open_calls, key=lambda call: call[0], default=(0, ""))
    return RecordedCollectives(logs, last_group, oldest[1])


def _join_coalesced(entries: list[_Entry]) -> list[_Entry]:
    """Makes one entry of each batch of calls.

    NCCL's recorder gives each call of a batch an entry that never completes. It then adds one without tensors, under
    the same numbers, which has the state of the whole batch.
    """
    calls: dict[tuple[int, int, int], list[_Entry]] = {}
    joined: dict[int, _Entry] = {}
    for entry in entries:
        batch = calls.setdefault((entry.pg_id, entry.collective_seq_id, entry.p2p_seq_id), [])
        if entry.input_sizes or not entry.profiling_name.endswith("coalesced"):
            batch.append(entry)
            joined[id(entry)] = entry
        elif batch:  # or else the recorder has overwritten the calls
            for call in batch[1:]:
                joined.pop(id(call), None)
            joined[id(batch[0])] = replace(
                batch[0],
                input_sizes=tuple(sizes for call in batch for sizes in call.input_sizes),
                input_dtypes=tuple(dtype for call in batch for dtype in call.input_dtypes),
                retired=entry.has_returned,
            )
    return list(joined.values())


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
