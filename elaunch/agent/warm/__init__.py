"""Forks workers from a template where that is safe."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.options import Flag, Options, declare, options
from elaunch.agent.processes import debugger
from elaunch.agent.service import LocalNode
from elaunch.errors import ConfigError


@options
class WarmOptions(Options):
    warm: str = declare(
        "auto",
        Flag(
            "Restarts",
            None,
            "Fork restarted workers from a process with their imports done.",
            choices=("auto", "always", "off"),
        ),
    )
    preload: Sequence[str] = declare(
        (), Flag("Restarts", "MODULE,...", "Also preload these for warm starts.")
    )
    no_preload: Sequence[str] = declare((), Flag("Restarts", "MODULE,...", "Never preload these."))

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, names in (("--preload", self.preload), ("--no-preload", self.no_preload)):
            for name in [f"{names!r}, not a list"] if isinstance(names, str) else names:
                if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
                    raise ConfigError(f"{flag} has {name}. Name modules as `import` does, such as torch.nn.")


def unused_flags(flags: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if flags["warm"] == "off":
        yield "preload no_preload", "with --warm off"


def parts(node: LocalNode) -> Parts:
    mode, size = node.host.options(WarmOptions).warm, node.facts.settings.size
    has_later_rounds = node.host.group.spec.max_restarts > 0 or size.min_nodes < size.max_nodes
    has_later_rounds |= bool(node.unit and node.unit.restarts_with_job)
    # A debugger would not see a worker that is forked from the template.
    if mode == "off" or (mode == "auto" and not has_later_rounds) or debugger.follows_children():
        return
    if node.host.program.interpreter:
        from elaunch.agent.warm.policy import WarmStarts

        yield WarmStarts
    elif mode == "always":
        node.say("workers start cold: --warm always needs a Python script, module or function")
    else:
        node.say(
            "restarts will be cold: warm starts need a Python script, module or function (--warm off hides this)"
        )


FEATURE = Feature(parts, unused_flags=unused_flags)
