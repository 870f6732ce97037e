"""Finds a job, and calls its agents: through one on this host if there is one, else over TCP."""

import asyncio
import contextlib
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from elaunch import codec
from elaunch.agent.control import messages as m
from elaunch.agent.control.address import VERB, local_addresses
from elaunch.agent.control.local_calls import call_local
from elaunch.agent.control.records import read_records
from elaunch.agent.features import FEATURES
from elaunch.agent.found_secret import home_folder
from elaunch.ctl.console import note
from elaunch.errors import ConfigError
from elaunch.launcher.translate import DEFAULT_MASTER_ADDR, Flags, embedded_without_endpoint, rendezvous_of
from elaunch.net.calls import PeerError, Peers, call_each
from elaunch.net.channel import WrongSecret
from elaunch.net.handshake import FoundSecret
from elaunch.rendezvous import RendezvousParameters
from elaunch.rendezvous.config import BACKENDS, Plan, make_plan
from elaunch.rendezvous.coordinators.contract import Unreachable
from elaunch.rendezvous.moving import MovingCoordinator
from elaunch.rendezvous.protocol.records import Member, Node, peer_endpoint
from elaunch.secret_file import NotPrivate, secret_in

_IDENTIFY_TIMEOUT_S = 5.0
_MEMBERS_TIMEOUT_S = 2.0
_NEEDS_TOKEN = (
    "Give the job's secret as ELAUNCH_TOKEN or --token-file, or its folder if it was given none, "
    "or run elaunchctl on one of its nodes"
)


class NoAnswer(PeerError):
    """The job, or one of its nodes, could not be reached or turned the request down."""


class LocalAgent(NamedTuple):
    address: str
    identity: m.Identity


class Link(ABC):
    def __init__(self, job_id: str) -> None:
        self.job_id = job_id
        self.first_rank = 0  # A worker that restarts alone is a job of one, with its rank in the role.

    async def has_roles(self) -> bool:
        """Returns whether the job's agents leave the workers to the agents of units."""
        records = await self.records()
        nodes: Sequence[Member | Node] = records.nodes or (records.job.some_members if records.job else ())
        return any(not node.workers for node in nodes)

    async def records(self) -> m.Records:
        """Reads the job's records. If the way to an embedded coordinator is cut here, a member may still have one."""
        records = await self._records()
        if not records.job or not (records.lacks_coordinator or (records.problem and not records.nodes)):
            return records
        members = records.job.some_members
        calls = [asyncio.ensure_future(self.call_all([each], m.ReadRecords(), m.Records)) for each in members]
        try:
            with contextlib.suppress(TimeoutError):
                for call in asyncio.as_completed(calls, timeout=_MEMBERS_TIMEOUT_S):
                    [theirs] = await call
                    if isinstance(theirs, m.Records) and theirs.job and not theirs.problem:
                        theirs.problem_here = records.problem
                        return theirs
        finally:
            for each in calls:
                each.cancel()
        return records

    @abstractmethod
    async def _records(self) -> m.Records: ...

    @abstractmethod
    async def _call(self, node: Member | Node, request: m.ForNode, reply_type: Any) -> Any: ...

    def is_local(self, node: Member | Node) -> bool:
        return False

    async def call(self, node: Member | Node, request: m.NodeRequest, reply_type: Any) -> Any:
        try:
            return await self._call(node, m.ForNode(node.id, request), reply_type)
        except NoAnswer as error:
            raise NoAnswer(f"node {node.name}: {error}") from None

    async def call_all(
        self, nodes: Sequence[Member | Node], request: m.NodeRequest, reply_type: Any
    ) -> list[Any]:
        """Calls each node, and returns the replies in order, with a `NoAnswer` for a node that gave none."""
        return await call_each(nodes, lambda node: self.call(node, request, reply_type))

    async def call_members(
        self, members: Sequence[Member], request: m.ListWorkers | m.TakeStacks, reply_type: Any
    ) -> list[Any]:
        """Does what `call_all` does through the round's tree, and asks directly only those that it leaves out."""
        replies: dict[str, Any] = {}
        if len(members) > 1:
            entry = next(filter(self.is_local, members), None) or random.choice(members)
            with contextlib.suppress(NoAnswer, codec.Malformed):
                tree: m.RoundReplies = await self.call(entry, m.AskRound(request), m.RoundReplies)
                for node, reply in tree.by_node.items():
                    replies[node] = codec.decode(reply, reply_type)
                for gap in tree.gaps:
                    for member in members[gap.rank : gap.rank + 1]:
                        if member.name == gap.name and not gap.between_rounds:
                            replies.setdefault(member.id, NoAnswer(f"node {gap.name}: no answer ({gap.why})"))
        rest = [member for member in members if member.id not in replies]
        replies |= zip(
            (member.id for member in rest), await self.call_all(rest, request, reply_type), strict=True
        )
        return [replies[member.id] for member in members]


