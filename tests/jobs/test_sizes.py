"""Refused sizes, lists of sizes and --restart-file with real processes. The simulator covers the rare orders."""

import os
import re
import signal

import pytest

from elaunch.errors import ConfigError
from elaunch.launcher.translate import parse_nodes
from elaunch.rendezvous import RendezvousParameters
from elaunch.rendezvous.config import make_plan
from tests.jobs.test_elastic import QUICK, finish, latest
from tests.support.agents import UNTIL_DONE, embedded_flags
from tests.support.ctl import Ctl

GUEST = QUICK + ",is_host=0"
# A rank that does not refuse may send one heartbeat before it waits for the others.
REFUSES_TWO = """
    from elaunch.worker import heartbeat
    heartbeat(0)
    if WORLD == 2 and RANK == 1:
        raise ValueError("the batch does not divide")
    WORLD == 2 or heartbeat(1)
    tell("up")
    wait_for("done")
"""


@pytest.mark.slow
def test_a_job_goes_back_from_a_refused_size_and_grows_at_the_next(lab, rendezvous):
    ctl = Ctl(lab)
    flags = ["--nnodes=1:3", "--max-restarts=0", *rendezvous, lab.script(REFUSES_TWO)]
    first = lab.start(QUICK, *flags)
    latest(first, 1)
    second = lab.start(GUEST, *flags)
    first.wait_said(r"does not divide; the script seems to refuse 2 nodes .*\(no restart spent\)")
    second.wait_said("failed to start on 2; this node is a spare")
    assert latest(first, 1, after_round=0)["round"] == 2
    assert "(of 1 to 3; the script refused 2), 1 spare" in ctl("status", *rendezvous).stdout
    agents = [first, second, lab.start(GUEST, *flags)]
    assert {(told["round"], told["restarts"]) for told in (latest(agent, 3) for agent in agents)} == {(3, 0)}
    finish(lab, agents)


@pytest.mark.slow
def test_a_list_of_sizes_passes_over_the_others(lab):
    ctl = Ctl(lab)
    flags = ["--nnodes=1,3", *embedded_flags(), lab.script(UNTIL_DONE)]
    first = lab.start(QUICK, *flags)
    latest(first, 1)
    second = lab.start(GUEST, *flags)
    second.wait_said("this node is a spare")
    assert "(of 1 or 3), 1 spare" in ctl("status", *flags[1:-1]).stdout
    third = lab.start(GUEST, *flags)
    latest(first, 3), latest(second, 3), latest(third, 3)
    third.signal(signal.SIGTERM)
    latest(first, 1, after_round=1)
    finish(lab, [first, second])
    assert [told["world"] for told in first.told("up")] == [1, 3, 1]


@pytest.mark.parametrize("text", ["1,2,4,8", " 8, 4 ,2,1\r\n", "1 2 4 8", "1;2;4;8", "1,2,2,4,8,"])
def test_lists_as_people_type_them(text):
    assert parse_nodes(text) == (1, 8)
    params = RendezvousParameters("c10d", "localhost:1", "job", 1, 8, nnodes=text)
    assert make_plan(params).settings.size.allowed == (1, 2, 4, 8)


def test_a_list_that_disagrees_with_the_range_is_refused():
    with pytest.raises(ConfigError, match="runs from 1 to 4, but the job takes 1 to 8"):
        make_plan(RendezvousParameters("c10d", "localhost:1", "job", 1, 8, nnodes=[1, 2, 4]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nnodes=0,2"], "a size in --nnodes is '0'"),
        (["--nnodes=1,2:4"], "or a list such as"),
        (["--nnodes=" + "1," * 50_000], "lists 50000 sizes"),
        (["--nnodes=2,3", "--node-unit=2"], "no multiple of 2"),
        (["--nnodes=2,4", "--rdzv-backend=other"], "a list in --nnodes cannot work with the back end other"),
        (["--restart-file=last.pt"], "needs --restart-args"),
        (["--restart-file=s3://bucket/last.pt", "--restart-args=-r"], "Give the path"),
    ],
    ids=range(7),
)
def test_settings_that_cannot_work_get_one_line(lab, flags, message):
    assert re.fullmatch(f"elaunch: .*{message}.*\n", lab.run(*flags, lab.script(""), status=2).stderr)


RESUMING = ["--restart-args=--resume last.pt", "--restart-file=last.pt"]


@pytest.mark.parametrize("warm", ["off", "always"])
def test_restart_args_are_added_whenever_the_file_exists_in_a_requeued_run_too(lab, warm):
    script = lab.script("""
        tell("up", argv=sys.argv[1:])
        if ROUND == 1:
            open("last.pt", "w").close()
        sys.argv[1:] or os.kill(os.getpid(), 9)
    """)
    flags = ["--max-restarts=2", f"--warm={warm}", *RESUMING, script]
    assert [told["argv"] for told in lab.run(*flags).told("up")] == [[], [], ["--resume", "last.pt"]]
    assert [told["argv"] for told in lab.run(*flags).told("up")] == [["--resume", "last.pt"]]


def test_all_nodes_resume_if_one_sees_the_file(lab):
    lab.touch("last.pt")
    flags = [
        "--nnodes=2",
        *embedded_flags(),
        "--restart-args=-r",
        lab.script("tell('up', argv=sys.argv[1:])"),
    ]
    agents = [lab.start(f"--restart-file={name}", *flags) for name in ("elsewhere.pt", "last.pt")]
    assert [(agent.wait(), agent.told("up")[0]["argv"]) for agent in agents] == [(0, ["-r"])] * 2


def test_a_file_that_cannot_be_looked_up_is_not_taken_for_missing(lab):
    os.symlink("last.pt", lab.folder / "last.pt")
    agent = lab.run(*RESUMING, lab.script("tell('up', argv=sys.argv[1:])"))
    assert agent.told("up")[0]["argv"] == ["--resume", "last.pt"]
    assert agent.stderr.count("cannot tell whether") == 1


@pytest.mark.slow
def test_training_goes_on_from_its_last_step_after_a_refusal(lab):
    script = lab.script("""
        from elaunch.training import steps
        assert WORLD == 1
        state = {"seen": []}
        for step in steps(10**6, state=state):
            state["seen"].append(step)
            step == 3 and tell("training")
            if ROUND:
                tell("resumed", seen=state["seen"])
                break
            time.sleep(0.02)
    """)
    flags = ["--nnodes=1:2", *embedded_flags(), script]
    first = lab.start(QUICK, *flags)
    first.wait_told("training")
    second = lab.start(GUEST, *flags)
    assert (first.wait(), second.wait()) == (0, 0)
    (resumed,) = first.told("resumed", round=2, restarts=0)
    assert len(resumed["seen"]) > 3 and resumed["seen"] == list(range(1, len(resumed["seen"]) + 1))
