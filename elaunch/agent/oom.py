"""Evidence that the kernel killed a process for lack of memory."""

import contextlib
import re

_MOUNT = "/sys/fs/cgroup"


def oom_kills() -> int:
    """How many processes of our cgroup the OOM killer has ended; 0 where the kernel does not say."""
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as file:
        for line in file:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = (
                (f"{_MOUNT}/memory", "memory.oom_control") if controllers else (_MOUNT, "memory.events")
            )
            for folder in (mount + path, mount):  # a container may see its own cgroup as the root
                with contextlib.suppress(OSError), open(f"{folder}/{name}") as events:
                    if match := re.search(r"^oom_kill (\d+)", events.read(), re.MULTILINE):
                        return int(match[1])
    return 0