class _LocalLink(Link):
    def __init__(self, agents: list[LocalAgent]) -> None:
        super().__init__(agents[0].identity.job_id)
        self._addresses = {agent.identity.node.id: agent.address for agent in agents}
        self._has_roles = not agents[0].identity.node.workers

    async def has_roles(self) -> bool:
        return self._has_roles

    def is_local(self, node: Member | Node) -> bool:
        return node.id in self._addresses

    async def _records(self) -> m.Records:
        records: m.Records = await self._call_any(m.ReadRecords(), m.Records)
        return records

    async def _call(self, node: Member | Node, request: m.ForNode, reply_type: Any) -> Any:
        if not self.is_local(node):
            return await self._call_any(m.Relay(node.address, node.peer_port, request), reply_type)
        try:
            return await call_local_agent(self._addresses[node.id], request, reply_type)
        except OSError:
            raise NoAnswer("its agent has ended or does not answer") from None

    async def _call_any(self, request: object, reply_type: Any) -> Any:
        for address in self._addresses.values():
            with contextlib.suppress(OSError):
                return await call_local_agent(address, request, reply_type)
        raise NoAnswer(f"the agent of job {self.job_id} on this host has ended or does not answer")


class _RemoteLink(Link):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.settings.job_id)
        self._plan = plan
        self._coordinator = plan.open_coordinator(lambda _: None)
        self._peers = Peers(plan.secret, lambda _: None)

    async def _records(self) -> m.Records:
        settings = self._plan.settings
        try:
            records = await read_records(self._coordinator, settings.keys, m.CALL_TIMEOUT_S)
        except Unreachable as error:
            problem = f"cannot reach {settings.coordinator} ({error})"
            node = self._coordinator.at_endpoint if isinstance(self._coordinator, MovingCoordinator) else None
            if node and node.replica and node.replica.job:
                return m.Records(node.replica.job, [], problem, lacks_coordinator=not node.in_touch)
            moved = ", or its coordinator may have moved to another node" if settings.movable else ""
            raise NoAnswer(f"{problem}. The job may have ended{moved}; if not, check the flags.") from None
        except ConfigError as error:
            if isinstance(error.__context__, WrongSecret):
                raise NoAnswer(f"{settings.coordinator} {self._secret_problem()}.") from None
            raise
        if not records.job and not records.nodes:
            raise NoAnswer(f"{settings.coordinator} knows no job {self.job_id}. Check --rdzv-id.")
        return records

    async def _call(self, node: Member | Node, request: m.ForNode, reply_type: Any) -> Any:
        endpoint = peer_endpoint(node)
        try:
            return await self._peers.call(endpoint, VERB, request, reply_type, m.CALL_TIMEOUT_S)
        except WrongSecret:
            raise NoAnswer(f"it {self._secret_problem()}") from None
        except OSError as error:
            raise NoAnswer(f"no answer from {endpoint} ({str(error) or 'timed out'})") from None
        except PeerError as error:
            raise NoAnswer(str(error)) from None

    def _secret_problem(self) -> str:
        if self._plan.secret:
            return f"has another secret than the one given, or none. {_NEEDS_TOKEN}"
        return f"asks for a secret. {_NEEDS_TOKEN}"

    async def close(self) -> None:
        await self._peers.close()
        await self._coordinator.close()


async def call_local_agent(address: str, request: object, reply_type: Any) -> Any:
    """Calls the agent at a local address. Raises `OSError` or `NoAnswer`."""
    try:  # A relay has a shorter time-out, since it says better what went wrong.
        body = await call_local(address, request, m.CALL_TIMEOUT_S + 2)
    except PeerError as error:
        raise NoAnswer(str(error)) from None
    try:
        return codec.decode(body, reply_type)
    except codec.Malformed as malformed:
        raise NoAnswer(
            f"its reply is malformed ({malformed}). Use the job's own version of elaunch"
        ) from None


