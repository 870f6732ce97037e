"""The round that a command is about, and where its ranks are."""

import asyncio
import time
from collections.abc import AsyncIterator

from elaunch.agent.control.messages import Records
from elaunch.ctl.link import Link, NoAnswer
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.records import Job, Member

BETWEEN_ROUNDS_S = 3.0  # how long a command waits for a job that is restarting
POLL_S = 0.1


async def poll(link: Link, patience_s: float = BETWEEN_ROUNDS_S) -> AsyncIterator[Records]:
    """Yields the job's records again and again, for as long as a restart may take."""
    deadline = time.monotonic() + patience_s
    yield await link.records()
    while time.monotonic() < deadline:
        await asyncio.sleep(POLL_S)
        yield await link.records()


async def job_in_round(link: Link) -> Job:
    async for records in poll(link):
        job = records.job
        if job and job.verdict:
            raise NoAnswer(f"job {link.job_id} has {job.verdict.outcome}. If it had a --log-dir, look there.")
        if records.lacks_coordinator:
            continue
        if job and job.standby:
            raise NoAnswer(
                f"job {link.job_id} is {job.standby.state}, and runs no workers. See elaunchctl resume."
            )
        if job and job.phase != "forming":
            return job
    if records.lacks_coordinator:
        raise NoAnswer(f"job {link.job_id} has no coordinator: {records.problem}. See elaunchctl status.")
    raise NoAnswer(f"job {link.job_id} runs no workers: it is waiting for nodes. See elaunchctl status.")


def member_of(link: Link, job: Job, rank: int) -> Member:
    end = link.first_rank
    for member in job.listed:
        end += member.workers
        if link.first_rank <= rank < end:
            return member
    raise ConfigError(
        f"round {job.round} has no rank {rank}. Give --rank from {link.first_rank} to {end - 1}."
    )
