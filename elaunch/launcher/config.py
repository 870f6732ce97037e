"""`LaunchConfig`, and the agent that it describes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, TypeVar

from elaunch.agent.features import FeatureOptions, WorkerSpec
from elaunch.agent.local import FLUSH_TIMEOUT_S, LocalElasticAgent
from elaunch.agent.options import DEFAULT_SIGNALS, Supervision, check_number
from elaunch.agent.output import Console
from elaunch.agent.output.specs import DefaultLogsSpecs, own_logs_specs
from elaunch.errors import ConfigError
from elaunch.launcher.field_types import check_field_types
from elaunch.metrics import dispatch
from elaunch.metrics.loading import load_metric_handler
from elaunch.parsing import collecting_warnings, quoted
from elaunch.rendezvous import RendezvousParameters, get_rendezvous_handler
from elaunch.rendezvous.conf import MAX_NODES

if TYPE_CHECKING:
    from elaunch.agent.hardware.numa import NumaOptions

Agent = TypeVar("Agent", bound=LocalElasticAgent)


@dataclass
class LaunchConfig(FeatureOptions, Supervision):
    """Describes a launch with torch's fields in torch's order, and our own by keyword, named as the flags are."""

    min_nodes: int
    max_nodes: int
    nproc_per_node: int
    logs_specs: DefaultLogsSpecs | None = None
    run_id: str = ""
    role: str = "default_role"
    rdzv_endpoint: str = ""
    rdzv_backend: str = "etcd"
    rdzv_configs: dict[str, Any] = field(default_factory=dict)
    rdzv_timeout: float = -1
    max_restarts: int = 3
    monitor_interval: float = 0.1
    start_method: str = "spawn"
    log_line_prefix_template: str | None = None
    metrics_cfg: dict[str, Any] = field(default_factory=dict)
    local_addr: str | None = None
    event_log_handler: str = "null"
    numa_options: "NumaOptions | None" = None
    signals_to_handle: str = DEFAULT_SIGNALS
    duplicate_stdout_filters: Sequence[str] | None = None
    duplicate_stderr_filters: Sequence[str] | None = None
    virtual_local_rank: bool = False
    shutdown_timeout: float | None = None
    metrics_handler: str = field(default="null", kw_only=True)

    def __post_init__(self) -> None:
        # torch takes None for no id, and callers pass their scheduler's job number.
        self.run_id = "" if self.run_id is None else str(self.run_id)
        check_field_types(self)
        super().__post_init__()
        # torch's NumaOptions will do too.
        if self.numa_options is not None and not hasattr(self.numa_options, "affinity_mode"):
            raise ConfigError(
                f"numa_options is {quoted(self.numa_options)}. Give an elaunch.NumaOptions or None."
            )
        # Here, or the agent would import torch to unpickle it.
        self.logs_specs = own_logs_specs(self.logs_specs)


def make_agent(
    kind: type[Agent], config: LaunchConfig, entrypoint: Callable[..., Any] | str, args: Sequence[Any]
) -> Agent:
    """Builds the agent, and prints a warning for each setting that it leaves out."""
    with collecting_warnings() as messages:
        agent = build_agent(kind, config, entrypoint, args)
    print_warnings(messages, agent._make_console)
    return agent


def print_warnings(messages: Sequence[str], make_console: Callable[[], Console] = Console) -> None:
    if messages:
        console = make_console()
        for message in messages:
            console.say(message)
        console.close(FLUSH_TIMEOUT_S)


def build_agent(
    kind: type[Agent], config: LaunchConfig, entrypoint: Callable[..., Any] | str, args: Sequence[Any]
) -> Agent:
    for nodes in (config.min_nodes, config.max_nodes):
        check_number("--nnodes", nodes, 1, MAX_NODES, whole=True)
    # Without a handler to take them, the options have no meaning, as in torch.
    if config.metrics_handler != "null":
        dispatch.subscribe(load_metric_handler(config.metrics_handler, config.metrics_cfg))
    params = RendezvousParameters(
        config.rdzv_backend,
        config.rdzv_endpoint,
        config.run_id,
        config.min_nodes,
        config.max_nodes,
        config.local_addr,
    )
    timeout = {} if config.rdzv_timeout == -1 else {"timeout": config.rdzv_timeout}
    params.config = config.rdzv_configs | timeout
    shared = {f.name for f in fields(WorkerSpec)} & {f.name for f in fields(config)}
    spec = WorkerSpec(
        local_world_size=config.nproc_per_node,
        rdzv_handler=get_rendezvous_handler(params),
        entrypoint=entrypoint,
        args=args,
        **{name: getattr(config, name) for name in shared},
    )
    return kind(
        spec,
        config.logs_specs,
        config.start_method,
        log_line_prefix_template=config.log_line_prefix_template,
        shutdown_timeout=config.shutdown_timeout,
        signals_to_handle=config.signals_to_handle,
    )
