"""Starts a round's workers."""

from elaunch.agent.companion import Companion
from elaunch.agent.processes.context import ProcessContext

__all__ = ["WarmStarter"]


class WarmStarter(Companion):
    async def start(self, context: ProcessContext) -> None:
        """Gives each of the context's workers a process, or a `start_error`."""
        for worker in context.workers:
            await context.start_cold(worker)
