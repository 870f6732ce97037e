"""Groups whose ranks are threads of the test, or processes that it can kill."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from elaunch.collectives import Group
from elaunch.store import HashStore
from tests.store.stores import KEY

PREAMBLE = """
import os, sys, numpy as np
from elaunch.collectives import *
from elaunch.store import connect
group = Group(connect(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), 60)
print(group.incarnation, flush=True)
"""


@contextmanager
def open_groups(world_size, store=None, ranks=None):
    store = store or HashStore()
    with ExitStack() as stack:
        yield [
            stack.enter_context(Group(store, rank, world_size, 60, key=KEY))
            for rank in ranks or range(world_size)
        ]


def on_each(groups, work):
    with ThreadPoolExecutor(len(groups)) as pool:
        return list(pool.map(work, groups))


@contextmanager
def start_peer(store, rank, world_size, code="", **environment):
    """A process that has joined. It runs `code`, then lives until its input is closed."""
    environment |= {
        "ELAUNCH_STORE": f"127.0.0.1:{store.port}",
        "ELAUNCH_ROUND_KEY": KEY.hex(),
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
    }
    command = [sys.executable, "-c", f"{PREAMBLE}{code}\nsys.stdin.read()"]
    with subprocess.Popen(command, env=os.environ | environment, stdin=-1, stdout=-1, text=True) as process:
        try:
            process.incarnation = int(process.stdout.readline())
            yield process
        finally:
            process.kill()
