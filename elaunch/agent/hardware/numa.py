"""Chooses the CPUs that each worker is bound to, near its GPU."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from elaunch.agent.hardware import gpus
from elaunch.errors import ConfigError, NodeError

_ROOT = Path("/")


class AffinityMode(StrEnum):
    NODE = "node"
    """All CPUs of the GPU's NUMA node."""
    SOCKET = "socket"
    """All CPUs of the NUMA nodes on the GPU's socket."""
    EXCLUSIVE = "exclusive"
    """An even share of the node's physical cores, which no other worker gets."""
    CORE_COMPLEX = "core-complex"
    """The node's CPUs that share one last-level cache; a different cache for each GPU while they last."""


@dataclass(frozen=True)
class NumaOptions:
    affinity_mode: AffinityMode
    should_fall_back_if_binding_fails: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "affinity_mode", _mode(self.affinity_mode))


def cpu_sets(mode: str, local_world_size: int, *, root: Path = _ROOT) -> list[set[int]]:
    """Returns the CPUs of each local rank, all within this thread's affinity. `root` stands in for "/".

    Local rank N goes near GPU N. Without GPUs, the ranks are spread evenly over the NUMA nodes.
    """
    chosen = _mode(mode)
    try:
        topology = _Topology(root)
        homes = topology.home_nodes(local_world_size)
        return [
            topology.cpus(chosen, node, place=homes[:rank].count(node), sharers=homes.count(node))
            for rank, node in enumerate(homes[:local_world_size])
        ]
    except OSError as error:
        raise NodeError(
            f"--numa-binding {chosen} cannot read {error.filename} ({error.strerror}): "
            "choose another mode, or leave the flag out"
        ) from None


def _mode(name: str) -> AffinityMode:
    try:
        return AffinityMode(name.strip().lower().replace("_", "-"))
    except (ValueError, AttributeError):
        raise ConfigError(f"--numa-binding cannot be {name!r}: use {', '.join(AffinityMode)}") from None


class _Topology:
    def __init__(self, root: Path) -> None:
        self._root = root
        allowed = os.sched_getaffinity(0)
        folders = (root / "sys/devices/system/node").glob("node[0-9]*")
        # A kernel built without NUMA lists no nodes.
        nodes = {int(folder.name[4:]): _cpu_list(folder / "cpulist") for folder in folders} or {0: allowed}
        self._nodes = {node: cpus & allowed for node, cpus in sorted(nodes.items()) if cpus & allowed}

    def home_nodes(self, workers: int) -> list[int]:
        """Returns the NUMA node of each local rank, and then of each idle GPU, which keeps its share of CPUs."""
        devices = self._root / "sys/bus/pci/devices"
        # A machine with a single node reports -1.
        near = [
            max(0, int((devices / gpu / "numa_node").read_text())) for gpu in gpus.visible_gpus(self._root)
        ]
        if near:
            return [near[rank % len(near)] for rank in range(max(workers, len(near)))]
        nodes = list(self._nodes)
        return [nodes[rank * len(nodes) // workers] for rank in range(workers)]

    def cpus(self, mode: AffinityMode, node: int, place: int, sharers: int) -> set[int]:
        """Returns the CPUs for the worker that comes at `place` among the node's `sharers`."""
        if node not in self._nodes:
            raise NodeError(
                f"--numa-binding {mode}: a GPU is on NUMA node {node}, where this process may use no CPU: "
                "widen its CPU affinity or cpuset, or leave the flag out"
            )
        if mode is AffinityMode.NODE:
            return set(self._nodes[node])
        if mode is AffinityMode.SOCKET:
            socket = self._socket(node)
            return {
                cpu for other, cpus in self._nodes.items() if self._socket(other) == socket for cpu in cpus
            }
        if mode is AffinityMode.CORE_COMPLEX:
            complexes = sorted(self._groups(node, self._cache_sharers), key=len, reverse=True)
            return complexes[place % len(complexes)]
        cores = self._groups(node, self._core_sharers)
        share, spare = divmod(len(cores), sharers)
        if share == 0:
            raise ConfigError(
                f"--numa-binding exclusive needs {sharers} physical cores on NUMA node {node}, but this "
                f"process may use {len(cores)}: allow it more CPUs, or use --numa-binding node"
            )
        start = place * share + min(place, spare)
        return {cpu for core in cores[start : start + share + (place < spare)] for cpu in core}

    def _groups(self, node: int, sharers_of: Callable[[int], set[int]]) -> list[set[int]]:
        """Divides the node's usable CPUs by what they share, lowest CPU first."""
        groups = []
        left = set(self._nodes[node])
        while left:
            first = min(left)
            groups.append(sharers_of(first) & left | {first})
            left -= groups[-1]
        return groups

    def _cpu_folder(self, cpu: int) -> Path:
        return self._root / f"sys/devices/system/cpu/cpu{cpu}"

    def _socket(self, node: int) -> int:
        return int((self._cpu_folder(min(self._nodes[node])) / "topology/physical_package_id").read_text())

    def _core_sharers(self, cpu: int) -> set[int]:
        return _cpu_list(self._cpu_folder(cpu) / "topology/thread_siblings_list")

    def _cache_sharers(self, cpu: int) -> set[int]:
        caches = [
            (int((cache / "level").read_text()), cache)
            for cache in (self._cpu_folder(cpu) / "cache").glob("index[0-9]*")
            if (cache / "type").read_text().strip() != "Instruction"
        ]
        # Some virtual machines describe no caches. The whole node then counts as one complex.
        return _cpu_list(max(caches)[1] / "shared_cpu_list") if caches else set().union(*self._nodes.values())


def _cpu_list(path: Path) -> set[int]:
    """Reads a list such as "0-3,8"."""
    spans = [span.split("-") for span in path.read_text().strip().split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
