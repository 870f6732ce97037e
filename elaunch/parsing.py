"""Values as people type them, for every layer."""

import contextlib
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

from elaunch.errors import ConfigError

__all__: list[str] = []

MAX_SECONDS = 1e9  # over 30 years, and still within what the kernel's timers take

_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off")
_SHOWN_CHARACTERS = 40
_NUMBER = r"(\d{1,12}(?:\.\d*)?)"
# As Slurm writes it, with or without days.
_CLOCK_DURATION = r"(?:(\d{1,5})-)?(\d{1,9}):([0-5]?\d):([0-5]?\d)"
_UNIT_DURATION = "".join(
    f"(?:{_NUMBER}(?:{unit}))?"
    for unit in ("d|days?", "h|hrs?|hours?", "m|mins?|minutes?", "s|secs?|seconds?")
)


class ConfigWarning(UserWarning):
    """A setting is doubtful or was left out, and the job goes on."""


def warn(message: str) -> None:
    warnings.warn(message, ConfigWarning, stacklevel=2)


@contextlib.contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Takes each `ConfigWarning` once, for the launcher to print. Other warnings take their usual way."""
    messages: list[str] = []
    seen: set[str] = set()
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **options: Any) -> None:
        if category is not ConfigWarning:
            show_other(message, category, *place, **options)
        elif str(message) not in seen:
            seen.add(str(message))
            messages.append(str(message))

    with warnings.catch_warnings(action="always", category=ConfigWarning):
        warnings.showwarning = show
        yield messages


def quoted(value: object) -> str:
    """Returns a value's repr for a message, cut short if need be."""
    try:
        text = repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return "a huge number"
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def split_list(text: str) -> list[str]:
    """Splits at commas, semicolons and white space."""
    return re.findall(r"[^,;\s]+", text)


def parse_truth(value: object, source: str) -> bool:
    """Reads a word such as 1, yes or off. `source` names the setting in the error."""
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ConfigError(f"{source} is {quoted(value)}. Set it to 1 or 0, or to true or false.")
    return word in _TRUE


def parse_whole(value: Any, source: str, least: int, most: int) -> int:
    """Reads a whole number in the range, from a number or its text."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if least <= int(value) <= most:
            return int(value)
    raise ConfigError(f"{source} is {quoted(value)}. Give a whole number from {least} to {most}.")


def parse_seconds(
    value: Any, source: str, example: int, least: float = 0, most: float = MAX_SECONDS
) -> float:
    """Reads seconds in the range, from a number, its text or a timedelta."""
    try:
        seconds = float(value.total_seconds() if hasattr(value, "total_seconds") else value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not least <= seconds <= most:
        raise ConfigError(
            f"{source} is {quoted(value)}. Give a number of seconds from {least:g} to {most:.0f}, such as {example}."
        )
    return seconds


def parse_duration(text: str, source: str) -> float:
    """Returns the seconds of 3h50m, 03:50:00 or a plain number. 03:50 is refused, since people read it both ways."""
    word = re.sub(r"(?<!\d)\s|\s(?!\d)", "", text.lower())
    if re.fullmatch(_NUMBER, word):
        return float(word)
    if match := word and (re.fullmatch(_CLOCK_DURATION, word) or re.fullmatch(_UNIT_DURATION, word)):
        return sum(
            float(part or 0) * unit_s
            for part, unit_s in zip(match.groups(), (86400, 3600, 60, 1), strict=True)
        )
    raise ConfigError(f"{source} is {quoted(text)}. Give a duration such as 3h50m or 03:50:00, or seconds.")
