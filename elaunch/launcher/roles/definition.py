"""A role as a job file or a program describes it, and the checks on a job of roles."""

import difflib
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, get_args

from elaunch.agent.options import check_number
from elaunch.agent.processes.program import PickledCall
from elaunch.checkpoint.places import DIR_VARIABLE
from elaunch.errors import ConfigError
from elaunch.launcher.config import LaunchConfig
from elaunch.launcher.roles.rules.records import MAX_UNITS, Restart, RoleSpec
from elaunch.launcher.translate import listed_sizes, parse_nodes
from elaunch.parsing import parse_whole, quoted, split_list
from elaunch.rendezvous.conf import MAX_NODES
from elaunch.rendezvous.protocol.records import Size

MAX_ROLES = 64
MAX_GPUS = 1024
ADDRESS = re.compile(r"\$\{([\w-]{1,64})\.(address|host|port)\}")
DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
# These flags and fields of `LaunchConfig` are about the whole job, and no role can set them.
WHOLE_JOB = frozenset(
    """
    rdzv_backend rdzv_endpoint rdzv_id rdzv_conf rdzv_configs rdzv_timeout run_id master_addr master_port token_file
    standalone node_rank node_name local_addr ports hosts hostfile export min_nodes max_nodes time_limit log_dir
    signals_to_handle metrics_port metrics_addr
    """.split()  # noqa: SIM905
)

_LIKE_AN_ADDRESS = re.compile(r"\$\{([\w-]{1,64})\.(\w{1,64})\}")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")


@dataclass
class Layout:
    """The settings that only a role has."""

    nnodes: int | str | None = None
    node_unit: int | None = None
    restart: str = "role"
    service: bool = False
    replicas: int | None = None
    gpus: int | str | Sequence[int] | None = None
    share_gpus: bool = False
    env: Mapping[str, object] = field(default_factory=dict)


LAYOUT_KEYS = tuple(each.name for each in fields(Layout))


@dataclass
class RolePlan:
    """All that is needed to run a role. Its name is `config.role`."""

    config: LaunchConfig
    entrypoint: PickledCall | str
    args: Sequence[str]
    layout: Layout

    @property
    def variables(self) -> dict[str, str]:
        return {
            name: str(value).lower() if isinstance(value, bool) else str(value)
            for name, value in self.layout.env.items()
        }


class Role:
    """One role for `elastic_launch()`: a function or a command, its arguments, and the keys of a job file's role.

    A field of `LaunchConfig` that is given here holds for this role in place of the job's.
    """

    def __init__(self, entrypoint: Callable[..., Any] | str, *args: Any, **settings: Any) -> None:
        own = {each.name for each in fields(LaunchConfig)} - WHOLE_JOB - {"role"} | {"python"}
        for key in settings.keys() - own - set(LAYOUT_KEYS):
            if key in WHOLE_JOB:
                raise ConfigError(
                    f"{key} is a setting of the whole job. Give it to LaunchConfig, or use nnodes."
                )
            raise ConfigError(
                f"a Role has no setting {quoted(key)}. Did you mean {nearest(key, {*own, *LAYOUT_KEYS})}?"
            )
        self.entrypoint, self.args, self.settings = entrypoint, args, settings


def plans_of_roles(roles: Mapping[str, Role], job: LaunchConfig, args: Sequence[Any]) -> list[RolePlan]:
    if args or not all(isinstance(role, Role) for role in roles.values()):
        raise ConfigError(
            "a job of roles takes a dict of elaunch.Role, each with its own arguments, and no others."
        )
    plans = []
    for name, role in roles.items():
        settings = dict(role.settings)
        layout = Layout(**{key: settings.pop(key) for key in LAYOUT_KEYS if key in settings})
        python = settings.pop("python", None)
        config = replace(job, role=check_role_name(name), **settings)
        try:
            plans.append(RolePlan(config, *_command_of(role, python), layout))
        except ConfigError as error:
            raise ConfigError(f"role {name}: {error}") from None
    return plans


def _command_of(role: Role, python: object) -> tuple[PickledCall | str, list[str]]:
    if python is not None and not (isinstance(python, str | os.PathLike) and os.fspath(python)):
        raise ConfigError(f"python is {quoted(python)}. Give the path of an interpreter.")
    interpreter = os.path.expanduser(python) if python else ""
    if not callable(role.entrypoint):
        words = [str(word) for word in (role.entrypoint, *role.args)]
        return (interpreter, ["-u", *words]) if interpreter else (words[0], words[1:])
    if interpreter:
        _check_runs_functions(interpreter)
    return PickledCall.of(role.entrypoint, role.args, interpreter), []


def _check_runs_functions(python: str) -> None:
    """Refuses an interpreter that cannot load a pickled function, whose bytecode belongs to one version of Python."""
    version = sys.version_info[:2]
    code = f"import sys, cloudpickle, elaunch; sys.exit(sys.version_info[:2] != {version})"
    try:
        subprocess.run(
            [python, "-c", code], check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=60
        )
    except OSError as error:
        raise ConfigError(f"{python} cannot be run ({error.strerror}). Check its path.") from None
    except subprocess.SubprocessError:
        raise ConfigError(
            f"{python} cannot run a function, for which it must be Python {version[0]}.{version[1]} and have "
            "elaunch installed. Give the role a script instead."
        ) from None


def nearest(typed: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(typed[:80], sorted(known), 1, cutoff=0)[0]


def check_role_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f"a role is named {quoted(name)}. Use up to 40 letters, digits, _ and -, and begin with a letter."
        )
    return name


