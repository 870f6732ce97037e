"""Lets a hyper-parameter that the user has changed take effect, though the framework loads the saved one."""

from typing import Any

from elaunch.integrations.plan import Plan
from elaunch.training import settings, trees
from elaunch.training.parts import Optimizer, Part, Tunable


class _Groups(Optimizer):
    """Holds an optimizer's hyper-parameters alone, which even a sharded one can give on any rank."""

    def state(self) -> Any:
        return self.settings_in({"param_groups": self.value.param_groups})

    def load(self, state: Any, extras: dict[str, Any]) -> None:
        for group, values in zip(self.value.param_groups, state["param_groups"], strict=False):
            group.update(values)


class Tuning:
    def __init__(self, saved: dict[str, Any] | None, plan: Plan) -> None:
        self._saved, self._plan = saved, plan
        self._parts: dict[trees.Path, Part] = {}
        self._at_start: settings.Settings | None = None
        self._changed: dict[str, Any] = {}

    def before_loading(self, optimizers: list[Any], schedulers: list[Any]) -> None:
        """Note the script's own settings, and work out what those that it has changed do to the saved ones."""
        if self._at_start is not None:
            return  # The Trainer is retrying, with the optimizer that it has loaded before.
        self._find_parts(optimizers, schedulers)
        self._at_start = settings.collect(self._states())
        if not self._saved or self._saved["now"].keys() != self._states().keys():
            return
        changes = settings.Changes(self._saved["at_start"], self._at_start, self._parts)
        if self._plan.is_resized:
            changes.ignore()
        else:
            applied = changes.apply(now := self._saved["now"])
            self._changed = {name: state for name, state in applied.items() if state is not now[name]}
        changes.tell(self._plan.say)
        self._at_start = changes.recorded

    def after_loading(self, optimizers: list[Any], schedulers: list[Any]) -> None:
        self._find_parts(optimizers, schedulers)
        if self._at_start is None:
            self._at_start = self._saved["at_start"] if self._saved else settings.collect(self._states())
        for name, state in self._changed.items():
            self._parts[name,].load(state, {})

    def capture(self) -> dict[str, Any]:
        return {"at_start": self._at_start, "now": self._states()}

    def _find_parts(self, optimizers: list[Any], schedulers: list[Any]) -> None:
        # A scheduler may hold the optimizer in another wrapper than the framework does.
        held = [each.optimizer for each in schedulers if hasattr(each, "optimizer")]
        optimizers = [
            next((each for each in held if each.param_groups is own.param_groups), own) for own in optimizers
        ]
        self._parts = {
            (f"{name}{number or ''}",): kind(value)
            for name, kind, values in (("optimizer", _Groups, optimizers), ("scheduler", Tunable, schedulers))
            for number, value in enumerate(values)
        }

    def _states(self) -> dict[str, Any]:
        return {name: part.state() for (name,), part in self._parts.items()}
