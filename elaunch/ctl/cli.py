"""The commands and flags of `elaunchctl`."""

import asyncio
import pkgutil
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import click

import elaunch
from elaunch.agent.declaration import Action
from elaunch.agent.features import FEATURES
from elaunch.ctl import control_commands, inspect_commands, logs_command
from elaunch.ctl.console import INCOMPLETE, note
from elaunch.ctl.link import Link, NoAnswer, open_link
from elaunch.launcher.exits import run_command
from elaunch.launcher.flags import RENDEZVOUS
from elaunch.launcher.translate import Flags

_EXAMPLES = """\b
Examples:
  elaunchctl status --watch
  elaunchctl logs --rank 3 -f
  elaunchctl stacks --rdzv-id run7
  elaunchctl drain node5 --rdzv-backend etcd --rdzv-endpoint etcd1 --rdzv-id run7

The exit status is 1 when the job or one of its nodes gave no answer or refused, and 2 for bad usage.
"""


class _JobCommand(click.Command):
    """Takes the flags that find a job."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.params += RENDEZVOUS


@click.group(
    "elaunchctl",
    epilog=_EXAMPLES,
    invoke_without_command=True,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": lambda word: word.replace("_", "-"),
    },
)
@click.version_option(elaunch.__version__, message="elaunchctl %(version)s")
@click.pass_context
def command(context: click.Context) -> None:
    """Shows and steers a running job.

    On a host that runs one job of yours, the commands need no flags. Among several, choose with --rdzv-id.
    From elsewhere, give the job's rendezvous flags and its secret.
    """
    if not context.invoked_subcommand:
        click.echo(context.get_help())


@command.command(cls=_JobCommand)
@click.option("-w", "--watch", is_flag=True, help="Show it again and again, until the job ends.")
@click.option(
    "--interval",
    metavar="SECONDS",
    type=click.FloatRange(0.1, 86_400),
    default=2.0,
    help="The pause of --watch.  [default: 2]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")
def status(watch: bool, interval: float, as_json: bool, **flags: Any) -> int:
    """Show the round, the nodes, each worker and the last failure."""
    return _on_job(flags, lambda link: inspect_commands.status(link, as_json, interval if watch else None))


@command.command()
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON.")
def jobs(as_json: bool) -> int:
    """List your jobs on this host."""
    return _run(inspect_commands.jobs(as_json))


@command.command(cls=_JobCommand)
@click.option("--rank", metavar="RANK", type=click.IntRange(0), help="Only this rank.")
@click.option("--threads", is_flag=True, help="Show every thread, not only the main one.")
def stacks(rank: int | None, threads: bool, **flags: Any) -> int:
    """Show the workers' Python stacks, with equal ones grouped."""
    return _on_job(flags, lambda link: inspect_commands.show_stacks(link, rank, threads))


@command.command(cls=_JobCommand)
@click.option(
    "--rank", metavar="RANK", type=click.IntRange(0), default=0, help="The global rank.  [default: 0]"
)
@click.option("-f", "--follow", is_flag=True, help="Go on, across restarts, until the job ends.")
def logs(rank: int, follow: bool, **flags: Any) -> int:
    """Print a rank's latest output."""
    return _on_job(flags, lambda link: logs_command.logs(link, rank, follow))


@command.command(cls=_JobCommand)
@click.argument("node")
@click.option("--force", is_flag=True, help="Even if it hosts the job's coordinator.")
def drain(node: str, force: bool, **flags: Any) -> int:
    """Make a node leave the job, which goes on without it.

    NODE is a name, an address or an id, as status shows them.
    """
    return _on_job(flags, lambda link: control_commands.drain(link, node, force))


@command.command(cls=_JobCommand)
def restart(**flags: Any) -> int:
    """Restart all workers, without spending a restart."""
    return _on_job(flags, control_commands.restart)


@command.command(cls=_JobCommand)
def pause(**flags: Any) -> int:
    """Stop the workers politely, and keep the nodes until resume."""
    return _on_job(flags, control_commands.pause)


@command.command(cls=_JobCommand)
def resume(**flags: Any) -> int:
    """Go on with a job that is paused, or held after a failure."""
    return _on_job(flags, control_commands.resume)


@command.command(cls=_JobCommand)
def stop(**flags: Any) -> int:
    """End the job on every node."""
    return _on_job(flags, control_commands.stop)


def _add_action(action: Action) -> None:
    @command.command(action.name, cls=_JobCommand, help=action.help)
    def act(**flags: Any) -> int:
        return _on_job(flags, lambda link: control_commands.act(link, action))


for _feature in FEATURES:
    for _action in _feature.actions:
        _add_action(_action)
    for _name in _feature.commands:
        command.add_command(pkgutil.resolve_name(_name))


def _on_job(flags: Flags, action: Callable[[Link], Awaitable[int]]) -> int:
    async def act() -> int:
        async with open_link(flags) as link:
            return await action(link)

    return _run(act())


def _run(work: Coroutine[Any, Any, int]) -> int:
    try:
        return asyncio.run(work)
    except NoAnswer as error:
        note(str(error))
        return INCOMPLETE


def main() -> None:
    run_command(command, "elaunchctl")
