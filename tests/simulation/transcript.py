"""One short line for each event, command and job record."""

import msgspec

from elaunch.rendezvous.protocol import messages
from elaunch.rendezvous.protocol.records import Job
from elaunch.rendezvous.protocol.succession import messages as succession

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
    "lease",
    "lease_ttl_s",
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
            puts = "; ".join(_put(put.key, put.value) for put in txn.puts)
            return f"Commit {puts}" if puts else f"Read {_short(txn.reads[0])}"
        case messages.Replied(request, result, error):
            outcome = error or ("ok" if getattr(result, "succeeded", result) is not False else "refused")
            return f"{type(request).__name__}: {outcome}"
        case messages.Changed(_, entries, snapshot_at):
            keys = (_short(entry.key) if entry.value else f"{_short(entry.key)} deleted" for entry in entries)
            return f"{'Changed' if snapshot_at is None else 'Snapshot'} {', '.join(keys)}"
        case messages.Ask(member):
            return f"Ask {member.name}"
        case messages.Answered(ask, answer):
            return f"{ask.member.name} answers {answer}"
        case messages.StartRound(job, placement):
            return f"StartRound {job.round} as rank {placement.rank}"
        case messages.KeepLinks(_, members):
            return f"KeepLinks {' '.join(member.name for member in members)}"
        case messages.Asked(question):
            return f"Asked by rank {question.asker}"
        case messages.SendAnswer(asked, answer):
            return f"{answer} for rank {asked.question.asker}"
        case messages.JobChanged(job):
            return f"JobChanged to serial {job.serial}"
        case messages.Grant() | messages.KeepAlive() | messages.Revoke():
            return f"{type(what).__name__} {_tail(what.lease)}"
        case succession.Standing(member, role, ballot, replica):
            flags = " ".join(name for name in ("free", "joined", "at_endpoint") if getattr(what, name))
            return f"{member.name} {role} under {_ballot(ballot)} {flags}; {describe(replica)}"
        case succession.Replica():
            voters = (" ".join(member.name for member in each) for each in what.electorates)
            version, serial = f"{_ballot(what.ballot)}.{what.serial}", what.job and what.job.serial
            return f"replica {what.founder[:4]} {version} [{' | '.join(voters)}] job {serial}"
        case succession.Call(member, standing):
            return f"Call {member.name if member else 'the endpoint'} as {standing.role}"
        case succession.Returned(call, standing):
            return f"{call.member.name if call.member else 'the endpoint'} returns {describe(standing)}"
        case succession.Stored():
            return f"Stored {what.revision}"
        case succession.KeepLifelines(members):
            return f"KeepLifelines {' '.join(member.name for member in members)}"
        case messages.Message() if carried := getattr(what, "standing", getattr(what, "replica", None)):
            return f"{type(what).__name__} {describe(carried)}"
    return repr(what)


def _ballot(ballot):
    return f"{ballot[0]}/{ballot[1][:4]}"


def _job(job):
    parts = [f"run {_tail(job.run)} serial {job.serial}: round {job.round} {job.phase}"]
    members = f"{job.node_count} in pages" if job.roster else " ".join(member.name for member in job.listed)
    parts.append(f"[{members}] restarts {job.ledger.restarts}")
    if end := job.ending or job.last_end:
        parts.append(f"({'now' if job.ending else 'last'}: {end.reason}, {end.detail})")
    return " ".join(parts) + (f" {job.verdict}" if job.verdict else "")


def _put(key, value):
    if key.endswith("/job"):
        return _job(msgspec.json.decode(value, type=Job))
    if value is None:
        return f"delete {_short(key)}"
    if "/ranks/" in key or "/members/" in key or "/preflight/" in key:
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
