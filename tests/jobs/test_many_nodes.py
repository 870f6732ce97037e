"""Jobs of a fixed size, on both coordinators."""

import contextlib
import os
import signal
import socket
from base64 import b64encode

import pytest

from tests.support.agents import UNTIL_DONE, embedded_flags, etcd_flags
from tests.support.etcd import EtcdCluster
from tests.support.waiting import free_port, wait_until

RANKS = [
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "RANK",
    "WORLD_SIZE",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
]
MEET = """
    import socket
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if RANK == 0:
        server = socket.create_server(address, family=socket.getaddrinfo(*address)[0][0])
        open("listening", "w").close(); server.accept()
    else:
        wait_for("listening"); socket.create_connection(address)
    tell("met", address=address)
"""


@pytest.mark.slow("embedded")
def test_roles_and_uneven_nodes(lab, rendezvous):
    script = lab.script(f"tell('up', ranks=' '.join(os.environ[name] for name in {RANKS}))")
    nodes = {2: ("trainer", 1), 0: ("trainer", 2), 1: ("reader", 1)}
    agents = [
        lab.start(
            "--nnodes=3",
            *rendezvous,
            f"--node-rank={rank}",
            f"--role={role}",
            f"--nproc-per-node={size}",
            script,
        )
        for rank, (role, size) in nodes.items()
    ]
    assert [agent.wait() for agent in agents] == [0, 0, 0]
    assert sorted(told["ranks"] for agent in agents for told in agent.told("up")) == [
        "0 3 0 4 trainer 0 3 2",
        "0 3 1 4 trainer 1 3 2",
        "1 3 2 4 reader 0 1 1",
        "2 3 3 4 trainer 2 3 1",
    ]


@pytest.mark.slow("embedded")
def test_failures_on_any_node_share_one_count(lab, rendezvous):
    script = lab.script("""
        tell("up"); open(f"up-{ROUND}-{RANK}", "w").close(); wait_for(f"up-{ROUND}-{1 - RANK}")
        sys.exit(6) if RANK == ROUND % 2 else wait_for("never")
    """)
    agents = [lab.start("--nnodes=2", "--max-restarts=3", *rendezvous, script) for _ in range(2)]
    assert [agent.wait() for agent in agents] == [6, 6]
    for agent in agents:
        assert [told["restarts"] for told in agent.told("up")] == [0, 1, 2, 3]
        assert len({told["rank"] for told in agent.told("up")}) == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_static_nodes_start_in_any_order_and_workers_reach_the_master(lab, host):
    low = free_port()
    flags = [
        "--nnodes=2",
        f"--master_addr={host}",
        f"--master_port={free_port()}",
        f"--ports={low}-{low + 99}",
        lab.script(MEET),
    ]
    second = lab.start("--node_rank=1", *flags)
    second.wait_said("waiting: cannot reach the coordinator at .*refused")
    first = lab.start("--node_rank=0", *flags)
    assert (first.wait(), second.wait()) == (0, 0)
    assert [agent.told("met")[0]["rank"] for agent in (first, second)] == [0, 1]
    assert low <= first.told("met")[0]["address"][1] <= low + 99


def test_etcd_on_ipv6_may_start_last_and_dead_endpoints_are_passed_over(lab):
    cluster = EtcdCluster(lab.folder, host="[::1]")
    endpoints = f"--rdzv-endpoint=127.0.0.1:{free_port()}, http://{cluster.endpoint}/"
    agents = [
        lab.start("--nnodes=2", *etcd_flags(cluster, "job"), endpoints, lab.script(MEET)) for _ in range(2)
    ]
    agents[0].wait_said("waiting: cannot reach etcd")
    with cluster:
        assert [agent.wait() for agent in agents] == [0, 0]
    assert agents[0].told("met")[0]["address"][0] == "::1"


def test_an_unreachable_endpoint_ends_in_75(lab):
    flags = [
        "--rdzv-backend=etcd",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-id=x",
        "--rdzv-conf=timeout=1",
    ]
    assert "Check --rdzv-endpoint" in lab.run(*flags, lab.script(""), status=75).stderr.splitlines()[-1]


