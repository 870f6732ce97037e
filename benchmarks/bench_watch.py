"""What it costs a job to be watched. torchrun has no such calls, so there is no peer.

The calls are timed inside a worker, as the best of 300 runs of 1,000.

The training figure comes from two DDP workers on gloo, with `--hang-timeout`, `--log-dir` and `--metrics-port` on.
Each step has a `heartbeat(step)` and a `section()` around it. Two runs of one job differ by more than the target,
so the cost is added up instead: the median time of those calls within real steps, where caches are cold, plus all
the CPU time that the agent and its keeper used meanwhile, as if each of their cycles had held up the step. Longer
steps make the first part smaller.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.results import Row

WORKER = Path(__file__).with_name("watch_worker.py")


def figures(mode, workers):
    with tempfile.TemporaryDirectory() as logs:
        flags = [f"--nproc-per-node={workers}", "--hang-timeout=60", f"--log-dir={logs}", "--metrics-port=0"]
        output = subprocess.check_output(
            [sys.executable, "-m", "elaunch", *flags, WORKER, mode],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            timeout=300,
        )
    return json.loads(output)


def run():
    calls = figures("calls", 1)
    yield Row("heartbeat(step)", "µs", calls["heartbeat_us"], limit=2)
    yield Row("Entering and leaving a section()", "µs", calls["section_us"])
    training = figures("training", 2)
    in_calls, in_agent = 100 * training["extra_s"] / training["step_s"], 100 * training["agent_share"]
    yield Row(
        "Slow-down of a DDP step with all watching on",
        "%",
        in_calls + in_agent,
        limit=1,
        note=f"a step of {training['step_s'] * 1000:.1f} ms; calls {in_calls:.2f}%, agent {in_agent:.2f}%",
    )
