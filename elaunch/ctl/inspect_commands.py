"""`jobs`, `status` and `stacks`. Each returns the exit status."""

import asyncio
import json

import click

from elaunch.agent.control import messages as m
from elaunch.agent.inspection import stacks
from elaunch.agent.inspection.views import NodeView
from elaunch.ctl.console import INCOMPLETE, abridged, note, say
from elaunch.ctl.link import Link, NoAnswer, local_jobs
from elaunch.ctl.rounds import job_in_round, member_of
from elaunch.ctl.status import FORMAT_VERSION, read_status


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
                "world_size": job.world_size if job and job.phase != "forming" else 0,
                "pids": sorted(agent.identity.pid for agent in agents),
                "command": identity.command,
                "coordinator": identity.coordinator,
            }
        )
    if as_json:
        click.echo(json.dumps({"version": FORMAT_VERSION, "jobs": rows}))
    elif rows:
        from elaunch.ctl import render

        render.show(render.make_console(), render.jobs_view(rows))
    elif not silent:
        note("no job of this user runs on this host")
    for pid in silent:
        note(f"the agent with pid {pid} does not answer; it may be stopped")
    return INCOMPLETE if silent else 0


async def status(link: Link, as_json: bool, interval_s: float | None) -> int:
    """With an interval, it goes on until the job has ended."""
    from rich.live import Live

    from elaunch.ctl import render

    console, document = render.make_console(), await read_status(link)
    live = (
        Live(console=console, auto_refresh=False)
        if interval_s and console.is_terminal and not as_json
        else None
    )
    try:
        while True:
            if live:
                live.start()
                live.update(render.status_view(document), refresh=True)
            elif as_json:
                click.echo(json.dumps(document))
            else:
                render.show(console, render.status_view(document))
                if interval_s:
                    click.echo()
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
    job = await job_in_round(link)
    members = job.listed if rank is None else [member_of(job, rank)]
    replies = await link.call_members(members, m.TakeStacks(), NodeView)
    problems = [str(reply) for reply in replies if isinstance(reply, NoAnswer)]
    views = [
        v for reply in replies if isinstance(reply, NodeView) for v in reply.ranks if rank in (None, v.rank)
    ]
    if not views:
        raise NoAnswer(problems[0] if problems else f"job {link.job_id} is between rounds. Try again.")
    say(stacks.show(stacks.group(views), all_threads))
    for problem in abridged(problems):
        note(problem)
    return INCOMPLETE if problems else 0
