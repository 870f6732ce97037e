"""What `steps()` and `ElasticSampler` add to a step. torchrun has neither, so there is no peer.

Two workers run 200,000 empty steps under an agent, with a dict as their state. The first figure is the whole loop's
time for each step, so it includes the heartbeats, the questions to the agent, and the saves that were due. The
sampler gives each worker its half of 512 samples out of a billion.
"""

import json
import subprocess
import sys
import tempfile
import time

from benchmarks.results import Row

STEPS = 200_000


def work():
    from elaunch.training import ElasticSampler, steps

    loop = steps(STEPS, stats={"best": 0.0})
    began_at = time.perf_counter()
    for _ in loop:
        pass
    loop_s = time.perf_counter() - began_at

    sampler = ElasticSampler(10**9, batch_size=512)
    began_at = time.perf_counter()
    for step in range(1, STEPS + 1):
        sampler.indices(step)
    print(json.dumps([loop_s, time.perf_counter() - began_at]))


def run():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--nproc-per-node=2", f"--checkpoint-dir={folder}", "--module", __name__]
        output = subprocess.check_output([sys.executable, "-m", "elaunch", *flags], timeout=300)
    loop_s, sampler_s = map(max, zip(*map(json.loads, output.splitlines()), strict=True))
    yield Row("Time that steps() adds to a step", "µs", loop_s / STEPS * 1e6, limit=50)
    yield Row("ElasticSampler.indices(step)", "µs", sampler_s / STEPS * 1e6)


if __name__ == "__main__":
    work()
