"""The embedded coordinator moves, among agents on hosts of their own. Without root, these are opt-in."""

import os
import signal

import pytest

from tests.jobs.test_partitions import SCRIPT
from tests.support.agents import ELAUNCH
from tests.support.ctl import ELAUNCHCTL, Ctl
from tests.support.network import Network
from tests.support.waiting import wait_until

pytestmark = [] if os.geteuid() == 0 else [pytest.mark.optin]

PORT = 29400
FAILS_FIRST = f"ROUND or RANK or sys.exit(1)\n{SCRIPT}"
# It accepts connections to one port of its host, and makes one of its own for each.
PROXY = """
import asyncio, sys
async def relay(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
async def accept(reader, writer):
    far_reader, far_writer = await asyncio.open_connection(sys.argv[2], writer.get_extra_info("sockname")[1])
    await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))
async def main():
    for port in map(int, sys.argv[3:]):
        await asyncio.start_server(accept, sys.argv[1], port)
    print("ready", file=sys.stderr, flush=True)
    await asyncio.sleep(600)
asyncio.run(main())
"""


class Cluster:
    def __init__(self, lab, network):
        self.lab, self.network, self.ctl = lab, network, Ctl(lab)
        self.flags = [
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={network.address['a']}:{PORT}",
            "--rdzv-id=job",
        ]
        self.nodes, self.script = "", lab.script(SCRIPT)
        self.agents = {}

    def start(self, host, *flags, conf=""):
        conf = f"--rdzv-conf=lease_ttl=4,quiet_window=0.1,{conf}"
        flags = [
            f"--nnodes={self.nodes}",
            f"--node-name={host}",
            "--max-restarts=1",
            "--warm=off",
            *self.flags,
            *flags,
        ]
        self.agents[host] = self.lab.spawn(*self.network.on(host), ELAUNCH, conf, *flags, self.script)
        return self.agents[host]

    def form(self, nodes, hosts, flags=None):
        self.nodes = nodes
        for host in hosts:
            self.start(host, *(flags or {}).get(host, ()), conf="quiet_window=60" * (host == "a"))
        self.running(hosts)
        return [self.agents[host] for host in hosts]

    def running(self, hosts):
        """Waits until these hosts and no others run a round, and returns what their workers told."""

        def latest():
            told = [self.agents[host].told("up")[-1:] for host in hosts]
            found = [each for [each] in filter(None, told) if os.path.exists(f"/proc/{each['pid']}")]
            rounds = {(each["round"], each["world"]) for each in found}
            return len(found) == len(hosts) and len(rounds) == 1 and found[0]["world"] == len(hosts) and found

        return wait_until(latest, lambda: f"a round on {hosts}: {self.lab.agents}", 90)

    def move_to_b_and_join_there(self):
        """Kills the first host of two, and has c name the new host as its endpoint. Returns that host."""
        a, b = self.form("1:2", "ab")
        a.signal_node(signal.SIGKILL)
        self.running("b")
        self.start("c", f"--rdzv-endpoint={self.network.address['b']}:{PORT}")
        self.running("bc")
        return b

    def elaunchctl(self, host, *arguments):
        process = self.lab.spawn(*self.network.on(host), ELAUNCHCTL, *arguments)
        process.wait()
        return process

    def finish(self, hosts):
        self.lab.touch("done")
        assert [self.agents[host].wait() for host in hosts] == [0] * len(hosts), self.lab.agents


@pytest.fixture
def cluster(lab):
    with Network("abcde") as network:
        yield Cluster(lab, network)
        assert not [agent for agent in lab.agents if agent.told("overlap")]


def test_the_job_outlives_one_host_after_another_with_its_ranks_and_restarts(cluster):
    cluster.script = cluster.lab.script(FAILS_FIRST)
    a, _, c = cluster.form("1:3", "abc")
    c.wait_told("up", round=1)
    before = cluster.running("abc")
    a.signal_node(signal.SIGKILL)
    after = cluster.running("bc")
    assert [told["restarts"] for told in after] == [1, 1]
    assert [told["rank"] for told in after] == [told["rank"] % 2 for told in before[1:]]
    host = c.wait_said("the coordinator has moved to node (.)")[1]
    cluster.agents[host].signal_node(signal.SIGKILL)
    [last] = cluster.running(survivor := "bc".replace(host, ""))
    assert (last["round"], last["restarts"]) == (3, 1)
    cluster.finish(survivor)


