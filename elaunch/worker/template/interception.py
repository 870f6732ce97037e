"""A way to stand around every first import."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MACHINERY = vars(sys.modules["_frozen_importlib"])


def intercept_loads(around: Callable[[Any, Callable[[Any], Any]], Any]) -> Callable[[], None]:
    """Has every first import call `around(spec, load)`, until the returned function is called.

    A finder would not do: it also sees mere probes, and never learns how or when an import ends.
    """
    load = MACHINERY["_load_unlocked"]
    MACHINERY["_load_unlocked"] = as_import_machinery(lambda spec: around(spec, load))
    return lambda: MACHINERY.update(_load_unlocked=load)


def as_import_machinery(function: Any) -> Any:
    """Tracebacks and the `stacklevel` of warnings pass over frames that carry this file name."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function
