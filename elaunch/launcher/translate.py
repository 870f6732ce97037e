"""Turns the values of the flags into a `LaunchConfig` and a command."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from elaunch.agent.options import MAX_COUNT
from elaunch.agent.output.specs import DefaultLogsSpecs, Std
from elaunch.agent.types import MAX_WORKERS
from elaunch.endpoints import Endpoint, is_address
from elaunch.errors import ConfigError
from elaunch.launcher.config import LaunchConfig
from elaunch.parsing import parse_duration, parse_whole, quoted, split_list
from elaunch.rendezvous.conf import MAX_NODES, parse_pairs, parse_sizes
from elaunch.rendezvous.config import BACKENDS

if TYPE_CHECKING:
    from elaunch.agent.hardware.numa import NumaOptions

Flags = dict[str, Any]

DEFAULT_MASTER_ADDR, DEFAULT_MASTER_PORT = "127.0.0.1", 29500


def command_of(flags: Flags, script: str, args: Sequence[str]) -> list[str]:
    if flags["run_path"]:
        return [sys.executable, "-u", script, *args]
    if flags["no_python"]:
        if flags["module"]:
            raise ConfigError("--no-python and -m exclude each other. Leave one out.")
        return [script, *args]
    options = ["-u", "-m"] if flags["module"] else ["-u"]
    return [os.environ.get("PYTHON_EXEC") or sys.executable, *options, script, *args]


def config_of(flags: Flags) -> LaunchConfig:
    if flags["logs_specs"] not in (None, "default"):
        raise ConfigError("--logs-specs loads a torch plug-in. Use --log-dir, --redirects and --tee instead.")
    min_nodes, max_nodes = parse_nodes(flags["nnodes"])
    if flags["standalone"] and min_nodes > 1:
        raise ConfigError(
            f"--standalone runs one node, but --nnodes is {flags['nnodes']}. Leave one of them out."
        )
    if flags["standalone"]:
        backend, endpoint, job_id, conf = "c10d", "", "", _own_conf(flags)
    elif max_nodes == 1 and embedded_without_endpoint(flags) and flags["master_port"] is None:
        # torchrun too takes c10d for this, and so ignores --master-addr and --node-rank.
        backend, endpoint, job_id, conf = rendezvous_of(flags | {"rdzv_backend": "c10d"})
    else:
        backend, endpoint, job_id, conf = rendezvous_of(flags)
    stdin_rank = flags["stdin_rank"].strip().lower()
    values = {field.name: flags[field.name] for field in fields(LaunchConfig) if field.name in flags}
    values.update(
        min_nodes=min_nodes,
        max_nodes=1 if flags["standalone"] else max_nodes,
        nproc_per_node=_workers(flags["nproc_per_node"]),
        logs_specs=DefaultLogsSpecs(
            flags["log_dir"],
            _streams(flags["redirects"], "--redirects"),
            _streams(flags["tee"], "--tee"),
            _shown_ranks(flags["local_ranks_filter"]),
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
        fatal_exit_codes=[
            parse_whole(word, "--fatal-exit-codes", 1, 255)
            for word in split_list(flags["fatal_exit_codes"] or "")
        ],
        stdin_rank=None
        if stdin_rank == "none"
        else parse_whole(stdin_rank, "--stdin-rank", 0, MAX_NODES * MAX_WORKERS),
        hold_on_failure=_duration(flags["hold_on_failure"], "--hold-on-failure"),
        time_limit=_duration(flags["time_limit"], "--time-limit"),
    )
    return LaunchConfig(**values)


def rendezvous_of(flags: Flags) -> tuple[str, str, str, dict[str, Any]]:
    """Returns the back end, the endpoint, the job's id and the settings."""
    backend, endpoint = flags["rdzv_backend"].strip(), (flags["rdzv_endpoint"] or "").strip()
    conf: dict[str, Any] = parse_pairs(flags["rdzv_conf"] or "", "--rdzv-conf")
    conf |= _own_conf(flags)
    sizes = listed_sizes(flags.get("nnodes") or "")
    if backend.lower() in BACKENDS:
        backend = backend.lower()
        conf |= {"nnodes": sizes} if len(sizes) > 1 else {}
        conf |= {} if flags.get("node_rank") is None else {"rank": flags["node_rank"]}
    elif len(sizes) > 1 or (flags.get("node_unit") or 1) > 1:
        what = "a list in --nnodes" if len(sizes) > 1 else "--node-unit"
        raise ConfigError(
            f"{what} cannot work with the back end {backend}, which picks the nodes itself. "
            "Leave it out; if that back end has such a setting, give it in --rdzv-conf."
        )
    if not endpoint and (backend == "static" or flags.get("use_master_flags")):
        endpoint = master_endpoint(flags)
    elif not endpoint and backend in ("etcd", "etcd-v2"):
        endpoint = "localhost"
    return backend, endpoint, flags["rdzv_id"] or "", conf


