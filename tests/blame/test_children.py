"""A killed child is named, however it was started."""

import re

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


def test_a_loaders_child_from_a_fork_server_is_named(lab):
    agent = lab.start(lab.script(LOADS, prelude=""))
    assert agent.wait() == 1
    assert re.search(
        r"root cause: .* after its child process (\d+) was killed by SIGKILL: .*\1", agent.stderr
    )
