"""One short line for each event, command and job record."""

import msgspec

from elaunch.rendezvous.protocol import messages
from elaunch.rendezvous.protocol.records import Job

_DULL_FIELDS = (
    "version",
    "id",
    "name",
    "size",
    "workers",
    "role",
    "address",
    "peer_port",
    "master_port",
    "store_port",
)


def describe(what):
    match what:
        case str():
            return what
        case Job():
            return _job(what)
        case messages.Say(text):
            return f'"{text}"'
        case messages.Commit(txn):
            return "Commit " + "; ".join(_put(put.key, put.value) for put in txn.puts)
        case messages.Replied(request, result, error):
            outcome = error or ("ok" if getattr(result, "succeeded", result) is not False else "refused")
            return f"{type(request).__name__}: {outcome}"
        case messages.Changed(_, entries, snapshot_at):
            keys = (_short(entry.key) + " deleted" * (entry.value is None) for entry in entries)
            return f"{'Changed' if snapshot_at is None else 'Snapshot'} {', '.join(keys)}"
        case messages.Ask(member):
            return f"Ask {member.name}"
        case messages.Answered(ask, answer):
            return f"{ask.member.name} answers {answer}"
        case messages.StartRound(job, group_rank):
            return f"StartRound {job.round} as rank {group_rank}"
        case messages.JobChanged(job):
            return f"JobChanged to serial {job.serial}"
        case messages.Grant() | messages.KeepAlive() | messages.Revoke():
            return f"{type(what).__name__} {_tail(what.lease)}"
    return repr(what)


def _job(job):
    parts = [f"run {_tail(job.run)} serial {job.serial}: round {job.round} {job.phase}"]
    parts.append(f"[{' '.join(member.name for member in job.members)}] restarts {job.ledger.restarts}")
    if end := job.ending or job.last_end:
        parts.append(f"({'now' if job.ending else 'last'}: {end.reason}, {end.detail})")
    return " ".join(parts) + (f" {job.verdict}" if job.verdict else "")


def _put(key, value):
    if key.endswith("/job"):
        return _job(msgspec.json.decode(value, type=Job))
    if value is None:
        return f"delete {_short(key)}"
    if "/ranks/" in key:
        return _short(key)
    fields = msgspec.json.decode(value)
    if fields.get("run"):
        fields["run"] = _tail(fields["run"])
    shown = (f"{name}={field}" for name, field in fields.items() if name not in _DULL_FIELDS)
    return f"{_short(key)} {' '.join(shown)}"


def _short(key):
    return "/".join(key.split("/")[-2:])[:11]


def _tail(number):
    return f"{number:x}"[-4:]
