"""Jobs of roles on several nodes."""

import os
import signal
import time

import pytest

from tests.clusters.sshd import Sshd
from tests.support.agents import ELAUNCH, embedded_flags, etcd_flags
from tests.support.etcd import EtcdCluster
from tests.support.network import Network
from tests.support.roles import actors, job_file
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SECRET = {"ELAUNCH_TOKEN": "a secret that all nodes share"}
FAST = "--rdzv-conf=lease_ttl=2,quiet_window=0.3"
# The learner counts in the job's store, and checks that no write is lost or made twice. At "done" it calls the actors.
COUNT_AND_CALL = """
    from elaunch import roles, rpc
    rpc.init_rpc()
    tell("up")
    if ROLE != "learner":
        wait_for("never")
    store, count = roles.job_store(), 0
    key = f"{RANK}.{ROUND}"
    while not os.path.exists("done"):
        count += 1
        assert store.add(key, 1) == count
        time.sleep(0.05)
    tell("called", pids=[rpc.rpc_sync(rpc.wait_for_worker(f"actor:{n}"), os.getpid) for n in range(int(sys.argv[1]))])
    """


def told(nodes, what, count=0, **facts):
    def lines():
        return [line for node in nodes for line in node.told(what, **facts)]

    wait_until(lambda: len(lines()) >= count, lambda: f"{count} of {what} {facts} from {nodes}")
    return lines()


def start(lab, flags, rank, **options):
    return lab.start(*flags, f"--node-rank={rank}", f"--node-name=n{rank}", **{"env": SECRET} | options)


def test_the_learner_never_notices_nodes_of_actors_that_go_and_come(lab, ctl, rendezvous):
    learner = {"script": "script.py 3", "nnodes": 1}
    flags = [
        job_file(lab, COUNT_AND_CALL, learner=learner, actor=actors(nproc_per_node=1)),
        "--nnodes=3",
        FAST,
        *rendezvous,
    ]
    nodes = [start(lab, flags, rank) for rank in range(3)]
    told(nodes, "up", 4)
    assert nodes[0].told("up", role="learner")
    (lost,) = nodes[2].told("up")
    nodes[2].signal_node(signal.SIGKILL)
    nodes[0].wait_said(f"node n2 is gone, and with it {lost['unit']}")
    nodes.append(start(lab, flags, 2))
    assert nodes[3].wait_told("up")[0]["unit"] == lost["unit"]

    elsewhere = ctl.host("elsewhere")
    ctl("scale", "actor", "4", *rendezvous, env=elsewhere | SECRET)
    ctl("restart", f"--role={lost['unit']}", *rendezvous, env=elsewhere | SECRET)
    nodes[3].wait_told("up", unit=lost["unit"], round=2)
    assert "secret" in ctl("scale", "actor", "1", *rendezvous, env=elsewhere, status=1).stderr
    ctl("drain", "n1")
    assert nodes[1].wait() == 143
    ctl.status(
        until=lambda status: [unit["state"] for unit in status["roles"][1]["units"]] == ["running"] * 4
    )
    lab.touch("done")
    assert [nodes[0].wait(), nodes[3].wait()] == [0, 0]
    assert len(told(nodes, "up", role="learner")) == 1 and len(set(told(nodes, "called")[0]["pids"])) == 3


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda signum: signum.name)
def test_the_job_and_its_store_outlast_the_node_of_the_coordinator(lab, fault):
    roles = {"first": {"nnodes": 1, "service": True}, "learner": {"script": "script.py 0", "nnodes": 2}}
    flags = [job_file(lab, COUNT_AND_CALL, **roles), "--nnodes=3", FAST, *embedded_flags()]
    nodes = [start(lab, flags, 0)]
    nodes[0].wait_said("1 of 3 nodes joined")
    nodes += [start(lab, flags, rank) for rank in (1, 2)]
    told(nodes, "up", 3)
    (old,) = nodes[0].told("up")
    assert old["role"] == "first"
    os.kill(nodes[0].pid, fault)  # Only the agent, so its keeper has to kill the role.
    (new,) = told(nodes[1:], "up", 1, role="first")
    assert new["round"] == 1 and not os.path.exists(f"/proc/{old['pid']}")
    lab.touch("done")
    assert [node.wait() for node in nodes[1:]] == [0, 0]
    assert len(told(nodes, "up", role="learner")) == 2