@pytest.mark.slow
def test_a_host_that_is_cut_off_runs_nothing_alone_and_joins_again(cluster):
    a, *_ = cluster.form("1:3", "abc")
    cluster.network.cut("a", "b", "c")
    cluster.running("bc")
    a.wait_said("too few nodes are in reach")
    status = cluster.elaunchctl("a", "status")
    assert "job job has no coordinator" in status.stdout and "running" not in status.stdout
    assert len(a.told("up")) == 1
    cluster.network.heal("a", "b", "c")
    assert {told["restarts"] for told in cluster.running("abc")} == {0}
    cluster.finish("abc")


@pytest.mark.slow
def test_the_smaller_side_of_a_split_stops_before_the_larger_goes_on(cluster):
    a, b, *_ = cluster.form("1:5", "abcde")
    for host in "ab":
        cluster.network.cut(host, *"cde")
    cluster.running("cde")
    assert len(a.told("up")) == len(b.told("up")) == 1
    for host in "ab":
        cluster.network.heal(host, *"cde")
    cluster.running("abcde")
    cluster.finish("abcde")


@pytest.mark.slow
def test_a_frozen_host_that_wakes_joins_the_job_that_went_on_without_it(cluster):
    a, *_ = cluster.form("1:3", "abc")
    a.signal(signal.SIGSTOP)
    cluster.running("bc")
    a.signal(signal.SIGCONT)
    cluster.running("abc")
    assert [told["world"] for told in a.told("up")] == [3, 3]
    cluster.finish("abc")


@pytest.mark.slow
def test_a_drained_host_hands_the_coordinator_over(cluster):
    a, b = cluster.form("1:2", "ab")
    assert cluster.elaunchctl("a", "drain", "a").wait() == 0
    assert a.wait() == 143
    cluster.running("b")
    assert "node a left" in b.stderr and "stopped answering" not in b.stderr
    cluster.finish("b")


@pytest.mark.slow
def test_a_replacement_at_the_endpoint_joins_the_moved_job_and_shows_others_the_way(cluster):
    a, *_ = cluster.form("1:3", "abc")
    a.signal_node(signal.SIGKILL)
    cluster.running("bc")
    replacement = cluster.start("a")
    cluster.running("abc")
    assert [told["world"] for told in replacement.told("up")] == [3]
    assert "round 2 running, 3 workers" in cluster.elaunchctl("e", "status", *cluster.flags).stdout
    cluster.start("d").wait_said("this node is a spare")
    cluster.finish("abcd")


@pytest.mark.slow
def test_a_newcomer_can_name_the_new_host_in_place_of_the_endpoint(cluster):
    cluster.move_to_b_and_join_there()
    cluster.finish("bc")


@pytest.mark.slow
def test_a_replacement_finds_a_job_whose_nodes_were_all_given_another_endpoint(cluster):
    cluster.move_to_b_and_join_there().signal_node(signal.SIGKILL)
    cluster.running("c")
    replacement = cluster.start("a")
    assert replacement.wait_told("up")[0]["world"] == 2
    cluster.finish("ac")


@pytest.mark.slow
def test_a_replacement_that_cannot_get_the_jobs_secret_starts_no_job_of_its_own(cluster):
    cluster.flags.append("--checkpoint-dir=stored")
    a, _ = cluster.form("1:2", "ab")
    a.signal_node(signal.SIGKILL)
    before = cluster.running("b")
    next(cluster.lab.folder.glob("stored/.elaunch/secret-*")).chmod(0o660)
    for flags in ([], ["--checkpoint-dir=not mounted"], ["--checkpoint-dir=script.py/unusable"]):
        replacement = cluster.start("a", *flags)
        replacement.wait_said("runs on other nodes.*the same folder")
        replacement.signal(signal.SIGTERM)
        assert replacement.wait() == 143 and not replacement.told("up")
    assert cluster.running("b") == before
    cluster.finish("b")


@pytest.mark.slow
def test_elaunchctl_reaches_the_coordinator_through_a_member_if_its_own_way_is_cut(cluster):
    cluster.flags.append("--checkpoint-dir=stored")
    a, b, c = cluster.form("1:3", "abc")
    cluster.network.cut("c", "a")
    cluster.running("ab")
    c.wait_said("waiting: ")
    assert "round 1 running" in cluster.elaunchctl("c", "status").stdout
    assert "is stopping" in cluster.elaunchctl("c", "stop").stdout
    assert [a.wait(), b.wait(), c.wait()] == [143] * 3


