"""Flags that the other flags leave without effect. Launch scripts carry such flags, so they are no error."""

from collections.abc import Collection, Iterator

from elaunch.agent.features import FEATURES
from elaunch.agent.options import flag_name
from elaunch.launcher.flags import NODE_CHECKS
from elaunch.launcher.translate import Flags, embedded_without_endpoint
from elaunch.rendezvous.conf import ETCD_ACCESS_KEYS, known_settings, parse_pairs
from elaunch.rendezvous.config import BACKENDS


def unused_flags(flags: Flags, typed: Collection[str]) -> list[str]:
    """Returns a message for each. Only `typed` flags count, since a site sets PET_ variables for all its jobs."""
    messages = [
        f"{flag_name(name)} has no effect {when}"
        for names, when in _without_effect(flags)
        for name in names.split()
        if name in typed
    ]
    if "rdzv_conf" in typed and not flags["standalone"] and _backend(flags) in ("static", "c10d"):
        settings = known_settings(parse_pairs(flags["rdzv_conf"], "--rdzv-conf"))
        if keys := [key for key in settings if key in ETCD_ACCESS_KEYS]:
            messages.append(f"--rdzv-conf {', '.join(keys)} has no effect without --rdzv-backend etcd")
    return messages


def _without_effect(flags: Flags) -> Iterator[tuple[str, str]]:
    """Yields names of flags, and why they do nothing in this launch."""
    backend, over_ssh = _backend(flags), bool(flags["hosts"] or flags["hostfile"])
    if over_ssh:
        if flags["stdin_rank"].strip().lower() != "none":
            yield "stdin_rank", "with --hosts: the workers have no standard input"
    else:
        yield "export", "without --hosts or --hostfile: the workers inherit this environment"
    if flags["run_path"]:
        yield "module no_python", "with --run-path"
    if flags["standalone"]:
        yield "rdzv_backend rdzv_endpoint rdzv_id rdzv_conf master_addr master_port", "with --standalone"
        if flags["node_rank"]:
            yield "node_rank", "with --standalone"
    elif flags["rdzv_endpoint"]:
        yield "master_addr master_port", "with --rdzv-endpoint"
    elif backend != "static" and not (
        flags.get("use_master_flags") or (over_ssh and embedded_without_endpoint(flags))
    ):
        yield "master_addr master_port", f"with the back end {backend}: give --rdzv-endpoint"
    if backend not in BACKENDS and not flags["standalone"]:
        yield "node_rank", f"with the back end {backend}, which ranks the nodes itself"
    if not flags["max_restarts"]:
        yield "restart_window", "without --max-restarts"
    if not any(flags[name] for name in NODE_CHECKS):
        yield "health_check_timeout", f"without {' or '.join(map(flag_name, NODE_CHECKS))}"
    if flags["metrics_handler"] == "null":
        yield "metrics_cfg", "without --metrics-handler"
    for feature in FEATURES:
        yield from feature.unused_flags(flags)


def _backend(flags: Flags) -> str:
    return str(flags["rdzv_backend"]).strip().lower()
