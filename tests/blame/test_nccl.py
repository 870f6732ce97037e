"""Real agents around a synthetic NCCL job, and the variables that make torch keep and leave its records."""

import json
import os
import pickle
import sys
from pathlib import Path

import pytest

from elaunch.agent.flight_recorder.dumps import Dump, collectives_of
from elaunch.agent.flight_recorder.files import read_timeout_dumps
from elaunch.agent.processes.context import WorkerProcess

JOB = Path(__file__).with_name("nccl_job.py")
NEW_SIZE, OLD_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
TELL_VARIABLES = f"""
    import ctypes, torch.distributed.distributed_c10d
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    names = "{NEW_SIZE}", "{OLD_SIZE}", "{WAIT}", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"
    found = {{name: value.decode() for name in names if (value := getenv(name.encode()))}}
    dump = found.pop(names[-1])
    tell("variables", found=found, dumps_to_us=os.path.dirname(dump) == os.environ["ELAUNCH_WORKER_DIR"])
"""


def line(text):
    return next(f"nccl_job.py:{n}" for n, code in enumerate(JOB.read_text().split("\n"), 1) if text in code)


def empty_torch(lab, version="2.13.0"):
    """Gives the variable that puts it in place of the real one."""
    files = {
        "__init__.py": "import torch.version",
        "version.py": f"__version__ = {version!r}",
        "distributed/distributed_c10d.py": "class _world:\n    pg_names = pg_group_ranks = {}",
    }
    for name, text in files.items():
        (path := lab.folder / "packages/torch" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return {"PYTHONPATH": str(lab.folder / "packages")}


def cause_of(lab, fault, **env):
    flags = ["--nproc-per-node=3", "--hang-timeout=0.5", "--warm=off", "--log-dir=logs"]
    assert lab.start(*flags, JOB, fault, env=empty_torch(lab) | env).wait()
    (result,) = lab.folder.glob("logs/*/result.json")
    return json.loads(result.read_text())["root_cause"]


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("stuck", "# the fault"),
        ("its GPU hangs", "# its own GPU"),
        pytest.param("a victim sleeps", "# the fault", marks=pytest.mark.slow),
        pytest.param("a victim gives no record", "# the fault", marks=pytest.mark.slow),
    ],
)
def test_the_records_name_the_rank_that_the_stacks_cannot(lab, fault, place):
    cause = cause_of(lab, fault)
    assert (cause["rank"], cause["uncertain"]) == (1, False)
    assert cause["summary"].startswith(f"was at {line(place)} and never called collective 4")


@pytest.mark.parametrize("fault", ["no records", pytest.param("all wait", marks=pytest.mark.slow)])
def test_where_the_records_do_not_tell_the_blame_is_uncertain(lab, fault):
    assert cause_of(lab, fault)["uncertain"]
    (stacks,) = lab.folder.glob("logs/*/round_0/stacks_hang*")
    assert "(uncertain: " in stacks.read_text().partition("\n")[0]


@pytest.mark.parametrize(
    "env", [{}, {"TORCH_FR_DUMP_TEMP_FILE": "mine_"}], ids=["by default", "the user's file"]
)
def test_what_torch_dumps_at_its_time_out_is_compared_and_kept(lab, env):
    cause = cause_of(lab, "timeout", **env)
    assert (cause["rank"], cause["uncertain"]) == (1, False)
    assert cause["summary"] == (
        f"was at {line('# before the time-out')} and never called collective 4, the all_reduce of [6] of ranks 0, 2"
    )
    (saved,) = lab.folder.glob("logs/*/round_0/flight_recorder/nccl_rank_0")
    assert pickle.loads(saved.read_bytes())["entries"][-1]["frames"]
    assert (lab.folder / "mine_0").exists() == bool(env)


def test_what_a_rank_raises_after_its_collective_was_aborted_is_not_the_cause(lab):
    cause = cause_of(lab, "timeout and a wrong result")
    assert (cause["rank"], cause["uncertain"]) == (1, False)


def test_a_dump_that_an_earlier_round_left_in_the_users_file_is_not_taken(tmp_path):
    worker = WorkerProcess(0, 5, str(tmp_path), "", {}, set(), False)
    (tmp_path / "timeout-dump-5").symlink_to(tmp_path / "mine_5")
    assert read_timeout_dumps([worker]) == {}
    (tmp_path / "mine_5").write_bytes(b"dump")
    assert read_timeout_dumps([worker]) == {5: b"dump"}
    os.utime(tmp_path / "mine_5", (1, 1))
    assert read_timeout_dumps([worker]) == {}


def test_a_pickle_that_is_cut_short_or_is_not_plain_data_is_no_record():
    whole = pickle.dumps({"pg_config": {}, "entries": []}, protocol=2)
    assert Dump.unpickle(whole)
    assert not any(Dump.unpickle(whole[:length]) for length in range(len(whole)))
    assert not Dump.unpickle(pickle.dumps({"pg_config": {}, "entries": [], "more": range(3)}))
    assert not Dump.unpickle(pickle.dumps([]))


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("2.6.0+cu124", {}, {OLD_SIZE: "2000", WAIT: "2000"}),
        ("2.8.0a0+git1f2e", {}, {NEW_SIZE: "2000", WAIT: "2000"}),
        ("2.9.1", {OLD_SIZE: "0", WAIT: "9"}, {OLD_SIZE: "0", WAIT: "9"}),
    ],
)
def test_an_older_torch_records_unless_the_user_says_otherwise(lab, version, given, expected):
    agent = lab.run("--nproc-per-node=2", lab.script(TELL_VARIABLES), env=empty_torch(lab, version) | given)
    assert [worker["found"] for worker in agent.told("variables")] == [expected] * 2


@pytest.mark.slow
def test_the_installed_torch_gets_no_variable_that_it_warns_of_in_a_warm_or_a_cold_round(lab):
    script = lab.script(TELL_VARIABLES + "    if ROUND == 0:\n        wait_for('fail'); sys.exit(1)")
    agent = lab.start("--nproc-per-node=2", "--max-restarts=1", "--warm=always", "--preload=torch", script)
    agent.wait_told("variables", 2)
    lab.touch("fail")
    assert agent.wait() == 0
    told = [(worker["found"], worker["dumps_to_us"]) for worker in agent.told("variables")]
    assert told == [({WAIT: "2000"}, True)] * 4


@pytest.mark.slow
def test_the_installed_torchs_pickle_reads_like_its_json(lab):
    script = lab.script(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(6))
        dist.destroy_process_group()
        open("pickle", "wb").write(torch._C._distributed_c10d._dump_fr_trace())
        open("json", "wb").write(torch._C._distributed_c10d._dump_fr_trace_json())
        """,
        prelude="",
    )
    assert lab.spawn(sys.executable, script).wait() == 0
    from_json = collectives_of(Dump(traces=[(lab.folder / "json").read_bytes()]), 1)
    assert from_json and collectives_of(Dump.unpickle((lab.folder / "pickle").read_bytes()), 1) == from_json