@pytest.mark.slow
def test_of_two_nodes_that_are_cut_apart_neither_runs_until_they_meet_again(cluster):
    a, b = cluster.form("1:2", "ab")
    cluster.network.cut("a", "b")
    a.wait_said("this node may be the one that is cut off .start another node")
    b.wait_said("too few nodes are in reach")
    assert "job job has no coordinator" in cluster.elaunchctl("a", "status").stdout
    [told] = a.told("up")
    assert not os.path.exists(f"/proc/{told['pid']}")
    cluster.network.heal("a", "b")
    assert {told["restarts"] for told in cluster.running("ab")} == {0}
    cluster.finish("ab")


@pytest.mark.slow
def test_a_host_of_two_goes_on_without_a_frozen_agent_whose_machine_answers(cluster):
    a, b = cluster.form("1:2", "ab")
    b.signal(signal.SIGSTOP)
    cluster.running("a")
    assert "too few nodes" not in a.stderr
    b.signal(signal.SIGCONT)
    cluster.running("ab")
    cluster.finish("ab")


@pytest.mark.slow
def test_a_host_of_two_goes_on_when_the_others_machine_is_back_from_a_power_cut(cluster):
    a, b = cluster.form("1:2", "ab")
    cluster.network.unplug("b")
    b.signal_node(signal.SIGKILL)
    a.wait_said("this node may be the one that is cut off")
    cluster.network.reboot("b")
    cluster.network.heal("a", "b")
    cluster.running("a")
    cluster.finish("a")


@pytest.mark.slow
def test_of_two_nodes_that_are_cut_apart_the_host_goes_on_with_a_newcomer_and_the_other_can_be_stopped(
    cluster,
):
    a, b = cluster.form("1:2", "ab")
    cluster.network.cut("b", "a", "c")
    a.wait_said("too few nodes are in reach")
    cluster.start("c")
    cluster.running("ac")
    b.wait_said("too few nodes are in reach")
    stop = cluster.elaunchctl("b", "stop")
    assert "is ending on the nodes that are in reach" in stop.stdout and "node a: no answer" in stop.stderr
    assert (b.wait(), len(b.told("up"))) == (143, 1)
    assert "asked for a stop" in b.stderr
    cluster.finish("ac")


@pytest.mark.slow
def test_a_replacement_proves_the_end_of_a_silent_host_and_gets_the_coordinator_back(cluster):
    a, b = cluster.form("2", "ab")
    cluster.network.cut("a", "b")
    a.signal_node(signal.SIGKILL)
    cluster.network.reboot("a")
    cluster.network.heal("a", "b")
    b.wait_said("too few nodes are in reach")
    cluster.start("a")
    [told, _] = cluster.running("ab")
    assert told["round"] == 1
    b.wait_said("(?s)has moved to node b.*has moved to node a")
    assert cluster.running("ab")[0] == told
    cluster.finish("ab")


@pytest.mark.slow
def test_a_node_that_was_cut_off_when_its_job_ended_stays_out_of_the_next(cluster):
    *_, c = cluster.form("2:3", "abc")
    cluster.network.cut("c", "a", "b")
    cluster.running("ab")
    cluster.finish("ab")
    (cluster.lab.folder / "done").unlink()
    for host in "ab":
        cluster.network.reboot(host)
    cluster.network.heal("c", "a", "b")
    for host in "ab":
        cluster.start(host, conf="quiet_window=2")
    assert c.wait() == 75 and "stays out of the next" in c.stderr and len(c.told("up")) == 1
    assert [told["round"] for told in cluster.running("ab")] == [0, 0]
    cluster.finish("ab")


@pytest.mark.slow
def test_a_proxy_that_ends_proves_nothing_about_the_host_behind_it(cluster):
    """To its peer, the host looks just as if it had been killed: its connections close, and its ports refuse."""
    ports, address = range(21000, 21006), cluster.network.address
    command = [*cluster.network.on("e"), "python3", "-c", PROXY, address["e"], address["a"], PORT, *ports]
    proxy = cluster.lab.spawn(*command)
    proxy.wait_said("ready")
    flags = {
        "a": [f"--ports={ports[0]}-{ports[-1]}", f"--local-addr={address['e']}"],
        "b": [f"--rdzv-endpoint={address['e']}:{PORT}"],
    }
    _, b = cluster.form("1:2", "ab", flags)
    proxy.signal(signal.SIGKILL)
    cluster.running("a")
    b.wait_said("too few nodes are in reach")
    assert len(b.told("up")) == 1
    b.signal(signal.SIGTERM)
    cluster.finish("a")
