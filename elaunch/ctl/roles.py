"""Finds the units of a job of roles. Each is a job of its own, whose agents are reached through the job's."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from elaunch import codec
from elaunch.agent.control import messages as m
from elaunch.ctl.link import Link, LocalAgent, NoAnswer, call_local_agent
from elaunch.errors import ConfigError
from elaunch.launcher.roles.status import NAME, RolesStatus, RoleStatus, UnitStatus
from elaunch.net.calls import call_each
from elaunch.parsing import quoted
from elaunch.rendezvous.protocol.records import Member, Node

# What a verb does in a job of roles when it is given no --role. It is about the whole job, or runs for all units, or
# needs a role to be named, or needs one unit.
Default = Literal["job", "all", "named", "one"]

_NODES_TO_ASK = 8


class _UnitLink(Link):
    def __init__(self, job: Link, role: RoleStatus, unit: UnitStatus, nodes: Sequence[Node]) -> None:
        super().__init__(f"{job.job_id}.{unit.name}")
        self.first_rank = unit.index if role.restart == "worker" else 0
        self._job, self._unit = job, unit
        self._nodes = [node for node in nodes if node.id in {seat.node_id for seat in unit.nodes}]

    async def has_roles(self) -> bool:
        return False

    async def _records(self) -> m.Records:
        records: m.Records = await self._call_any(m.ReadRecords(), m.Records)
        return records

    async def _call(self, node: Member | Node, request: m.ForNode, reply_type: Any) -> Any:
        return await self._call_any(m.Relay(node.address, node.peer_port, request), reply_type)

    async def _call_any(self, request: object, reply_type: Any) -> Any:
        problem = NoAnswer(f"{self._unit.name} runs on no node: its state is {self._unit.state}")
        for node in self._nodes[:_NODES_TO_ASK]:
            try:
                return await self._job.call(node, m.ForUnit(self._unit.name, codec.raw(request)), reply_type)
            except NoAnswer as error:
                problem = error
        raise problem


def roles_in(replies: Sequence[m.Workers | NoAnswer]) -> Sequence[RoleStatus]:
    """Returns the roles as the nodes of the latest round know them."""
    known = [each for each in replies if isinstance(each, m.Workers) and each.statuses.get(NAME)]
    latest = max(known, key=lambda each: each.round, default=None)
    return msgspec.convert(latest.statuses[NAME], RolesStatus).roles if latest else ()


async def count_workers(agent: LocalAgent) -> int:
    """Returns how many workers a job of roles has on all nodes, or 0 if its agent has just ended."""
    try:
        reply = await call_local_agent(agent.address, m.ListWorkers(), m.Workers)
    except (OSError, NoAnswer):
        return 0
    return sum(role.workers for role in roles_in([reply]))


async def read_roles(link: Link) -> Sequence[RoleStatus]:
    if not await link.has_roles():
        raise ConfigError(f"job {link.job_id} has no roles of its own, since it was started without --job.")
    nodes = sorted((await link.records()).nodes, key=lambda node: (-node.round, not link.is_local(node)))
    problem = NoAnswer(f"job {link.job_id} has not started its roles yet. See elaunchctl status.")
    for node in nodes[:_NODES_TO_ASK]:
        try:
            if roles := roles_in([await link.call(node, m.ListWorkers(), m.Workers)]):
                return roles
        except NoAnswer as error:
            problem = error
    raise problem


def role_named(link: Link, roles: Sequence[RoleStatus], name: str) -> RoleStatus:
    found = [role for role in roles if role.name == name] or [
        r for r in roles if r.name.lower() == name.lower()
    ]
    if not found:
        raise ConfigError(f"job {link.job_id} has no role {quoted(name)}. Choose from {_names(roles)}.")
    return found[0]


async def links_for(link: Link, wanted: str | None, rank: int | None, default: Default) -> list[Link]:
    """Returns the links that a verb is to use, which is just the job's if it has no roles."""
    if wanted is None and (default == "job" or not await link.has_roles()):
        return [link]
    if wanted is not None and not await link.has_roles():
        own = {node.role for node in (await link.records()).nodes}
        if own == {wanted.strip()}:
            return [link]
    roles, index = await read_roles(link), ""
    if wanted is not None:
        name, _, index = wanted.strip().partition(":")
        roles = [role_named(link, roles, name)]
    elif len(roles) > 1 and (default != "all" or rank is not None):
        raise ConfigError(f"job {link.job_id} has several roles. Give --role one of {_names(roles)}.")
    units = [
        (role, unit)
        for role in roles
        for unit in role.units
        if index in ("", str(unit.index)) and (role.restart != "worker" or rank in (None, unit.index))
    ]
    if not units:
        raise ConfigError(f"role {roles[0].name} has no number {index or rank}. See elaunchctl status.")
    running = [pair for pair in units if pair[1].nodes] or units[:1]
    nodes = (await link.records()).nodes
    return [_UnitLink(link, *pair, nodes) for pair in (running[:1] if default == "one" else running)]


async def workers_of(
    link: Link, roles: Sequence[RoleStatus], nodes: Sequence[Member]
) -> list[dict[str, Any]]:
    """Returns the status of each unit's workers. A unit whose agent is starting or ending has none."""
    by_id = {node.id: node for node in nodes}
    seats = [
        (role, unit, by_id[seat.node_id])
        for role in roles
        for unit in role.units
        for seat in unit.nodes
        if seat.node_id in by_id
    ]
    replies = await call_each(seats, lambda seat: link.call(seat[2], m.ListWorkers(seat[1].name), m.Workers))
    return [
        msgspec.to_builtins(worker)
        | {"node": node.name, "node_id": node.id, "role": role.name, "unit": unit.name}
        for (role, unit, node), reply in zip(seats, replies, strict=True)
        if isinstance(reply, m.Workers)
        for worker in reply.workers
    ]


async def link_to_only_unit(link: Link, roles: Sequence[RoleStatus]) -> Link | None:
    """Returns the link to a job's one role, if that is one world."""
    if len(roles) != 1 or roles[0].restart == "worker" or roles[0].replicas or not roles[0].units:
        return None
    return _UnitLink(link, roles[0], roles[0].units[0], (await link.records()).nodes)


def _names(roles: Sequence[RoleStatus]) -> str:
    return ", ".join(role.name for role in roles)
