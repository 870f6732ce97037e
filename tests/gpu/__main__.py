"""bin/test-gpu. It needs no pytest, since GPU machines often cannot install anything."""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
import traceback

from tests.gpu.checks import CHECKS
from tests.gpu.jobs import Machine
from tests.support.agents import Lab


def run(name, machine):
    began_at = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(folder)) as lab:
        try:
            finding, passed = CHECKS[name](lab, machine), True
            lab.wait_empty()
        except Exception:
            finding, passed = "\n".join([traceback.format_exc(), *map(repr, lab.agents)]), False
    print(f"{'ok' if passed else 'FAILED':6} {name} ({time.monotonic() - began_at:.0f} s): {finding}")
    return passed


def main():
    parser = argparse.ArgumentParser(prog="bin/test-gpu")
    parser.add_argument("--cpu", action="store_true", help="run the same checks on CPU and gloo")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"some of {', '.join(CHECKS)}")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"there is no check {min(unknown)}. Choose from {', '.join(CHECKS)}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit leaves no job on the GPU
    machine = Machine.find(options.cpu)
    print(machine.description)
    results = [run(name, machine) for name in options.checks or CHECKS]
    print(f"{sum(results)} of {len(results)} checks passed on {'CPU only' if options.cpu else 'a GPU'}")
    sys.exit(not all(results))


main()
