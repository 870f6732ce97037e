"""The verbs that steer a job: `restart`, `pause`, `resume`, `stop`, `drain`, `swap` and the features' actions."""

import getpass
import os
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

import click

from elaunch.agent.control import messages as m
from elaunch.agent.declaration import Action
from elaunch.ctl.console import INCOMPLETE, abridged, note, say
from elaunch.ctl.link import Link, NoAnswer
from elaunch.ctl.roles import read_roles, role_named
from elaunch.ctl.rounds import job_in_round, poll
from elaunch.ctl.status import FAILED_NODES
from elaunch.ctl.verbs import job_verb
from elaunch.errors import ConfigError
from elaunch.launcher.roles.status import SCALE
from elaunch.parsing import quoted
from elaunch.rendezvous.protocol.policy.ranks import spares_among
from elaunch.rendezvous.protocol.records import Job, Member, Node
from elaunch.text import printable

Work = Callable[..., Awaitable[int]]

_NODES_TO_TRY = 8
_AMENDMENT_WAIT_S = 15.0


def _only_after_dashes(context: click.Context, _: click.Parameter, words: tuple[str, ...]) -> tuple[str, ...]:
    """Refuses a stray word, such as a job's id, which would otherwise go to the script."""
    after = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if len(words) > len(after):
        remedy = "Name a job with --rdzv-id, and put words for the script after --"
        raise click.UsageError(f"Got the stray word {quoted(words[0])}. {remedy}.", context)
    return words


def new_arguments(work: Work) -> Work:
    """Gives a verb the words that change the script's arguments from the next round on."""
    option = click.option("--replace", is_flag=True, help="Put WORDS in place of all the script's arguments.")
    return click.argument("words", nargs=-1, metavar="[-- WORDS]", callback=_only_after_dashes)(option(work))


async def amend(link: Link, words: tuple[str, ...], replaces: bool, rollback: str = "") -> None:
    """Has the job go on with these changes, and returns once its record has them."""
    if await link.has_roles():
        raise ConfigError(f"each role of job {link.job_id} has its own arguments. Name one with --role.")
    job, nodes = await _job_and_nodes(link)
    request = m.Amend(job.round, _who(), list(map(os.fsencode, words)), replaces, rollback)
    amended = await link.call(nodes[0], request, m.Amended)
    async for records in poll(link, _AMENDMENT_WAIT_S):
        if (now := records.job) and now.amendment and now.amendment.id == amended.id:
            if words or replaces:
                say(f"job {link.job_id} now runs {amended.command}")
            return
        if not amended.id or (now and (now.verdict or now.round != job.round)):
            raise NoAnswer(
                f"round {job.round} of job {link.job_id} ended first, and nothing was changed. Try again."
            )
    raise NoAnswer(
        f"job {link.job_id} has not confirmed the change, and may yet make it. See elaunchctl status."
    )


async def perform(link: Link, name: str, argument: str, waiting: str) -> str:
    """Has one node carry out an action, and returns what it answers. `waiting` is printed if that takes long."""
    node = (await _job_and_nodes(link))[1][0]
    request, told = m.Act(name, os.urandom(8).hex(), printable(argument)), False
    while not (acted := await link.call(node, request, m.Acted | None)):
        if not told:
            told = True
            note(waiting)
    if not acted.succeeded:
        raise NoAnswer(acted.text)
    return str(acted.text)


async def _job_and_nodes(link: Link) -> tuple[Job, Sequence[Member | Node]]:
    """Returns a job that runs or stands by, and the nodes that can steer it, the best to ask first."""
    async for records in poll(link):
        job, staying = records.job, [node for node in records.nodes if not node.leaving]
        if records.lacks_coordinator:
            break
        if job and job.standby and staying:
            last = job.round
            return job, sorted(staying, key=lambda node: (node.round != last, not link.is_local(node)))
        if job and job.phase == "running":
            break
    job = await job_in_round(link)
    if job.ending:
        raise NoAnswer(f"round {job.round} of job {link.job_id} is ending. Try again.")
    return job, sorted(job.listed, key=lambda member: not link.is_local(member))


@job_verb("job")
@new_arguments
async def restart(link: Link, words: tuple[str, ...], replace: bool) -> int:
    """Restart all workers, without spending a restart.

    WORDS after -- are added to the script's arguments, for the rest of the job.
    """
    if words or replace:
        await amend(link, words, replace)
        return 0
    job = await job_in_round(link)
    if job.ending or not await _end_round(link, job, "restart"):
        raise NoAnswer(f"round {job.round} of job {link.job_id} is ending already. See elaunchctl status.")
    say(f"job {link.job_id} is ending round {job.round} and will start anew; no restart is spent")
    return 0


