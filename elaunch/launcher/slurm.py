"""The flags that a Slurm job step implies."""

import os
import re
import socket
import subprocess
from collections.abc import Collection, Mapping

from elaunch.errors import ConfigError
from elaunch.launcher.hostlist import expand_hosts, split_hosts
from elaunch.launcher.translate import Flags, embedded_without_endpoint, parse_nodes
from elaunch.rendezvous.conf import parse_pairs

# Below the ports that agents claim, and below the kernel's ephemeral ones.
PORTS = range(15000, 20000)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on: the batch script, salloc's shell and the like
_SCONTROL_TIMEOUT_S = 30


def step_flags(flags: Flags, given: Collection[str], env: Mapping[str, str] = os.environ) -> Flags:
    """Returns values for the flags that are not `given`, or none for a launch that srun did not spread."""
    if flags["standalone"] or not _is_task(env):
        return {}
    job, step, task, tasks, nodes = (
        _number(env, f"SLURM_{name}")
        for name in ("JOB_ID", "STEP_ID", "PROCID", "STEP_NUM_TASKS", "STEP_NUM_NODES")
    )
    if "nnodes" not in given and tasks != nodes:
        raise ConfigError(
            f"srun started {tasks} tasks on {nodes} node(s), but elaunch starts a node's workers itself. "
            "Give srun --ntasks-per-node=1, or give elaunch --standalone to run each task as a job of its own."
        )
    max_nodes = parse_nodes(flags["nnodes"])[1] if "nnodes" in given else tasks
    if max_nodes == 1 and tasks > 1:
        return {}
    implied: Flags = {"nnodes": str(tasks), "rdzv_id": f"slurm-{job}.{step}"}
    if max_nodes == tasks:
        implied["node_rank"] = task
    if max_nodes > 1 and embedded_without_endpoint(flags):
        # Steps of one job, and jobs with neighbouring ids, may share a node.
        implied["master_port"] = PORTS[(job * 101 + step) % len(PORTS)]
        if "master_addr" not in given:
            node, address = _first_node(env)
            here = env.get("SLURMD_NODENAME") == node and _number(env, "SLURM_LOCALID") == 0
            implied["master_addr"] = address
            conf = flags["rdzv_conf"] or ""
            if "is_host" not in parse_pairs(conf, "--rdzv-conf"):
                implied["rdzv_conf"] = f"is_host={here},{conf}"
    # The implied --rdzv-conf holds the given one.
    implied = {name: value for name, value in implied.items() if name not in given or name == "rdzv_conf"}
    if max_nodes > 1 and embedded_without_endpoint(flags):
        implied["use_master_flags"] = True  # under c10d too
    return implied


def _is_task(env: Mapping[str, str]) -> bool:
    if _number(env, "SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP or "ELAUNCH_ROUND" in env:
        return False
    # In the shell of `srun --pty bash`, the user types on one node only.
    return "SLURM_PTY_PORT" not in env or env.get("SLURM_TASK_PID") == str(os.getpid())


def _first_node(env: Mapping[str, str]) -> tuple[str, str]:
    """Returns the first node's name and address. In a cloud, only Slurm may know the address behind a name."""
    entries = split_hosts(env.get("SLURM_STEP_NODELIST", ""))
    if not entries:
        raise ConfigError("SLURM_STEP_NODELIST is not set. Give --rdzv-endpoint.")
    node = next(expand_hosts(entries[0]))
    try:
        socket.getaddrinfo(node, 0)
    except (OSError, UnicodeError):
        return node, _node_address(node)
    return node, node


def _node_address(node: str) -> str:
    try:
        command = ["scontrol", "--oneliner", "show", "node", node]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=_SCONTROL_TIMEOUT_S).stdout
    except (OSError, subprocess.TimeoutExpired):
        shown = ""
    match = re.search(r"\bNodeAddr=(\S+)", shown)
    if not match:
        raise ConfigError(f"neither DNS nor scontrol has an address for node {node}. Give --master-addr.")
    return match[1]


def _number(env: Mapping[str, str], name: str) -> int:
    try:
        return int(env.get(name, ""))
    except ValueError:
        raise ConfigError(
            f"this looks like a Slurm job step, but {name} is {env.get(name)!r}. "
            "Pass all of srun's SLURM_ variables on, or unset SLURM_STEP_ID."
        ) from None
