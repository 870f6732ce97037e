"""Whether the kernel killed a process for lack of memory, and how much is in use."""

import re

from elaunch.agent.hardware.cgroups import cgroup_folders, read


def oom_kills(root: str = "/") -> int:
    """Returns how many processes of our cgroup the OOM killer has ended, or 0 if the kernel does not say."""
    for folder in cgroup_folders("memory", root):
        events = read(folder, "memory.events") or read(folder, "memory.oom_control")  # v2, v1
        if match := re.search(r"^oom_kill (\d+)", events, re.MULTILINE):
            return int(match[1])
    return 0


def memory_in_use(root: str = "/") -> str:
    """Describes the memory use of the tightest cgroup that limits us, or else of the whole node."""
    info = dict(re.findall(r"^(\w+): +(\d+) kB", read(root, "proc/meminfo"), re.MULTILINE))
    total = 1024 * int(info.get("MemTotal", 0))
    text = f"the node now uses {_gib(total - 1024 * int(info.get('MemAvailable', 0)))} of {_gib(total)} GiB of memory"
    for folder in cgroup_folders("memory", root):
        limit = _bytes(folder, "memory.max", "memory.limit_in_bytes")
        if 0 < limit < total:
            total, used = limit, _bytes(folder, "memory.current", "memory.usage_in_bytes")
            text = f"its cgroup now uses {_gib(used)} of {_gib(limit)} GiB of memory"
            if peak := _bytes(folder, "memory.peak", "memory.max_usage_in_bytes"):
                text += f", after a peak of {_gib(peak)}"
    return text


def _bytes(folder: str, name_in_v2: str, name_in_v1: str) -> int:
    text = (read(folder, name_in_v2) or read(folder, name_in_v1)).strip()
    return int(text) if text.isdigit() else 0


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f}"