def action_verb(action: Action) -> click.Command:
    command = job_verb("named")(lambda link: _act(link, action))
    command.name, command.help = action.name, action.help
    return command


async def _act(link: Link, action: Action) -> int:
    await job_in_round(link)
    say(await perform(link, action.name, "", action.waiting))
    return 0


@job_verb("job")
async def pause(link: Link) -> int:
    """Stop the workers politely, and keep the nodes until resume."""
    job = await job_in_round(link)
    if job.ending or not await _end_round(link, job, "pause"):
        raise NoAnswer(f"round {job.round} of job {link.job_id} is ending already. Try again.")
    say(f"job {link.job_id} is ending round {job.round}, and keeps its nodes until elaunchctl resume")
    return 0


@job_verb("job")
@new_arguments
async def resume(link: Link, words: tuple[str, ...], replace: bool) -> int:
    """Go on with a job that is paused, or held after a failure.

    WORDS after -- are added to the script's arguments, for the rest of the job.
    """
    async for records in poll(link):
        job = records.job
        if job and job.standby and (words or replace):
            await amend(link, words, replace)
            return 0
        if job and job.standby and await _end_standby(link, records.nodes, "resume"):
            budget = ", with a fresh budget of restarts" if job.standby.verdict else ""
            say(f"job {link.job_id} goes on{budget}")
            return 0
        if not job or not (job.standby or job.ending):
            remedy = (
                "For one of its roles, give --role" if await link.has_roles() else "See elaunchctl status"
            )
            raise NoAnswer(f"job {link.job_id} is neither held nor paused. {remedy}.")
    raise NoAnswer(f"job {link.job_id} is still stopping its workers. Try again.")


@job_verb("job")
async def stop(link: Link) -> int:
    """End the job on every node."""
    async for records in poll(link):
        job = records.job
        if job and job.verdict:
            say(f"job {link.job_id} has {job.verdict.outcome} already")
            return 0
        if records.lacks_coordinator:
            continue  # It may be moving.
        if job and job.standby and await _end_standby(link, records.nodes, "stop"):
            say(f"job {link.job_id} is ending")
            return 0
        if job and job.phase != "forming" and await _end_round(link, job, "stop"):
            say(f"job {link.job_id} is stopping")
            return 0
    if records.lacks_coordinator:
        return await _stop_without_coordinator(link, records)
    if records.problem or (job and job.phase != "forming"):
        raise NoAnswer(records.problem or f"job {link.job_id} is between rounds. Try again.")
    # Only a round can end in a verdict. The coordinator's host goes last, so that the others can say goodbye.
    replies = []
    for hosts in (False, True):
        nodes = [node for node in records.nodes if node.hosts_coordinator == hosts]
        replies += await link.call_all(nodes, m.Drain(_who()), bool)
    problems = [str(reply) for reply in replies if isinstance(reply, NoAnswer)]
    if told := len(replies) - len(problems):
        say(f"job {link.job_id} has no round to stop; {told} waiting node(s) are leaving")
    for problem in abridged(problems):
        note(problem)
    return INCOMPLETE if problems else 0


async def _stop_without_coordinator(link: Link, records: m.Records) -> int:
    members = records.job.some_members if records.job else ()
    replies = await link.call_all(members, m.ListWorkers(), m.Workers)
    silent = {
        each.id: str(reply)
        for each, reply in zip(members, replies, strict=True)
        if isinstance(reply, NoAnswer)
    }
    nodes: list[Member | Node] = [*records.nodes, *(each for each in members if each.id not in silent)]
    if not await _ask_until_one_agrees(link, nodes, m.Abandon(_who())):
        raise NoAnswer(f"job {link.job_id} has just found its coordinator again. Try again.")
    say(f"job {link.job_id} has no coordinator, and is ending on the nodes that are in reach")
    for problem in abridged([f"{problem}; if it still runs, stop it there" for problem in silent.values()]):
        note(problem)
    return INCOMPLETE if silent else 0


