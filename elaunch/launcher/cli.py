"""The `elaunch` command."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any

import click
from click.core import ParameterSource

import elaunch
from elaunch.agent.features import FEATURES
from elaunch.agent.local import LocalElasticAgent
from elaunch.errors import ConfigError
from elaunch.launcher import openssl
from elaunch.launcher.config import make_agent, print_warnings
from elaunch.launcher.exits import run_command, skip_teardown
from elaunch.launcher.flags import GROUPS, TORCHRUN_FLAGS
from elaunch.launcher.translate import Flags, command_of, config_of
from elaunch.launcher.unused import unused_flags
from elaunch.text import count

_ABOUT = """Runs SCRIPT as the workers of one node, and restarts the whole job when one of them fails.

Everything after SCRIPT is the script's. Flags also take underscores, and each can come from a variable:
PET_MAX_RESTARTS for --max-restarts.
"""

_EXAMPLES = """\b
Examples:
  elaunch --nproc-per-node 4 --max-restarts 3 train.py --lr 0.1
  elaunch --nnodes 2 --nproc-per-node gpu --rdzv-endpoint node1:29500 train.py
  elaunch --nnodes 2:8 --rdzv-backend etcd --rdzv-endpoint etcd1,etcd2,etcd3 --rdzv-id run7 train.py
  srun --ntasks-per-node 1 --cpus-per-task 64 elaunch --nproc-per-node gpu train.py
  elaunch --hosts node1,node2 --nproc-per-node 8 train.py
  elaunch --job rl.toml
  elaunch --nproc-per-node 2 --no-python ./serve --shard '${local_rank}'