@pytest.mark.slow
def test_an_id_can_be_used_again_back_to_back(lab, rendezvous):
    script = lab.script("tell('up'); sys.exit(int(sys.argv[1]))")
    loop = 'for code in 3 0 4 0; do elaunch "$@" $code; echo "status $?"; done'
    nodes = [lab.spawn("sh", "-c", loop, "sh", "--nnodes=2", *rendezvous, script) for _ in range(2)]
    for node in nodes:
        assert node.wait() == 0
        assert [line[7:] for line in node.stdout.splitlines() if line.startswith("status")] == [
            "3",
            "0",
            "4",
            "0",
        ]
        assert {told["round"] for told in node.told("up")} == {0}
        if "--rdzv-backend=etcd" in rendezvous:
            assert node.stderr.count("starting a new run") == 3


def test_a_killed_jobs_id_starts_afresh_with_another_size_and_its_keys_expire(lab, etcd):
    flags = [*etcd_flags(etcd, lab.mark), "--rdzv-conf=lease_ttl=2,join_timeout=600", "--max-restarts=1"]
    script = lab.script("tell('up'); WORLD == 1 or (wait_for('never') if ROUND else sys.exit(1))")
    old = [lab.start("--nnodes=2", *flags, script) for _ in range(2)]
    for agent in old:
        agent.wait_told("up", restarts=1)
    for agent in old:
        agent.signal(signal.SIGKILL)
    [told] = lab.run("--nnodes=1", *flags, script).told("up")
    assert (told["round"], told["restarts"]) == (0, 0)

    prefix = f"/elaunch/{lab.mark}/".encode()
    found = etcd.members[0].post(
        "kv/range", key=b64encode(prefix).decode(), range_end=b64encode(prefix + b"~").decode()
    )
    assert found["kvs"] and all("lease" in key for key in found["kvs"])


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--nnodes=3"], {}, "runs with --nnodes 2:2, but this node was given --nnodes 3:3"),
        ([], {"ELAUNCH_TOKEN": "wrong"}, "another token"),
    ],
)
def test_a_node_that_does_not_fit_is_turned_away_and_harms_nothing(lab, rendezvous, flags, env, words):
    lab.env["ELAUNCH_TOKEN"] = "right"
    shared, script = ["--nnodes=2", *rendezvous], lab.script(UNTIL_DONE)
    agents = [lab.start(*shared, f"--node-rank={rank}", script) for rank in range(2)]
    for agent in agents:
        agent.wait_told("up")
    stranger = lab.run(*shared, "--rdzv-conf=lease_ttl=2", *flags, script, env=env, status=2)
    assert words in stranger.stderr.splitlines()[-1] and not stranger.told("up")
    lab.touch("done")
    assert [(agent.wait(), len(agent.told("up"))) for agent in agents] == [(0, 1), (0, 1)]


def test_a_second_claim_to_a_static_rank_is_turned_away(lab):
    shared = ["--nnodes=2", f"--master-port={free_port()}", "--rdzv-conf=lease_ttl=2"]
    script = lab.script(UNTIL_DONE)
    agents = [lab.start(*shared, f"--node-rank={rank}", script) for rank in range(2)]
    for agent in agents:
        agent.wait_told("up")
    rival = lab.run(*shared, "--node-rank=1", script, status=2)
    assert "has --node-rank 1" in rival.stderr.splitlines()[-1] and not rival.told("up")
    lab.touch("done")
    assert [agent.wait() for agent in agents] == [0, 0]


def test_garbage_on_every_listening_port_harms_nothing(lab):
    flags = ["--nnodes=2", *embedded_flags(), lab.script(UNTIL_DONE)]
    agents = [lab.start(*flags) for _ in range(2)]
    for agent in agents:
        agent.wait_told("up")
    ports = [c.laddr.port for a in agents for c in a.tree()[0].net_connections() if c.status == "LISTEN"]
    assert len(ports) >= 4
    for port in ports:
        for garbage in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 10_000, os.urandom(10_000)):
            with (
                socket.create_connection(("127.0.0.1", port), 10) as connection,
                contextlib.suppress(ConnectionError),
            ):
                connection.sendall(garbage)
    wait_until(lambda: all("dropped a connection" in agent.stderr for agent in agents), "the warnings")
    lab.touch("done")
    assert [(agent.wait(), len(agent.told("up"))) for agent in agents] == [(0, 1), (0, 1)]
    assert all("Traceback" not in agent.stderr and agent.stderr.count("dropped a") <= 2 for agent in agents)
