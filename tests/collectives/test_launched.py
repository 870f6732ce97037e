"""The store and collectives under the launcher."""

import re

import pytest

from tests.support.agents import ROOT


@pytest.mark.slow
def test_the_example_recovers_and_leaves_nothing_behind(lab, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("temporary")
    example = ROOT / "examples/train_numpy.py"
    agent = lab.run("--nproc_per_node", 4, "--max_restarts", 1, example, env={"TMPDIR": str(temporary)})
    assert "rank 3 crashes on purpose at step 250\n" in agent.stdout
    assert "resuming from step 200\n" in agent.stdout
    assert agent.stdout.endswith("the weights on 4 workers are identical\n")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", agent.stdout)]
    assert len(losses) == 6 and losses[-1] < 0.6 * losses[0]
    assert "Traceback" not in agent.stderr
    assert list(temporary.iterdir()) == []
    assert set(lab.folder.iterdir()) <= {agent.stdout_path, agent.stderr_path, lab.folder / "cache"}


@pytest.mark.slow
def test_each_round_has_a_fresh_store_and_groups(lab):
    script = """
        import numpy as np
        from elaunch.collectives import Group, StoreCollectives
        from elaunch.store import connect

        ranks, store = StoreCollectives.from_env(), connect()
        assert sorted(ranks.all_gather("counts", str(store.add("starts", 1)))) == [b"1", b"2"]
        first, second = Group.from_env(), Group.from_env()
        assert first.all_reduce(np.array(1)) == 2
        first.close()
        if RESTARTS == 0 and RANK == 1:
            sys.exit(7)
        print(second.all_gather(np.array(RANK)))
    """
    agent = lab.run("--nproc_per_node", 2, "--max_restarts", 1, lab.script(script))
    assert agent.stdout.count("[0 1]") == 2
    assert re.search(r"rank 1 .* code 7", agent.stderr)
