"""A child that is killed or hangs is named, however it was started."""

import re

import pytest

from tests.support.ctl import Ctl
from tests.support.pythons import conda_python
from tests.support.waiting import wait_until

LOADS = """
    import multiprocessing, os, signal, time, torch

    class Samples:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            os.kill(os.getpid(), signal.SIGKILL)

    if __name__ == "__main__":
        unrelated = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        unrelated.start()
        os.kill(unrelated.pid, signal.SIGUSR1)
        unrelated.join()
        next(iter(torch.utils.data.DataLoader(Samples(), num_workers=1, multiprocessing_context="forkserver")))
"""


@pytest.mark.slow
def test_a_loaders_child_from_a_fork_server_is_named(lab):
    agent = lab.start(lab.script(LOADS, prelude=""))
    assert agent.wait() == 1
    assert re.search(
        r"root cause: .* after its child process (\d+) was killed by SIGKILL: .*\1", agent.stderr
    )


HANGS = """
    import multiprocessing, os, sys, time

    def load_sample(*_):
        open("hanging", "w").close()
        time.sleep(1000)

    class Samples:
        __getitem__, __len__ = load_sample, lambda self: 10

    if __name__ == "__main__":
        method, library = sys.argv[1:]
        if library == "torch":
            import torch
            options = dict(num_workers=2, multiprocessing_context=method, sampler=[0])
            wait = iter(torch.utils.data.DataLoader(Samples(), **options)).__next__
        else:
            pool = multiprocessing.get_context(method or None).Pool(2)
            wait = pool.apply_async(load_sample).get
        while not os.path.exists("hanging"):
            time.sleep(0.01)
        print("waiting", flush=True)
        wait()
"""


@pytest.mark.parametrize(
    ("method", "library", "python"),
    [
        ("spawn", "pool", None),
        ("forkserver", "pool", None),
        ("", "pool", "3.14"),
        pytest.param("spawn", "torch", None, marks=pytest.mark.optin),
        pytest.param("forkserver", "torch", None, marks=pytest.mark.optin),
    ],
)
def test_a_hung_childs_stack_is_shown_and_no_idle_ones(lab, method, library, python):
    ctl = Ctl(lab)
    env = {"PYTHON_EXEC": str(conda_python(python))} if python else {}
    agent = lab.start(lab.script(HANGS, prelude=""), method, library, env=env)
    wait_until(lambda: "waiting" in agent.stdout, lambda: agent)

    def names_only_that_child():
        children = ctl("stacks").stdout.split("child process")[1:]
        return len(children) == 1 and re.search(r'script.py", line 6 in load_sample', children[0])

    wait_until(names_only_that_child, lambda: lab.agents[-1])
