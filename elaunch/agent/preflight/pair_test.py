"""This node's part in one pass: the built-in checks, or the user's command."""

import asyncio
import dataclasses
import time

from msgspec.structs import replace

from elaunch.agent.preflight import PreflightOptions
from elaunch.agent.preflight.computation import wrong_answer
from elaunch.agent.preflight.gpu_health import gpu_problem
from elaunch.agent.preflight.partner import TRANSFER_BYTES, LinkError, Partner, Ports
from elaunch.agent.preflight.rules.records import PairResult, RunPairTest
from elaunch.agent.processes.commands import run_command
from elaunch.agent.processes.environment import assign_ranks, worker_variables
from elaunch.agent.service import LocalNode
from elaunch.agent.types import WorkerGroup
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.keys.placements import place
from elaunch.rendezvous.protocol.messages import StartRound
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Job
from elaunch.threads import in_thread

PATIENCE_S = 1.0  # once the partner's command has failed, ours may still give an error of its own

_MAX_QUOTED_LENGTH = 200
_TAIL_BYTES = 4000


class PairTest:
    def __init__(self, node: LocalNode, order: RunPairTest) -> None:
        self.pass_id = order.pass_id
        self.ports: Ports | None = None  # set once the test has begun
        self.partner_failed = asyncio.Event()
        self._node, self._pair = node, order.pair
        self._rank = [member.id for member in order.pair].index(node.facts.id)
        other = order.pair[1 - self._rank] if len(order.pair) == 2 else None
        self._partner = Partner(node.peers, other, order.pass_id) if other else None
        self._title = f"preflight with {other.name}" if other else "preflight without a partner"

    async def run(self) -> PairResult:
        command = self._node.host.options(PreflightOptions).preflight_command
        try:
            return await (self._run_command(command) if command else self._run_built_in())
        except LinkError as error:
            return PairResult(self.pass_id, problem=str(error))
        except ConfigError as error:  # it has no ports to offer
            return PairResult(self.pass_id, problem=str(error), local=True)

    async def _run_built_in(self) -> PairResult:
        """Times a computation and a transfer. The GPUs are checked untimed, since a driver takes any time to start."""
        self.ports, transfer_s, rate = Ports(), 0.0, ""
        began_at = time.monotonic()
        wrong = await in_thread(wrong_answer)
        computing_s = time.monotonic() - began_at
        if problem := f"it gets {wrong} wrong" if wrong else await gpu_problem(self._node.host):
            return PairResult(self.pass_id, problem=problem, local=True)
        if self._partner:
            await self._partner.meet()
            transfer_s = await self._partner.time_transfer()
            rate = f", sending {TRANSFER_BYTES / transfer_s / 1e6:,.1f} MB/s"
        self._node.say(f"{self._title} took {computing_s + transfer_s:.1f} s{rate}")
        return PairResult(self.pass_id, computing_s + transfer_s)

    async def _run_command(self, command: str) -> PairResult:
        node, host = self._node, self._node.host
        ports = Ports() if self._rank else Ports(*node.endpoints.open_test_ports(self._job(Ports())))
        self.ports = ports
        if self._partner:
            theirs = await self._partner.meet()
            ports = theirs if self._rank else ports
        argv, environment = ["/bin/sh", "-c", command], host.environment | self._variables(ports)
        timeout_s, began_at = host.group.spec.health_check_timeout, time.monotonic()
        running = asyncio.create_task(
            run_command(host.keeper, argv, environment, timeout_s, tail_bytes=_TAIL_BYTES)
        )
        giving_up = asyncio.create_task(self._outlast_partner())
        try:
            done, _ = await asyncio.wait([running, giving_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            giving_up.cancel()
        seconds = time.monotonic() - began_at
        if running not in done:
            return PairResult(self.pass_id, seconds)  # the partner's result fails the pair
        problem, output = running.result()
        if not problem:
            node.say(f"{self._title} took {seconds:.1f} s")
            return PairResult(self.pass_id, seconds)
        node.say(f"{self._title}: the command {problem}" + (f":\n{output}" if output else ""))
        if self._partner:
            await self._partner.tell_failure()
        last_line = output.rpartition("\n")[2].strip()[:_MAX_QUOTED_LENGTH]
        return PairResult(
            self.pass_id, seconds, f"the command {problem}" + (f": {last_line}" if last_line else "")
        )

    async def _outlast_partner(self) -> None:
        await self.partner_failed.wait()
        await asyncio.sleep(PATIENCE_S)

    def _job(self, ports: Ports) -> Job:
        """Returns the pair as a job with one worker a node. The pass's id gives it a key of its own."""
        settings = self._node.facts.settings
        members = tuple(replace(member, workers=1) for member in self._pair)
        return Job(
            FORMAT_VERSION,
            self.pass_id,
            settings.size,
            settings.budget,
            round=0,
            listed=members,
            master_port=ports.master,
            store_port=ports.store,
        )

    def _variables(self, ports: Ports) -> dict[str, str]:
        node, job, settings = self._node, self._job(ports), self._node.facts.settings
        spec = dataclasses.replace(
            node.host.group.spec, local_world_size=1, master_addr=None, master_port=None
        )
        group = WorkerGroup(spec)
        start = StartRound(job, place(job.listed, settings.fan_out)[self._rank], restarts_left=0)
        assign_ranks(group, start, node.endpoints)
        return worker_variables(group, start, node.endpoints, settings.job_id)[0]
