"""Reads a job's records from its coordinator, without taking part in the job."""

from collections.abc import Iterable

from elaunch.agent.control.messages import Records
from elaunch.rendezvous.coordinators.contract import Coordinator, Entry, Txn
from elaunch.rendezvous.protocol.records import Job, Node
from elaunch.rendezvous.protocol.settings import Keys
from elaunch.rendezvous.protocol.view import decode


async def read_records(coordinator: Coordinator, keys: Keys, timeout_s: float) -> Records:
    """Raises `Unreachable` or `ConfigError`."""
    result = await coordinator.commit(Txn(reads=(keys.job, keys.live)), timeout_s)
    return decode_records(result.entries, keys)


def decode_records(entries: Iterable[Entry], keys: Keys) -> Records:
    """The nodes are in order of arrival."""
    records = Records(None, [])
    for entry in sorted(entries, key=lambda entry: entry.created):
        if entry.key == keys.job:
            records.job = decode(entry.key, entry.value or b"", Job)
        elif entry.key.startswith(keys.live):
            records.nodes.append(decode(entry.key, entry.value or b"", Node))
    return records
