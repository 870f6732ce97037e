"""The job's record and metrics. Each part is imported only by a job that asks for it."""

import os
from typing import TYPE_CHECKING

from elaunch.agent.companion import Companion, LocalRound
from elaunch.metrics import dispatch
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.rendezvous.protocol.records import Job, Report

if TYPE_CHECKING:
    from elaunch.agent.session import Session

__all__ = ["Recording"]

PORT_VARIABLE = "TORCHELASTIC_HEALTH_CHECK_PORT"


class Recording(Companion):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._parts: list[Companion] = []

    async def open(self) -> None:
        session = self.session
        by_variable = os.environ.get(PORT_VARIABLE, "").strip() and not session.host.caller_serves_health
        if session.spec.metrics_port is not None or by_variable:
            from elaunch.agent.reporting.endpoint import Endpoint

            await self._add(Endpoint(session))
        if dispatch.has_metric_handlers():
            from elaunch.agent.reporting.worker_metrics import WorkerMetrics

            await self._add(WorkerMetrics(session))
        if logs := session.host.output.logs:
            from elaunch.agent.reporting.recorder import Recorder

            await self._add(Recorder(session, logs))

    async def _add(self, part: Companion) -> None:
        self._parts.append(part)
        await part.open()

    def job_changed(self, job: Job) -> None:
        for part in self._parts:
            part.job_changed(job)

    def round_started(self, round: LocalRound) -> None:
        for part in self._parts:
            part.round_started(round)

    def round_over(self, round: LocalRound, report: Report) -> None:
        for part in self._parts:
            part.round_over(round, report)

    async def close(self, finished: Finished | None) -> None:
        for part in reversed(self._parts):
            await part.close(finished)
