"""The flags of `elaunch`, in the groups that --help shows."""

from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, get_args

import click

from elaunch.agent.features import FeatureOptions
from elaunch.agent.local import START_METHODS
from elaunch.agent.options import DEFAULT_SIGNALS
from elaunch.launcher.translate import DEFAULT_MASTER_ADDR, DEFAULT_MASTER_PORT
from elaunch.parsing import split_list

NUMA_MODES = ("node", "socket", "exclusive", "core-complex")

# torchrun takes any unique prefix of these, such as --nnode. Our own are left out, so a new flag breaks none.
TORCHRUN_FLAGS = """
    --duplicate-stderr-filters --duplicate-stdout-filters --event-log-handler --local-addr --local-ranks-filter
    --log-dir --logs-specs --master-addr --master-port --max-restarts --module --monitor-interval --nnodes
    --no-python --node-rank --nproc-per-node --numa-binding --rdzv-backend --rdzv-conf --rdzv-endpoint --rdzv-id
    --redirects --role --run-path --shutdown-timeout --signals-to-handle --standalone --start-method --tee
    --virtual-local-rank
""".split()  # noqa: SIM905


def flag(name: str, metavar: str | None, help: str, *short: str, **settings: Any) -> click.Option:
    """Makes an option with a PET_ variable, as in torchrun. Without a metavar it is a switch."""
    kind: dict[str, Any] = {"is_flag": True} if metavar is None else {"metavar": metavar}
    if (default := settings.get("default")) is not None:
        help += f"  [default: {format(default, 'g' if isinstance(default, float) else '')}]"
    if metavar in ("FILE", "FOLDER"):  # for the shell's completion; whoever opens the path checks it
        kind["shell_complete"] = click.Path(file_okay=metavar == "FILE").shell_complete
    settings.setdefault("envvar", "PET_" + name.upper().replace("-", "_"))
    return click.Option([*short, f"--{name}"], help=help, **kind, **settings)


def _choice(name: str, choices: tuple[str, ...], help: str, **settings: Any) -> click.Option:
    return flag(name, "|".join(choices), help, type=click.Choice(choices, case_sensitive=False), **settings)


def _declared(field: Field[Any]) -> click.Option:
    """Makes the option for a field of a feature's `Options`."""
    name, declared = field.name.replace("_", "-"), field.metadata["flag"]
    if declared.choices:
        return _choice(name, declared.choices, declared.help, default=field.default)
    if field.type is bool:
        return flag(name, None, declared.help)
    if field.type == Sequence[str]:
        return flag(name, declared.metavar, declared.help, multiple=True, callback=_joined)
    kind, *_ = get_args(field.type) or [field.type]  # without "| None"
    return flag(name, declared.metavar, declared.help, type=kind, default=field.default)


def _joined(_context: click.Context, _option: click.Parameter, lists: Sequence[str]) -> list[str]:
    return split_list(",".join(lists))


DECLARED = [field for options in FeatureOptions.__bases__ for field in fields(options)]
NODE_CHECKS = [field.name for field in DECLARED if field.metadata["flag"].checks_node]

RENDEZVOUS = [
    flag(
        "rdzv-backend",
        "NAME",
        "static or c10d (the embedded coordinator), etcd, or a plug-in.",
        default="static",
    ),
    flag("rdzv-endpoint", "HOST:PORT", "The coordinator. For etcd, one or more members with commas between."),
    flag("rdzv-id", "ID", "The job's name, the same on every node."),
    flag("rdzv-conf", "K=V,...", "Time-outs, the lease and TLS, such as join_timeout=900,lease_ttl=10."),
    flag(
        "master-addr",
        "HOST",
        "The coordinator's host when there is no endpoint.",
        default=DEFAULT_MASTER_ADDR,
    ),
    flag(
        "master-port",
        "PORT",
        f"The coordinator's port when there is no endpoint.  [default: {DEFAULT_MASTER_PORT}]",
        type=int,
    ),
    flag("token-file", "FILE", "Holds the job's secret. ELAUNCH_TOKEN does the same."),
]

