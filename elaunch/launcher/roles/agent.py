"""The agent of a job of roles. It joins as any other does, and has the `Supervisor` in place of workers."""

import contextlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from elaunch import codec
from elaunch.agent import checkpoints, control, notifications
from elaunch.agent.declaration import Feature, Parts
from elaunch.agent.events import Event, RoundEnded
from elaunch.agent.hardware.counting import virtual_rank_environment
from elaunch.agent.hardware.gpus import visible_gpus
from elaunch.agent.host import Host
from elaunch.agent.local import LocalElasticAgent
from elaunch.agent.options import shutdown_timeout_s
from elaunch.agent.output import Console
from elaunch.agent.output.specs import DefaultLogsSpecs, Std, own_logs_specs
from elaunch.agent.processes.keeper import Keeper
from elaunch.agent.reporting.console_messages import ConsoleMessages
from elaunch.agent.service import LocalNode
from elaunch.agent.types import HEALTH_PORT_VARIABLE, RolesResult, RunResult, WorkerState
from elaunch.checkpoint import places
from elaunch.checkpoint.rules.catalog import DEFAULT_PREFIX
from elaunch.errors import ConfigError
from elaunch.launcher.config import Agent, LaunchConfig, make_agent
from elaunch.launcher.roles import status
from elaunch.launcher.roles.definition import RolePlan, specs_of
from elaunch.launcher.roles.folders import check_apart
from elaunch.launcher.roles.rules.records import JobSpec
from elaunch.launcher.roles.supervisor import RolesJob, Supervisor
from elaunch.metrics import dispatch
from elaunch.parsing import collecting_warnings
from elaunch.rendezvous import RendezvousParameters
from elaunch.rendezvous.builtin import BuiltinRendezvous
from elaunch.rendezvous.conf import known_settings
from elaunch.rendezvous.config import BACKENDS, make_plan
from elaunch.rendezvous.protocol.messages import Finished
from elaunch.text import printable

# After a lost host, the embedded coordinator needs this long beyond a lease to move.
_MOVE_S = 3.0


class _Messages(ConsoleMessages):
    def read(self, event: Event) -> None:
        if isinstance(event, RoundEnded) and event.is_news and not event.job.verdict:
            self.node.say(printable(event.end.detail))


def _parts(node: LocalNode) -> Parts:
    yield _Messages
    if node.host.kept[status.NAME].serves_metrics and not node.host.caller_serves_health:
        from elaunch.launcher.roles.metrics import RolesEndpoint

        yield RolesEndpoint
    if node.logs:
        from elaunch.agent.reporting.recorder import Recorder

        yield Recorder
    yield Supervisor


class RolesAgent(LocalElasticAgent):
    _features = (
        Feature(
            _parts,
            shared_folder=checkpoints.FEATURE.shared_folder,
            statuses={status.NAME: status.RolesStatus},
            notices={"restart": "alert"},
        ),
        control.FEATURE,
        notifications.FEATURE,
    )
    _job: RolesJob

    async def _set_up(self, console: Console, stack: contextlib.AsyncExitStack) -> Host:
        keeper = self._job.keeper = Keeper(console.say)  # first, so that the units inherit the user's limits
        stack.push_async_callback(keeper.close)
        host = await super()._set_up(console, stack)
        host.kept[status.NAME] = self._job
        return host

    def _end_by_signal(self, signum: int) -> None:
        for process in self._job.processes.values():
            process.stop(signum)
        self._job.on_leaving()
        super()._end_by_signal(signum)

    def _forward_signal(self, signum: int) -> None:
        for process in self._job.processes.values():
            if process.has_begun:
                process.signal(signum)

    async def _result(self, finished: Finished) -> RunResult:
        result = await super()._result(finished)
        if result.state == WorkerState.SUCCEEDED and self._job.keeper:
            self._job.keeper.leave_running()  # what the units' agents have left
        job = self._session.state.job if self._session else None
        cause = job.last_end.failure if job and job.last_end else None
        ended = RolesResult(result.state, failures=result.failures)
        ended.values, (ended.role, ended.why) = (
            self._job.values,
            (cause.role, cause.why) if cause else ("", ""),
        )
        return ended


