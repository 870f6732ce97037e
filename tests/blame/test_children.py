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


INTERRUPTED = """
    import multiprocessing, os, signal, sys, time

    def count_calls(frame, event, _):
        '''Raises as a signal handler would, at one call after the script's end. That also turns it off.'''
        global calls
        if event == "call" and frame.f_code.co_filename.endswith(("bootstrap.py", "children.py")):
            if (calls := calls + 1) == int(sys.argv[1]):
                open("raised", "w").close()
                raise RuntimeError("from a handler")

    calls, child = 0, multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
    child.start()
    os.kill(child.pid, signal.SIGKILL)
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    sys.setprofile(count_calls)
    raise ValueError("bad batch")
"""
DIES_LATE = """
    import multiprocessing, os, signal, time

    def die_after_closing():
        theirs.close()
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    def as_torch_does(*_):
        raise RuntimeError("DataLoader worker is killed by signal")

    signal.signal(signal.SIGCHLD, as_torch_does)
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=die_after_closing).start()
    theirs.close()
    ours.recv()
"""


def test_a_child_is_named_though_its_end_makes_a_signal_handler_raise(lab):
    agent = lab.start("--warm=off", lab.script(DIES_LATE, prelude=""))
    assert agent.wait() == 1
    assert re.search(r"root cause: .* after its child process \d+ was killed by SIGKILL: ", agent.stderr)


@pytest.mark.slow
def test_a_handler_that_raises_while_the_crash_is_recorded_loses_nothing(lab):
    script = lab.script(INTERRUPTED, prelude="")
    for call in range(1, 20, 2):
        agent = lab.start("--warm=off", script, str(call))
        assert agent.wait() == 1
        assert re.search(r"root cause: .* was killed by SIGKILL: ValueError: bad batch", agent.stderr), call
        (lab.folder / "raised").unlink()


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
