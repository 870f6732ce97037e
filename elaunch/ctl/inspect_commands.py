"""The verbs that look at jobs: `jobs`, `status` and `stacks`."""

import asyncio
import json

import click

from elaunch.agent.control import messages as m
from elaunch.agent.inspection.stacks import group, show
from elaunch.agent.inspection.views import NodeView
from elaunch.ctl.console import INCOMPLETE, abridged, note, say
from elaunch.ctl.link import Link, NoAnswer, local_jobs
from elaunch.ctl.roles import count_workers
from elaunch.ctl.rounds import job_in_round, member_of
from elaunch.ctl.status import FORMAT_VERSION, read_status
from elaunch.ctl.verbs import job_verb, verb


@verb
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")
async def jobs(as_json: bool) -> int:
    """List your jobs on this host."""
    found, silent = await local_jobs()
    rows = []
    for agents in sorted(found, key=lambda agents: agents[0].identity.job_id):
        identity = agents[0].identity
        job = identity.job
        is_forming = all(agent.identity.lacks_coordinator for agent in agents)
        world_size = job.world_size if job and job.phase != "forming" and not is_forming else 0
        rows.append(
            {
                "job_id": identity.job_id,
                "phase": job.phase if job and not is_forming else "forming",
                "round": job.round if job and job.round >= 0 else None,
                "world_size": world_size if identity.node.workers else await count_workers(agents[0]),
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


@job_verb("job")
@click.option("-w", "--watch", is_flag=True, help="Show it again and again, until the job ends.")
@click.option(
    "--interval",
    metavar="SECONDS",
    type=click.FloatRange(0.1, 86_400),
    default=2.0,
    help="The pause of --watch.  [default: 2]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")
async def status(link: Link, watch: bool, interval: float, as_json: bool) -> int:
    """Show the round, the nodes, each worker and the last failure."""
    from rich.live import Live

    from elaunch.ctl import render

    console, document = render.make_console(), await read_status(link)
    live = Live(console=console, auto_refresh=False)
    try:
        while True:
            if as_json:
                click.echo(json.dumps(document))
            elif watch and console.is_terminal:
                live.start()
                live.update(render.status_view(document), refresh=True)
            else:
                render.show(console, render.status_view(document))
                if watch:
                    click.echo()
            if not watch or document["verdict"]:
                return INCOMPLETE if document["problems"] else 0
            await asyncio.sleep(interval)
            document = await read_status(link)
    except NoAnswer as error:
        gone = str(error)
    finally:
        live.stop()
    note(gone)
    return 0


@job_verb("all")
@click.option("--rank", metavar="RANK", type=click.IntRange(0), help="Only this rank.")
@click.option("--threads", is_flag=True, help="Show every thread, not only the main one.")
async def stacks(link: Link, rank: int | None, threads: bool) -> int:
    """Show the workers' Python stacks, with equal ones grouped."""
    job = await job_in_round(link)
    members = job.listed if rank is None else [member_of(link, job, rank)]
    replies = await link.call_members(members, m.TakeStacks(), NodeView)
    problems = [str(reply) for reply in replies if isinstance(reply, NoAnswer)]
    views = [
        v for reply in replies if isinstance(reply, NodeView) for v in reply.ranks if rank in (None, v.rank)
    ]
    if not views:
        raise NoAnswer(problems[0] if problems else f"job {link.job_id} is between rounds. Try again.")
    say(show(group(views), threads))
    for problem in abridged(problems):
        note(problem)
    return INCOMPLETE if problems else 0