def make_roles_agent(kind: type[Agent], config: LaunchConfig, plans: Sequence[RolePlan], title: str) -> Agent:
    """Builds an agent of that kind for the roles. `title` stands for the job's command in messages."""
    if config.rdzv_backend.strip().lower() not in BACKENDS:
        raise ConfigError(
            f"roles cannot run on the back end {config.rdzv_backend}. Use static, c10d or etcd."
        )
    if config.resume_from:
        raise ConfigError("resume_from is about one role. Give it to that role alone.")
    job = _job_of(config, plans)
    # Once the roles have started, the job goes on with any number of nodes, and each role says what it needs.
    conf = {key: value for key, value in config.rdzv_configs.items() if key not in ("nnodes", "node_unit")}
    own = LaunchConfig(
        1,
        config.max_nodes,
        1,
        _logs_of(config, plans),
        config.run_id,
        "",
        config.rdzv_endpoint,
        config.rdzv_backend,
        conf,
        config.rdzv_timeout,
        max_restarts=0,
        shutdown_timeout=max(shutdown_timeout_s(each.config.shutdown_timeout) for each in plans),
        **{name: getattr(config, name) for name in _KEPT_FIELDS},
    )
    agent: RolesAgent = make_agent(type(kind.__name__, (kind, RolesAgent), {}), own, title, ())
    group = agent.get_worker_group()
    group.workers, group.spec.local_world_size = [], 0
    handler = group.spec.rdzv_handler
    assert isinstance(handler, BuiltinRendezvous)
    handler.adjust(first_nodes=job.spec.min_nodes)
    agent._job = job
    return cast(Agent, agent)


_KEPT_FIELDS = (
    *("local_addr", "signals_to_handle", "time_limit"),
    *("checkpoint_dir", "metrics_port", "metrics_addr", "on_event"),
)


def _job_of(config: LaunchConfig, plans: Sequence[RolePlan]) -> RolesJob:
    params = RendezvousParameters(
        config.rdzv_backend, config.rdzv_endpoint, config.run_id, config.min_nodes, config.max_nodes
    )
    timeout: dict[str, Any] = {} if config.rdzv_timeout == -1 else {"timeout": config.rdzv_timeout}
    params.config = known_settings(config.rdzv_configs | timeout)
    with collecting_warnings():  # The agent gives them again.
        plan = make_plan(params)
    settings, size = plan.settings, plan.settings.size
    roles, linger_s = specs_of(plans, size), settings.lease_ttl_s + _MOVE_S
    check_apart([each.config for each in plans], config)
    gpus = 0 if _keeps_all_gpus(plans) else len(visible_gpus(Path("/")))
    return RolesJob(
        config,
        {each.config.role: each for each in plans},
        JobSpec(
            roles,
            size.smallest,
            size.fit(size.max_nodes),
            settings.embedded,
            settings.join_timeout_s,
            linger_s,
        ),
        zlib.crc32(codec.encode((roles, size))),
        virtual_rank_environment(gpus) if gpus else [],
        plan.ports,
        os.path.join(places.default_parent(), DEFAULT_PREFIX),
        config.metrics_port is not None or bool(os.environ.get(HEALTH_PORT_VARIABLE, "").strip()),
        dispatch.has_handlers(),
    )


def _keeps_all_gpus(plans: Sequence[RolePlan]) -> bool:
    """Returns whether the job is one world that names no GPUs, and so sees them all, as a job without roles does."""
    layout = plans[0].layout
    is_one_unit = len(plans) == 1 and not layout.replicas and str(layout.restart).strip().lower() != "worker"
    return is_one_unit and layout.gpus is None


def _logs_of(config: LaunchConfig, plans: Sequence[RolePlan]) -> DefaultLogsSpecs:
    """Returns specs that give the job a log folder if it has named one, or if some role needs one."""
    specs = [own_logs_specs(plan.config.logs_specs) for plan in plans]
    has_files = any(each.tee or each.redirects for each in specs)
    return DefaultLogsSpecs(
        own_logs_specs(config.logs_specs).log_dir, redirects=Std.ALL if has_files else Std.NONE
    )
