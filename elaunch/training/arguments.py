"""Checks the numbers that a script gives to `steps()` and `ElasticSampler`."""

import contextlib
import operator
from typing import Any

from elaunch.errors import ConfigError


def whole_number(name: str, value: Any, lowest: int, highest: int = 2**63 - 1) -> int:
    """Return the value as an int. A float such as 1e6 is accepted."""
    with contextlib.suppress(TypeError):
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        if lowest <= number <= highest:
            return number
    shown = repr(value)[:50] if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
    limit = "" if highest == 2**63 - 1 and not isinstance(value, int) else f" to {highest}"
    raise ConfigError(f"{name} is {shown}. Give a whole number from {lowest}{limit}.")
