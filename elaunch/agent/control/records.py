"""Reads a job's records from its coordinator, without taking part in the job."""

from collections.abc import Sequence

from msgspec.structs import replace

from elaunch.agent.control.messages import Records
from elaunch.rendezvous.coordinators.contract import Coordinator, Entry, Txn
from elaunch.rendezvous.protocol.keys.placements import members_by_rank, read_pages
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.records import Job, Node
from elaunch.rendezvous.protocol.settings import Keys


def prefixes_of(keys: Keys) -> tuple[str, ...]:
    return keys.job, keys.live, keys.members


async def read_records(coordinator: Coordinator, keys: Keys, timeout_s: float) -> Records:
    """Reads the job and its nodes. Raises `Unreachable` or `ConfigError`."""
    result = await coordinator.commit(Txn(reads=prefixes_of(keys)), timeout_s)
    return decode_records(result.entries, keys)


def decode_records(entries: Sequence[Entry], keys: Keys) -> Records:
    """Returns the nodes in order of arrival, and the job with its members listed even if they are in pages."""
    records = Records(None, [])
    for entry in sorted(entries, key=lambda entry: entry.created):
        if entry.key == keys.job:
            records.job = decode(entry.key, entry.value or b"", Job)
        elif entry.key.startswith(keys.live):
            records.nodes.append(decode(entry.key, entry.value or b"", Node))
    if records.job and (roster := records.job.roster):
        pages = (entry for entry in entries if entry.key.startswith(keys.pages(roster.area)))
        records.job = replace(records.job, listed=tuple(members_by_rank(read_pages(pages, roster), roster)))
    return records
