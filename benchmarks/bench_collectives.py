"""`Group.all_reduce` beside torch's gloo backend: two processes on one host sum the same float32 tensor.

Each process has one compute thread, and gloo uses loopback. The contenders take turns in seven blocks of
back-to-back calls; the figure is the median block, and every block's result is checked. elaunch's links are
authenticated throughout. "TCP only" turns shared memory off, and encryption too, since gloo has none; the
encrypted rows show what links between hosts cost by default.

At the end one process is killed, and the other, on TCP, times how long its collective takes to fail.
"""

import json
import subprocess
import sys

from benchmarks.results import Row

SIZES = {"4 KiB": 2**12, "1 MiB": 2**20, "64 MiB": 2**26}


def run():
    command = [sys.executable, "-m", "benchmarks.collectives_ranks"]
    times_us = json.loads(subprocess.check_output(command, timeout=180))
    for link, words, min_ratios in [
        ("shared", "", (3, 1, 1)),
        ("tcp", ", TCP only", (1 / 1.5,) * 3),
        ("encrypted", ", encrypted TCP", (None, None, 1 / 1.75)),
    ]:
        for (size, size_bytes), min_ratio in zip(SIZES.items(), min_ratios, strict=True):
            ours, gloo = (times_us[f"{name} {size_bytes}"] / 1000 for name in (link, "gloo"))
            yield Row(f"All-reduce of {size}, 2 ranks{words}", "ms", ours, gloo, "gloo", min_ratio=min_ratio)
    yield Row("Killed peer to failed collective", "s", times_us["death"] / 1e6, limit=1)
