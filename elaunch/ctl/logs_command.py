"""`logs`: a rank's output, followed across rounds and nodes."""

import asyncio
import sys

import click

from elaunch.agent.control import messages as m
from elaunch.ctl.console import note
from elaunch.ctl.link import Link, NoAnswer
from elaunch.ctl.rounds import POLL_S, job_in_round, member_of
from elaunch.ctl.verbs import job_verb
from elaunch.rendezvous.protocol.records import Job, Member
from elaunch.timing import backoff


@job_verb("one")
@click.option("--rank", metavar="RANK", type=click.IntRange(0), help="The global rank.  [default: 0]")
@click.option("-f", "--follow", is_flag=True, help="Go on, across restarts, until the job ends.")
async def logs(link: Link, rank: int | None, follow: bool) -> int:
    """Print a rank's latest output."""
    rank = link.first_rank if rank is None else rank
    job = await job_in_round(link)
    member = member_of(link, job, rank)
    await _copy_output(link, member, m.ReadOutput(job.round, rank), follow)
    while follow and (later := await _next_round_with(link, rank, job.round)):
        job, member = later, member_of(link, later, rank)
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
    """Waits for a later round that has this rank. Returns None once the job has ended."""
    pauses = backoff(POLL_S, 1.0, 1.5)
    while True:
        try:
            job = (await link.records()).job
        except NoAnswer as error:
            note(str(error))
            return None
        if (
            job
            and job.round > after
            and job.phase in ("running", "ending")
            and rank - link.first_rank < job.world_size
        ):
            return job
        if job and job.verdict:
            return None
        await asyncio.sleep(next(pauses))
