"""Runs --health-check."""

from elaunch.agent.processes.commands import run_shell
from elaunch.agent.service import Service


class HealthCheck(Service):
    title = "the health check"

    async def open(self) -> None:
        self.check_timeout_s += self.node.host.group.spec.health_check_timeout

    async def check_node(self, thorough: bool) -> str:
        host, spec = self.node.host, self.node.host.group.spec
        if not thorough or not spec.health_check:
            return ""
        problem = await run_shell(host.keeper, spec.health_check, host.environment, spec.health_check_timeout)
        await host.keeper.sweep()  # no worker is running, so this takes only what the check left
        return problem and f"the health check {problem}"
