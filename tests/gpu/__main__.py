"""bin/test-gpu. It needs no pytest, since GPU machines often cannot install anything."""

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from tests.gpu import checkpoint_checks, checks, hang_checks
from tests.gpu.jobs import Machine
from tests.support.agents import Lab

# These measure time or free memory, so nothing may run beside them.
ALONE = checkpoint_checks.ALONE | checks.ALONE
CHECKS = checkpoint_checks.CHECKS | checks.CHECKS | hang_checks.CHECKS | ALONE
CORES_A_CHECK = 3
WORDS = {True: "ok", False: "FAILED", None: "not run"}

_labs = set()


def run(name, machine):
    began_at = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(folder)) as lab:
        _labs.add(lab)
        try:
            finding, passed = CHECKS[name](lab, machine), True
            lab.wait_empty()
        except Exception:
            finding, passed = "\n".join([traceback.format_exc(), *map(repr, lab.agents)]), False
        _labs.discard(lab)
    took_s = time.monotonic() - began_at
    print(f"{'ok' if passed else 'FAILED':6} {name} ({took_s:.0f} s): {finding}")
    return passed, took_s


def run_all(names, machine, results):
    pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // CORES_A_CHECK))
    try:
        together = [name for name in names if name not in ALONE]
        list(pool.map(lambda name: results.update({name: run(name, machine)}), together))
        for name in (name for name in names if name in ALONE):
            results[name] = run(name, machine)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for lab in list(_labs):
            lab.close()


def main():
    parser = argparse.ArgumentParser(prog="bin/test-gpu")
    parser.add_argument("--cpu", action="store_true", help="run the same checks on CPU and gloo")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"some of {', '.join(CHECKS)}")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)}. Choose from {', '.join(CHECKS)}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit leaves no job on the GPU
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    machine, names, results = Machine.find(options.cpu), options.checks or list(CHECKS), {}
    print(machine.description)
    began_at = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        run_all(names, machine, results)
    print(f"\n{'check':20}{'result':10}{'seconds':>8}")
    for name in names:
        passed, took_s = results.get(name, (None, 0))
        print(f"{name:20}{WORDS[passed]:10}{took_s:8.0f}")
    count, where = sum(passed for passed, _ in results.values()), "CPU only" if options.cpu else "a GPU"
    print(f"after {time.monotonic() - began_at:.0f} s, {count} of {len(names)} checks passed on {where}")
    sys.exit(count < len(names))


main()
