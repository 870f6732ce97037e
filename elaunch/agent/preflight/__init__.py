"""Tests the nodes in pairs before a round. `rules` picks the pairs, and the rest runs this node's part."""

from collections.abc import Iterator

from elaunch.agent.service import LocalNode, Service
from elaunch.agent.types import WorkerSpec
from elaunch.rendezvous.protocol.gate import Gate
from elaunch.rendezvous.protocol.settings import Settings


def gate(spec: WorkerSpec, settings: Settings) -> Gate | None:
    if not (spec.preflight or spec.preflight_command):
        return None
    from elaunch.agent.preflight.rules.gate import PreflightGate

    flag = "--preflight-command" if spec.preflight_command else "--preflight"
    return PreflightGate(settings, flag, spec.health_check_timeout)


def parts(node: LocalNode) -> Iterator[type[Service]]:
    spec = node.host.group.spec
    if spec.preflight or spec.preflight_command:
        from elaunch.agent.preflight.service import Preflight

        yield Preflight
