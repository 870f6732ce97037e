"""Serves the series of this node's units, each with its role, at the one port of the job's agent."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from elaunch.agent.reporting.endpoint import MetricsEndpoint
from elaunch.agent.reporting.server import HttpReply
from elaunch.launcher.roles import status
from elaunch.launcher.roles.unit_process import UnitProcess

_SCRAPE_TIMEOUT_S = 2.0
# The job's agent has no workers, so only these of its own series mean anything.
_OWN = (
    "elaunch_agent_info",
    "elaunch_agent_start_time_seconds",
    "elaunch_nodes",
    "elaunch_phase",
    "elaunch_standby",
)


class RolesEndpoint(MetricsEndpoint, Collector):
    def collect(self) -> Iterator[Metric]:
        families = {family.name: family for family in self._series.collect() if family.name in _OWN}
        scraped: list[tuple[UnitProcess, Sequence[Metric]]] = []
        with contextlib.suppress(TimeoutError, RuntimeError):  # The loop is stuck, or has ended.
            scraped = asyncio.run_coroutine_threadsafe(self._scrape(), self._loop).result(
                2 * _SCRAPE_TIMEOUT_S
            )
        for process, found in scraped:
            labels = {"role": process.order.config.role, "unit": process.name}
            for family in found:
                merged = families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                merged.samples += [
                    sample._replace(labels=sample.labels | labels) for sample in family.samples
                ]
        yield from families.values()
        if isinstance(roles := self.node.statuses[status.NAME], status.RolesStatus):
            yield from _of_roles(roles.roles)

    def _metrics(self) -> HttpReply:
        return HttpReply(200, generate_latest(self), self.text_format)

    async def _scrape(self) -> list[tuple[UnitProcess, Sequence[Metric]]]:
        processes = self.node._host.kept[status.NAME].processes.values()
        asked = {process: process.scrape() for process in processes if process.has_begun}
        if asked:
            await asyncio.wait(asked.values(), timeout=_SCRAPE_TIMEOUT_S)
        return [(process, reply.result()) for process, reply in asked.items() if reply.done()]


def _of_roles(roles: Sequence[status.RoleStatus]) -> Iterator[Metric]:
    restarts = CounterMetricFamily(
        "elaunch_role_restarts", "Restarts that the role has spent.", labels=["role"]
    )
    left = GaugeMetricFamily(
        "elaunch_role_restarts_left", "Failures that it can still survive.", labels=["role"]
    )
    units = GaugeMetricFamily(
        "elaunch_role_units", "Its units on all nodes, by state.", labels=["role", "state"]
    )
    for role in roles:
        restarts.add_metric([role.name], role.restarts)
        left.add_metric([role.name], role.restarts_left)
        states = [unit.state for unit in role.units]
        for state in sorted({"running", *states}):
            units.add_metric([role.name, state], states.count(state))
    yield from (restarts, left, units)
