"""Runs --health-check."""

from elaunch.agent.checks import CheckOptions
from elaunch.agent.processes.commands import run_shell
from elaunch.agent.service import Service


class HealthCheck(Service):
    title = "the health check"

    async def open(self) -> None:
        self.check_timeout_s += self.node.host.group.spec.health_check_timeout

    async def check_node(self, thorough: bool) -> str:
        host, command = self.node.host, self.node.host.options(CheckOptions).health_check
        if not thorough or not command:
            return ""
        problem = await run_shell(
            host.keeper, command, host.environment, host.group.spec.health_check_timeout
        )
        await host.keeper.sweep()  # no worker is running, so this takes only what the check left
        return problem and f"the health check {problem}"
