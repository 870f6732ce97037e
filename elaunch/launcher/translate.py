"""From the values of the flags to a `LaunchConfig` and a command."""

import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from elaunch.agent import DefaultLogsSpecs, Std
from elaunch.agent.options import split_list
from elaunch.endpoints import Endpoint
from elaunch.errors import ConfigError
from elaunch.launcher.config import LaunchConfig
from elaunch.rendezvous.conf import parse_pairs
from elaunch.rendezvous.config import BACKENDS

if TYPE_CHECKING:
    from elaunch.agent.hardware.numa import NumaOptions

Flags = dict[str, Any]

DEFAULT_MASTER_ADDR, DEFAULT_MASTER_PORT = "127.0.0.1", 29500

_SAME_NAME = (
    *("role", "max_restarts", "monitor_interval", "start_method", "local_addr", "event_log_handler"),
    *("signals_to_handle", "virtual_local_rank", "shutdown_timeout", "restart_window", "health_check"),
    *("health_check_timeout", "warm", "hang_timeout", "metrics_port", "metrics_addr", "metrics_handler"),
)


def command_of(flags: Flags, script: str, args: Sequence[str]) -> list[str]:
    if flags["run_path"]:
        return [sys.executable, "-u", script, *args]
    if flags["no_python"]:
        if flags["module"]:
            raise ConfigError("--no-python and -m exclude each other. Leave one out.")
        return [script, *args]
    return [os.environ.get("PYTHON_EXEC") or sys.executable, "-u", *["-m"] * flags["module"], script, *args]


def config_of(flags: Flags) -> LaunchConfig:
    if flags["logs_specs"] not in (None, "default"):
        raise ConfigError("--logs-specs loads a torch plug-in. Use --log-dir, --redirects and --tee instead.")
    min_nodes, max_nodes = parse_nodes(flags["nnodes"])
    if flags["standalone"] and min_nodes > 1:
        raise ConfigError(
            f"--standalone runs one node, but --nnodes is {flags['nnodes']}. Leave one of them out."
        )
    backend, endpoint, job_id, conf = (
        ("c10d", "", "", _own_conf(flags)) if flags["standalone"] else rendezvous_of(flags)
    )
    stdin_rank = flags["stdin_rank"].strip().lower()
    return LaunchConfig(
        min_nodes,
        1 if flags["standalone"] else max_nodes,
        _workers(flags["nproc_per_node"]),
        DefaultLogsSpecs(
            flags["log_dir"],
            Std.from_str(flags["redirects"] or "0"),
            Std.from_str(flags["tee"] or "0"),
            set(_numbers(flags["local_ranks_filter"], "--local-ranks-filter")) or None,
        ),
        run_id=job_id,
        rdzv_backend=backend,
        rdzv_endpoint=endpoint,
        rdzv_configs=conf,
        log_line_prefix_template=os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
        metrics_cfg=parse_pairs(flags["metrics_cfg"] or "", "--metrics-cfg"),
        numa_options=_numa(flags["numa_binding"]),
        duplicate_stdout_filters=_filters(flags["duplicate_stdout_filters"]),
        duplicate_stderr_filters=_filters(flags["duplicate_stderr_filters"]),
        fatal_exit_codes=_numbers(flags["fatal_exit_codes"], "--fatal-exit-codes"),
        stdin_rank=None if stdin_rank == "none" else _number(stdin_rank, "--stdin-rank"),
        preload=split_list(",".join(flags["preload"])),
        no_preload=split_list(",".join(flags["no_preload"])),
        **{name: flags[name] for name in _SAME_NAME},
    )


def rendezvous_of(flags: Flags) -> tuple[str, str, str, dict[str, Any]]:
    """The back end, the endpoint, the job's id and the settings."""
    backend, endpoint = flags["rdzv_backend"].strip(), (flags["rdzv_endpoint"] or "").strip()
    conf: dict[str, Any] = parse_pairs(flags["rdzv_conf"] or "", "--rdzv-conf")
    conf |= _own_conf(flags)
    if backend.lower() in BACKENDS:
        backend = backend.lower()
        conf |= {} if flags.get("node_rank") is None else {"rank": flags["node_rank"]}
    elif (flags.get("node_unit") or 1) > 1:
        raise ConfigError(
            f"--node-unit cannot work with the back end {backend}, which picks the nodes itself. "
            "Leave it out; if that back end has such a setting, give it in --rdzv-conf."
        )
    if not endpoint and backend == "static":
        port = flags["master_port"]
        endpoint = str(
            Endpoint(flags["master_addr"].strip().strip("[]"), DEFAULT_MASTER_PORT if port is None else port)
        )
    elif not endpoint and backend in ("etcd", "etcd-v2"):
        endpoint = "localhost"
    return backend, endpoint, flags["rdzv_id"] or "", conf


def embedded_without_endpoint(flags: Flags) -> bool:
    return flags["rdzv_backend"].strip().lower() in ("static", "c10d") and not flags["rdzv_endpoint"]


def parse_nodes(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[:-]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise ConfigError(f"--nnodes is {text!r}. Give N or MIN:MAX, such as 4 or 2:8.")
    return int(match[1]), int(match[2] or match[1])


def _own_conf(flags: Flags) -> dict[str, Any]:
    return {
        name: flags[name] for name in ("node_unit", "node_name", "ports", "token_file") if flags.get(name)
    }


def _workers(text: str) -> int:
    if text.isdecimal():
        return int(text)
    from elaunch.agent.hardware.counting import count_workers

    return count_workers(text)


def _numa(mode: str | None) -> "NumaOptions | None":
    if mode is None:
        return None
    from elaunch.agent.hardware.numa import AffinityMode, NumaOptions

    return NumaOptions(AffinityMode(mode))


def _filters(text: str | None) -> list[str]:
    return [piece.replace(",,", ",") for piece in re.findall(r"(?:,,|[^,])+", text or "")]


def _numbers(text: str | None, flag: str) -> list[int]:
    return [_number(word, flag) for word in split_list(text or "")]


def _number(word: str, flag: str) -> int:
    if not word.isdecimal():
        raise ConfigError(f"{flag} has {word!r}. Give whole numbers.")
    return int(word)
