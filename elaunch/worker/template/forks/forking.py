"""Forks a worker from a template or a restart point, and hands it over to the agent."""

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
    """Waits in a new fork for the agent's assignment, and takes on that worker's session, streams and CPUs."""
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
    """Points the standard streams at these descriptors, as Python does at its start. Log handlers hold the objects."""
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
