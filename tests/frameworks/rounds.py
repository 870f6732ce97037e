"""Runs a training round after round without an agent, and compares what it did with an undisturbed run.

The ranks are forked from a server that has imported the frameworks, so a round takes a fraction of a second.
"""

import collections
import importlib
import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch

from tests.frameworks.trainings import parts
from tests.support.waiting import free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.frameworks.preloaded"])


class Training:
    """A folder in which a framework's training is run. `said` has what elaunch printed in each round."""

    def __init__(self, folder, framework, **options):
        self.folder, self.framework, self.options, self.said = Path(folder), framework, options, []
        self.folder.mkdir(exist_ok=True)

    def round(self, ranks, steps=None, is_new_run=False, **options):
        """Run until the ranks kill themselves after `steps` more steps. Return whether they finished instead."""
        number = 0 if is_new_run else len(self.said)
        shared = {
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            "MASTER_PORT": free_port(),
            "ELAUNCH_ROUND": number,
        }
        arguments = self.folder, self.framework, steps, self.options | options
        processes = [
            _CONTEXT.Process(target=_rank, args=(shared | {"RANK": rank, "LOCAL_RANK": rank}, *arguments))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(120)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        self.output = "".join((self.folder / f"output-{rank}").read_text() for rank in range(ranks))
        self.said.append(
            "".join(f"elaunch:{each.splitlines()[0]}\n" for each in self.output.split("elaunch:")[1:])
        )
        codes = {process.exitcode for process in processes}
        if codes not in ({0}, {-signal.SIGKILL}):
            raise RoundFailed(f"{codes} in round {len(self.said) - 1}:\n{self.output[-6000:]}")
        return codes == {0}

    def run(self, ranks, **options):
        assert self.round(ranks, **options)
        return self

    def kill_after_every_step(self, ranks):
        """The last kill comes when the training has finished."""
        while not self.round(ranks, steps=1):
            assert len(self.said) < 20, "the training makes no progress"
        assert len(self.said) == result_of(self.folder)["steps"]
        return self.run(ranks)


class RoundFailed(Exception):
    pass


def _rank(variables, folder, framework, steps, options):
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(
        MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHELASTIC_RUN_ID="test", OMP_NUM_THREADS="1"
    )
    os.environ.update(ELAUNCH_CHECKPOINT_DIR="stored", HF_HUB_OFFLINE="1")
    os.chdir(folder)
    output = os.open(f"output-{variables['RANK']}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    multiprocessing.set_start_method("fork", force=True)  # for the loaders' workers
    torch.set_num_threads(1)
    begun = set()  # An old Trainer begins a step twice if a stream ends in the middle of it.

    def before_step(done):
        begun.add(done)
        if steps is not None and len(begun) > steps:
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            for worker in multiprocessing.active_children():
                worker.kill()
            os.kill(os.getpid(), signal.SIGKILL)

    parts.save_every_step()
    importlib.import_module(f"tests.frameworks.trainings.with_{framework}").train(before_step, **options)
    for worker in multiprocessing.active_children():
        worker.terminate()
    sys.stdout.flush()
    os._exit(0)


def result_of(folder, rank=0):
    return torch.load(Path(folder) / f"result-{rank}.pt", weights_only=False)


def assert_same(disturbed, undisturbed, may_log_again=False):
    """Assert that two folders have the same samples, logs and results, bit for bit and on every rank."""
    samples = parts.noted(undisturbed, "samples")
    assert samples and parts.noted(disturbed, "samples") == samples
    logs = parts.noted(disturbed, "logs")
    if may_log_again:
        logs = [[line for line, _ in itertools.groupby(lines)] for lines in logs]
    assert logs == parts.noted(undisturbed, "logs")
    for rank in range(len(samples)):
        assert _plain(result_of(disturbed, rank)) == _plain(result_of(undisturbed, rank))


def samples_by_step(folder):
    found = collections.defaultdict(list)
    for notes in parts.noted(folder, "samples"):
        for each in notes:
            found[each["step"]] += each["numbers"]
    return {step: sorted(numbers) for step, numbers in found.items()}


def assert_same_within_rounding(resized, undisturbed, tolerance=1e-9):
    one, other = result_of(resized), result_of(undisturbed)
    assert one["steps"] == other["steps"]
    torch.testing.assert_close(one["weights"], other["weights"], rtol=0, atol=tolerance)
    assert one["optimizer"]["param_groups"] == other["optimizer"]["param_groups"]


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value.tolist() if torch.is_tensor(value) else value
