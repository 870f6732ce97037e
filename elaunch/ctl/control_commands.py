"""The verbs that steer a job: `restart`, `pause`, `resume`, `stop`, `drain` and the features' actions."""

import getpass
import os
import socket
from collections.abc import Sequence
from typing import Literal

import click

from elaunch.agent.control import messages as m
from elaunch.agent.declaration import Action
from elaunch.ctl.console import INCOMPLETE, abridged, note, say
from elaunch.ctl.link import Link, NoAnswer
from elaunch.ctl.rounds import job_in_round, poll
from elaunch.ctl.verbs import job_verb
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.records import Job, Member, Node
from elaunch.text import printable

_NODES_TO_TRY = 8


@job_verb
async def restart(link: Link) -> int:
    """Restart all workers, without spending a restart."""
    job = await job_in_round(link)
    if job.ending or not await _end_round(link, job, "restart"):
        raise NoAnswer(f"round {job.round} of job {link.job_id} is ending already. See elaunchctl status.")
    say(f"job {link.job_id} is ending round {job.round} and will start anew; no restart is spent")
    return 0


def action_verb(action: Action) -> click.Command:
    command = job_verb(lambda link: _act(link, action))
    command.name, command.help = action.name, action.help
    return command


async def _act(link: Link, action: Action) -> int:
    job = await job_in_round(link)
    member = min(job.listed, key=lambda member: not link.is_local(member))
    request, told = m.Act(action.name, os.urandom(8).hex()), False
    while not (acted := await link.call(member, request, m.Acted | None)):
        if not told:
            told = True
            note(action.waiting)
    if not acted.succeeded:
        raise NoAnswer(acted.text)
    say(acted.text)
    return 0


@job_verb
async def pause(link: Link) -> int:
    """Stop the workers politely, and keep the nodes until resume."""
    job = await job_in_round(link)
    if job.ending or not await _end_round(link, job, "pause"):
        raise NoAnswer(f"round {job.round} of job {link.job_id} is ending already. Try again.")
    say(f"job {link.job_id} is ending round {job.round}, and keeps its nodes until elaunchctl resume")
    return 0


@job_verb
async def resume(link: Link) -> int:
    """Go on with a job that is paused, or held after a failure."""
    async for records in poll(link):
        job = records.job
        if job and job.standby and await _end_standby(link, records.nodes, "resume"):
            budget = ", with a fresh budget of restarts" if job.standby.verdict else ""
            say(f"job {link.job_id} goes on{budget}")
            return 0
        if not job or not (job.standby or job.ending):
            raise NoAnswer(f"job {link.job_id} is neither held nor paused. See elaunchctl status.")
    raise NoAnswer(f"job {link.job_id} is still stopping its workers. Try again.")


@job_verb
async def stop(link: Link) -> int:
    """End the job on every node."""
    async for records in poll(link):
        job = records.job
        if job and job.verdict:
            say(f"job {link.job_id} has {job.verdict.outcome} already")
            return 0
        if job and job.standby and await _end_standby(link, records.nodes, "stop"):
            say(f"job {link.job_id} is ending")
            return 0
        if job and job.phase != "forming" and await _end_round(link, job, "stop"):
            say(f"job {link.job_id} is stopping")
            return 0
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


@job_verb
@click.argument("name", metavar="NODE")
@click.option("--force", is_flag=True, help="Even if it hosts the job's coordinator.")
async def drain(link: Link, name: str, force: bool) -> int:
    """Make a node leave the job, which goes on without it.

    NODE is a name, an address or an id, as status shows them.
    """
    records = await link.records()
    node = _node_named(link.job_id, records.nodes, name)
    others = [other for other in records.nodes if other is not node and other.healthy and not other.leaving]
    if node.hosts_coordinator and others and not force:
        raise ConfigError(
            f"node {node.name} hosts the job's coordinator, so the others cannot go on until an agent runs there "
            "again. Give --force to drain it all the same."
        )
    await link.call(node, m.Drain(_who()), bool)
    say(f"node {node.name} is leaving job {link.job_id}")
    if others and not node.size.fit(len(others)):
        note(
            f"the job needs {node.size.smallest} nodes and is left with {len(others)}, so it will wait for more"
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