def master_endpoint(flags: Flags) -> str:
    port = DEFAULT_MASTER_PORT if flags["master_port"] is None else flags["master_port"]
    host = flags["master_addr"].strip().strip("[]")
    if not (is_address(host) or re.fullmatch(r"[\w.-]*", host, re.ASCII)):
        raise ConfigError(f"--master-addr is {quoted(host)}. Give a host name or an address, without a port.")
    return str(Endpoint(host, parse_whole(port, "--master-port", 0, 65535)))


def embedded_without_endpoint(flags: Flags) -> bool:
    return flags["rdzv_backend"].strip().lower() in ("static", "c10d") and not flags["rdzv_endpoint"]


def parse_nodes(text: str) -> tuple[int, int]:
    """Returns the smallest and the largest size that --nnodes allows."""
    if sizes := listed_sizes(text):
        return sizes[0], sizes[-1]
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[:-]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise ConfigError(
            f"--nnodes is {quoted(text)}. Give N or MIN:MAX up to {MAX_NODES}, such as 4 or 2:8, "
            "or a list such as 1,2,4,8."
        )
    return int(match[1]), int(match[2] or match[1])


def listed_sizes(text: str) -> tuple[int, ...]:
    """Returns the sizes of a list such as 1,2,4,8, or nothing for any other text."""
    words = split_list(text)
    return parse_sizes(words) if len(words) > 1 and all(map(str.isdecimal, words)) else ()


def _own_conf(flags: Flags) -> dict[str, Any]:
    return {
        name: flags[name] for name in ("node_unit", "node_name", "ports", "token_file") if flags.get(name)
    }


def _workers(text: str) -> int:
    if text.isdecimal():
        return parse_whole(text, "--nproc-per-node", 1, MAX_WORKERS)
    from elaunch.agent.hardware.counting import count_workers

    return count_workers(text)


def _duration(text: str | None, flag: str) -> float | None:
    return None if text is None else parse_duration(text, flag)


def _numa(mode: str | None) -> "NumaOptions | None":
    if mode is None:
        return None
    from elaunch.agent.hardware.numa import AffinityMode, NumaOptions

    return NumaOptions(AffinityMode(mode))


def _filters(text: str | None) -> list[str]:
    return [piece.replace(",,", ",") for piece in re.findall(r"(?:,,|[^,])+", text or "")]


def _streams(text: str | None, flag: str) -> Std | dict[int, Std]:
    """Parses --redirects or --tee. Of two values for one local rank the last counts, as under torchrun."""
    by_rank = {pair.partition(":")[0].strip(): pair for pair in (text or "0").split(",")}
    try:
        return Std.from_str(",".join(by_rank.values()))
    except ConfigError:
        raise ConfigError(
            f"{flag} is {quoted(text)}, which is not a choice of streams. "
            "Give 0 (none), 1 (stdout), 2 (stderr), 3 (both), or LOCAL_RANK:VALUE pairs such as 0:1,1:2."
        ) from None


def _shown_ranks(text: str | None) -> set[int] | None:
    ranks = [
        parse_whole(word, "--local-ranks-filter", -MAX_COUNT, MAX_COUNT) for word in split_list(text or "")
    ]
    # People write -1 for "none". No worker has the local rank MAX_WORKERS either.
    return {MAX_WORKERS if rank < 0 else rank for rank in ranks} or None
