"""Lists what a process holds that a fork would lose, or share with every other fork."""

from __future__ import annotations

import gc
import os
import posix
import time

_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/accel")
# pyarrow's allocator returns memory from this thread, and in a fork does so from the others.
_DISPENSABLE_THREADS = (b"jemalloc_bg_thd\n",)
_THREAD_EXIT_S = 0.1  # the kernel lists a thread for a moment after it has been joined


class Resources:
    """The threads, descriptors and children that the process held at one moment."""

    def __init__(self) -> None:
        self.threads, self.files, self.children = _all_threads(), _open_files(), children()

    def gained(self) -> str:
        """Returns the end of the sentence "the module …" if the process holds more now, or nothing."""
        if self._opened():
            gc.unfreeze()
            gc.collect()  # a file that was merely dropped
            if opened := self._opened():
                return describe_open(opened)
        if _all_threads() - self.threads and threads() - self.threads and self._threads_outlast_a_fork():
            return "starts a thread"
        return "starts a process" if children() - self.children else ""

    def _opened(self) -> list[str]:
        new = {fd for fd, _, _ in _open_files() - self.files}
        return [target for fd, target in descriptors() if fd in new] if new else []

    def _threads_outlast_a_fork(self) -> bool:
        # OpenBLAS ends its pool before any fork, and starts it again when it is next needed.
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        deadline = time.monotonic() + _THREAD_EXIT_S
        while threads() - self.threads:
            if time.monotonic() > deadline:
                return True
            time.sleep(0.005)
        return False


def describe_open(targets: list[str]) -> str:
    if any(map(is_gpu, targets)):
        return "touches a GPU"
    return "opens a socket" if any(map(is_socket, targets)) else f"keeps {min(targets)} open"


def locked_file() -> str:
    """Returns the path of a file on which this process holds a lock of any kind, or nothing."""
    return next((path for fd, path in descriptors() if b"\nlock:" in read(f"/proc/self/fdinfo/{fd}")), "")


def is_gpu(target: str) -> bool:
    return target.startswith(_GPU_DEVICES)


def is_socket(target: str) -> bool:
    return target.startswith("socket:")


def threads() -> set[str]:
    """Returns the ids of this process's threads, without those that a fork is known not to miss."""
    found = _all_threads()
    if len(found) == 1:
        return found
    return {thread for thread in found if read(f"/proc/self/task/{thread}/comm") not in _DISPENSABLE_THREADS}


def _all_threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def descriptors() -> set[tuple[int, str]]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        try:
            target = posix.readlink(f"/proc/self/fd/{name}")
        except OSError:  # the listing's own
            continue
        if target not in _STATELESS_DEVICES:
            found.add((int(name), target))
    return found


def _open_files() -> set[tuple[int, int, int]]:
    """Returns each descriptor with its device and inode, which is quicker than reading its link."""
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            status = posix.fstat(fd)
        except OSError:  # the listing's own
            continue
        found.add((fd, status.st_dev, status.st_ino))
    return found


def children() -> set[bytes]:
    return set(read("/proc/thread-self/children").split())


def shared_memory() -> set[bytes]:
    """Returns the writable shared mappings, such as the one of a `multiprocessing.Lock()`. It is slow."""
    return {line for line in read("/proc/self/maps").splitlines() if b" rw-s " in line}


def entries(folder: str) -> set[str]:
    """Returns the names in a folder, or none if it cannot be listed."""
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