"""
_EXIT_STATUSES = [f"{status} {when}; " for each in FEATURES for status, when in each.exit_statuses.items()]
_EPILOG = f"""{_EXAMPLES}
The exit status is the root cause's own, or 128 + signal; 2 for bad usage; {"".join(_EXIT_STATUSES)}75 when
the job reached its --time-limit, could not form or lost its coordinator, or this node is broken.
"""


class CommandAgent(LocalElasticAgent):
    _owns_process = True

    def run_to_status(self) -> int:
        self.run()
        assert self._verdict
        return self._verdict.status


class _Launcher(click.Command):
    """Reads a command line as torchrun's argparse does, where click would differ."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = self._parse_with_prefixes(ctx, args)
        script_args = tuple(ctx.params.get("args") or ())
        # The first -- ends the flags. Right before or right after the script, it is not the script's.
        if script_args[:1] == ("--",) and "--" not in args[: -len(script_args)]:
            ctx.params["args"] = script_args[1:]
        for name in ("redirects", "tee"):  # -t=3
            if ctx.params.get(name):
                ctx.params[name] = ctx.params[name].removeprefix("=")
        return rest

    def _parse_with_prefixes(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Spells out each unique prefix of a torchrun flag that click stumbles over."""
        while True:
            try:
                return super().parse_args(ctx, list(args))
            except click.NoSuchOption as error:
                typed = error.option_name.replace("_", "-")
                meant = [name for name in TORCHRUN_FLAGS if name.startswith(typed)]
                places = [
                    n for n, word in enumerate(args) if word.partition("=")[0].replace("_", "-") == typed
                ]
                if len(meant) != 1 or not places:
                    raise
                args[places[0]] = meant[0] + args[places[0]][len(typed) :]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rest = [param for param in self.get_params(ctx) if param.is_eager]  # --version and --help
        sections: dict[str, Sequence[click.Parameter]] = {**GROUPS, "Other": rest}
        for title, params in sections.items():
            with formatter.section(title):
                formatter.write_dl([row for param in params if (row := param.get_help_record(ctx))])


def agent_of(kind: type[CommandAgent], flags: Flags, script: str, args: Sequence[str]) -> CommandAgent:
    if flags.get("roles"):
        return _agent_of_roles(kind, flags)
    choice = ""
    if flags["nproc_per_node"].strip().lower() == "auto":
        from elaunch.agent.hardware.counting import choose_workers

        workers, how = choose_workers()
        flags = flags | {"nproc_per_node": str(workers)}
        choice = f"--nproc-per-node auto chose {count(workers, 'worker')}: {how}"
    config = config_of(flags)
    if config.max_nodes > 1 or config.rdzv_backend not in ("static", "c10d") or _has_plug_ins(flags):
        openssl.load()
    program, *arguments = command_of(flags, script, args)
    if config.nproc_per_node > 1:  # as torchrun does, or workers would fight over the cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    agent = make_agent(kind, config, program, arguments)
    print_warnings([choice] if choice else [], agent._make_console)
    return agent


def _agent_of_roles(kind: type[CommandAgent], flags: Flags) -> CommandAgent:
    openssl.load()
    from elaunch.launcher.roles.agent import make_roles_agent
    from elaunch.launcher.roles.job_file import plans_of

    return make_roles_agent(kind, config_of(flags | {"nproc_per_node": "1"}), plans_of(flags), flags["job"])


def _launch(script: str | None, args: tuple[str, ...], **flags: Any) -> int:
    context = click.get_current_context()
    source_of = context.get_parameter_source
    given = {name for name in flags if source_of(name) is not ParameterSource.DEFAULT}
    typed = {name for name in given if source_of(name) is ParameterSource.COMMANDLINE}
    from_variables = given - typed
    if flags["job"] is not None:
        from elaunch.launcher.roles.definition import WHOLE_JOB
        from elaunch.launcher.roles.job_file import read_job_file

        if script is not None:
            raise ConfigError(f"--job names the scripts itself. Leave {script} out.")
        in_file = read_job_file(flags["job"], typed)
        flags, given, from_variables = (
            flags | in_file,
            given | in_file.keys(),
            from_variables - in_file.keys(),
        )
        script, typed = "", (typed | in_file.keys()) & WHOLE_JOB  # Some role may have a use for the others.
    elif script is None:
        raise click.MissingParameter(ctx=context, param=_SCRIPT)
    over_ssh = bool(given & {"hosts", "hostfile"})
    if "SLURM_STEP_ID" in os.environ and not over_ssh:
        from elaunch.launcher.slurm import step_flags

        flags |= step_flags(flags, given)
    try:
        print_warnings(unused_flags(flags, typed))
        if over_ssh:
            from elaunch.launcher.ssh.fleet import launch_on_hosts

            return launch_on_hosts(flags, given, script, args)
        agent = agent_of(CommandAgent, flags, script, args)
    except ConfigError as error:
        raise type(error)(f"{error}{_variable_behind(str(error), from_variables)}") from None
    status = agent.run_to_status()
    if not _has_plug_ins(flags):  # Their objects may have files to finish.
        skip_teardown(status)
    return status


def _has_plug_ins(flags: Flags) -> bool:
    has_handlers = (flags["metrics_handler"], flags["event_log_handler"]) != ("null", "null")
    return has_handlers or flags["rdzv_backend"] not in ("static", "c10d", "etcd")


def _variable_behind(message: str, from_variables: Collection[str]) -> str:
    """Names the variable that set the message's flag, since the user may never have typed that flag."""
    flag = re.search(r"--([a-z-]+)", message)
    name = flag[1].replace("-", "_") if flag else ""
    return f" It comes from PET_{name.upper()}." if name in from_variables else ""


_SCRIPT = click.Argument(["script"], required=False, metavar="SCRIPT", type=click.Path(readable=False))
command = click.version_option(elaunch.__version__, message="elaunch %(version)s")(
    _Launcher(
        "elaunch",
        callback=_launch,
        params=[
            *(option for options in GROUPS.values() for option in options),
            _SCRIPT,
            click.Argument(["args"], nargs=-1, type=click.Path(readable=False)),
        ],
        help=_ABOUT,
        epilog=_EPILOG,
        context_settings={
            "allow_interspersed_args": False,
            "help_option_names": ["-h", "--help"],
            "max_content_width": 110,
            "token_normalize_func": lambda word: word.replace("_", "-"),
        },
    )
)


def main() -> None:
    run_command(command, "elaunch")
