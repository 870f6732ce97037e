"""How many workers this node has room for, and which GPU each one gets. `root` stands in for "/"."""

import os
import re
from pathlib import Path

from elaunch.agent.hardware import gpus
from elaunch.agent.hardware.cgroups import cgroup_folders, read
from elaunch.errors import ConfigError, NodeError
from elaunch.parsing import quoted

_ROOT = Path("/")


def count_workers(value: str | int, *, root: Path = _ROOT) -> int:
    """Resolves --nproc-per-node: a positive integer, "auto", "cpu", "gpu" or "xpu"."""
    word = str(value).strip().lower()
    if word == "cpu":
        return _usable_cpus(root)
    if word == "auto":
        return choose_workers(root)[0]
    if word in ("gpu", "xpu"):
        count = (
            len(gpus.visible_gpus(root)) if word == "gpu" else gpus.visible_xpus(root, discrete_only=False)
        )
        if count:
            return count
        variable = "CUDA_VISIBLE_DEVICES" if word == "gpu" else "ZE_AFFINITY_MASK"
        raise NodeError(
            f"--nproc-per-node {word} found no {word.upper()} ({_describe(variable)}): "
            "check the driver and that variable, or give a number, cpu or auto"
        )
    if re.fullmatch(r"\+?[0-9]{1,9}", word) and int(word) > 0:
        return int(word)
    raise ConfigError(
        f"--nproc-per-node cannot be {quoted(value)}: give a positive integer, auto, cpu, gpu or xpu"
    )


def choose_workers(root: Path = _ROOT) -> tuple[int, str]:
    """Returns the count for "auto", and how it was chosen."""
    if count := len(gpus.visible_gpus(root)):
        return count, "one for each visible GPU"
    if count := gpus.visible_xpus(root, discrete_only=True):
        return count, "one for each visible Intel GPU"
    count = _usable_cpus(root)
    limit = "its cgroup's quota allows" if count < len(os.sched_getaffinity(0)) else "it may run on"
    return count, f"it found no GPU ({_describe('CUDA_VISIBLE_DEVICES')}), so one for each CPU that {limit}"


def virtual_rank_environment(local_world_size: int, *, root: Path = _ROOT) -> list[dict[str, str]]:
    """Returns for each local rank the variables that make its own GPU its only one, as device 0."""
    # HIP reads its own variable in preference to CUDA's, so that one has to be narrowed too.
    variables = [name for name in ("HIP_VISIBLE_DEVICES",) if name in os.environ] + ["CUDA_VISIBLE_DEVICES"]
    listed = os.environ.get(variables[0])
    devices = (
        [str(rank) for rank in range(local_world_size)] if listed is None else gpus.listed_devices(listed)
    )
    # One process may see a single MIG instance of the many listed, so the driver's count is no guide.
    if not any(device.startswith("MIG-") for device in devices) and (present := gpus.visible_gpus(root)):
        devices = devices[: len(present)]
    if len(devices) < local_world_size:
        raise NodeError(
            f"--virtual-local-rank needs a GPU for each of {local_world_size} workers, but sees "
            f"{len(devices)} ({_describe(variables[0])}): lower --nproc-per-node, or make more GPUs visible"
        )
    return [{"LOCAL_RANK": "0", **dict.fromkeys(variables, device)} for device in devices[:local_world_size]]


def _describe(variable: str) -> str:
    return f"{variable}={os.environ[variable]!r}" if variable in os.environ else f"{variable} is not set"


def _usable_cpus(root: Path) -> int:
    # Quotas round down: a worker more than the quota feeds would get all of them throttled.
    folders = cgroup_folders("cpu", str(root))
    quotas = [quota for folder in folders if (quota := _quota_in_cpus(folder)) is not None]
    return max(1, min([len(os.sched_getaffinity(0)), *quotas]))


def _quota_in_cpus(cgroup: str) -> int | None:
    quota_us, period_us = read(cgroup, "cpu.max").split() or [
        read(cgroup, "cpu.cfs_quota_us").strip(),
        read(cgroup, "cpu.cfs_period_us").strip(),
    ]
    # No limit reads "max" under cgroup v2, and -1 under v1.
    return int(quota_us) // int(period_us) if quota_us.isdigit() else None
