"""How a template, or a restart point, forks a worker and hands it over to the agent."""

from __future__ import annotations

import io
import os
import sys

from ..hints import Any
from ..process import kernel
from . import wire


def fork_workers(channel_fds: list[int]) -> int:
    """Returns in each worker, with its channel. Their parent exits, which makes them children of the keeper."""
    while channel_fds:
        fd = channel_fds.pop(0)
        if os.fork() == 0:
            for other in channel_fds:
                os.close(other)
            return fd
        os.close(fd)
    os._exit(0)


def reaped(pid: int, options: int) -> bool:
    try:
        return os.waitpid(pid, options)[0] != 0
    except ChildProcessError:  # a module ignores SIGCHLD
        return True


def take_assignment(channel_fd: int) -> Any:
    """In a new fork, which then has a worker's session, streams and CPUs."""
    channel = wire.open_channel(channel_fd)
    os.setsid()
    wire.send(channel, ("forked", os.getpid()))
    assignment, fds = wire.receive(channel)
    channel.close()
    kernel.die_with_parent()
    _take_streams(fds)
    if assignment["cpus"]:
        os.sched_setaffinity(0, assignment["cpus"])
    return assignment


def _take_streams(fds: list[int]) -> None:
    """The objects stay, since log handlers hold them, and are set up again as Python does at its start."""
    streams: tuple[Any, ...] = (sys.__stdin__, sys.__stdout__, sys.__stderr__)
    for target, fd in enumerate(fds):
        os.dup2(fd, target)
        os.close(fd)
        stream = streams[target]
        try:
            unbuffered, name = isinstance(stream.buffer, io.FileIO), stream.name
        except ValueError:  # it has been detached, to wrap its buffer anew
            continue
        raw = io.FileIO(target, "wb" if target else "rb", closefd=False)
        raw.name = name
        buffer = raw if unbuffered else type(stream.buffer)(raw)
        by_line = stream.line_buffering or (not stream.write_through and raw.isatty())
        stream.__init__(buffer, stream.encoding, stream.errors, "\n", by_line, stream.write_through)
