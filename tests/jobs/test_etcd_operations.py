"""A real etcd that is restored, full or set up without its gateway."""

import shutil
import signal
import socket
import threading
from base64 import b64encode
from urllib.error import HTTPError

import pytest

from tests.support.agents import UNTIL_DONE, etcd_flags
from tests.support.etcd import EtcdCluster
from tests.support.waiting import freeze, wait_until

FAIL_ON_CUE = (
    "tell('up'); wait_for(f'fail-{ROUND}' if RANK else 'done'); sys.exit(not os.path.exists('done'))"
)
HTTP2_SETTINGS = bytes.fromhex("000006040000000000000500004000")


@pytest.mark.slow
def test_started_from_a_copy_the_job_goes_on_with_its_round_and_its_count(lab):
    with EtcdCluster(lab.folder) as cluster:
        flags = [
            "--nnodes=2",
            "--max-restarts=2",
            "--warm=off",
            *etcd_flags(cluster),
            lab.script(FAIL_ON_CUE),
        ]
        agents = [lab.start(*flags) for _ in range(2)]
        data, process = lab.folder / "member0", cluster.members[0].process
        for agent in agents:
            agent.wait_told("up")
        freeze(process.pid)
        shutil.copytree(data, lab.folder / "copy")
        process.send_signal(signal.SIGCONT)
        lab.touch("fail-0")
        for agent in agents:
            agent.wait_told("up", round=1)
        cluster.kill()
        shutil.rmtree(data)
        (lab.folder / "copy").rename(data)
        cluster.start()
        wait_until(lambda: b'"restores":1' in b"".join(cluster.members[0].values()), "the record's return")
        lab.touch("fail-1")
        for agent in agents:
            assert [told["restarts"] for told in agent.wait_told("up", 3)] == [0, 1, 2]
        lab.touch("done"), lab.touch("fail-2")
        assert [(agent.wait(), len(agent.told("up"))) for agent in agents] == [(0, 3), (0, 3)]


@pytest.mark.slow
def test_over_the_quota_every_node_stops_and_names_it(lab):
    with EtcdCluster(lab.folder, flags=["--quota-backend-bytes=500000"]) as cluster:
        conf = "--rdzv-conf=lease_ttl=2,join_timeout=4"
        flags = ["--nnodes=2", "--max-restarts=2", conf, *etcd_flags(cluster), lab.script(FAIL_ON_CUE)]
        agents = [lab.start(*flags) for _ in range(2)]
        for agent in agents:
            agent.wait_told("up")
        with pytest.raises(HTTPError, match="429"):
            for _ in range(10_000):
                cluster.members[0].post("kv/put", key="eA==", value=b64encode(bytes(50_000)).decode())
        lab.touch("fail-0")
        for agent in agents:
            assert agent.wait() == 75
            last_line = agent.stderr.splitlines()[-1]
            assert "over its quota" in last_line and "--quota-backend-bytes" in last_line


def check_names_the_gateway(lab, endpoint):
    flags = ["--nnodes=2", "--rdzv-backend=etcd", f"--rdzv-endpoint={endpoint}", "--rdzv-id=job"]
    last_line = lab.run(*flags, lab.script(UNTIL_DONE), status=2).stderr.splitlines()[-1]
    assert "--enable-grpc-gateway" in last_line and "--listen-client-http-urls" in last_line


def test_an_etcd_without_its_gateway_gets_one_message_and_so_does_its_peer_port(lab):
    with EtcdCluster(lab.folder, flags=["--enable-grpc-gateway=false"]) as cluster:
        check_names_the_gateway(lab, cluster.endpoint)
        check_names_the_gateway(lab, cluster.members[0].peer_url)


def test_a_port_that_speaks_only_grpc_gets_that_message_too(lab):
    """With --listen-client-http-urls, which etcd 3.4.23 lacks, the client port of 3.5 answers with these bytes."""

    def answer():
        with server.accept()[0] as client:
            client.recv(2**16)
            client.sendall(HTTP2_SETTINGS)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        check_names_the_gateway(lab, f"127.0.0.1:{server.getsockname()[1]}")
