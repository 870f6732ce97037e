"""Runs --health-check."""

import os

from elaunch import linux
from elaunch.agent.host import Host
from elaunch.agent.processes.keeper import SpawnError
from elaunch.agent.service import Service
from elaunch.agent.types import describe_exit
from elaunch.threads import within

_TAIL_BYTES = 1000


class HealthCheck(Service):
    title = "the health check"

    async def open(self) -> None:
        self.check_timeout_s += self.node.host.group.spec.health_check_timeout

    async def check_node(self, thorough: bool) -> str:
        spec = self.node.host.group.spec
        if not thorough or not spec.health_check:
            return ""
        return await _run(self.node.host, spec.health_check, spec.health_check_timeout)


async def _run(host: Host, command: str, timeout_s: float) -> str:
    """What is wrong, or nothing. No worker may be running: the sweep afterwards takes all that is not spared."""
    with open(os.devnull, "rb") as nothing, open(linux.memfd_create("health"), "w+b") as output:

        async def run() -> int:
            fds = [nothing.fileno(), output.fileno(), output.fileno()]
            pid = await host.keeper.spawn(["/bin/sh", "-c", command], host.environment, fds)
            return await host.keeper.exit_of(pid)

        try:
            exitcode = await within(run(), timeout_s)
            problem = describe_exit(exitcode) if exitcode else ""
        except SpawnError as error:
            problem = f"could not be started ({error})"
        except TimeoutError:
            problem = f"did not end within {timeout_s:g} s"
        await host.keeper.sweep()
        output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        last_words = output.read().decode(errors="replace").strip()
    return problem and f"the health check {problem}" + (f":\n{last_words}" if last_words else "")
