"""The settings that elaunch adds to torch elastic's. `WorkerSpec` and `LaunchConfig` both take them by keyword."""

import os
import shlex
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from elaunch.errors import ConfigError
from elaunch.parsing import MAX_SECONDS, parse_seconds, quoted, split_list, warn

DEFAULT_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
DEFAULT_SHUTDOWN_TIMEOUT_S = 30.0
MAX_COUNT = 2**63 - 1  # sys.maxsize, which people write for "no limit"
MAX_RESTART_ARGS_LENGTH = 16384  # shlex takes quadratic time over one long word.
WARM_MODES = ("auto", "always", "off")

_UNHANDLED = (
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGCHLD,
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
)


@dataclass(kw_only=True)
class Supervision:
    """Each field means what the flag of that name does. Times are in seconds."""

    restart_window: float | None = None
    fatal_exit_codes: Sequence[int] = ()
    health_check: str | None = None
    health_check_timeout: float = 300.0
    preflight: bool = False
    preflight_command: str | None = None
    stdin_rank: int | None = 0
    warm: str = "auto"
    preload: Sequence[str] = ()
    no_preload: Sequence[str] = ()
    hang_timeout: float | None = None
    hold_on_failure: float | None = None
    on_event: str | None = None
    restart_args: str | None = None
    restart_file: str | None = None
    time_limit: float | None = None
    metrics_port: int | None = None
    metrics_addr: str = "127.0.0.1"
    checkpoint_dir: str | None = None
    checkpoint_every: float = 300.0
    checkpoint_copies: int = 2

    def __post_init__(self) -> None:
        for name in (
            "restart_window",
            "health_check_timeout",
            "hang_timeout",
            "hold_on_failure",
            "time_limit",
        ):
            if getattr(self, name) is not None:
                check_number("--" + name.replace("_", "-"), getattr(self, name), 0.001)
        split_restart_args(self.restart_args)
        self.restart_file = _restart_file(self.restart_file, self.restart_args)
        for code in self.fatal_exit_codes:
            check_number("--fatal-exit-codes", code, 1, 255, whole=True)
        if self.stdin_rank is not None:
            check_number("--stdin-rank", self.stdin_rank, 0, whole=True)
        if self.metrics_port is not None:
            check_number("--metrics-port", self.metrics_port, 0, 65535, whole=True)
        self.checkpoint_dir = _checkpoint_folder(self.checkpoint_dir)
        check_number("--checkpoint-every", self.checkpoint_every, 0)
        check_number("--checkpoint-copies", self.checkpoint_copies, 1, 16, whole=True)
        if self.warm not in WARM_MODES:
            raise ConfigError(f"--warm is {quoted(self.warm)}. Choose from {', '.join(WARM_MODES)}.")
        if self.preflight_command is not None and not self.preflight_command.strip():
            raise ConfigError(
                "--preflight-command is empty. Give a command, or --preflight for the built-in checks."
            )


def _checkpoint_folder(given: str | None) -> str | None:
    """Without touching it, since it may hang."""
    folder = os.fspath(given or os.environ.get("ELAUNCH_CHECKPOINT_DIR", "")).strip()
    if "://" in folder or "\0" in folder:
        raise ConfigError(f"--checkpoint-dir is {folder!r}. Give a folder that every node has mounted.")
    return os.path.abspath(os.path.expanduser(folder)) if folder else None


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
    """Like torchrun, it passes over a name that it cannot use."""
    signals = []
    for word in split_list(text.upper()):
        try:
            found = (
                signal.Signals(int(word))
                if word.isdecimal()
                else signal.Signals["SIG" + word.removeprefix("SIG")]
            )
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
