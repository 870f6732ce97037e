"""Injected faults across two nodes. Both nodes, result.json and the report must name the rank that had the fault."""

import json
import re
import textwrap
from typing import NamedTuple

import pytest
from click.testing import CliRunner

from elaunch.report.command import report
from tests.support.agents import PRELUDE, etcd_flags

HANG_TIMEOUT_S = 1.5

# However slowly a loaded machine starts the job, the clock of the hang runs only from the fault.
SCRIPT = """
from elaunch.worker import heartbeat, section
with section("start", timeout=600):
    import ctypes, re, resource, threading
{setup}
    meet("ready")
def fault():
{fault}
for step in range(1000):
    heartbeat(step)
    if step == 3 and RANK == {rank}:
        fault()
    meet(f"step{{step}}")
"""

SETUPS = {
    "store": """
        from elaunch.collectives import StoreCollectives
        meet = StoreCollectives.from_env().barrier
    """,
    "gloo": """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def meet(name):
            dist.all_reduce(torch.ones(4))
    """,
    "ddp": """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        def meet(name):
            model(torch.ones(4)).sum().backward()
    """,
}


class Fault(NamedTuple):
    rank: int
    code: str
    says: str = ""  # for a hang, the last line of the code must be named
    status: int = 124
    library: str = "store"
    flags: tuple[str, ...] = ()
    node_ranks: int = 2


OUT_OF_MEMORY = "resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))\nbytearray(2**32)"
SLOW_EXIT = (
    "import atexit; atexit.register(time.sleep, 1)\ndist.destroy_process_group(); raise KeyError('lr')"
)

FAULTS = {
    "exception on the first rank": Fault(0, "raise ValueError('bad batch')", "ValueError: bad batch", 1),
    "exception on the last rank": Fault(3, "1 / 0", "ZeroDivisionError", 1),
    "exit code": Fault(2, "sys.exit(7)", "exited with code 7", 7),
    "exit from C": Fault(1, "ctypes.CDLL(None)._exit(9)", "exited with code 9", 9),
    "SIGKILL on the first rank": Fault(0, "os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL", 137),
    "SIGTERM on the last rank": Fault(3, "os.kill(os.getpid(), signal.SIGTERM)", "killed by SIGTERM", 143),
    "segfault": Fault(3, "ctypes.string_at(0)", "killed by SIGSEGV", 139),
    "abort": Fault(0, "os.abort()", "killed by SIGABRT", 134),
    "out of memory on the first rank": Fault(0, OUT_OF_MEMORY, "MemoryError", 1),
    "out of memory on the last rank": Fault(3, OUT_OF_MEMORY, "MemoryError", 1),
    "sleep on the first rank": Fault(0, "time.sleep(1000)"),
    "loop on the last rank": Fault(3, "while True: pass"),
    "deadlock": Fault(1, "lock = threading.Lock(); lock.acquire()\nlock.acquire()"),
    "regular expression that holds the GIL": Fault(0, "re.match('(a+)+$', 'a' * 64 + 'b')"),
    "deadlock in C that holds the GIL": Fault(
        3,
        "c, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64); c.pthread_mutex_lock(mutex)\n"
        "c.pthread_mutex_lock(mutex)",
    ),
    "read in C": Fault(2, "ctypes.CDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)"),
    "stopped first rank": Fault(0, "os.kill(os.getpid(), signal.SIGSTOP)", "is stopped"),
    "stopped last rank": Fault(3, "while True: os.kill(os.getpid(), signal.SIGSTOP)", "is stopped"),
    "chatter without heartbeats": Fault(2, "while True: print('retrying'); time.sleep(0.1)"),
    "the wrong collective": Fault(3, "meet('elsewhere')"),
    "early exit": Fault(0, "sys.exit(0)", "exited early", 124),
    "overdue section": Fault(
        3,
        "with section('checkpoint', timeout=0.5):\n    time.sleep(1000)",
        "section 'checkpoint' passed its limit of 0.5 s",
        flags=("--hang-timeout=600",),
    ),
    "gloo: exception and a slow exit": Fault(1, SLOW_EXIT, "KeyError: 'lr'", 1, "gloo", node_ranks=1),
    "gloo: a receive that nobody sends to": Fault(0, "dist.recv(torch.ones(1), src=3)", library="gloo"),
    "ddp: a hang in the data loader": Fault(
        1, "import queue\nqueue.Queue().get()", library="ddp", node_ranks=1
    ),
}


@pytest.mark.slow("gloo", "ddp", "last rank", " C")
@pytest.mark.parametrize("name", FAULTS)
def test_the_faulty_rank_is_named(lab, two_nodes, etcd, name):
    fault, number = FAULTS[name], list(FAULTS).index(name)
    text = PRELUDE + SCRIPT.format(
        setup=textwrap.indent(textwrap.dedent(SETUPS[fault.library]), "    "),
        fault=textwrap.indent(fault.code, "    "),
        rank=fault.rank,
    )
    # Faults take turns on each coordinator, with and without a secret.
    agents = two_nodes(
        lab.script(text, prelude=""),
        f"--hang-timeout={HANG_TIMEOUT_S if fault.status == 124 else 600}",
        "--log-dir=logs",
        "--shutdown-timeout=600",  # no fault may need the grace period
        f"--nproc-per-node={fault.node_ranks}",
        *fault.flags,
        where=etcd_flags(etcd) if number % 2 else None,
        env={"ELAUNCH_TOKEN": "secret"} if number % 3 else None,
    )

    assert [agent.wait(150) for agent in agents] == [fault.status] * 2
    host = "first" if fault.rank < fault.node_ranks else "second"
    for agent in agents:
        cause = re.search(r"root cause: (.*)", agent.stderr)[1]
        assert cause.startswith(f"rank {fault.rank} on {host} ")
        assert fault.says in cause
        assert "no rank stands out" not in cause
        if fault.status == 124 and fault.says != "exited early":
            line = text[: text.index("\nfor step in")].count("\n") + 1
            assert f"script.py:{line} in fault" in cause
    (result,) = lab.folder.glob("logs/*/result.json")
    assert json.loads(result.read_text())["root_cause"]["rank"] == fault.rank
    assert f"rank {fault.rank} on {host} " in CliRunner().invoke(report, [str(lab.folder / "logs")]).output
