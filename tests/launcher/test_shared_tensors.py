"""As under torch's launcher, a function's workers write into the caller's shared-memory tensors."""

import pickle
import sys

import pytest

from elaunch.agent.processes.program import _pickle_call

PROGRAM = """
    import os, torch
    from elaunch import ConfigError, LaunchConfig, elastic_launch

    def work(model, view, mapped, private, plain):
        rank = int(os.environ["RANK"])
        if os.environ["ELAUNCH_ROUND"] == "0":
            os.kill(os.getpid(), 9)
        model.weight.data[rank] = rank + 1
        view[rank] = mapped[rank] = private[rank] = plain[rank] = 7
        return model.weight.is_shared()

    model, plain = torch.nn.Linear(1, 2).share_memory(), torch.zeros(2)
    whole = torch.zeros(4, dtype=int).share_memory_()
    mapped = torch.from_file("mapped", shared=True, size=2)
    private = torch.from_file("mapped", shared=False, size=2)
    launch = elastic_launch(LaunchConfig(1, 1, 2, max_restarts=1, warm="off"), work)
    assert launch(model, whole[2:], mapped, private, plain) == {0: True, 1: True}
    assert model.weight.tolist() == [[1], [2]] and whole.tolist() == [0, 0, 7, 7]
    assert mapped.tolist() == [7, 7] and plain.tolist() == [0, 0]

    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        launch(torch.zeros(1).share_memory_())
    except ConfigError as error:
        print(error)
"""


def test_only_shared_tensors_travel_by_reference():
    import torch

    shared, plain = torch.zeros(4).share_memory_(), torch.zeros(2)
    call = _pickle_call(print, (shared[2:], plain))
    for _ in range(2):
        for tensor in pickle.loads(call)[1]:
            tensor += 1
    assert (shared.tolist(), plain.tolist()) == ([0, 0, 2, 2], [0, 0])


@pytest.mark.optin
def test_writes_reach_the_caller_after_a_restart_too(lab):
    caller = lab.spawn(sys.executable, lab.script(PROGRAM, prelude=""))
    assert caller.wait(200) == 0 and "sharing strategy file_descriptor" in caller.stdout
