"""Turns a coroutine into a verb of elaunchctl. Each returns the exit status."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import click

from elaunch.agent.features import FEATURES
from elaunch.ctl.console import INCOMPLETE, note
from elaunch.ctl.link import NoAnswer, open_link
from elaunch.launcher.flags import RENDEZVOUS, flag

_JOB_FLAGS = RENDEZVOUS + [
    flag(
        shared.option.replace("_", "-"),
        "FOLDER",
        "The job's folder, which holds its secret if it was given none.",
    )
    for shared in filter(None, (feature.shared_folder for feature in FEATURES))
]


def verb(work: Callable[..., Awaitable[int]]) -> click.Command:
    async def run(values: dict[str, Any]) -> int:
        try:
            return await work(**values)
        except NoAnswer as error:
            note(str(error))
            return INCOMPLETE

    return click.command()(functools.wraps(work)(lambda **values: asyncio.run(run(values))))


def job_verb(work: Callable[..., Awaitable[int]]) -> click.Command:
    """Adds the flags that find a job, and gives `work` the `Link` to that job first."""

    @verb
    @functools.wraps(work)
    async def command(**values: Any) -> int:
        async with open_link({str(each.name): values.pop(str(each.name)) for each in _JOB_FLAGS}) as link:
            return await work(link, **values)

    command.params += _JOB_FLAGS
    return command
