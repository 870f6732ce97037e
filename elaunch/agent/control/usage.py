"""The CPU and memory that workers use, with all that they have started."""

import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

SAMPLE_S = 0.2


class Usage(NamedTuple):
    cpu_percent: float  # 100 is one core
    memory_bytes: int  # resident


def measure(pids: Sequence[int]) -> dict[int, Usage]:
    """Samples each worker's usage, which blocks for a moment. A worker that is gone is left out."""
    trees = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            trees[pid] = [root, *root.children(recursive=True)]
    for tree in trees.values():
        _sample(tree)  # the first only sets the point to measure from
    time.sleep(SAMPLE_S)
    return {pid: _sample(tree) for pid, tree in trees.items()}


def _sample(tree: Sequence[psutil.Process]) -> Usage:
    cpu_percent, memory_bytes = 0.0, 0
    for process in tree:
        with contextlib.suppress(psutil.Error):
            cpu_percent += process.cpu_percent()
            memory_bytes += process.memory_info().rss
    return Usage(round(cpu_percent, 1), memory_bytes)
