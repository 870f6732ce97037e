"""Reads the file of --job. Its keys are the command's flags, and the few that only a role has."""

import os
import shlex
import tomllib
from collections.abc import Collection, Mapping
from typing import Any

import click

from elaunch.errors import ConfigError
from elaunch.files import read_text
from elaunch.launcher.flags import GROUPS
from elaunch.launcher.roles.definition import (
    LAYOUT_KEYS,
    WHOLE_JOB,
    Layout,
    RolePlan,
    check_role_name,
    nearest,
    parse_gpus,
)
from elaunch.launcher.translate import Flags, command_of, config_of
from elaunch.parsing import parse_truth, quoted

MAX_FILE_CHARACTERS = 2**16

_OPTIONS = {
    str(option.name): option
    for group in GROUPS.values()
    for option in group
    if option.name not in ("job", "role")
}
_FOR_ALL_ROLES = ("env", "python")
_TOP_KEYS = {*_OPTIONS, *_FOR_ALL_ROLES, "roles"} - {"resume_from"}
_ROLE_KEYS = {*_OPTIONS, *LAYOUT_KEYS, "script", "python"} - WHOLE_JOB
_EXAMPLE = 'Give each role a table, such as [roles.learner] with script = "learn.py".'


def read_job_file(path: str, typed: Collection[str]) -> Flags:
    """Returns the flags that the file sets and the command line does not, with its roles under "roles"."""
    text = read_text(path, "job file", MAX_FILE_CHARACTERS)
    for name in {"role", "resume_from"} & set(typed):
        raise ConfigError(
            f"--{name.replace('_', '-')} is about one role. Leave it out, and say it in {path}."
        )
    try:
        flags = _table(_parse(text), _TOP_KEYS, "")
        tables, shared = (
            flags.pop("roles", None),
            {key: flags.pop(key) for key in _FOR_ALL_ROLES if key in flags},
        )
        if (
            not isinstance(tables, dict)
            or not tables
            or not all(isinstance(each, dict) for each in tables.values())
        ):
            raise ConfigError(f"its roles are missing, or are no tables. {_EXAMPLE}")
        roles = {check_role_name(name): _role(name, table, shared, path) for name, table in tables.items()}
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return {name: value for name, value in flags.items() if name not in typed} | {"roles": roles}


def plans_of(flags: Flags) -> list[RolePlan]:
    plans = []
    for name, own in flags["roles"].items():
        try:
            plans.append(_plan(flags, name, dict(own)))
        except ConfigError as error:
            raise type(error)(f"role {name}: {error}") from None
    return plans


def _plan(job_flags: Flags, name: str, own: Flags) -> RolePlan:
    layout = Layout(**{key: own.pop(key) for key in LAYOUT_KEYS if key in own})
    (script, *args), python = own.pop("script"), own.pop("python", None)
    flags = job_flags | own | {"role": name}
    gpus = parse_gpus(layout.gpus)
    if gpus and flags["nproc_per_node"].strip().lower() in ("gpu", "auto"):
        flags["nproc_per_node"] = str(gpus if isinstance(gpus, int) else len(gpus))
    program, *arguments = command_of(flags, script, args)
    if python and not (flags["no_python"] or flags["run_path"]):
        program = python
    return RolePlan(config_of(flags), program, arguments, layout)


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f'this is no TOML ({str(error)[:200]}). Write key = "text", one on a line.'
        ) from None


def _role(name: str, table: Mapping[str, Any], shared: Flags, path: str) -> Flags:
    own = _table(table, _ROLE_KEYS, f"[roles.{name}] ")
    if not own.get("script"):
        raise ConfigError(f"[roles.{name}] has no script. {_EXAMPLE}")
    own = shared | own | {"env": shared.get("env", {}) | own.get("env", {})}
    own["script"][0] = _beside(
        path, own["script"][0], is_path=not (own.get("no_python") or own.get("module"))
    )
    if "python" in own:
        own["python"] = _beside(path, own["python"], is_path=False)
    return own


def _beside(path: str, name: str, is_path: bool) -> str:
    """Returns the file of that name beside the job file, or else the name as it is. A bare name may be on PATH."""
    found = os.path.join(os.path.dirname(os.path.expanduser(path)), name := os.path.expanduser(name))
    return found if (is_path or "/" in name) and os.path.exists(found) else name


def _table(table: Mapping[str, Any], known: Collection[str], where: str) -> Flags:
    values: Flags = {}
    for typed, value in table.items():
        key = typed.strip().lower().lstrip("-").replace("-", "_")
        if key in values:
            raise ConfigError(f"{where}sets {key} twice. Leave one out.")
        if key in known:
            try:
                values[key] = _value(key, value)
            except ConfigError as error:
                raise ConfigError(f"{where}{error}") from None
        elif key in _TOP_KEYS:
            raise ConfigError(
                f"{where}has {key}, which is about the whole job. Move it above the first table."
            )
        elif key in _ROLE_KEYS:
            raise ConfigError(f"{key} is about one role. Move it into a table such as [roles.learner].")
        else:
            raise ConfigError(f"{where}there is no key {quoted(typed)}. Did you mean {nearest(key, known)}?")
    return values


def _value(key: str, value: Any) -> Any:
    """Returns the value as the command line would give it, so that it also travels to other hosts as JSON."""
    if key == "roles":
        return value
    if key == "env":
        if not isinstance(value, dict):
            raise ConfigError(f'env is {quoted(value)}. Give a table, such as {{ NAME = "value" }}.')
        return {name: _word(f"env.{name}", each) for name, each in value.items()}
    if key in ("service", "share_gpus") or (key in _OPTIONS and _OPTIONS[key].is_flag):
        return parse_truth(value, key)
    if key == "gpus":
        parse_gpus(value)
        return value
    if key == "script":
        return _command(value)
    if isinstance(value, dict) and key in ("rdzv_conf", "metrics_cfg"):
        value = [f"{name}={_word(key, each)}" for name, each in value.items()]
    words = [_word(key, each) for each in (value if isinstance(value, list) else [value])]
    if key in ("duplicate_stdout_filters", "duplicate_stderr_filters") and isinstance(value, list):
        words = [word.replace(",", ",,") for word in words]
    is_command = key in ("restart_args", "health_check", "on_event") and isinstance(value, list)
    text = shlex.join(words) if is_command else ",".join(words)
    if key == "replicas":
        return int(text) if text.isdecimal() and len(text) < 10 else text
    if not (option := _OPTIONS.get(key)):
        return text
    try:
        return option.process_value(click.get_current_context(), [text] if option.multiple else text)
    except click.BadParameter as error:
        raise ConfigError(f"{key}: {error.message}") from None


def _command(value: Any) -> list[str]:
    if isinstance(value, list):
        return [_word("script", each) for each in value]
    text = _word("script", value).replace("\N{NO-BREAK SPACE}", " ")  # Web pages have those.
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(
            f"script is {quoted(value)} ({str(error).lower()}). Quote it as for a shell."
        ) from None


def _word(key: str, value: Any) -> str:
    if isinstance(value, dict | list) or "\0" in str(value):
        raise ConfigError(f"{key} has {quoted(value)}. Give a text or a number.")
    try:
        os.fsencode(str(value))
    except UnicodeError:
        raise ConfigError(f"{key} has {value!a}, which this locale cannot spell. Set PYTHONUTF8=1.") from None
    return str(value).lower() if isinstance(value, bool) else str(value)
