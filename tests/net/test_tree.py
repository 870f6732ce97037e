"""Queries through a tree of real listeners, four levels deep."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest

from elaunch.endpoints import Endpoint, listen
from elaunch.net.calls import Peers
from elaunch.net.links import Links
from elaunch.net.tree import Neighbour, Position, Query, Tree, neighbours_of

SIZE = 12
FAN_OUT = 2


@contextlib.asynccontextmanager
async def members(secret=b"secret"):
    nodes = []
    for rank in range(SIZE):
        peers, sock = Peers(secret, print), listen("127.0.0.1", 0)
        await peers.listener.start(sock)
        node = SimpleNamespace(
            peers=peers, tree=Tree(peers), endpoint=Endpoint(*sock.getsockname()), delay_s=0
        )

        async def answer(factor, rank=rank, node=node):
            await asyncio.sleep(node.delay_s)
            return [rank * factor]

        def combine(parts, node=node):
            node.parts = parts
            return sorted(number for part in parts for number in part.value)

        node.query = Query("ranks", int, list[int], answer, combine, members_only=True)
        node.tree.offer(node.query)
        nodes.append(node)
    for rank, node in enumerate(nodes):
        near = neighbours_of(rank, SIZE, FAN_OUT)
        node.tree.position = Position((1, 0), rank, [Neighbour(n, f"n{n}", nodes[n].endpoint) for n in near])
    yield nodes
    for node in nodes:
        await node.peers.close()


def gather(node, timeout_s=60):
    return node.tree.gather(node.query, 1, timeout_s)


@pytest.mark.parametrize("secret", [b"secret", None])
def test_any_member_hears_from_all_through_its_neighbours_alone(secret):
    async def scenario():
        async with members(secret) as nodes:
            for gathered in await asyncio.gather(*map(gather, nodes)):
                assert gathered == (list(range(SIZE)), SIZE, [])
            assert max(len(node.parts) for node in nodes) <= FAN_OUT + 2

    asyncio.run(scenario())


@pytest.mark.parametrize("fault", ["dead", "silent", "in another round"])
def test_a_gap_names_the_node_at_fault_and_loses_only_what_lies_beyond(fault):
    async def scenario():
        async with members() as nodes:
            if fault == "dead":
                await nodes[4].peers.close()
            elif fault == "silent":
                nodes[4].delay_s = 1000
            else:
                nodes[4].tree.position = nodes[4].tree.position._replace(round=(1, 1))
            value, count, (gap,) = await gather(nodes[0], 4 if fault == "silent" else 60)
            assert (value, count) == ([0, 1, 2, 3, 5, 6, 7, 8, 11], 9)
            assert (gap.rank, gap.name, gap.between_rounds) == (4, "n4", fault == "in another round")

    asyncio.run(scenario())


def test_without_a_secret_a_stranger_cannot_pose_as_a_neighbour():
    async def scenario():
        async with members(None) as nodes:
            stranger = Tree(Peers(None, print))
            stranger.position = nodes[0].tree.position
            gathered = await stranger.gather(nodes[0].query, 1, 60)
            assert gathered.nodes == 1 and all(
                "only a node of this round" in gap.why for gap in gathered.gaps
            )

    asyncio.run(scenario())


def test_the_time_that_a_neighbour_holds_a_call_is_no_clock_error():
    async def scenario():
        async with members() as nodes:
            nodes[11].delay_s, began_at = 0.5, time.monotonic()
            await gather(nodes[5])
            for part in nodes[5].parts:  # all share one clock, so the true offset is 0
                assert abs(part.clock_offset_s) <= part.clock_error_s + 1e-9
                assert part.clock_error_s <= (time.monotonic() - began_at) / 2
            return min(part.clock_error_s for part in nodes[5].parts[1:]), time.monotonic() - began_at

    error_s, took_s = asyncio.run(scenario())
    assert error_s <= (took_s - 0.5) / 2


@pytest.mark.parametrize(
    ("polite", "expected"), [(True, ["up", "left"]), (False, ["up", "reset", "refused"])]
)
def test_a_link_tells_a_death_from_a_goodbye(polite, expected):
    async def scenario():
        async with members() as nodes, asyncio.timeout(60):
            ours, theirs, states = Links(nodes[0].peers, "a"), Links(nodes[1].peers, "b"), asyncio.Queue()
            keeping = asyncio.create_task(ours.keep(nodes[1].endpoint, "b", states.put_nowait))
            assert await states.get() == "up"
            ours.ping()
            if polite:
                theirs.say_goodbye()
            await nodes[1].peers.close()
            assert [await states.get() for _ in expected[1:]] == expected[1:]
            keeping.cancel()

    asyncio.run(scenario())
