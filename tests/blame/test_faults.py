"""Faults in a real DDP job on two nodes, where the first rank to fail is a victim. One job has a fault a round."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.logs import summary_of
from tests.support.agents import embedded_flags

JOB = Path(__file__).with_name("faulty_job.py")
QUICK_ROUNDS = 6  # more failures in a row would bring a long back-off


def line(text):
    return next(f"faulty_job.py:{n}" for n, code in enumerate(JOB.read_text().split("\n"), 1) if text in code)


LOSS = line("# the loss")
# What the root cause must say, in its summary or its detail.
SAYS = {
    "skip": r"(called|did not fit:.*called) all_reduce of \[(20|50)\]",
    "larger": rf"called all_reduce of \[700\] at {LOSS} as collective \d+, "
    r"where (.* called|earlier steps had) all_reduce of \[50\]",
    "smaller": r"(did not fit: .*|where .*) called all_reduce of \[50\]",
    "other type": r"called all_reduce of \[50\] Double .* all_reduce of \[50\] Float",
    "larger in a group": r"called all_reduce of \[700\] .* as collective 5 of group losses",
    "other group": rf"called collective \d+ at {LOSS}, while .* waited for it in collective 5 of group losses",
    "extra barrier": rf"called barrier at {line('dist.barrier()  # the fault')} .*all_reduce of \[20\]",
    "extra broadcast": r"called broadcast of \[1\] .*all_reduce of \[20\]",
    "finally with a barrier": r"called barrier at|ValueError: bad batch",
    "sleep": rf"hangs at {line('time.sleep(1000)  # the fault')}",
    "timeout": rf"was at {line('time.sleep(1000)  # the fault')} and never called collective",
    "timeout with the GIL": rf"was at {line('10**15')} and never called collective",
    "timeout when stopped": r"never called collective",
    "watchdog": rf"was at {line('time.sleep(1000)  # the fault')}",
    "early exit": r"exited early and never called collective",
    "stuck finally": r"was handling an exception when its peers failed: ValueError: bad batch",
    "killed child": r"after its child process \d+ was killed by SIGKILL: ConnectionResetError",
    "loader segfaults": r"after its child process \d+ was killed by SIGSEGV",
    "loader hangs": rf"(?s)with its child process \d+ at {line('# in the dataset')} in __getitem__"
    r".*child process \d+ of rank",
}


def run(lab, faults, ranks_on_first=2):
    """Each fault's root cause, and the agents. The rounds are warm, which spares each the import of torch."""
    rounds = []
    for number, fault in enumerate(faults):  # the round after a quick failure is cold, so it imports nothing
        rounds += ["pause:0" if number and 2 * number % QUICK_ROUNDS == 0 else "until warm:0", fault]
    flags = ["--nnodes=2", *embedded_flags(), f"--max-restarts={len(rounds) - 1}", "--log-dir=logs"]
    flags += ["--warm=always", "--preload=torch,torch._dynamo", "--hang-timeout=2", "--shutdown-timeout=600"]
    agents = [
        lab.start(
            *flags, f"--node-rank={n}", f"--node-name={name}", f"--nproc-per-node={ranks}", JOB, *rounds
        )
        for n, (name, ranks) in enumerate((("first", ranks_on_first), ("second", 1)))
    ]
    for agent in agents:
        agent.wait_said("warm starts are ready")
    lab.touch("warm")
    assert all(agent.wait(30 * len(rounds)) for agent in agents)
    ends = zip(rounds, summary_of(lab.folder / "logs")["rounds"], strict=True)
    return [end["failure"] for fault, end in ends if fault in faults], agents


def check(lab, faults, ranks_on_first=2):
    causes, agents = run(lab, faults, ranks_on_first)
    for fault, cause in zip(faults, causes, strict=True):
        print(f"FAULT {fault} -> rank {cause['rank']} {cause['summary']}")
    for fault, cause in zip(faults, causes, strict=True):
        kind, rank = fault.split(":")
        node = "first" if int(rank) < ranks_on_first else "second"
        assert (cause["rank"], cause["node"], cause["uncertain"]) == (int(rank), node, False), (fault, cause)
        assert re.search(SAYS[kind], f"{cause['summary']}\n{cause['detail']}"), (fault, cause)
    for agent in agents:
        assert f"root cause: rank {causes[-1]['rank']} on {causes[-1]['node']} " in agent.stderr
    return causes, agents


@pytest.mark.slow
def test_the_rank_that_went_wrong_is_named_and_torchs_analyser_agrees(lab):
    faults = ["larger:2", "skip:2", "stuck finally:1", "killed child:1", "loader hangs:1", "extra barrier:1"]
    causes, agents = check(lab, faults)
    table = (
        r"Collective \d+:\n  ranks 0, 2  all_reduce of \[20\] Float at .*\n  rank 1 +barrier at faulty_job.py"
    )
    assert re.match(table, causes[-1]["detail"])
    command = shlex.split(re.findall("flight recorder is saved: (.*)", agents[0].stderr)[-1])
    command[0] = os.path.join(os.path.dirname(sys.executable), command[0])
    analysis = subprocess.run(command, cwd=lab.folder, capture_output=True, text=True, timeout=120)
    assert analysis.returncode == 0 and "COLLECTIVE_TYPE_MISMATCH" in analysis.stderr, analysis.stderr
    (result,) = lab.folder.glob("logs/*/result.json")
    assert json.loads(result.read_text())["root_cause"] == causes[-1]


@pytest.mark.optin
def test_of_two_ranks_the_one_that_left_the_pattern_is_named(lab):
    check(lab, ["larger:0", "timeout:0", "early exit:1", "extra barrier:1"], ranks_on_first=1)


@pytest.mark.optin
@pytest.mark.timeout(900)
@pytest.mark.parametrize("rank", range(3))
def test_every_kind_of_fault_on_the_first_middle_and_last_rank(lab, rank):
    check(lab, [f"{kind}:{rank}" for kind in SAYS])
