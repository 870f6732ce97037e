"""Forks workers from a template where that is safe. It is loaded only for a job that can use it."""

from collections.abc import Iterator

from elaunch.agent.processes import debugger
from elaunch.agent.service import LocalNode, Service
from elaunch.errors import ConfigError


def parts(node: LocalNode) -> Iterator[type[Service]]:
    spec, size, is_python = node.host.group.spec, node.facts.settings.size, node.host.program.interpreter
    for flag, names in (("--preload", spec.preload), ("--no-preload", spec.no_preload)):
        for name in [f"{names!r}, not a list"] if isinstance(names, str) else names:
            if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
                raise ConfigError(f"{flag} has {name}. Name modules as `import` does, such as torch.nn.")
    if debugger.follows_children():  # it would not see a worker that is forked from the template
        return
    has_later_rounds = spec.max_restarts > 0 or size.min_nodes < size.max_nodes
    if spec.warm == "always" and not is_python:
        node.say("workers start cold: --warm always needs a Python script, module or function")
    elif spec.warm == "auto" and has_later_rounds and not is_python:
        node.say(
            "restarts will be cold: warm starts need a Python script, module or function (--warm off hides this)"
        )
    elif is_python and (spec.warm == "always" or (spec.warm == "auto" and has_later_rounds)):
        from elaunch.agent.warm.policy import WarmStarts

        yield WarmStarts
