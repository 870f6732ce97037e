"""Agents of the released elaunch beside those of this one."""

import signal

import pytest

from tests.support.agents import UNTIL_DONE, etcd_flags
from tests.support.released import PROTOCOL_2_RELEASE, unpack_release


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("released"))


def check_names_both_versions(agent):
    assert agent.wait() == 2, agent
    assert "protocol 1" in agent.stderr and ("protocol 3" in agent.stderr or "speaks 3" in agent.stderr)
    assert not agent.told("up")


def test_a_new_agent_leaves_a_released_job_alone(lab, released, rendezvous):
    flags = ["--nnodes=2:3", "--rdzv-conf=quiet_window=0", *rendezvous, lab.script(UNTIL_DONE)]
    old = [lab.spawn(*released, *flags)]
    old[0].wait_said("waiting: 1 of")
    check_names_both_versions(lab.start(*flags))
    old.append(lab.spawn(*released, *flags))
    for agent in old:
        agent.wait_told("up")
    check_names_both_versions(lab.start(*flags))
    lab.touch("done")
    assert [(agent.wait(), len(agent.told("up"))) for agent in old] == [(0, 1), (0, 1)]


def test_a_released_agent_leaves_a_new_job_alone(lab, released, etcd):
    flags = ["--nnodes=1:2", "--rdzv-conf=quiet_window=0", *etcd_flags(etcd), lab.script(UNTIL_DONE)]
    new = lab.start(*flags)
    new.wait_told("up")
    old = lab.spawn(*released, *flags)
    assert old.wait() == 2 and "Upgrade elaunch" in old.stderr
    lab.touch("done")
    assert (new.wait(), len(new.told("up"))) == (0, 1)


def test_what_a_killed_released_job_left_does_not_block_a_new_one(lab, released, etcd):
    flags = ["--nnodes=2", "--rdzv-conf=lease_ttl=3", *etcd_flags(etcd), lab.script(UNTIL_DONE)]
    old = [lab.spawn(*released, f"--node-rank={rank}", *flags) for rank in range(2)]
    for agent in old:
        agent.wait_told("up")
    for agent in old:
        agent.signal_node(signal.SIGKILL)
    lab.touch("done")
    new = [lab.start(f"--node-rank={rank}", *flags) for rank in range(2)]
    assert [(agent.wait(), agent.told("up")[0]["rank"]) for agent in new] == [(0, 0), (0, 1)]


def test_agents_of_this_and_the_first_release_of_protocol_2_run_one_job(lab, tmp_path_factory, etcd):
    released = unpack_release(tmp_path_factory.mktemp("released"), PROTOCOL_2_RELEASE)
    flags = ["--nnodes=1:2", "--rdzv-conf=quiet_window=0", *etcd_flags(etcd), lab.script(UNTIL_DONE)]
    new = lab.start(*flags)
    new.wait_told("up")
    old = lab.spawn(*released, *flags)
    old.wait_told("up", world=2)
    new.signal(signal.SIGTERM)
    old.wait_told("up", world=1)
    newer = lab.start(*flags)
    newer.wait_told("up", world=2)
    lab.touch("done")
    assert (old.wait(), newer.wait()) == (0, 0)
