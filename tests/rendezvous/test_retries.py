"""Requests to a real etcd that is slow, or whose connections have died in silence."""

import asyncio
import contextlib
import random

import pytest

from elaunch.endpoints import Endpoint, parse_endpoint
from elaunch.etcd.gateway import Credentials
from elaunch.net.calls import Peers
from elaunch.rendezvous.coordinators.contract import Txn, Unreachable
from elaunch.rendezvous.coordinators.etcd import EtcdCoordinator
from elaunch.rendezvous.driver import Driver
from elaunch.rendezvous.protocol.messages import Finished, KeepAlive, Slot
from elaunch.rendezvous.protocol.records import Size
from elaunch.rendezvous.protocol.settings import Settings
from elaunch.rendezvous.timeouts import MAX_PAUSE_S, RequestTimeouts

SETTINGS = Settings("job", Size(1, 2), "etcd")


class Balancer:
    """One address in front of etcd, which holds each request up for `delay_s`."""

    def __init__(self, etcd, delay_s):
        self._member, self._delay_s = parse_endpoint(etcd.endpoint), delay_s
        self._clients = []

    def lose_connections(self):
        for client in self._clients:
            client.transport.pause_reading()

    async def serve(self, reader, writer):
        self._clients.append(writer)
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(writer):
            answers, requests = await asyncio.open_connection(self._member.host, self._member.port)
            await asyncio.gather(self._pass(reader, requests, self._delay_s), self._pass(answers, writer, 0))

    async def _pass(self, reader, writer, delay_s):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                await asyncio.sleep(delay_s)
                writer.write(data)


@contextlib.asynccontextmanager
async def behind_balancer(etcd, delay_s=0):
    balancer = Balancer(etcd, delay_s)
    server = await asyncio.start_server(balancer.serve, "127.0.0.1", 0)
    coordinator = EtcdCoordinator([Endpoint(*server.sockets[0].getsockname())], Credentials())
    try:
        async with asyncio.timeout(60):
            yield coordinator, balancer
    finally:
        await coordinator.close()
        server.close()


class UntilAnswered:
    """Rules that send one request again and again, as the real ones do."""

    def __init__(self, request):
        self.request, self.slot, self.answered = request, Slot(), False

    def take(self, event, now):
        self.answered = self.slot.succeeded(event)

    def advance(self, turn):
        if self.answered:
            turn.do(Finished())
        elif self.slot.ready(turn):
            self.slot.send(turn, self.request)


def test_a_coordinator_that_is_always_slower_than_the_time_out_is_heard_in_the_end(etcd):
    async def scenario():
        async with behind_balancer(etcd, delay_s=0.22) as (coordinator, _):
            rules = UntilAnswered(KeepAlive(random.randrange(1, 2**63), timeout_s=0.2))
            assert await Driver(rules, coordinator, Peers(None, print), print).run() == Finished()

    asyncio.run(scenario())


def test_dead_connections_cost_one_time_out_and_not_one_each(etcd):
    async def scenario():
        async with behind_balancer(etcd) as (coordinator, balancer):
            await asyncio.gather(*(coordinator.commit(Txn(), 30) for _ in range(3)))
            balancer.lose_connections()
            with pytest.raises(Unreachable, match="no answer"):
                await coordinator.commit(Txn(), 0.05)
            assert (await coordinator.commit(Txn(), 30)).succeeded

    asyncio.run(scenario())


def attempts(backoff, usual_s, count, refused=False):
    """When each attempt on a silent or refusing coordinator begins, its time-out, and the pause after it."""
    now = 0.0
    for _ in range(count):
        timeout_s = backoff.timeout_s(usual_s, now)
        failed_at = now + (0.25 if refused else timeout_s)
        pause_s = backoff.failed(usual_s, now, failed_at)
        yield now, timeout_s, pause_s
        now = failed_at + pause_s


def test_time_outs_grow_and_pauses_spread_up_to_their_limits():
    _, timeouts_s, pauses_s = zip(*attempts(RequestTimeouts(), 2, 50), strict=True)
    assert timeouts_s == (2, 2, 4, *[6] * 47)
    assert len(set(pauses_s[2:])) == 48 and max(pauses_s) <= MAX_PAUSE_S


@pytest.mark.parametrize(("refused", "expected"), [(False, 3), (True, 12)])
def test_no_renewal_is_held_back_while_it_can_still_save_the_workers(refused, expected):
    left_s = SETTINGS.lease_ttl_s - SETTINGS.fence_margin_s - SETTINGS.keep_alive_every_s
    tried = attempts(RequestTimeouts(), SETTINGS.keep_alive_timeout_s, 50, refused)
    assert [pause_s for at, _, pause_s in tried if at < left_s][:-1] == [0] * (expected - 1)


def test_the_time_out_follows_slow_answers_and_shrinks_with_a_quick_one():
    backoff = RequestTimeouts()
    list(attempts(backoff, 2, 3))
    backoff.answered(100, 102.5)
    assert backoff.timeout_s(2, 103) == 5
    backoff.answered(103, 103.1)
    assert backoff.timeout_s(2, 104) == 2
