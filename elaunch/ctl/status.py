"""A job's status, as the document that `status --json` prints."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import msgspec

from elaunch.agent.control import messages as m
from elaunch.agent.features import FEATURES, STATUSES
from elaunch.ctl.link import Link, NoAnswer
from elaunch.ctl.roles import link_to_only_unit, roles_in, workers_of
from elaunch.rendezvous.protocol.records import Job, Member, Node, RoundEnd

FORMAT_VERSION = 1

FAILED_NODES = {check: find for feature in FEATURES for check, find in feature.failed_nodes.items()}

_NODES_TO_ASK = 8
# A job of one role shows these as that role has them, like a job without roles.
_OF_THE_ONLY_UNIT = ("round", "refused_sizes", "last_end", "last_failure", *STATUSES)

Document = dict[str, Any]


async def read_status(link: Link) -> Document:
    records = await link.records()
    job, live = records.job, {node.id: node for node in records.nodes}
    lacks_coordinator = records.lacks_coordinator
    members = job.listed if job and (job.phase in ("running", "ending") or lacks_coordinator) else ()
    replies = await link.call_members(members, m.ListWorkers(), m.Workers)
    nodes, workers, problems = [], [], list(filter(None, [records.problem, records.problem_here]))
    restarts_left = job.restarts_left(job.clock_s) if job else None
    for group_rank, (member, reply) in enumerate(zip(members, replies, strict=True)):
        node = live.pop(member.id, None)
        state = _member_state(node, reply, lacks_coordinator)
        nodes.append(_node(member, node, state) | {"group_rank": group_rank})
        if isinstance(reply, NoAnswer):
            problems.append(str(reply))
        elif job and reply.round == job.round:
            restarts_left = reply.restarts_left
            place = {"node": member.name, "node_id": member.id, "role": member.role}
            workers += [msgspec.to_builtins(worker) | place for worker in reply.workers]
    roles = roles_in(
        replies or await link.call_all(_without_workers(records.nodes), m.ListWorkers(), m.Workers)
    )
    workers += await workers_of(link, roles, members)
    failed = {check: find(job) if job else [] for check, find in FAILED_NODES.items()}
    others = [
        _node(node, node, _outsider_state(node, failed, bool(members) and not lacks_coordinator))
        for node in live.values()
    ]
    size = job.size if job else records.nodes[0].size
    phase, runs_workers = job.phase if job else "forming", bool(members)
    if lacks_coordinator:  # Any workers that are left are about to be killed, unless it is back at once.
        runs_workers = any(worker["state"] != "exited" for worker in workers)
        phase = "ending" if runs_workers else "forming"
    status = {
        "version": FORMAT_VERSION,
        "time": time.time(),
        "job_id": link.job_id,
        "phase": phase,
        "lacks_coordinator": lacks_coordinator,
        "round": job.round if job and job.round >= 0 else None,
        "world_size": (job.world_size or len(workers)) if job and runs_workers else 0,
        "min_nodes": size.min_nodes,
        "max_nodes": size.max_nodes,
        "allowed_sizes": list(size.allowed) or None,
        "refused_sizes": sorted(job.sizes.refused) if job else [],
        "restarts": job.ledger.restarts if job else 0,
        "restarts_left": restarts_left,
        "max_restarts": job.budget.max_restarts if job else None,
        "roles": msgspec.to_builtins(roles),
        "nodes": nodes,
        "spares": others,
        "workers": workers,
        "ending": job.ending.detail if job and job.ending else None,
        "standby": _standby(job),
        **await _statuses(link, replies, records.nodes),
        **failed,
        "last_end": _last_end(job),
        "last_failure": _last_failure(job, await _remembered_failure(link, job, members, replies)),
        "verdict": msgspec.structs.asdict(job.verdict) if job and job.verdict else None,
        "problems": problems,
    }
    if roles:
        for name in ("restarts", "restarts_left", "max_restarts"):
            status[name] = sum(getattr(role, name) for role in roles)
    if unit := await link_to_only_unit(link, roles):
        with contextlib.suppress(NoAnswer):  # Its agent is starting or ending.
            own = await read_status(unit)
            status |= {name: own[name] for name in _OF_THE_ONLY_UNIT}
            status["standby"] = status["standby"] or own["standby"]
    return status


def _without_workers(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes[:_NODES_TO_ASK] if not node.workers]


def _node(place: Member | Node, node: Node | None, state: str) -> Document:
    return {
        "name": place.name,
        "id": place.id,
        "address": place.address,
        "role": place.role,
        "workers": place.workers,
        "state": state,
        "hosts_coordinator": bool(node and node.hosts_coordinator),
    }


def _member_state(node: Node | None, reply: m.Workers | NoAnswer, lacks_coordinator: bool) -> str:
    if isinstance(reply, NoAnswer):
        return "no answer"
    if lacks_coordinator and all(worker.state == "exited" for worker in reply.workers):
        return "waiting"
    if node and node.leaving:
        return "leaving"
    return "finished" if reply.workers and all(w.exitcode == 0 for w in reply.workers) else "running"


def _outsider_state(node: Node, failed: dict[str, list[Document]], job_runs: bool) -> str:
    if node.leaving:
        return "leaving"
    if not node.healthy:
        return "unhealthy"
    for check, nodes in failed.items():
        if any(each["id"] == node.id for each in nodes):
            return f"failed {check}"
    return "resting" if node.resting else "spare" if job_runs else "waiting"


def _standby(job: Job | None) -> Document | None:
    if not job or not job.standby:
        return None
    failure = job.last_end.failure if job.last_end and job.standby.verdict else None
    until = failure.timestamp + (job.budget.hold_s or 0) if failure else None
    return {"state": job.standby.state, "why": job.standby.why, "until": until}


async def _statuses(link: Link, replies: list[m.Workers | NoAnswer], nodes: list[Node]) -> Document:
    """Returns the features' statuses. A round's members agree, and without one, those of the latest know best."""
    replies = replies or await link.call_all(nodes[:_NODES_TO_ASK], m.ListWorkers(), m.Workers)
    answers = sorted((each for each in replies if isinstance(each, m.Workers)), key=lambda each: -each.round)
    return {
        name: next(filter(None, (each.statuses.get(name) for each in answers)), None) for name in STATUSES
    }


def _last_end(job: Job | None) -> Document | None:
    end = job.last_end if job else None
    return {"round": end.round, "reason": end.reason, "detail": end.detail} if end else None


def _last_failure(job: Job | None, remembered: RoundEnd | None) -> Document | None:
    end = job.last_end if job and job.last_end and job.last_end.failure else remembered
    if not end or not (failure := end.failure):
        return None
    fields = ("rank", "host", "pid", "exitcode", "timestamp", "summary", "detail")
    return {"round": end.round} | {name: getattr(failure, name) for name in fields}


async def _remembered_failure(
    link: Link, job: Job | None, members: Sequence[Member], replies: list[m.Workers | NoAnswer]
) -> RoundEnd | None:
    """Asks a member for the last failure, if the job's record has replaced it with a later resize."""
    known = {
        r.failed_round: member for member, r in zip(members, replies, strict=True) if isinstance(r, m.Workers)
    }
    if max(known, default=-1) < 0 or (job and job.last_end and job.last_end.failure):
        return None
    try:
        end: RoundEnd | None = await link.call(known[max(known)], m.RecallFailure(), RoundEnd | None)
    except NoAnswer:
        return None
    return end
