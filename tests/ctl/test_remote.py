"""elaunchctl on jobs of several nodes, from one of them and from elsewhere."""

import re

import psutil
import pytest

from tests.support.agents import UNTIL_DONE, embedded_flags, etcd_flags
from tests.support.waiting import free_port, freeze

TOKEN = {"ELAUNCH_TOKEN": "secret"}


def start_nodes(lab, ctl, names, *flags, env):
    """Each on a host of its own, and joined before the next starts."""
    agents = []
    for name in names:
        script = lab.script(UNTIL_DONE, f"{name}.py")
        agents.append(
            lab.start("--warm=off", *flags, f"--node-name={name}", script, env=ctl.host(name) | env)
        )
        ctl.status(
            env=ctl.host(name),
            until=lambda status: (
                sum(bool(n["address"]) for n in status["nodes"] + status["spares"]) == len(agents)
            ),
        )
    return agents


@pytest.mark.slow
def test_with_the_secret_a_job_is_steered_from_elsewhere(lab, ctl, rendezvous):
    a, b, spare = start_nodes(lab, ctl, "abc", "--nnodes=2", *rendezvous, env=TOKEN)
    rank = b.wait_told("up")[0]["rank"]
    a.wait_told("up")

    status = ctl.status(*rendezvous, env=TOKEN)
    assert sorted(worker["node"] for worker in status["workers"]) == ["a", "b"]
    assert [(node["name"], node["state"]) for node in status["spares"]] == [("c", "spare")]
    assert "b.py" in ctl("stacks", *rendezvous, env=TOKEN).stdout
    # An agent lends its own user the secret.
    assert f'"rank": {rank}' in ctl("logs", f"--rank={rank}", env=ctl.host("c")).stdout

    for env in ({}, {"ELAUNCH_TOKEN": "wrong"}):
        assert "ELAUNCH_TOKEN or --token-file" in ctl("stop", *rendezvous, env=env, status=1).stderr
    assert "has no node z" in ctl("drain", "z", *rendezvous, env=TOKEN, status=2).stderr

    (lab.folder / "token").write_text("secret\r\n")
    ctl("drain", "B", *rendezvous, "--token-file=token")
    assert b.wait() == 143
    assert "drained this node" in b.stderr
    spare.wait_told("up", round=1, restarts=0)

    ctl("stop", *rendezvous, env=TOKEN)
    assert [a.wait(), spare.wait()] == [143, 143]


@pytest.mark.slow
def test_without_a_secret_only_status_is_open_to_other_hosts(lab, ctl):
    flags = embedded_flags()
    a, b = start_nodes(lab, ctl, "ab", "--nnodes=2", *flags, env={})
    a.wait_told("up"), b.wait_told("up")

    assert len(ctl.status(*flags)["workers"]) == 2
    for command in (["stacks"], ["logs"], ["restart"], ["stop"], ["drain", "b"]):
        refused = ctl(*command, *flags, status=1)
        assert re.search(r"this job has no secret.*ELAUNCH_TOKEN", refused.stderr)
        assert not refused.stdout
    partial = ctl("stacks", env=ctl.host("b"), status=1)
    assert "b.py" in partial.stdout and "a.py" not in partial.stdout

    ctl("restart", *flags, env=ctl.host("b"))
    a.wait_told("up", round=1)
    lab.touch("done")
    assert [a.wait(), b.wait()] == [0, 0]


def test_a_job_that_is_not_there_gets_one_message(ctl, etcd):
    assert (
        "knows no job absent. Check --rdzv-id" in ctl("status", *etcd_flags(etcd, "absent"), status=1).stderr
    )
    # Had it hosted the coordinator as an agent would, it would have found an empty one.
    port = free_port()
    message = ctl("status", f"--rdzv-endpoint=127.0.0.1:{port}", status=1).stderr
    assert f"cannot reach the coordinator at 127.0.0.1:{port}" in message


@pytest.mark.slow
def test_status_travels_through_the_tree_and_around_a_node_that_is_frozen(lab, ctl, etcd):
    """Rank 17 is the only child of rank 1."""
    flags = ["--nnodes=18", *etcd_flags(etcd), "--rdzv-conf=lease_ttl=120", "--no-python", "sleep", "300"]
    agents = [lab.start(f"--node-name=n{n}", *flags, env=ctl.host(n) | TOKEN) for n in range(18)]
    status = ctl.status(env=ctl.host(0), until=lambda status: len(status["workers"]) == 18)
    by_rank = [int(node["name"][1:]) for node in status["nodes"]]
    leaf = psutil.Process(agents[by_rank[17]].pid)

    def callees():
        return {connection.raddr.port for connection in leaf.net_connections("tcp") if connection.raddr}

    before = callees()
    assert len(ctl.status(env=ctl.host(by_rank[17]))["workers"]) == 18
    assert len(callees() - before) <= 2  # its parent, and perhaps etcd

    freeze(agents[by_rank[1]].pid)
    status = ctl.status(env=ctl.host(by_rank[0]))
    assert [worker["rank"] for worker in status["workers"]] == [0, *range(2, 18)]
    assert len(status["problems"]) == 1 and f"node n{by_rank[1]}: no answer" in status["problems"][0]
