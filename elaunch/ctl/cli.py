"""The `elaunchctl` command: its own verbs, and those that the features declare."""

import pkgutil

import click

import elaunch
from elaunch.agent.features import FEATURES
from elaunch.ctl.control_commands import action_verb, drain, pause, restart, resume, scale, stop, swap
from elaunch.ctl.inspect_commands import jobs, stacks, status
from elaunch.ctl.logs_command import logs
from elaunch.launcher.exits import run_command

_EXAMPLES = """\b
Examples:
  elaunchctl status --watch
  elaunchctl logs --rank 3 -f
  elaunchctl stacks --rdzv-id run7
  elaunchctl restart --role actor:3
  elaunchctl drain node5 --rdzv-backend etcd --rdzv-endpoint etcd1 --rdzv-id run7

The exit status is 1 when the job or one of its nodes gave no answer or refused, and 2 for bad usage.
"""


@click.group(
    "elaunchctl",
    commands=[
        *(drain, jobs, logs, pause, restart, resume, scale, stacks, status, stop, swap),
        *(action_verb(action) for feature in FEATURES for action in feature.actions),
        *(pkgutil.resolve_name(name) for feature in FEATURES for name in feature.commands),
    ],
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


def main() -> None:
    run_command(command, "elaunchctl")