@job_verb(None)
@click.argument("name", metavar="NODE")
@click.option("--force", is_flag=True, help="Even if it hosts the coordinator of a job that has yet to form.")
async def drain(link: Link, name: str, force: bool) -> int:
    """Make a node leave the job, which goes on without it.

    NODE is a name, an address or an id, as status shows them.
    """
    records = await link.records()
    node = _node_named(link.job_id, records.nodes, name)
    others = [other for other in records.nodes if other is not node and other.healthy and not other.leaving]
    if node.hosts_coordinator and others and not (force or (records.job and records.job.node_count)):
        raise ConfigError(
            f"node {node.name} hosts the job's coordinator, which cannot move before the first round. "
            "Give --force to drain it all the same."
        )
    await link.call(node, m.Drain(_who()), bool)
    say(f"node {node.name} is leaving job {link.job_id}")
    if others and not node.size.fit(len(others)):
        note(
            f"the job needs {node.size.smallest} nodes and is left with {len(others)}, so it will wait for more"
        )
    return 0


@job_verb(None)
@click.argument("name", metavar="NODE")
async def swap(link: Link, name: str) -> int:
    """Put a spare in a node's place. The node leaves the job, and no restart is spent.

    NODE is a name, an address or an id, as status shows them. Without a spare, nothing changes.
    """
    await job_in_round(link)
    records = await link.records()
    job, node = records.job, _node_named(link.job_id, records.nodes, name)
    if not job or job.phase != "running" or records.problem:
        raise NoAnswer(records.problem or f"job {link.job_id} is between rounds. Try again.")
    if node.id not in {member.id for member in job.listed}:
        raise ConfigError(
            f"node {node.name} runs no workers. Give a node that has ranks in elaunchctl status."
        )
    unfit = {each["id"] for find in FAILED_NODES.values() for each in find(job)}
    if not (spares := [each for each in spares_among(job, records.nodes) if each.id not in unfit]):
        raise NoAnswer(
            f"job {link.job_id} has no spare that is ready, so nothing was changed. Start elaunch on another "
            f"node first, or go on with fewer nodes: elaunchctl drain {node.name}"
        )
    await link.call(node, m.Drain(_who()), bool)
    spare = f"node {spares[0].name}" if len(spares) == 1 else f"one of {len(spares)} spares"
    say(f"node {node.name} is leaving job {link.job_id}, and {spare} takes its place; no restart is spent")
    return 0


@job_verb(None)
@click.argument("role")
@click.argument("count", type=click.IntRange(0))
async def scale(link: Link, role: str, count: int) -> int:
    """Change how many workers or replicas a role has, without restarting the others.

    ROLE is one with restart = "worker", or with replicas. COUNT is for all nodes together.
    """
    say(
        await perform(
            link,
            SCALE,
            f"{role_named(link, await read_roles(link), role).name} {count}",
            "waiting for all nodes",
        )
    )
    return 0


def _node_named(job_id: str, nodes: list[Node], name: str) -> Node:
    wanted = name.strip().lower()
    found = [node for node in nodes if wanted in (node.id, node.name.lower())] or [
        node for node in nodes if wanted in (node.address.lower(), node.name.lower().partition(".")[0])
    ]
    if len(found) == 1:
        return found[0]
    if found:
        ids = ", ".join(node.id for node in found[:5])
        raise ConfigError(f"{len(found)} nodes go by {name}. Give the id of one ({ids}); status lists them.")
    names = printable(", ".join(node.name for node in nodes[:5]))
    if len(nodes) > 5:
        names += ", …"
    raise ConfigError(
        f"job {job_id} has no node {name}. Give a name or an id from status: {names or 'none'}."
    )


async def _end_round(link: Link, job: Job, reason: Literal["restart", "pause", "stop"]) -> bool:
    """Has any one member ask for the round's end. Returns false if those that answered are past that round."""
    members = sorted(job.listed, key=lambda member: not link.is_local(member))
    return await _ask_until_one_agrees(link, members, m.EndRound(job.round, reason, _who()))


async def _ask_until_one_agrees(link: Link, nodes: Sequence[Member | Node], request: m.NodeRequest) -> bool:
    refusals = []
    for node in nodes[:_NODES_TO_TRY]:
        try:
            if await link.call(node, request, bool):
                return True
        except NoAnswer as error:
            refusals.append(error)
    if refusals and len(refusals) == len(nodes[:_NODES_TO_TRY]):
        raise refusals[0]
    return False


async def _end_standby(link: Link, nodes: list[Node], action: Literal["resume", "stop"]) -> bool:
    """Has any one node pass the order on, and returns whether one did."""
    staying = sorted((node for node in nodes if not node.leaving), key=lambda node: not link.is_local(node))
    return await _ask_until_one_agrees(link, staying, m.EndStandby(action, _who()))


def _who() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"
