"""Evidence that the kernel killed a process for lack of memory."""

import re

from elaunch.agent.hardware.cgroups import cgroup_folders, read


def oom_kills(root: str = "/") -> int:
    """How many processes of our memory cgroup the OOM killer has ended; 0 where the kernel does not say."""
    for folder in cgroup_folders("memory", root):
        events = read(folder, "memory.events") or read(folder, "memory.oom_control")  # v2, v1
        if match := re.search(r"^oom_kill (\d+)", events, re.MULTILINE):
            return int(match[1])
    return 0
