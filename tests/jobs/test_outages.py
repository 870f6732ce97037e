"""A real etcd that fails under a running job."""

import base64
import signal

import psutil
import pytest

from tests.support.agents import UNTIL_DONE, etcd_flags
from tests.support.etcd import EtcdCluster
from tests.support.waiting import freeze, wait_until

FAIL_ON_CUE = "tell('up'); wait_for(f'fail-{ROUND}'); sys.exit(not os.path.exists('done'))"


@pytest.mark.slow
def test_a_job_goes_on_while_etcds_leader_is_killed_frozen_and_compacted(lab):
    with EtcdCluster(lab.folder, size=3) as cluster:
        flags = [
            "--nnodes=2",
            "--max-restarts=3",
            "--warm=off",
            *etcd_flags(cluster),
            lab.script(FAIL_ON_CUE),
        ]
        agents = [lab.start(*flags) for _ in range(2)]

        def restart_works(round):
            """The fault must not have ended the round, and the next must still form."""
            assert all(psutil.pid_exists(agent.told("up", round=round)[0]["pid"]) for agent in agents)
            lab.touch(f"fail-{round}")
            for agent in agents:
                assert agent.wait_told("up", round=round + 1)[0]["restarts"] == round + 1

        for agent in agents:
            agent.wait_told("up")
        leader = cluster.leader()
        leader.kill()
        restart_works(0)
        leader.start()
        wait_until(leader.has_leader, "the member's return")

        leader = cluster.leader()
        freeze(leader.process.pid)
        restart_works(1)
        leader.process.send_signal(signal.SIGCONT)

        leader = cluster.leader()
        leader.compact()
        leader.kill()  # which makes the agents watch anew
        restart_works(2)

        lab.touch("done"), lab.touch("fail-3")
        assert [agent.wait() for agent in agents] == [0, 0]


def test_a_round_outlives_leases_that_etcd_revokes_before_their_time(lab):
    with EtcdCluster(lab.folder) as cluster:
        flags = ["--nnodes=2", *etcd_flags(cluster), lab.script(UNTIL_DONE)]
        agents = [lab.start(*flags) for _ in range(2)]
        for agent in agents:
            agent.wait_told("up")
        [member] = cluster.members

        def node_leases():
            entries = member.post("kv/range", key="AA==", range_end="AA==")["kvs"]
            return {entry["lease"] for entry in entries if b"/live/" in base64.b64decode(entry["key"])}

        for lease in node_leases():  # one is the lead's
            member.post("lease/revoke", ID=lease)
            wait_until(lambda: len(node_leases()) == 2, "the node's new key")
        lab.touch("done")
        assert [(agent.wait(), len(agent.told("up"))) for agent in agents] == [(0, 1), (0, 1)]


def test_workers_run_through_an_outage_and_even_the_loss_of_all_keys(lab):
    with EtcdCluster(lab.folder) as cluster:
        flags = ["--nnodes=2", "--rdzv-conf=lease_ttl=4", *etcd_flags(cluster), lab.script(UNTIL_DONE)]
        agents = [lab.start(*flags) for _ in range(2)]
        for agent in agents:
            agent.wait_told("up")
        cluster.kill()
        for agent in agents:
            agent.wait_said("workers keep running while every other node confirms")
        (lab.folder / "member0").rename(lab.folder / "lost")
        cluster.start()
        for agent in agents:
            agent.wait_said("again; the round goes on")
        lab.touch("done")
        assert [(agent.wait(), len(agent.told("up"))) for agent in agents] == [(0, 1), (0, 1)]


@pytest.mark.slow
def test_without_etcd_a_lone_member_kills_its_workers_unless_the_job_has_one_node(lab):
    with EtcdCluster(lab.folder) as cluster:
        script = lab.script(f"signal.signal(signal.SIGTERM, lambda *_: tell('signal')); {UNTIL_DONE}")
        conf = "--rdzv-conf=lease_ttl=3,quiet_window=0"
        lone, single = (
            lab.start(f"--nnodes={size}", conf, *etcd_flags(cluster), script) for size in ("1:2", "1")
        )
        [told] = lone.wait_told("up")
        single.wait_told("up")
        cluster.kill()
        wait_until(lambda: not psutil.pid_exists(told["pid"]), "the worker's end")
        single.wait_said("workers keep running since the job has one node")
        cluster.start()
        assert lone.wait_told("up", 2)[1]["restarts"] == 0
        lab.touch("done")
        assert (lone.wait(), single.wait(), len(single.told("up")), lone.told("signal")) == (0, 0, 1, [])