def test_a_role_on_several_nodes_restarts_as_one_and_resumes_after_losing_its_first(lab, rendezvous):
    body = """
        from elaunch.training import steps
        state = {"sum": 0}
        if ROLE == "actor":
            tell("up"); wait_for("never")
        for step in steps(10**6, state=state):
            state["sum"] += step
            assert state["sum"] == step * (step + 1) // 2
            tell("step", step=step)
            time.sleep(0.1)
            if os.path.exists("fail") and RANK == 1:
                sys.exit(9)
        """
    learner = {
        "nnodes": "1:2",
        "max_restarts": 1,
        "warm": "off",
        "fatal_exit_codes": 9,
        "checkpoint_every": 0,
    }
    flag = job_file(lab, body, learner=learner, actor=actors(nproc_per_node=1, nnodes=1))
    flags = [flag, "--nnodes=3", "--checkpoint-dir=saved", FAST, *rendezvous]
    nodes = [start(lab, flags, rank, env={}) for rank in range(3)]  # They find a secret in the folder.
    os.kill(told(nodes, "step", 2, world=2, step=10)[0]["pid"], signal.SIGKILL)
    told(nodes, "step", 6, world=2, restarts=1)
    first = next(node for node in nodes if node.told("step", rank=0, restarts=1))
    first.signal_node(signal.SIGKILL)
    nodes.remove(first)
    wait_until(lambda: all(node.told("step", world=2, restarts=1) for node in nodes), lambda: nodes)
    assert min(line["step"] for line in told(nodes, "step", restarts=1)) > 1
    lab.touch("fail")
    assert [node.wait() for node in nodes] == [9, 9]
    assert len(told(nodes, "up")) == 1
    for node in nodes:
        assert "unauthenticated" not in node.stderr and "root cause: rank 1 of role learner" in node.stderr


def test_a_job_that_lacks_nodes_gives_up(lab):
    flags = [job_file(lab, a={}), "--nnodes=2", "--rdzv-conf=join_timeout=2", *embedded_flags()]
    alone = start(lab, flags, 0)
    assert alone.wait() == 75 and "1 of 2 nodes joined" in alone.stderr and not alone.told("up")


def test_a_node_with_other_roles_is_refused(lab):
    flags = [job_file(lab, a={}), "--nnodes=1:2", FAST, *embedded_flags()]
    first = start(lab, flags, 0)
    first.wait_told("up")
    other = start(lab, [*flags, "--nproc-per-node=2"], 1)
    assert other.wait() == 2 and "roles differ" in other.stderr
    lab.touch("done")
    assert first.wait() == 0 and len(first.told("up")) == 1


def test_roles_run_over_ssh(lab, tmp_path_factory):
    with Sshd(tmp_path_factory.mktemp("sshd")) as sshd:
        learner = {"script": "script.py 2", "nproc_per_node": 1}
        flag = job_file(
            lab, COUNT_AND_CALL, 'hosts = ["a", "b"]', learner=learner, actor=actors(nproc_per_node=1)
        )
        launcher = lab.start(flag, env={"ELAUNCH_SSH": sshd.command(lab)})
        launcher.wait_told("up", 4, world=2)
        os.kill(launcher.told("up", unit="actor:1")[0]["pid"], signal.SIGKILL)
        launcher.wait_told("up", round=1)
        lab.touch("done")
        assert launcher.wait() == 0
        assert len(launcher.told("called")) == 2 and launcher.stderr.count("restarting actor:1") == 1


@pytest.mark.optin if os.geteuid() else pytest.mark.slow
def test_a_node_that_is_cut_off_loses_its_roles_before_another_gets_them(lab):
    with Network("abc") as network:
        roles = {
            "learner": {"script": "script.py 1", "nnodes": 1},
            "actor": actors(nproc_per_node=1, nnodes=1),
        }
        flags = [job_file(lab, COUNT_AND_CALL, **roles), "--nnodes=3", FAST, "--rdzv-backend=c10d"]
        lab.env["ELAUNCH_LINK_TIMEOUT"] = "3000"
        flags += [f"--rdzv-endpoint={network.address['a']}"]
        nodes = [
            lab.spawn(*network.on(host), ELAUNCH, *flags, f"--node-rank={rank}", env=SECRET)
            for rank, host in enumerate("abc")
        ]
        told(nodes, "up", 2)
        (old,) = nodes[1].told("up", role="actor")
        network.cut("b", "a", "c")
        (new,) = nodes[2].wait_told(
            "up"
        )  # which is after its init_rpc(), and so shows that it waited for no heartbeat
        assert not os.path.exists(f"/proc/{old['pid']}") and "its roles are killed" in nodes[1].stderr
        network.heal("b", "a", "c")
        nodes[0].wait_said("(?s)is gone.*joined")
        lab.touch("done")
        assert [node.wait() for node in nodes] == [0, 0, 0]
        assert told(nodes, "called")[0]["pids"] == [new["pid"]] and len(told(nodes, "up")) == 3


def test_a_silent_node_holds_up_no_restart(lab, rendezvous):
    flag = job_file(
        lab, learner={"nnodes": 1, "max_restarts": 1, "warm": "off"}, actor=actors(nproc_per_node=1)
    )
    nodes = [
        start(lab, [flag, "--nnodes=3", "--rdzv-conf=lease_ttl=300", *rendezvous], rank) for rank in range(3)
    ]
    told(nodes, "up", 4)
    nodes[2].signal_node(signal.SIGSTOP)
    for line in [*nodes[0].told("up", role="learner"), *nodes[1].told("up", role="actor")]:
        os.kill(line["pid"], signal.SIGKILL)
    assert sorted(line["role"] for line in told(nodes, "up", 2, round=1)) == ["actor", "learner"]
    nodes[2].signal_node(signal.SIGCONT)
    nodes[2].wait_said("4 of 5 restarts of role actor left")
    lab.touch("done")
    assert [node.wait() for node in nodes] == [0, 0, 0]


