"""Turns a coroutine into a verb of elaunchctl. Each returns the exit status."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import click

from elaunch.agent.features import FEATURES
from elaunch.ctl.console import INCOMPLETE, note, say
from elaunch.ctl.link import Link, NoAnswer, open_link
from elaunch.ctl.roles import Default, links_for
from elaunch.launcher.flags import RENDEZVOUS, flag

_JOB_FLAGS = RENDEZVOUS + [
    flag(
        shared.option.replace("_", "-"),
        "FOLDER",
        "The job's folder, which holds its secret if it was given none.",
    )
    for shared in filter(None, (feature.shared_folder for feature in FEATURES))
]
_ROLE = click.Option(
    ["--role"], metavar="NAME[:N]", help="In a job of roles: this role, or its worker or replica N."
)


def verb(work: Callable[..., Awaitable[int]]) -> click.Command:
    async def run(values: dict[str, Any]) -> int:
        try:
            return await work(**values)
        except NoAnswer as error:
            note(str(error))
            return INCOMPLETE

    return click.command()(functools.wraps(work)(lambda **values: asyncio.run(run(values))))


def job_verb(without_role: Default | None) -> Callable[[Callable[..., Awaitable[int]]], click.Command]:
    """Adds the flags that find a job, and gives the verb the `Link` to that job first.

    In a job of roles, the verb runs for each unit that --role names. With None, it has no such flag.
    """

    def decorate(work: Callable[..., Awaitable[int]]) -> click.Command:
        @verb
        @functools.wraps(work)
        async def command(**values: Any) -> int:
            async with open_link({str(each.name): values.pop(str(each.name)) for each in _JOB_FLAGS}) as link:
                if without_role is None:
                    return await work(link, **values)
                links = await links_for(link, values.pop("role"), values.get("rank"), without_role)
                if len(links) == 1:
                    return await work(links[0], **values)
                return max([await _one_of_many(each, work(each, **values), without_role) for each in links])

        command.params += [_ROLE] * (without_role is not None) + _JOB_FLAGS
        return command

    return decorate


async def _one_of_many(link: Link, work: Awaitable[int], default: Default) -> int:
    if default == "all":
        say(f"job {link.job_id}:")
    try:
        return await work
    except NoAnswer as error:
        note(str(error))
        return INCOMPLETE
