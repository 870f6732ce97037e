"""What it costs a job to be watched. torchrun has no such calls, so there is no peer.

The calls are timed inside a worker, as the best of 300 runs of 1,000.

The training figures come from two DDP workers on gloo, with `--hang-timeout`, `--log-dir` and `--metrics-port` on, over
their first minute, in which the agent samples their stacks most often. Two runs of one job differ by more than the
target, so the cost is added up instead: the median time of `heartbeat(step)` within real steps, where caches are cold,
plus all the CPU time that the agent and its keeper used meanwhile, as if each of their cycles had held up the step.
That is what a script under `steps()` or a callback pays. The last figure adds a `section()` with a limit around each
step. Longer steps make the calls' part smaller.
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
    in_beat, in_section = (100 * training[name] / training["step_s"] for name in ("heartbeat_s", "section_s"))
    in_agent, step = 100 * training["agent_share"], f"a step of {training['step_s'] * 1000:.1f} ms"
    yield Row(
        "Slow-down of a DDP step with all watching on",
        "%",
        in_beat + in_agent,
        limit=0.5,
        note=f"{step}; heartbeat {in_beat:.2f}%, agent {in_agent:.2f}%",
    )
    yield Row("The same with a section() around each step", "%", in_beat + in_section + in_agent, limit=1)