def specs_of(plans: Sequence[RolePlan], job_size: Size) -> tuple[RoleSpec, ...]:
    """Checks the roles, and returns what the rules need to know of them."""
    if not 1 <= len(plans) <= MAX_ROLES:
        raise ConfigError(f"the job has {len(plans)} roles. Give it 1 to {MAX_ROLES}.")
    names, specs = [plan.config.role for plan in plans], []
    counts_gpus = any(plan.layout.gpus is not None for plan in plans)
    for plan in plans:
        try:
            specs.append(_spec_of(plan, job_size, names, counts_gpus))
        except ConfigError as error:
            raise ConfigError(f"role {plan.config.role}: {error}") from None
    return tuple(specs)


def _spec_of(plan: RolePlan, job_size: Size, names: Sequence[str], counts_gpus: bool) -> RoleSpec:
    config, layout = plan.config, plan.layout
    restart: Any = str(layout.restart).strip().lower()
    if restart not in get_args(Restart):
        raise ConfigError(f"restart is {quoted(layout.restart)}. Choose from {', '.join(get_args(Restart))}.")
    for key in ("service", "share_gpus"):
        if not isinstance(getattr(layout, key), bool):
            raise ConfigError(f"{key} is {quoted(getattr(layout, key))}. Give true or false.")
    check_number("nproc_per_node", config.nproc_per_node, 1, MAX_UNITS, whole=True)
    check_number("max_restarts", config.max_restarts, 0, whole=True)
    if layout.replicas is not None:
        check_number("replicas", layout.replicas, 1, MAX_UNITS, whole=True)
        if restart == "worker":
            raise ConfigError(
                'a replica group restarts as one, so restart cannot be "worker". Leave one out.'
            )
    _check_variables(layout.env)
    gpus = parse_gpus(layout.gpus)
    spec = RoleSpec(
        config.role,
        _size_of(layout, restart, job_size),
        config.nproc_per_node,
        restart,
        layout.service,
        layout.replicas or 0,
        0 if gpus is None and counts_gpus else gpus,
        layout.share_gpus,
        config.max_restarts,
        config.restart_window,
        _needs_of(plan, names),
    )
    if config.hold_on_failure and (spec.has_many_units or restart == "job"):
        raise ConfigError(
            "hold_on_failure is only for a role that restarts as one, and by itself. Leave it out."
        )
    if restart == "worker" and config.numa_options and not config.virtual_local_rank:
        raise ConfigError(
            "a worker that restarts alone can be bound only to its own GPU. Set virtual_local_rank too."
        )
    return spec


def _size_of(layout: Layout, restart: Restart, job: Size) -> Size:
    if layout.node_unit is not None:
        check_number("node_unit", layout.node_unit, 1, MAX_NODES, whole=True)
    if layout.nnodes is not None:
        text = str(layout.nnodes)
        size = Size(*parse_nodes(text), layout.node_unit or 1, listed_sizes(text))
    elif layout.replicas:
        size = Size(1, 1, layout.node_unit or 1)
    elif restart == "worker":
        size = Size(1, job.max_nodes, layout.node_unit or 1)
    else:
        size = Size(job.min_nodes, job.max_nodes, layout.node_unit or job.unit, job.allowed)
    largest = size.fit(job.max_nodes)
    if not size.min_nodes or not largest:
        raise ConfigError(
            f"its nnodes fits no size from 1 to the job's {job.max_nodes}. Change it, or raise the job's --nnodes."
        )
    return Size(
        size.min_nodes, largest, size.unit, tuple(nodes for nodes in size.allowed if nodes <= largest)
    )


def parse_gpus(value: object) -> int | tuple[int, ...] | None:
    """Returns how many GPUs, or which."""
    if value is None:
        return None
    words = split_list(value) if isinstance(value, str) else value
    if isinstance(words, bool) or not isinstance(words, int | Sequence):
        raise ConfigError(f"gpus is {quoted(value)}. Give how many, such as 2, or which, such as [0, 1].")
    if isinstance(value, str) and len(split_list(value)) == 1:
        raise ConfigError(
            f"gpus is {quoted(value)}. Give how many without quotes, or which as a list, such as [0]."
        )
    if isinstance(words, int):
        return parse_whole(words, "gpus", 0, MAX_GPUS)
    return tuple(dict.fromkeys(parse_whole(str(word), "a GPU in gpus", 0, MAX_GPUS) for word in words)) or 0


def _check_variables(variables: object) -> None:
    if not isinstance(variables, Mapping):
        raise ConfigError(f'env is {quoted(variables)}. Give a table, such as {{ NAME = "value" }}.')
    for name, value in variables.items():
        if name in DEVICE_VARIABLES:
            raise ConfigError(f"env sets {name}, which elaunch sets for each role. Give gpus instead.")
        if name == DIR_VARIABLE:
            raise ConfigError(f"env sets {name}, which would have no effect. Give checkpoint_dir instead.")
        is_name = isinstance(name, str) and re.fullmatch(r"[^=\0]+", name)
        if not is_name or not isinstance(value, str | int | float) or "\0" in str(value):
            raise ConfigError(
                f"env sets {quoted(name)} to {quoted(value)}. Give each name a text or a number."
            )


def _needs_of(plan: RolePlan, names: Sequence[str]) -> tuple[str, ...]:
    texts = (*plan.args, *plan.variables.values())
    for match in (match for text in texts for match in _LIKE_AN_ADDRESS.finditer(text)):
        if match[1] in names and not ADDRESS.fullmatch(match[0]):
            meant = nearest(match[2], ("address", "host", "port"))
            raise ConfigError(
                f"it uses {match[0]}, which stands for nothing. Did you mean ${{{match[1]}.{meant}}}?"
            )
    needs = {match[1] for text in texts for match in ADDRESS.finditer(text)}
    for name in needs - set(names):
        raise ConfigError(
            f"it uses the address of {name}, which is no role. Did you mean {nearest(name, names)}?"
        )
    return tuple(sorted(needs))