GROUPS: dict[str, list[click.Option]] = {
    "Size": [
        flag("nnodes", "N|MIN:MAX|A,B,...", "How many nodes the job may run on.", default="1"),
        flag("nproc-per-node", "N|auto|cpu|gpu", "How many workers this node runs.", default="1"),
        flag("node-unit", "K", "Keep the number of nodes a multiple of K.", type=click.IntRange(1)),
    ],
    "What to run": [
        flag("job", "FILE", "Run the roles of this TOML file, in place of SCRIPT.", envvar=None),
        flag("module", None, "SCRIPT is a module, as for python -m.", "-m"),
        flag("no-python", None, "SCRIPT is any program."),
        flag(
            "run-path", None, "Run SCRIPT with elaunch's own Python, whatever the above and PYTHON_EXEC say."
        ),
        flag("role", "NAME", "The role of this node's workers.", default="default"),
        flag(
            "stdin-rank", "RANK|none", "The rank that reads standard input, as for breakpoint().", default="0"
        ),
        flag("virtual-local-rank", None, "Give each worker LOCAL_RANK=0 and one visible GPU."),
        _choice("numa-binding", NUMA_MODES, "Bind each worker to the CPUs near its GPU."),
    ],
    "Finding the other nodes": [
        *RENDEZVOUS,
        flag(
            "standalone",
            None,
            "One node with a private coordinator. Overrides the --rdzv and --master flags.",
        ),
        flag(
            "node-rank",
            "N",
            "This node's rank under static. Otherwise, the rank that it prefers.",
            type=int,
        ),
        flag("node-name", "NAME", "This node's name in messages.  [default: the host name]"),
        flag(
            "local-addr", "HOST", "The address to publish.  [default: the one that reached the coordinator]"
        ),
        flag(
            "ports", "LOW-HIGH", "Take MASTER_PORT and the agent's own ports from this range, for firewalls."
        ),
        flag("hosts", "A,B,...", "Start an agent on each of these hosts through ssh."),
        flag("hostfile", "FILE", "The same, from an MPI or DeepSpeed host file."),
        flag(
            "export",
            "NAME,...",
            "Also hand these variables to those hosts; * matches any text.",
            multiple=True,
        ),
    ],
    "Restarts": [
        flag(
            "max-restarts",
            "N",
            "How many failed rounds the job survives. Resizes are free.",
            type=int,
            default=0,
        ),
        flag("restart-window", "SECONDS", "Count only the restarts of the last SECONDS.", type=float),
        flag("fatal-exit-codes", "CODE,...", "Exit codes that end the job without a restart."),
        flag(
            "hold-on-failure",
            "SECONDS",
            "Keep the nodes of a job that would fail this long, for elaunchctl resume.",
        ),
        flag(
            "restart-args", "ARGS", "Append these to the script's arguments in every round after the first."
        ),
        flag("restart-file", "FILE", "Append --restart-args whenever FILE exists, and only then."),
        flag(
            "health-check-timeout",
            "SECONDS",
            "How long a check of a node may take.",
            type=float,
            default=300,
        ),
    ],
    "Stopping": [
        flag("time-limit", "DURATION", "Save and exit with 75 within this time, such as 3h50m or 03:50:00."),
        flag(
            "shutdown-timeout",
            "SECONDS",
            "The grace between a signal and SIGKILL.  [default: 30]",
            type=float,
        ),
        flag(
            "signals-to-handle",
            "NAME,...",
            "Signals that are forwarded and end the agent.",
            default=DEFAULT_SIGNALS,
        ),
    ],
    "Output": [
        flag("log-dir", "FOLDER", "Keep logs, the event log and result.json here."),
        flag(
            "redirects",
            "STREAMS",
            "To files only: 1 stdout, 2 stderr, 3 both, or by local rank as 0:1,1:2.",
            "-r",
        ),
        flag("tee", "STREAMS", "To files and, with a prefix, the console.", "-t"),
        flag("local-ranks-filter", "RANK,...", "Show only these local ranks on the console."),
        flag(
            "duplicate-stdout-filters",
            "TEXT,...",
            "Copy stdout lines that hold any TEXT to one file; ,, is a comma.",
        ),
        flag("duplicate-stderr-filters", "TEXT,...", "The same for stderr."),
    ],
    "Metrics": [
        flag("metrics-handler", "NAME", "console, otel, module:Class or an entry point.", default="null"),
        flag("metrics-cfg", "K=V,...", "Keyword arguments for that handler."),
        flag("event-log-handler", "NAME", "console, module:Class or an entry point.", default="null"),
    ],
}
for _field in DECLARED:
    GROUPS.setdefault(_field.metadata["flag"].group, []).append(_declared(_field))
GROUPS["Accepted for torchrun's sake"] = [
    flag("monitor-interval", "SECONDS", "No effect: exits are noticed at once.", type=float, default=0.1),
    _choice("start-method", START_METHODS, "No effect on a command.", default="spawn", envvar=None),
    flag("logs-specs", "NAME", "Refused, except for default: use the output flags.", envvar=None),
]
