"""What the commands do with a job. Each returns the exit status."""

import asyncio
import getpass
import json
import os
import socket
import sys
import time
from typing import Literal

import click

from elaunch.agent.control import messages as m
from elaunch.agent.watch import stacks
from elaunch.agent.watch.notices import printable
from elaunch.agent.watch.views import NodeView
from elaunch.errors import ConfigError
from elaunch.launcher.ctl.link import Link, NoAnswer, local_jobs
from elaunch.launcher.ctl.status import FORMAT_VERSION, read_status
from elaunch.rendezvous.protocol.records import Job, Member, Node

INCOMPLETE = 1
BETWEEN_ROUNDS_S = 3.0  # how long a command waits for a job that is restarting

_POLL_S = 0.1
_NODES_TO_TRY = 8


def note(text: str) -> None:
    click.echo(f"elaunchctl: {printable(text)}", err=True)


async def jobs(as_json: bool) -> int:
    found, silent = await local_jobs()
    rows = []
    for agents in sorted(found, key=lambda agents: agents[0].identity.job_id):
        identity = agents[0].identity
        job = identity.job
        rows.append(
            {
                "job_id": identity.job_id,
                "phase": job.phase if job else "forming",
                "round": job.round if job and job.round >= 0 else None,
                "world_size": sum(node.workers for node in job.members)
                if job and job.phase != "forming"
                else 0,
                "pids": sorted(agent.identity.pid for agent in agents),
                "command": identity.command,
                "coordinator": identity.coordinator,
            }
        )
    if as_json:
        click.echo(json.dumps({"version": FORMAT_VERSION, "jobs": rows}))
    elif rows:
        from elaunch.launcher.ctl import display

        display.show(display.make_console(), display.jobs_view(rows))
    elif not silent:
        note("no job of this user runs on this host")
    for pid in silent:
        note(f"the agent with pid {pid} does not answer; it may be stopped")
    return INCOMPLETE if silent else 0


async def status(link: Link, as_json: bool, interval_s: float | None) -> int:
    """With an interval, it goes on until the job has ended."""
    from rich.live import Live

    from elaunch.launcher.ctl import display

    console, document = display.make_console(), await read_status(link)
    live = (
        Live(console=console, auto_refresh=False)
        if interval_s and console.is_terminal and not as_json
        else None
    )
    try:
        while True:
            if live:
                live.start()
                live.update(display.status_view(document), refresh=True)
            elif as_json:
                click.echo(json.dumps(document))
            else:
                display.show(console, display.status_view(document))
                click.echo("\n" * bool(interval_s), nl=False)
            if not interval_s or document["verdict"]:
                return INCOMPLETE if document["problems"] else 0
            await asyncio.sleep(interval_s)
            try:
                document = await read_status(link)
            except NoAnswer as error:
                gone = str(error)
                break
    finally:
        if live:
            live.stop()
    note(gone)
    return 0


async def show_stacks(link: Link, rank: int | None, all_threads: bool) -> int:
    job = await _job_in_round(link)
    members = job.members if rank is None else [_member_of(job, rank)]
    replies = await link.call_all(members, m.TakeStacks(), NodeView)
    problems = [str(reply) for reply in replies if isinstance(reply, NoAnswer)]
    views = [
        v for reply in replies if isinstance(reply, NodeView) for v in reply.ranks if rank in (None, v.rank)
    ]
    if not views:
        raise NoAnswer(problems[0] if problems else f"job {link.job_id} is between rounds. Try again.")
    click.echo(printable(stacks.show(stacks.group(views), all_threads)))
    for problem in problems[:3]:
        note(problem)
    if len(problems) > 3:
        note(f"and {len(problems) - 3} more nodes")
    return INCOMPLETE if problems else 0


async def logs(link: Link, rank: int, follow: bool) -> int:
    job = await _job_in_round(link)
    member = _member_of(job, rank)
    await _copy_output(link, member, m.ReadOutput(job.round, rank), follow)
    while follow and (later := await _next_round_with(link, rank, job.round)):
        job, member = later, _member_of(later, rank)
        note(f"round {job.round}: rank {rank} is on {member.name}")
        await _copy_output(link, member, m.ReadOutput(job.round, rank), follow, first=False)
    return 0


async def _copy_output(
    link: Link, member: Member, request: m.ReadOutput, follow: bool, first: bool = True
) -> None:
    while True:
        try:
            output: m.Output = await link.call(member, request, m.Output)
        except NoAnswer as error:
            if first:
                raise
            if not await _is_running(link, request.round):
                return
            note(f"{error}; trying again")
            await asyncio.sleep(1)
            continue
        if output.skipped_bytes and not first:
            note(f"skipped {output.skipped_bytes} bytes that came too fast; --log-dir keeps all output")
        for fd, data in output.chunks:
            stream = sys.stdout.buffer if fd == 1 else sys.stderr.buffer
            stream.write(data)
            stream.flush()
        if output.ended or not follow:
            return
        first, request.after_bytes, request.wait = False, output.end_bytes, True


