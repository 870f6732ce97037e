"""The round that a command is about, and where its ranks are."""

import asyncio
import time

from elaunch.ctl.link import Link, NoAnswer
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.records import Job, Member

BETWEEN_ROUNDS_S = 3.0  # how long a command waits for a job that is restarting
POLL_S = 0.1


async def job_in_round(link: Link) -> Job:
    deadline = time.monotonic() + BETWEEN_ROUNDS_S
    while True:
        job = (await link.records()).job
        if job and job.verdict:
            raise NoAnswer(f"job {link.job_id} has {job.verdict.outcome}. If it had a --log-dir, look there.")
        if job and job.standby:
            raise NoAnswer(
                f"job {link.job_id} is {job.standby.state}, and runs no workers. See elaunchctl resume."
            )
        if job and job.phase != "forming":
            return job
        if time.monotonic() > deadline:
            raise NoAnswer(
                f"job {link.job_id} runs no workers: it is waiting for nodes. See elaunchctl status."
            )
        await asyncio.sleep(POLL_S)


def member_of(job: Job, rank: int) -> Member:
    end = 0
    for member in job.listed:
        end += member.workers
        if rank < end:
            return member
    raise ConfigError(f"round {job.round} has no rank {rank}. Give --rank from 0 to {end - 1}.")
