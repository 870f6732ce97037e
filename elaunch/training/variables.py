"""Notices a loop that assigns a new object to a variable, as `w = w - g` does, when `steps()` holds the old one."""

import inspect
import sys
from types import FrameType
from typing import Any

from elaunch.checkpoint import CheckpointError
from elaunch.training import trees

_UNSHARED = 3  # the references from a frame, from one variable and from the call that counts them


class Variables:
    """Watches the variables by which the caller of `steps()` knows its state."""

    def __init__(self, frame: FrameType, state: dict[str, Any]) -> None:
        self._frame = frame
        self._state = {name: value for name, value in state.items() if value is not None}
        self._names = {
            name: [variable for variable, each in self.visible().items() if each is value]
            for name, value in self._state.items()
        }
        self._counts: list[int] = []  # They are first taken after a step, since beginning adds references.

    def check(self) -> None:
        """Raise if the script has gone on with another object in the place of one that is saved."""
        # Reading a function's variables is slow, so it waits for a reason.
        if self._count_references() == self._counts:
            return
        for name in self._state:
            if variable := self._reassigned(name):
                raise CheckpointError(
                    f"the loop has assigned a new object to {variable}, and steps() would go on saving the old one. "
                    f"Change it in place, or keep it in a dict and assign to the dict's key."
                )
        self._counts = self._count_references()

    def _reassigned(self, name: str) -> str | None:
        visible, names = self.visible(), self._names[name]
        old, given = self._state[name], {id(each) for each in self._state.values()}
        now = {each: visible.get(each) for each in ([name] if name in names else names)}
        # A variable that still leads to some of the state, or to a wrapper, has merely been used for another purpose.
        if any(id(new) in given for new in now.values()):
            return None
        return next((each for each, new in now.items() if _can_stand_for(old, new)), None)

    def visible(self) -> dict[str, Any]:
        return visible_in(self._frame)

    def _count_references(self) -> list[int]:
        return list(map(sys.getrefcount, self._state.values()))


def visible_in(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    visible = {**frame.f_globals, **own}
    # Before Python 3.13, a function's frame keeps this copy, so `del model` would no longer free the model.
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(own, dict)
    if is_copy and sys.getrefcount(own) <= _UNSHARED:
        own.clear()
    return visible


def _can_stand_for(old: Any, new: Any) -> bool:
    if trees.is_a(old, "torch.optim", "Optimizer"):
        return trees.is_a(new, "torch.optim", "Optimizer")
    return type(new) is type(old) or (trees.is_array(old) and trees.is_array(new))
