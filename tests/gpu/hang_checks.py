"""bin/test-gpu's checks of blame. In each, rank 1 of hang.py gets stuck, and must be named with certainty."""

import contextlib
import functools
import json
import pickle
import re
from pathlib import Path

from tests.gpu.jobs import ELAUNCH
from tests.report.logs import summary_of

WORKERS = 3
HANG_TIMEOUT_S = 3
JOB_TIMEOUT_S = 120
# The collective's 3 s and torch's pause of 8 s, with room for a busy machine. torch's own pause is 60 s.
MAX_TIME_TO_FAIL_S = 30

_SCRIPT = Path(__file__).with_name("hang.py")
_LINE = next(n for n, code in enumerate(_SCRIPT.read_text().split("\n"), 1) if "# the line to blame" in code)
_SHOWN_ENTRIES = 8
_SHOWN_FIELDS = (
    "profiling_name",
    "collective_seq_id",
    "p2p_seq_id",
    "is_p2p",
    "state",
    "retired",
    "input_sizes",
)


def hung_collective(lab, machine, fault, restarts=0):
    """The others wait in a plain, a coalesced or FSDP's collective, or in a batch of sends and receives."""
    with _job(lab, machine, fault, restarts) as (_, cause):
        if machine.gpu_uuids:  # Only the records can tell.
            assert re.search("never called collective|all the others waited", cause["summary"])
        return cause["summary"]


def timed_out_collective(lab, machine):
    """The backend's own time-out comes first. Under NCCL the waiting ranks abort, and torch leaves their records."""
    with _job(lab, machine, "timeout", restarts=1) as (agent, cause):
        assert re.search(r"Timed out|collective operation timeout", agent.stderr)
        assert re.search(
            r"never called collective 4, the all_reduce of \[6\] of ranks? [02]", cause["summary"]
        )
        if machine.gpu_uuids:
            records = _saved_records(lab)
            assert list(records) == [f"nccl_rank_{rank}" for rank in range(WORKERS)]
            assert all(entries[-1]["frames"] for entries in records.values()), "torch's own dumps were lost"
        took_s = cause["time"] - max(map(float, re.findall(r"FAULT at ([\d.]+)", agent.stdout)))
        assert took_s < MAX_TIME_TO_FAIL_S, f"the round failed {took_s:.0f} s after the fault"
        return f"{cause['summary']}; the round failed {took_s:.0f} s after the fault"


@contextlib.contextmanager
def _job(lab, machine, fault, restarts):
    """Runs the job to its end, and gives its agent and the first round's cause. A failure shows all the evidence."""
    flags = [f"--nproc-per-node={WORKERS}", f"--max-restarts={restarts}", f"--hang-timeout={HANG_TIMEOUT_S}"]
    env = {} if machine.gpu_uuids else {"CUDA_VISIBLE_DEVICES": ""}
    agent = lab.spawn(*ELAUNCH, *flags, "--warm=off", "--log-dir=logs", _SCRIPT, fault, env=env)
    cause = None
    try:
        status = agent.wait(JOB_TIMEOUT_S)
        cause = summary_of(lab.folder / "logs")["rounds"][0]["failure"]
        assert (cause["rank"], cause["uncertain"]) == (1, False)
        assert f"hang.py:{_LINE}" in cause["summary"]
        assert status == (0 if restarts else 124)
        yield agent, cause
    except Exception as error:
        raise AssertionError(_evidence(lab, agent, cause)) from error


def _saved_records(lab):
    paths = sorted(lab.folder.glob("logs/*/round_0/flight_recorder/*"))
    return {path.name: pickle.loads(path.read_bytes())["entries"] for path in paths}


def _evidence(lab, agent, cause):
    lines = [f"The first round's cause: {json.dumps(cause, indent=1)}", f"The last {_SHOWN_FIELDS}:"]
    for name, entries in _saved_records(lab).items():
        lines += [
            f"  {name} {[entry.get(key) for key in _SHOWN_FIELDS]}" for entry in entries[-_SHOWN_ENTRIES:]
        ]
    lines += [path.read_text()[:4000] for path in lab.folder.glob("logs/*/round_0/stacks_*")]
    return "\n".join([*lines, *(line[:300] for line in agent.stderr.splitlines() if "frame #" not in line)])


CHECKS = {
    "hang": functools.partial(hung_collective, fault="plain", restarts=1),
    "hang-coalesced": functools.partial(hung_collective, fault="coalesced"),
    "hang-p2p": functools.partial(hung_collective, fault="p2p"),
    "hang-fsdp": functools.partial(hung_collective, fault="fsdp"),
    "timeout": timed_out_collective,
}
