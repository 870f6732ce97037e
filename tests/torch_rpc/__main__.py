"""Runs torch's own RPC tests on elaunch.rpc, and counts them by outcome."""

import faulthandler
import multiprocessing
import os
import re
import secrets
import sys
import tempfile
import traceback
import unittest
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

import click
from torch.testing._internal.common_utils import TestCase

from tests.torch_rpc import shim
from tests.torch_rpc.expected import (
    DIFFERENCES,
    FAILED,
    GPU,
    NOT_RUN,
    PASSED,
    PRIVATE,
    SCRIPT,
    SKIPPED,
    WORDING,
)

LIMIT_S = 90
fork = multiprocessing.get_context("fork")


reworded = []  # in one rank of one test


class Case(TestCase):
    def assertRaisesRegex(self, kind, words):
        """Demands the error's type, and only notes other words."""
        return ExpectedError(kind, words)


class ExpectedError:
    def __init__(self, kind, words):
        self.kind, self.words = kind, words

    def __enter__(self):
        return self

    def __exit__(self, raised, error, _):
        assert raised is not None, f"{self.kind} was not raised"
        self.exception = error
        expected = issubclass(raised, self.kind) and not is_private(str(error))
        if expected and not re.search(self.words, str(error)):
            reworded.append(f"expected {self.words!r}, got {str(error)[-200:]!r}")
        return expected


def run_rank(case, name, rank, folder, results):
    with open(f"{folder}/output", "a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    faulthandler.enable()
    faulthandler.dump_traceback_later(LIMIT_S - 1)
    test = case(name)
    test.rank, test.file_name = rank, f"{folder}/store"
    try:
        getattr(test, name)()
        results.send((WORDING if reworded else PASSED, "\n".join(reworded)))
    except unittest.SkipTest as skip:
        results.send((SKIPPED, str(skip)))
    except SystemExit as exit:
        results.send((GPU if exit.code else PASSED, ""))  # how torch skips for want of one
    except BaseException:
        text = traceback.format_exc()
        results.send((PRIVATE if is_private(text) else FAILED, text))
    results.recv()  # the other ranks may still need this one


def is_private(text):
    return re.search(r"has no attribute '_|KeyError: 'num_(forks|pending_futures)'", text)


def run_test(case, name):
    with tempfile.TemporaryDirectory() as folder:
        processes, pipes = [], []
        try:
            for rank in range(case(name).world_size):
                ours, theirs = fork.Pipe()
                processes.append(fork.Process(target=run_rank, args=(case, name, rank, folder, theirs)))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            outcome, detail = collect(dict(zip(pipes, processes, strict=True)))
        finally:
            for process in processes:
                process.kill()
                process.join()
        return outcome, detail + (Path(folder, "output").read_text()[-6000:] if outcome == FAILED else "")


def collect(processes):
    result, waiting = (PASSED, ""), list(processes)
    while waiting:
        if not (ready := wait(waiting, LIMIT_S)):
            return FAILED, f"no result within {LIMIT_S} s\n"
        waiting.remove(ready[0])
        try:
            outcome, detail = ready[0].recv()
        except EOFError:
            processes[ready[0]].join(LIMIT_S)
            return FAILED, f"a rank died with status {processes[ready[0]].exitcode}\n"
        if outcome not in (PASSED, WORDING):
            return outcome, detail
        if outcome == WORDING:
            result = outcome, detail
    return result


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("pattern", default="")
def main(pattern):
    """Runs the tests whose `Suite.name` matches PATTERN. The status is 1 unless each ends as expected."""
    os.environ.update(
        ELAUNCH_TOKEN=secrets.token_hex(32), ELAUNCH_LOCAL_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    lists = shim.load()
    fixture = sys.modules[f"{shim.TESTING}.distributed.rpc.tensorpipe_rpc_agent_test_fixture"]
    # The faulty agent is from torch's private `_testing` package.
    not_run = dict.fromkeys(lists.FAULTY_AGENT_TESTS, PRIVATE)
    not_run |= dict.fromkeys(lists.GENERIC_CUDA_TESTS + lists.TENSORPIPE_CUDA_TESTS, GPU)
    counts = Counter()
    for suite in [*lists.GENERIC_TESTS, *lists.TENSORPIPE_TESTS, *not_run]:
        case = type(
            suite.__name__, (suite, fixture.TensorPipeRpcAgentTestFixture, Case), {"__module__": __name__}
        )
        globals()[suite.__name__] = case  # some tests send themselves
        for name in sorted(name for name in dir(suite) if name.startswith("test_")):
            if not re.search(pattern, title := f"{suite.__name__}.{name}"):
                continue
            reason = SCRIPT if ".jit." in suite.__module__ else not_run.get(suite, NOT_RUN.get(title))
            outcome, detail = (reason, "") if reason else run_test(case, name)
            if title in DIFFERENCES and outcome == FAILED:
                outcome, detail = DIFFERENCES[title], ""
            elif title in DIFFERENCES:
                outcome, detail = FAILED, f"It is listed as a difference, but: {outcome}"
            counts[outcome] += 1
            print(f"{title}: {outcome}", flush=True)
            if outcome in (FAILED, WORDING):
                print("    " + detail.strip().replace("\n", "\n    "), flush=True)
    print("", *(f"{count:4} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    sys.exit(bool(counts[FAILED]) or not counts)


if __name__ == "__main__":
    main(prog_name="bin/test-torch-rpc")