async def local_jobs() -> tuple[list[list[LocalAgent]], list[str]]:
    """Returns this user's agents on this host by job, and the pids of those that do not answer."""
    silent = []

    async def identify(address: str) -> LocalAgent | None:
        try:
            async with asyncio.timeout(_IDENTIFY_TIMEOUT_S):
                return LocalAgent(address, await call_local_agent(address, m.Identify(), m.Identity))
        except (TimeoutError, NoAnswer):
            silent.append(address.rpartition("/")[2].partition(".")[0])
        except OSError:
            pass  # it has just ended
        return None

    agents = [agent for agent in await asyncio.gather(*map(identify, local_addresses())) if agent]
    jobs: dict[object, list[LocalAgent]] = {}
    runs = {(a.identity.job_id, a.identity.coordinator): a.identity.job.run for a in agents if a.identity.job}
    for agent in agents:
        identity = agent.identity
        # Nodes may spell their coordinator differently, and one that has just come knows no run yet.
        named = identity.job_id, identity.coordinator
        jobs.setdefault(identity.job.run if identity.job else runs.get(named, named), []).append(agent)
    return list(jobs.values()), silent


@contextlib.asynccontextmanager
async def open_link(flags: Flags) -> AsyncIterator[Link]:
    plan = _plan(flags)
    jobs, silent = await local_jobs()
    job_id = plan.settings.job_id if plan else (flags["rdzv_id"] or "").strip()
    matches = [
        agents
        for agents in jobs
        if job_id in ("", agents[0].identity.job_id)
        and (not plan or any(agent.identity.coordinator == plan.settings.coordinator for agent in agents))
    ]
    # An agent that is frozen may belong to the job that the user means, so no other is taken in its place.
    if len(matches) == 1 and (job_id or not silent):
        yield _LocalLink(matches[0])
    elif plan:
        link = _RemoteLink(plan if plan.secret else await _with_found_secret(plan, flags))
        try:
            yield link
        finally:
            await link.close()
    else:
        raise _no_single_job(job_id, jobs, matches, silent)


async def _with_found_secret(plan: Plan, flags: Flags) -> Plan:
    """Returns the plan with the secret that the job has made for itself, if this user can read that."""
    shared = filter(None, (feature.shared_folder for feature in FEATURES))
    for folder in filter(
        None, [*(each.for_secret(flags.get(each.option)) for each in shared), home_folder()]
    ):
        try:
            secret = secret_in(folder, make=False)
        except (NotPrivate, OSError) as error:
            note(f"cannot read a secret in {folder}: {error}")
            continue
        if secret and await _is_secret_of_job(
            found := plan.with_secret(FoundSecret(secret, plan.settings.job_id))
        ):
            return found
    return plan


async def _is_secret_of_job(plan: Plan) -> bool:
    link = _RemoteLink(plan)
    try:
        records = await link.records()
    except NoAnswer:
        return False  # The next try, without this secret, reports what is wrong.
    finally:
        await link.close()
    return (records.job or records.nodes[0]).token_mark == plan.settings.token_mark


def _no_single_job(
    job_id: str, jobs: list[list[LocalAgent]], matches: list[list[LocalAgent]], silent: list[str]
) -> Exception:
    names = ", ".join(sorted(agents[0].identity.job_id for agents in matches or jobs))
    if len(matches) > 1:
        choose = "its --rdzv-endpoint too" if job_id else "--rdzv-id"
        return ConfigError(f"{len(matches)} jobs run on this host ({names}). Choose one with {choose}.")
    if silent:
        others = f" To mean another job ({names}), give --rdzv-id." if names else ""
        return NoAnswer(f"the agent with pid {', '.join(silent)} does not answer; it may be stopped.{others}")
    job, others = f"job {job_id}" if job_id else "job", f", only {names}" if names else ""
    return NoAnswer(
        f"no {job} of this user runs on this host{others}. "
        "For a job elsewhere, give its --rdzv-backend, --rdzv-endpoint and --rdzv-id."
    )


def _plan(flags: Flags) -> Plan | None:
    """Returns the way to the job's coordinator, or None if the flags name none."""
    backend, endpoint, job_id, conf = rendezvous_of(flags)
    no_master = (flags["master_addr"], flags["master_port"]) == (DEFAULT_MASTER_ADDR, None)
    if no_master and embedded_without_endpoint(flags):
        return None
    if backend not in BACKENDS:
        raise ConfigError(
            f"elaunchctl cannot find a job through the back end {backend}. "
            "Run it on one of the job's nodes, without --rdzv-backend and --rdzv-endpoint."
        )
    # A size of 1 would mean a private coordinator.
    params = RendezvousParameters(backend, endpoint, job_id, 1, 2)
    params.config = conf | {"is_host": "false"}
    params.config.pop("rank", None)
    return make_plan(params)
