"""Runs the tests that the lead orders, and tells the user what was found on any node."""

import asyncio

from elaunch.agent.preflight import partner
from elaunch.agent.preflight.pair_test import PairTest
from elaunch.agent.preflight.rules.records import BadNode, RunPairTest, bad_nodes
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import Service
from elaunch.rendezvous.protocol.messages import RunCheck
from elaunch.rendezvous.protocol.records import Job
from elaunch.text import printable


class Preflight(Service):
    title = "preflight"

    async def open(self) -> None:
        self._test: PairTest | None = None
        self._task: asyncio.Task[None] | None = None  # from a test's start until it has been cleaned up after
        self._one_at_a_time = asyncio.Lock()
        self._told: dict[str, BadNode] = {}
        self.serve(partner.MEET, int, self._meet)
        self.serve(partner.DATA, bytes, self._take_data)
        self.serve(partner.FAILED, int, self._take_failure)

    def job_changed(self, job: Job) -> None:
        found = bad_nodes(job)
        for id, bad in found.items():
            told = self._told.get(id)
            if not told or _kind(told) != _kind(bad):
                self._tell(job, bad)
        self._told = found

    def run_check(self, order: RunCheck) -> None:
        assert isinstance(order, RunPairTest)
        if self._task:
            self._task.cancel()
        self._test = PairTest(self.node, order)
        self._task = self.scope.start(self._run(self._test))

    async def start_workers(self, round: LocalRound) -> None:
        """Ends any test, since a new lead may seal this node in while it runs one that the last lead ordered."""
        if self._task:
            self._task.cancel()
            self._task = None
            async with self._one_at_a_time:
                await self.node.host.keeper.sweep()

    async def _run(self, test: PairTest) -> None:
        keeper = self.node.host.keeper
        async with self._one_at_a_time:
            await keeper.sweep()  # what a test left that was cut short
            result = await test.run()
            await keeper.sweep()
        self._task = None
        self.node.report_check(result)

    def _tell(self, job: Job, bad: BadNode) -> None:
        if bad.in_round:
            summary = f"warning: {bad}. The job cannot do without it, so it runs."
        else:
            summary = str(bad) if job.verdict else f"{bad}. It sits out."
        summary = printable(summary)
        if not job.verdict:  # which names it
            self.node.say(summary)
        self.node.publish(self.node.round, "elaunch.preflight", {"summary": summary, "host": bad.name})

    async def _meet(self, pass_id: int) -> partner.Ports | None:
        return self._test.ports if self._test and self._test.pass_id == pass_id else None

    async def _take_data(self, data: bytes) -> None:
        """Drops a chunk of the partner's transfer, since only its arrival counts."""

    async def _take_failure(self, pass_id: int) -> None:
        if self._test and self._test.pass_id == pass_id:
            self._test.partner_failed.set()


def _kind(bad: BadNode) -> tuple[bool, ...]:
    """Returns the way in which a node failed. To fail again in the same way is no news."""
    return bad.slow, bad.in_round, bad.uncertain
