"""Does what every framework's callback does before its loop, and after each step."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from elaunch import checkpoint
from elaunch.worker import section

Plain = Callable[..., Any]  # the function that `Patches.wrap` has wrapped

_has_begun = False


def begin_training() -> checkpoint.Saved | None:
    global _has_begun
    if _has_begun:
        raise checkpoint.CheckpointError(
            "CheckpointCallback has trained once already, and a restart would give the first training the "
            "checkpoint of the second. Add the callback to one of them, or run each as a job of its own."
        )
    _has_begun = True
    return checkpoint.latest()


def require_version(name: str, installed: str, oldest: tuple[int, int]) -> None:
    if not is_at_least(installed, oldest):
        raise checkpoint.CheckpointError(
            f"CheckpointCallback needs {name} {oldest[0]}.{oldest[1]} or later, and this is {installed}. "
            f"Upgrade {name}."
        )


def is_at_least(version: str, oldest: tuple[int, int]) -> bool:
    return tuple(map(int, version.split(".")[:2])) >= oldest


def note_progress() -> None:
    """Tell the agent that skipping goes on. A heartbeat would stop output from counting before the first step."""
    with section("skipping batches"):
        pass


class Patches(ExitStack):
    """Changes to a framework's objects, which last until this is closed.

    The frameworks' hooks come too late to choose a checkpoint, and too early to save one: a step goes on after them.
    """

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, name, value))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Have each call of a function go to `around`, with that function as the first argument."""
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            return around(plain, *arguments, **options)

        self.set(owner, name, wrapper)
