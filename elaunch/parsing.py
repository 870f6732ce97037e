"""Values as people type them, for every layer."""

from typing import Any

from elaunch.errors import ConfigError

__all__: list[str] = []

_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off")


def parse_truth(value: object, source: str) -> bool:
    """`source` names the setting in the error."""
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ConfigError(f"{source} is {value!r}. Set it to 1 or 0, or to true or false.")
    return word in _TRUE


def parse_seconds(value: Any, source: str, example: int, least: float = 0, most: float = 1e9) -> float:
    """Takes a number, its text or a timedelta."""
    try:
        seconds = float(value.total_seconds() if hasattr(value, "total_seconds") else value)
    except (TypeError, ValueError):
        seconds = float("nan")
    if not least <= seconds <= most:
        raise ConfigError(f"{source} is {value!r}. Give a number of seconds, such as {example}.")
    return seconds