def test_a_call_to_a_worker_on_a_silent_node_fails_once_the_job_has_given_that_up(lab, rendezvous):
    body = """
        from elaunch import rpc
        def freeze():
            tell("called")
            wait_for("never")
        rpc.init_rpc()
        tell("up")
        if ROLE == "actor":
            wait_for("never")
        try:
            rpc.rpc_sync(rpc.wait_for_worker("actor:0"), freeze, timeout=0)
        except rpc.WorkerLost:
            tell("back", pid_there=rpc.rpc_sync(rpc.wait_for_worker("actor:0"), os.getpid))
        """
    lab.env["ELAUNCH_LINK_TIMEOUT"] = "3000"
    flag = job_file(lab, body, learner={"nnodes": 1}, actor=actors(nproc_per_node=1, nnodes=1))
    nodes = [start(lab, [flag, "--nnodes=3", FAST, *rendezvous], rank) for rank in range(3)]
    nodes[1].wait_told("called")
    nodes[1].signal_node(signal.SIGSTOP)
    assert nodes[0].wait_told("back")[0]["pid_there"] == nodes[2].told("up")[0]["pid"]
    assert [nodes[0].wait(), nodes[2].wait()] == [0, 0]


@pytest.mark.optin if os.geteuid() else pytest.mark.slow
def test_a_write_from_a_node_that_was_cut_off_does_not_undo_a_later_one(lab):
    body = """
        from elaunch import roles
        store = roles.job_store()
        tell("up")
        if ROLE == "actor":
            wait_for("cut")
            store.set("weights", f"of round {ROUND}")
            tell("wrote")
            wait_for("never")
        wait_for("done")
        tell("read", value=store.get("weights").decode())
        """
    with Network("abc") as network:
        flag = job_file(lab, body, learner={"nnodes": 1}, actor=actors(nproc_per_node=1, nnodes=1))
        flags = [flag, "--nnodes=3", FAST, "--rdzv-backend=c10d", f"--rdzv-endpoint={network.address['a']}"]
        nodes = [
            lab.spawn(*network.on(host), ELAUNCH, *flags, f"--node-rank={rank}", env=SECRET)
            for rank, host in enumerate("abc")
        ]
        told(nodes, "up", 2)
        network.cut("b", "a", "c")
        lab.touch("cut")
        nodes[2].wait_told("wrote")
        network.heal("b", "a", "c")
        nodes[0].wait_said("(?s)is gone.*joined")
        time.sleep(1)  # Nothing shows that a write has not come.
        lab.touch("done")
        assert nodes[0].wait_told("read")[0]["value"] == "of round 1"


def test_restart_job_spans_nodes(lab, rendezvous):
    body = """
        from elaunch import roles
        tell("up", starts=roles.job_store().add(f"{ROLE}{RANK}", 1))
        wait_for("done" if ROLE == "learner" else "never")
        """
    learner = {"restart": "job", "max_restarts": 2, "warm": "off"}
    flag = job_file(
        lab, body, learner=learner, server={"service": True, "warm": "off"}, actor=actors(nproc_per_node=1)
    )
    nodes = [start(lab, [flag, "--nnodes=2", *rendezvous], rank) for rank in range(2)]
    for round in range(3):
        assert [line["starts"] for line in told(nodes, "up", 6, round=round)] == [1] * 6
        if round < 2:
            os.kill(told(nodes, "up", role="learner", round=round, rank=round)[0]["pid"], signal.SIGKILL)
    lab.touch("done")
    assert [node.wait() for node in nodes] == [0, 0] and len(told(nodes, "up")) == 18


def test_roles_go_on_and_restart_while_etcd_is_down(lab):
    with EtcdCluster(lab.folder) as cluster:
        roles = {"learner": {"script": "script.py 2", "nnodes": 1}, "actor": actors(nproc_per_node=1)}
        flags = [job_file(lab, COUNT_AND_CALL, **roles), "--nnodes=2", *etcd_flags(cluster)]
        nodes = [start(lab, flags, rank) for rank in range(2)]
        told(nodes, "up", 3)
        cluster.kill()
        nodes[1].wait_said("keep running")
        os.kill(nodes[1].told("up")[0]["pid"], signal.SIGKILL)
        nodes[1].wait_told("up", round=1)
        lab.touch("done")
        told(nodes, "called", 1)
        cluster.start()
        assert [node.wait() for node in nodes] == [0, 0] and len(told(nodes, "up")) == 4
