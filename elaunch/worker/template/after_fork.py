"""Turns a fork of the template into what a fresh worker is once it has done the same imports."""

from __future__ import annotations

import io
import os
import sys
import time

from . import gpus, kernel, randomness, resources, surroundings, wire
from .journal import Journal
from .store_hook import MODULE, StoreHook
from .surroundings import FOLDER, PATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .preloader import Preloader
    from .surroundings import Changes, Snapshot


def become_worker(channel_fd: int, preloader: Preloader) -> list[str]:
    """Waits to be told which worker to be, and returns that one's arguments."""
    channel = wire.open_channel(channel_fd)
    os.setsid()
    wire.send(channel, ("forked", os.getpid()))
    randomness.reseed(list(preloader.probes.unseeded.values()), preloader.probes.unseeded_numpy)
    _forget_the_template()
    assignment, fds = wire.receive(channel)
    channel.close()
    kernel.die_with_parent()
    _take_streams(fds)
    if assignment["cpus"]:
        os.sched_setaffinity(0, assignment["cpus"])
    variables = {os.fsencode(name): os.fsencode(value) for name, value in assignment["variables"].items()}
    origin = {**preloader.origin, **variables}
    surroundings.restore(surroundings.changed(origin, preloader.own_changes))
    gpus.show()
    StoreHook(sys.modules.get(MODULE))
    kernel.present_as(assignment["command"], _environment(origin))
    journal = Journal(assignment["folder"], origin)
    preloader.checks.on_import = _Guard(preloader, origin, journal, assignment["command"]).check
    return list(assignment["arguments"])


def _forget_the_template() -> None:
    if logging := sys.modules.get("logging"):  # for %(relativeCreated)d, in nanoseconds from Python 3.13
        started = vars(logging).get("_startTime")
        vars(logging)["_startTime"] = time.time_ns() if isinstance(started, int) else time.time()
    if threading := sys.modules.get("threading"):
        vars(threading.main_thread())["_native_id"] = os.getpid()


def _take_streams(fds: list[int]) -> None:
    """The objects stay, since log handlers hold them, and are set up again as Python does at its start."""
    streams: tuple[Any, ...] = (sys.__stdin__, sys.__stdout__, sys.__stderr__)
    for target, fd in enumerate(fds):
        os.dup2(fd, target)
        os.close(fd)
        stream = streams[target]
        try:
            unbuffered, name = isinstance(stream.buffer, io.FileIO), stream.name
        except ValueError:  # a module has detached it, to wrap its buffer anew
            continue
        raw = io.FileIO(target, "wb" if target else "rb", closefd=False)
        raw.name = name
        buffer = raw if unbuffered else type(stream.buffer)(raw)
        by_line = stream.line_buffering or (not stream.write_through and raw.isatty())
        stream.__init__(buffer, stream.encoding, stream.errors, "\n", by_line, stream.write_through)


def _environment(origin: Snapshot) -> Snapshot:
    return {key: value for key, value in origin.items() if key not in (PATH, FOLDER)}


class _Guard:
    """Starts the worker again, cold, when the script prepares an import otherwise than the template did."""

    def __init__(self, preloader: Preloader, origin: Snapshot, journal: Journal, command: list[str]) -> None:
        self._preloader, self._origin, self._journal, self._command = preloader, origin, journal, command
        self._pid = os.getpid()

    def check(self, module: str, preloaded_with: Changes, by_library: bool) -> None:
        keys = self._differences(preloaded_with)
        # A library that finds a module in sys.modules may import it before the script has got so far.
        if by_library:
            usual = surroundings.changed(self._origin, self._preloader.own_changes)
            now = surroundings.snapshot()
            keys = [key for key in keys if now.get(key) != usual.get(key)]
        if not keys or os.getpid() != self._pid:
            return
        self._preloader.checks.on_import = None
        # Once it has met its peers or started processes, starting again would break the round.
        alone = not resources.children() and not any(
            fd > 2 and resources.is_socket(target) for fd, target in resources.descriptors()
        )
        self._journal.write("diverged", module, keys, alone)
        if alone:
            os.chdir(self._origin[FOLDER])
            os.execvpe(self._command[0], self._command, _environment(self._origin))

    def _differences(self, preloaded_with: Changes) -> list[bytes]:
        preloader = self._preloader
        expected, actual = surroundings.changed(self._origin, preloaded_with), surroundings.snapshot()
        keys = []
        for key, value in surroundings.difference(expected, actual).items():
            if key == PATH:
                differs = self._scripts_path(expected) != self._scripts_path(actual)
            else:  # what a later module sets is there from the start
                set_early = key in preloader.own_changes and preloader.own_changes[key] == value
                differs = not set_early and not preloader.is_per_worker(os.fsdecode(key))
            if differs:
                keys.append(key)
        return keys

    def _scripts_path(self, snapshot: Snapshot) -> list[str]:
        folders = dict.fromkeys(surroundings.split_path(snapshot[PATH]))
        return [folder for folder in folders if folder not in self._preloader.own_folders]
