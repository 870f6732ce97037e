"""The two handler interfaces, and the built-in handlers."""

import os
import sys
from abc import ABC, abstractmethod
from typing import TextIO

from elaunch.metrics.records import Event, MetricData, one_line


class MetricHandler(ABC):
    @abstractmethod
    def emit(self, metric_data: MetricData) -> None:
        """Takes one value at a time, in order."""


class BatchingMetricHandler(MetricHandler):
    @abstractmethod
    def flush(self) -> None:
        """Sends what it holds. It is called when the queues are flushed."""


class EventHandler(ABC):
    @abstractmethod
    def emit(self, event: Event) -> None:
        """Takes one event at a time, in order."""


class ConsoleMetricHandler(MetricHandler):
    """Prints each value on stdout."""

    def emit(self, metric_data: MetricData) -> None:
        timestamp, group_name, name, value = metric_data
        rank = getattr(metric_data, "rank", None)  # torch's MetricData has none
        source = "" if rank is None else f" (rank {rank})"
        print_line(f"[{timestamp}][{group_name}]: {name}={value}{source}", sys.stdout)


class ConsoleEventHandler(EventHandler):
    """Prints each event on stderr, as a line of JSON."""

    def emit(self, event: Event) -> None:
        print_line(event.serialize(), sys.stderr)


class NullMetricHandler(MetricHandler):
    def emit(self, metric_data: MetricData) -> None:
        pass


class NullEventHandler(EventHandler):
    def emit(self, event: Event) -> None:
        pass


def print_line(text: str, stream: TextIO) -> None:
    text = one_line(text)
    if stream is sys.__stdout__ or stream is sys.__stderr__:
        # Python aborts at exit if a daemon thread is stuck in a write that holds a standard stream's lock.
        data = f"{text}\n".encode(errors="backslashreplace")
        while data:
            data = data[os.write(stream.fileno(), data) :]
    else:
        stream.write(f"{text}\n")
        stream.flush()
