"""Starts a round's workers: forked from a template where that is safe, and otherwise afresh."""

from typing import TYPE_CHECKING

from elaunch.agent.companion import Companion, LocalRound
from elaunch.agent.processes.context import ProcessContext
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Report

if TYPE_CHECKING:
    from elaunch.agent.warm.policy import Warmth

__all__ = ["WarmStarter"]


class WarmStarter(Companion):
    """Loads the rest of this package only for a job that can use it."""

    _warmth: "Warmth | None" = None

    async def open(self) -> None:
        session = self.session
        spec, size = session.spec, session.settings.size
        for flag, names in (("--preload", spec.preload), ("--no-preload", spec.no_preload)):
            for name in [f"{names!r}, not a list"] if isinstance(names, str) else names:
                if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
                    raise ConfigError(f"{flag} has {name}. Name modules as `import` does, such as torch.nn.")
        has_later_rounds = spec.max_restarts > 0 or size.min_nodes < size.max_nodes
        if spec.warm == "always" and not session.host.program.interpreter:
            session.say("workers start cold: --warm always needs a Python script, module or function")
        elif session.host.program.interpreter and (
            spec.warm == "always" or (spec.warm == "auto" and has_later_rounds)
        ):
            from elaunch.agent.warm.policy import Warmth

            self._warmth = Warmth(session)

    async def start(self, context: ProcessContext) -> None:
        """Gives each of the context's workers a process, or a `start_error`."""
        if self._warmth:
            await self._warmth.start(context)
        for worker in context.workers:
            if worker.pid is None:
                await context.start_cold(worker)

    def job_changed(self, job: Job) -> None:
        if self._warmth:
            self._warmth.job_changed(job)

    def round_over(self, round: LocalRound, report: Report) -> None:
        if self._warmth:
            self._warmth.round_over(round)

    async def close(self, finished: Finished | None) -> None:
        if self._warmth:
            await self._warmth.close()