async def _is_running(link: Link, round: int) -> bool:
    try:
        job = (await link.records()).job
    except NoAnswer:
        return False
    return job is not None and (job.round, job.phase) == (round, "running")


async def _next_round_with(link: Link, rank: int, after: int) -> Job | None:
    """None once the job has ended."""
    pause_s = _POLL_S
    while True:
        try:
            job = (await link.records()).job
        except NoAnswer as error:
            note(str(error))
            return None
        if job and job.round > after and job.phase in ("running", "ending") and rank < _world_size(job):
            return job
        if job and job.verdict:
            return None
        await asyncio.sleep(pause_s)
        pause_s = min(1.0, pause_s * 1.5)


async def restart(link: Link) -> int:
    job = await _job_in_round(link)
    if job.ending or not await _end_round(link, job, "restart"):
        raise NoAnswer(f"round {job.round} of job {link.job_id} is ending already. See elaunchctl status.")
    click.echo(
        printable(f"job {link.job_id} is ending round {job.round} and will start anew; no restart is spent")
    )
    return 0


async def stop(link: Link) -> int:
    deadline = time.monotonic() + BETWEEN_ROUNDS_S
    while True:
        records = await link.records()
        job = records.job
        if job and job.verdict:
            click.echo(printable(f"job {link.job_id} has {job.verdict.outcome} already"))
            return 0
        if job and job.phase != "forming" and await _end_round(link, job, "stop"):
            click.echo(printable(f"job {link.job_id} is stopping"))
            return 0
        if time.monotonic() > deadline:
            break
        await asyncio.sleep(_POLL_S)
    if records.problem or (job and job.phase != "forming"):
        raise NoAnswer(records.problem or f"job {link.job_id} is between rounds. Try again.")
    # Only a round can end in a verdict. The coordinator's host goes last, so that the others can say goodbye.
    replies = []
    for hosts in (False, True):
        nodes = [node for node in records.nodes if node.hosts_coordinator == hosts]
        replies += await link.call_all(nodes, m.Drain(_who()), bool)
    problems = [str(reply) for reply in replies if isinstance(reply, NoAnswer)]
    if told := len(replies) - len(problems):
        click.echo(printable(f"job {link.job_id} has no round to stop; {told} waiting node(s) are leaving"))
    for problem in problems:
        note(problem)
    return INCOMPLETE if problems else 0


async def drain(link: Link, name: str, force: bool) -> int:
    records = await link.records()
    node = _node_named(link.job_id, records.nodes, name)
    others = [other for other in records.nodes if other is not node and other.healthy and not other.leaving]
    if node.hosts_coordinator and others and not force:
        raise ConfigError(
            f"node {node.name} hosts the job's coordinator, so the others cannot go on until an agent runs there "
            "again. Give --force to drain it all the same."
        )
    await link.call(node, m.Drain(_who()), bool)
    click.echo(printable(f"node {node.name} is leaving job {link.job_id}"))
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
    names = printable(", ".join(node.name for node in nodes[:5])) + ", …" * (len(nodes) > 5)
    raise ConfigError(
        f"job {job_id} has no node {name}. Give a name or an id from status: {names or 'none'}."
    )


async def _end_round(link: Link, job: Job, reason: Literal["restart", "stop"]) -> bool:
    """Any one member can ask for it. False when those that answered are past that."""
    refusals = []
    members = sorted(job.members, key=lambda member: not link.is_local(member))[:_NODES_TO_TRY]
    for member in members:
        try:
            if await link.call(member, m.EndRound(job.round, reason, _who()), bool):
                return True
        except NoAnswer as error:
            refusals.append(error)
    if len(refusals) == len(members):
        raise refusals[0]
    return False


async def _job_in_round(link: Link) -> Job:
    deadline = time.monotonic() + BETWEEN_ROUNDS_S
    while True:
        job = (await link.records()).job
        if job and job.verdict:
            raise NoAnswer(f"job {link.job_id} has {job.verdict.outcome}. If it had a --log-dir, look there.")
        if job and job.phase != "forming":
            return job
        if time.monotonic() > deadline:
            raise NoAnswer(
                f"job {link.job_id} runs no workers: it is waiting for nodes. See elaunchctl status."
            )
        await asyncio.sleep(_POLL_S)


def _world_size(job: Job) -> int:
    return sum(member.workers for member in job.members)


def _member_of(job: Job, rank: int) -> Member:
    end = 0
    for member in job.members:
        end += member.workers
        if rank < end:
            return member
    raise ConfigError(f"round {job.round} has no rank {rank}. Give --rank from 0 to {end - 1}.")


def _who() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"
