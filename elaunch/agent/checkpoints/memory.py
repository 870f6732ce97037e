"""How much memory checkpoints may take, on the node and in its cgroups."""

from collections.abc import Iterator

import psutil

from elaunch.agent.hardware import cgroups

RESERVE_SHARE = 0.1  # of the node's or the cgroup's memory is left free for the job

# The limit, the use, and the prefix of the counters that include the cgroups beneath.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def spare_bytes() -> int:
    return int(min(available - RESERVE_SHARE * limit for limit, available in _limits()))


def limit_bytes() -> int:
    return min(limit for limit, _ in _limits())


def _limits() -> Iterator[tuple[int, int]]:
    """Yield each limit with what is available under it. The file cache counts as available."""
    node = psutil.virtual_memory()
    yield node.total, node.available
    for folder in cgroups.cgroup_folders("memory"):
        for limit_file, use_file, prefix in _CGROUP_FILES:
            limit, used = (cgroups.read(folder, name).strip() for name in (limit_file, use_file))
            if limit.isdecimal() and used.isdecimal() and int(limit) < node.total:
                counters = dict(line.split() for line in cgroups.read(folder, "memory.stat").splitlines())
                cache = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield int(limit), int(limit) - int(used) + cache
