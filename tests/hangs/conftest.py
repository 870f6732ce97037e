import pytest

from tests.support.agents import embedded_flags


@pytest.fixture
def two_nodes(lab):
    """Starts ranks 0 and 1 on `first`, and ranks 2 and 3 on `second`."""

    def start(script, *flags, where=None, env=None):
        shared = ["--nnodes=2", "--nproc-per-node=2", "--warm=off", *(where or embedded_flags()), *flags]
        return [
            lab.start(*shared, f"--node-rank={node_rank}", f"--node-name={name}", script, env=env)
            for node_rank, name in enumerate(("first", "second"))
        ]

    return start
