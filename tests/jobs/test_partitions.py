"""Agents on hosts of their own. Without root, these are opt-in."""

import os

import psutil
import pytest

from tests.support.agents import ELAUNCH, UNTIL_DONE
from tests.support.network import Network
from tests.support.waiting import wait_until

pytestmark = [] if os.geteuid() == 0 else [pytest.mark.optin]

# A worker finds out whether one of an earlier round is still alive.
SCRIPT = f"""
import fcntl, glob
for path in glob.glob("alive-*"):
    try:
        path.startswith(f"alive-{{ROUND}}-") or fcntl.flock(open(path), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        tell("overlap")
fcntl.flock(alive := open(f"alive-{{ROUND}}-{{RANK}}", "w"), fcntl.LOCK_EX)
tell("master", address=os.environ["MASTER_ADDR"]); {UNTIL_DONE}
"""


@pytest.fixture
def network():
    with Network(["etcd", "a", "b", "c"]) as network:
        yield network


@pytest.fixture
def start(lab, network):
    url = f"http://{network.address['etcd']}:2379"
    etcd = lab.spawn(
        *network.on("etcd"), "etcd", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"
    )
    script = lab.script(SCRIPT)

    def start_agent(host, nodes, conf="quiet_window=60"):
        flags = [f"--nnodes={nodes}", "--rdzv-backend=etcd", f"--rdzv-endpoint={url}", "--rdzv-id=job"]
        return lab.spawn(*network.on(host), ELAUNCH, *flags, f"--rdzv-conf=lease_ttl=4,{conf}", script)

    yield start_agent
    assert not [agent for agent in lab.agents if agent.told("overlap")]
    etcd.process.kill()
    etcd.wait()


@pytest.mark.slow
def test_a_node_cut_off_from_etcd_runs_on_and_one_cut_off_from_all_is_replaced(lab, network, start):
    a, b = start("a", "1:2"), start("b", "1:2")
    [worker] = b.wait_told("up")
    assert worker["world"] == 2 and b.told("master")[0]["address"] in network.address.values()

    network.cut("b", "etcd")
    b.wait_said("workers keep running while every other node confirms")
    network.heal("b", "etcd")
    b.wait_said("again; the round goes on")
    assert psutil.pid_exists(worker["pid"]) and len(a.told("up")) == 1

    network.cut("b", "etcd", "a")
    a.wait_told("up", world=1)
    assert not psutil.pid_exists(worker["pid"])
    network.heal("b", "etcd", "a")
    assert b.wait_told("up", 2)[1]["restarts"] == 0
    lab.touch("done")
    assert (a.wait(), b.wait()) == (0, 0)


@pytest.mark.slow
def test_a_spare_starts_no_second_copy_beside_a_round_that_only_lost_etcd(lab, network, start):
    a, b = start("a", "1:2"), start("b", "1:2")
    a.wait_told("up"), b.wait_told("up")
    spare = start("c", "1:2", "quiet_window=0")
    spare.wait_said("is a spare")
    network.cut("etcd", "a", "b")
    spare.wait_said("may be cut off and still running")
    network.heal("etcd", "a", "b")
    a.wait_said("again; the round goes on"), b.wait_said("again; the round goes on")
    lab.touch("done")
    assert [(agent.wait(), len(agent.told("up"))) for agent in (a, b, spare)] == [(0, 1), (0, 1), (0, 0)]


@pytest.mark.slow
def test_the_embedded_coordinator_is_hosted_by_whoever_owns_the_address(lab, network):
    flags = [
        "--nnodes=1:2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={network.address['a']}",
        lab.script(SCRIPT),
    ]
    b = lab.spawn(*network.on("b"), ELAUNCH, "--rdzv-conf=lease_ttl=4", *flags)
    b.wait_said("cannot reach the coordinator")
    a = lab.spawn(*network.on("a"), ELAUNCH, "--rdzv-conf=lease_ttl=4,quiet_window=60", *flags)
    assert b.wait_told("master")[0]["address"] == network.address["a"]
    a.wait_told("up")
    network.cut("b", "a")
    a.wait_said("this node may be the one that is cut off")
    network.heal("b", "a")
    wait_until(lambda: len(a.told("up", world=2)) == len(b.told("up")) == 2, lambda: f"a whole job: {a} {b}")
    lab.touch("done")
    assert (a.wait(), b.wait(), a.told("overlap")) == (0, 0, [])
