"""The settings that elaunch adds to torch elastic's: the core's own, and how a feature declares more."""

import os
import shlex
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple, TypeVar, dataclass_transform

from elaunch.errors import ConfigError
from elaunch.parsing import MAX_SECONDS, parse_seconds, quoted, split_list, warn

T = TypeVar("T")

DEFAULT_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
DEFAULT_SHUTDOWN_TIMEOUT_S = 30.0
MAX_COUNT = 2**63 - 1  # sys.maxsize, which people write for "no limit"
MAX_RESTART_ARGS_LENGTH = 16384  # shlex takes quadratic time over one long word.
POSITIVE_SECONDS = (0.001, int(MAX_SECONDS))

_UNHANDLED = (
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGCHLD,
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
)


class Flag(NamedTuple):
    group: str  # the title under which --help lists it
    metavar: str | None  # A switch has none, and neither has a flag with choices.
    help: str
    bounds: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    checks_node: bool = False  # It asks for a check to which --health-check-timeout applies.


def declare(default: T, flag: Flag) -> T:
    """Declares a field of `Options` together with the flag of the same name, whose type is the field's."""
    return field(default=default, metadata={"flag": flag})


@dataclass_transform(kw_only_default=True)
def options(cls: type[T]) -> type[T]:
    """Makes a dataclass that only lends its fields to others. Generating its methods would slow each launch."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # So would the docstring that `dataclass` makes up.
    return dataclass(kw_only=True, init=False, repr=False, eq=False)(cls)


@options
class Options:
    """Keyword fields of both `WorkerSpec` and `LaunchConfig`, which inherit from every subclass."""

    def __post_init__(self) -> None:
        """Checks each declared field against its flag. An override checks more, and must call this."""
        for each in fields(self):
            flag, value = each.metadata.get("flag"), getattr(self, each.name)
            if not flag or (value is None and each.default is None):
                continue
            if flag.bounds:
                check_number(flag_name(each.name), value, *flag.bounds, whole=each.type in (int, int | None))
            if flag.choices and value not in flag.choices:
                raise ConfigError(
                    f"{flag_name(each.name)} is {quoted(value)}. Choose from {', '.join(flag.choices)}."
                )


@options
class Supervision(Options):
    """The core's options. Each field means what the flag of that name does, and times are in seconds."""

    restart_window: float | None = None
    fatal_exit_codes: Sequence[int] = ()
    health_check_timeout: float = 300.0
    stdin_rank: int | None = 0
    hold_on_failure: float | None = None
    restart_args: str | None = None
    restart_file: str | None = None
    time_limit: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("restart_window", "health_check_timeout", "hold_on_failure", "time_limit"):
            if getattr(self, name) is not None:
                check_number(flag_name(name), getattr(self, name), *POSITIVE_SECONDS)
        split_restart_args(self.restart_args)
        self.restart_file = _restart_file(self.restart_file, self.restart_args)
        for code in self.fatal_exit_codes:
            check_number("--fatal-exit-codes", code, 1, 255, whole=True)
        if self.stdin_rank is not None:
            check_number("--stdin-rank", self.stdin_rank, 0, whole=True)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _restart_file(given: str | None, restart_args: str | None) -> str | None:
    if given is None:
        return None
    path = os.fspath(given).strip()
    if not path or "://" in path or "\0" in path:
        raise ConfigError(
            f"--restart-file is {quoted(path)}. Give the path of the file that the script saves."
        )
    if not split_restart_args(restart_args):
        raise ConfigError("--restart-file needs --restart-args. Give the words that make the script resume.")
    return os.path.abspath(os.path.expanduser(path))


def check_number(
    flag: str, value: object, least: float, most: float | None = None, *, whole: bool = False
) -> None:
    if most is None:
        most = MAX_COUNT if whole else int(MAX_SECONDS)
    if not isinstance(value, int if whole else int | float) or not least <= value <= most:
        kind = "a whole number" if whole else "a number"
        raise ConfigError(f"{flag} is {quoted(value)}. Give {kind} from {least} to {most}.")


def split_restart_args(text: str | None) -> list[str]:
    if len(text or "") > MAX_RESTART_ARGS_LENGTH:
        raise ConfigError(f"--restart-args is too long. Keep it to {MAX_RESTART_ARGS_LENGTH} characters.")
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise ConfigError(
            f"--restart-args is {quoted(text)} ({str(error).lower()}). Quote it as for a shell."
        ) from None


def parse_signals(text: str) -> list[signal.Signals]:
    """Returns the signals in a list of names or numbers. Like torchrun, it skips those that it cannot use."""
    signals = []
    for word in split_list(text.upper()):
        try:
            name = "SIG" + word.removeprefix("SIG")
            found = signal.Signals(int(word)) if word.isdecimal() else signal.Signals[name]
        except (KeyError, ValueError):
            found = None
        if found is None or found in _UNHANDLED:
            warn(f"--signals-to-handle has {quoted(word)}, which cannot be handled and is ignored")
        else:
            signals.append(found)
    return signals


def shutdown_timeout_s(given: float | None) -> float:
    if given is not None:
        return parse_seconds(given, "--shutdown-timeout", 30)
    variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    return parse_seconds(os.environ.get(variable, "").strip() or DEFAULT_SHUTDOWN_TIMEOUT_S, variable, 30)
