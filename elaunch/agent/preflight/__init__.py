"""Tests the nodes in pairs before a round. `rules` picks the pairs, and the rest runs this node's part."""

from typing import Any

from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.host import Host
from elaunch.agent.options import Flag, Options, declare, options
from elaunch.agent.service import LocalNode
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.gate import Gate
from elaunch.rendezvous.protocol.records import Job
from elaunch.rendezvous.protocol.settings import Settings


@options
class PreflightOptions(Options):
    preflight: bool = declare(
        False,
        Flag(
            "Restarts",
            None,
            "Test the nodes in pairs first, and leave out those that are broken or slow.",
            checks_node=True,
        ),
    )
    preflight_command: str | None = declare(
        None, Flag("Restarts", "COMMAND", "Test each pair with this shell command instead.", checks_node=True)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preflight_command is not None and not self.preflight_command.strip():
            raise ConfigError(
                "--preflight-command is empty. Give a command, or --preflight for the built-in checks."
            )


def gate(host: Host, settings: Settings) -> Gate | None:
    if not (flag := _flag_given(host)):
        return None
    from elaunch.agent.preflight.rules.gate import PreflightGate

    return PreflightGate(settings, flag, host.group.spec.health_check_timeout)


def parts(node: LocalNode) -> Parts:
    if _flag_given(node.host):
        from elaunch.agent.preflight.service import Preflight

        yield Preflight


def failed_nodes(job: Job) -> list[dict[str, Any]]:
    from elaunch.agent.preflight.rules.records import bad_nodes

    return [
        {"name": bad.name, "id": id, "summary": str(bad), "slow": bad.slow, "uncertain": bad.uncertain}
        for id, bad in bad_nodes(job).items()
    ]


def _flag_given(host: Host) -> str:
    given = host.options(PreflightOptions)
    return "--preflight-command" if given.preflight_command else "--preflight" if given.preflight else ""


FEATURE = Feature(parts, gate, failed_nodes={"preflight": failed_nodes}, notices={"preflight": "shared"})
