"""Saves what a fork would lose, or share with the worker before it, and gives it back to each new worker."""

import ctypes
import os
import queue
import socket
import threading

from elaunch.worker.restart_point import hazards
from elaunch.worker.restart_point.files import SharedFiles
from elaunch.worker.template.files.file_stamps import FileStamps
from elaunch.worker.template.process import randomness, resources

_SEMAPHORE_BYTES = 32


class ForkState:
    """Saves that state just before the fork. `seeded` names the global generators whose state is to be kept."""

    def __init__(self, seeded: set[str], unseeded: randomness.UnseededGenerators, inputs: FileStamps) -> None:
        self.files = SharedFiles(inputs)
        self._seeded, self._unseeded = seeded, unseeded
        self._random_state = randomness.position_of("random")
        self._executors = hazards.idle_executors()
        starts = [int(m.partition(b"-")[0], 16) for m in resources.shared_memory() if hazards.is_semaphore(m)]
        self._semaphores = {start: ctypes.string_at(start, _SEMAPHORE_BYTES) for start in starts}

    def detach(self) -> None:
        """Lets go of the worker's streams, files and connections, which the paused fork must not hold open."""
        self._unseeded.find_numpys()
        self.files.reopen()
        with open(os.devnull, "r+b") as nothing:
            for fd in range(3):
                os.dup2(nothing.fileno(), fd)
        for fd in hazards.web_connections():
            closed, peer = socket.socketpair()
            with closed, peer:
                os.dup2(closed.fileno(), fd, inheritable=False)

    def restore(self) -> None:
        """Restores the state in a new worker. The last round's is dead, and may have died holding a lock."""
        self.files.reopen()
        self.files.rewind()
        for start, data in self._semaphores.items():
            ctypes.memmove(start, data, len(data))
        for executor in self._executors:
            executor._threads.clear()
            executor._work_queue, executor._idle_semaphore = queue.SimpleQueue(), threading.Semaphore(0)
        if "random" in self._seeded:  # it reseeds itself after every fork
            randomness.global_generator("random").setstate(self._random_state)
        for name in {"numpy", "torch"} - self._seeded:
            randomness.reseed_global(name)
        self._unseeded.reseed_pythons()
        self._unseeded.reseed_numpys()
        vars(threading.main_thread())["_native_id"] = os.getpid()
