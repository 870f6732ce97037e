"""Finds this process's cgroups, under v1, v2 or both."""

import os
import re
from collections.abc import Iterator


def cgroup_folders(controller: str, root: str = "/") -> Iterator[str]:
    """Yields the controller's folders, from our own cgroup upwards. `root` stands in for "/"."""
    own = {}
    for line in read(root, "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = path
        elif controller in controllers.split(","):
            own["cgroup"] = path
    for line in read(root, "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind = source.partition(" ")[0]
        if kind not in own or (kind == "cgroup" and controller not in source.split()[-1].split(",")):
            continue
        top, mount_point = map(_unescape, mount.split(" ")[3:5])
        # A container mounts only its own part of the hierarchy.
        inside = os.path.relpath(own[kind], top).split("/")
        for depth in range(0 if inside[0] in (".", "..") else len(inside), -1, -1):
            yield os.path.join(root, mount_point.lstrip("/"), *inside[:depth])


def read(folder: str, name: str) -> str:
    """Returns a kernel file's text, or nothing if there is no such file."""
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _unescape(mountinfo_field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mountinfo_field)
