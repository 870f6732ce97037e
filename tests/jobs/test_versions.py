"""Agents of the last release beside those of this one."""

import signal

import pytest

import elaunch
from tests.support.agents import UNTIL_DONE, etcd_flags
from tests.support.released import unpack_release

CONF = "--rdzv-conf=quiet_window=0,lease_ttl=2"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("released"))


def last_line_of_refused(agent):
    assert agent.wait() == 2 and not agent.told("up"), agent
    return agent.stderr.splitlines()[-1]


def check_undisturbed(lab, agent):
    lab.touch("done")
    assert (agent.wait(), len(agent.told("up"))) == (0, 1), agent


def test_a_new_agent_names_both_releases_and_leaves_a_released_job_alone(lab, released, rendezvous):
    flags = ["--nnodes=1:2", CONF, *rendezvous, lab.script(UNTIL_DONE)]
    old = lab.spawn(*released, *flags)
    old.wait_told("up")
    line = last_line_of_refused(lab.start(*flags))
    assert f"elaunch 0.1.0, and this is elaunch {elaunch.__version__}. Install the same elaunch" in line
    check_undisturbed(lab, old)


def test_a_released_agent_leaves_a_new_job_alone(lab, released, rendezvous):
    flags = ["--nnodes=1:2", CONF, *rendezvous, lab.script(UNTIL_DONE)]
    new = lab.start(*flags)
    new.wait_told("up")
    line = last_line_of_refused(lab.spawn(*released, *flags))
    assert "Upgrade elaunch" in line or "Install the same elaunch" in line
    check_undisturbed(lab, new)


def test_what_a_killed_released_job_left_does_not_block_a_new_one(lab, released, etcd):
    flags = ["--nnodes=2", CONF, *etcd_flags(etcd), lab.script(UNTIL_DONE)]
    old = [lab.spawn(*released, f"--node-rank={rank}", *flags) for rank in range(2)]
    for agent in old:
        agent.wait_told("up")
    for agent in old:
        agent.signal_node(signal.SIGKILL)
    lab.touch("done")
    new = [lab.start(f"--node-rank={rank}", *flags) for rank in range(2)]
    assert [(agent.wait(), agent.told("up")[0]["rank"]) for agent in new] == [(0, 0), (0, 1)]
