"""Values as people type them, for every layer."""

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
