"""The store and collectives under the launcher."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def launch(folder, *arguments):
    command = [Path(sys.executable).with_name("elaunch"), *map(str, arguments)]
    environment = os.environ | {"TMPDIR": str(folder)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=150)


def test_the_example_recovers_and_leaves_nothing_behind(tmp_path):
    result = launch(tmp_path, "--nproc_per_node", 4, "--max_restarts", 1, ROOT / "examples/train_numpy.py")
    assert result.returncode == 0, result.stderr
    assert "rank 3 crashes on purpose at step 250\n" in result.stdout
    assert "resuming from step 200\n" in result.stdout
    assert result.stdout.endswith("the weights on 4 workers are identical\n")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 6 and losses[-1] < 0.6 * losses[0]
    assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_each_round_has_a_fresh_store_and_groups(tmp_path):
    (tmp_path / "worker.py").write_text("""
import os, sys, numpy as np
from elaunch.collectives import Group, StoreCollectives
from elaunch.store import connect

ranks, store = StoreCollectives.from_env(), connect()
assert sorted(ranks.all_gather("counts", str(store.add("starts", 1)))) == [b"1", b"2"]
first, second = Group.from_env(), Group.from_env()
assert first.all_reduce(np.array(1)) == 2
first.close()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and ranks.rank == 1:
    sys.exit(7)
print(second.all_gather(np.array(ranks.rank)))
""")
    result = launch(tmp_path, "--nproc_per_node", 2, "--max_restarts", 1, "worker.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("[0 1]") == 2
    assert re.search(r"rank 1 .* code 7", result.stderr)
