"""Pages, the tree and suspicions, on a real etcd and real connections."""

import asyncio
import contextlib
import uuid
from dataclasses import replace

from elaunch.endpoints import LOOPBACK, parse_endpoints
from elaunch.etcd.gateway import Credentials, Gateway
from elaunch.rendezvous.protocol.records import Size
from elaunch.rendezvous.protocol.settings import Settings
from tests.support.etcd import EtcdCluster
from tests.support.nodes import BareNode


@contextlib.asynccontextmanager
async def running(nodes):
    tasks = [asyncio.create_task(node.run()) for node in nodes]
    try:
        async with asyncio.timeout(90):
            yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def settings_of(size, **changes):
    return Settings(uuid.uuid4().hex, size, "etcd", lease_ttl_s=60, **changes)


def test_each_member_of_a_round_in_pages_learns_its_ranks(etcd):
    async def scenario():
        # More pages than one of etcd's transactions can hold.
        settings = settings_of(Size(130, 130), page_nodes=1)
        nodes = [
            BareNode(etcd.endpoint, replace(settings, node_rank=n, workers=1 + n % 2, role="ab"[n % 2]))
            for n in range(130)
        ]
        async with running(nodes):
            return [await node.starts.get() for node in nodes]

    for rank, start in enumerate(asyncio.run(scenario())):
        job, placement, odd = start.job, start.placement, rank % 2
        assert (job.listed, job.node_count, job.world_size) == ((), 130, 195)
        assert (placement.rank, placement.first_worker) == (rank, rank // 2 * 3 + odd)
        assert (placement.first_in_role, placement.role_size) == (rank // 2 * (1 + odd), 65 * (1 + odd))


class Firewall:
    """Passes connections on to a node's port, until it resets them and refuses more."""

    def __init__(self, node):
        self._node, self.writers = node, []

    async def start(self):
        self._server = await asyncio.start_server(self._serve, LOOPBACK, 0)
        self._node.published_port = self._server.sockets[0].getsockname()[1]

    def reject(self):
        self._server.close()
        for writer in self.writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        answers, requests = await asyncio.open_connection(LOOPBACK, self._node.port)
        self.writers += writer, requests
        await asyncio.gather(self._pass(reader, requests), self._pass(answers, writer))

    async def _pass(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)


def test_a_node_behind_a_rejecting_firewall_objects_and_stays(etcd, monkeypatch):
    # All in one process, a stall of this machine would pass for the suspect's silence.
    monkeypatch.setattr("elaunch.rendezvous.protocol.member.suspicions.OBJECTION_S", 60)
    monkeypatch.setattr("elaunch.rendezvous.protocol.member.suspicions._SELF_FENCE_S", 60)

    async def scenario():
        settings = settings_of(Size(2, 2))
        witness, suspect = nodes = [BareNode(etcd.endpoint, settings) for _ in range(2)]
        firewall = Firewall(suspect)
        await firewall.start()
        async with running(nodes):
            await until(lambda: witness.participant._suspicions._up)
            firewall.reject()
            records = witness.participant.run.shared.view.records
            await until(lambda: any(getattr(record, "state", "") == "refuted" for record in records.values()))
            await until(lambda: not witness.participant._suspicions._suspects)
            assert witness.participant.run.job.phase == "running" and not witness.stops and not suspect.stops

    asyncio.run(scenario())


def test_clients_spread_over_the_members_of_a_cluster(tmp_path):
    async def members_reached(cluster):
        reached = set()
        for _ in range(60):
            with contextlib.closing(Gateway(parse_endpoints(cluster.endpoint), Credentials())) as gateway:
                reached.add((await gateway.post("kv/range", {"key": b"x"}, 30))["header"]["member_id"])
        return reached

    with EtcdCluster(tmp_path, size=2) as cluster:
        assert len(asyncio.run(members_reached(cluster))) == 2
