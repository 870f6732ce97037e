"""`elastic_launch()` in a real Jupyter kernel. Run bin/test-frameworks."""

import re
import textwrap

import psutil
import pytest

pytestmark = pytest.mark.optin

SET_UP = """
    import os, signal, sys, time
    from elaunch import LaunchConfig, elastic_launch
    config = LaunchConfig(1, 1, 2, max_restarts=1)
    """


class Notebook:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client

    def run(self, cell, on_output=lambda _: None):
        """The kernel's reply, and what the cell shows by stream."""
        shown = {"stdout": "", "stderr": "", "value": ""}

        def show(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown[content["name"]] += content["text"]
                on_output(shown)
            elif message["msg_type"] == "execute_result":
                shown["value"] = content["data"]["text/plain"]

        reply = self._client.execute_interactive(textwrap.dedent(cell), output_hook=show, timeout=120)
        return reply["content"], shown


@pytest.fixture
def notebook(lab):
    from jupyter_client.manager import start_new_kernel

    # ipykernel behaves differently when it sees that pytest runs it.
    env = {name: value for name, value in lab.env.items() if name != "PYTEST_CURRENT_TEST"}
    manager, client = start_new_kernel(cwd=lab.folder, env=env | {"IPYTHONDIR": str(lab.folder)})
    try:
        notebook = Notebook(manager, client)
        assert notebook.run(SET_UP)[0]["status"] == "ok"
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_a_cells_function_survives_a_killed_worker_and_prints_into_its_cell(notebook):
    notebook.run("""
        scale = 10
        def train(offset):
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            rank, restarts = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            if rank == 1 and not restarts:
                os.kill(os.getpid(), signal.SIGKILL)
            total = torch.tensor(rank + offset)
            dist.all_reduce(total)
            print(f"rank {rank} after {restarts} restart")
            dist.barrier()  # lets gloo's threads finish, or they can crash or hang the exit
            dist.destroy_process_group()
            return total.item() * scale
        """)
    reply, shown = notebook.run("elastic_launch(config, train)(1)")
    assert reply["status"] == "ok", reply
    assert shown["value"] == "{0: 30, 1: 30}"
    assert sorted(shown["stdout"].splitlines()) == ["rank 0 after 1 restart", "rank 1 after 1 restart"]
    assert re.search("was killed by SIGKILL, which elaunch did not send .*; restarting", shown["stderr"])


def test_a_failure_is_the_cells_error(notebook):
    reply, _ = notebook.run("elastic_launch(config, lambda: 1 / 0)()")
    assert reply["ename"] == "ChildFailedError"
    assert "ZeroDivisionError" in reply["evalue"]


def test_the_stop_button_ends_the_workers_and_spares_the_kernel(notebook):
    pids = []

    def interrupt(shown):
        if not pids and shown["stdout"].count("\n") == 2:
            pids.extend(map(int, shown["stdout"].split()))
            notebook.manager.interrupt_kernel()

    reply, _ = notebook.run(
        "elastic_launch(config, lambda: (print(os.getpid()), time.sleep(600)))()", interrupt
    )
    assert reply["ename"] == "KeyboardInterrupt"
    assert [psutil.pid_exists(pid) for pid in pids] == [False, False]
    assert notebook.run("elastic_launch(config, lambda: 7)()")[1]["value"] == "{0: 7, 1: 7}"
