"""Runs this node's part of --preflight. The lead picks the pairs: see `rendezvous.protocol.preflight_lead`."""

from collections.abc import Iterator

from elaunch.agent.service import LocalNode, Service


def parts(node: LocalNode) -> Iterator[type[Service]]:
    if node.facts.settings.preflight:
        from elaunch.agent.preflight.service import Preflight

        yield Preflight
