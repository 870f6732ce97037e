"""What a node's work depends on as the job grows, in virtual time."""

import collections

import msgspec
import pytest
from msgspec.structs import replace

from elaunch.rendezvous.coordinators.keyspace import Keyspace
from elaunch.rendezvous.protocol.member import membership
from elaunch.rendezvous.protocol.messages import Question
from elaunch.rendezvous.protocol.records import Budget
from elaunch.rendezvous.protocol.settings import default_lease_ttl_s
from tests.simulation.scale import measure
from tests.simulation.scenes import DEEP, next_round, running_job, undisturbed
from tests.simulation.world import World


@pytest.mark.slow
def test_a_members_traffic_does_not_grow_with_the_job():
    small, large = measure(100), measure(500)
    assert large.busiest_second <= 100
    assert large.round_bytes < 1.25 * small.round_bytes


@pytest.mark.parametrize("slow", [0, 1, 14], ids=["the lead", "an inner node", "a leaf"])
def test_one_slow_node_costs_the_others_no_write(slow):
    world, *agents = running_job(15, 15, **DEEP)
    world.run(1)
    revision = world.coordinator.keys.revision
    agents[slow].cut_from_coordinator(30)
    world.run(40)
    assert undisturbed(*agents)
    assert world.coordinator.keys.revision - revision <= 4  # its key goes and comes, and so may the lead's


def test_a_crowd_at_a_slow_coordinator_makes_few_requests_beyond_its_own_records(monkeypatch):
    writes, commit = collections.Counter(), Keyspace.commit

    def count(keys, txn):
        writes.update(put.key.split("/")[3] for put in txn.puts[:1])
        return commit(keys, txn)

    monkeypatch.setattr(Keyspace, "commit", count)
    world = World(300, 300, lease_ttl_s=20)
    world.latency_s = 2.0
    for _ in range(300):
        world.start()
    next_round(world, after=-1)
    world.run(10)
    assert writes["nodes"] == 300 and writes["shared"] < 60, writes


def test_a_deep_round_outlives_an_outage_with_drifting_clocks():
    world, *agents = running_job(31, 31, drift=0.01, **DEEP)
    world.latency_s = 0.05
    world.coordinator.go_down(60)
    world.run(70)
    assert undisturbed(*agents)


def test_every_member_is_fenced_when_the_farthest_one_stops_confirming():
    world, *agents = running_job(1, 15, **DEEP)
    world.coordinator.go_down(60)
    world.run(20)
    agents.pop().crash(powered=False)
    world.run(3.1)
    assert all(agent.crew.killed for agent in agents)


def test_nodes_with_different_leases_confirm_each_other():
    world, first = running_job(1, 2, nodes=1, lease_ttl_s=2)
    second = world.start(lease_ttl_s=30)
    next_round(world)
    crews = first.crew, second.crew
    world.coordinator.go_down(100)
    world.run(110)
    assert all(crew.alive and not crew.told for crew in crews)


@pytest.mark.parametrize(("asker", "longest_s"), [(0, 3.5), (None, 0), (7, 0)])
def test_a_question_holds_a_node_for_less_than_a_lease_and_only_a_neighbours_does(asker, longest_s):
    world, _, asked = running_job(2, 2, budget=Budget(1))
    answers = []
    asked.port.receive(Question(asked.id, world.job.run, 0, asker), answers.append)
    asked.crew.fail()
    assert longest_s <= next_round(world) < longest_s + 0.2
    assert [answer.promise_s for answer in answers] == [pytest.approx(longest_s)]


def test_followers_in_a_large_round_leave_their_tracebacks_out():
    world, *agents = running_job(40, 40, budget=Budget(0))
    for agent in agents:
        agent.crew.fail()
        agent.crew.failure = replace(agent.crew.failure, detail="traceback", follower=agent is not agents[39])
    world.run(1)
    details = [agent.participant.record.report.failure.detail for agent in agents]
    assert details == ["traceback"] * 32 + [""] * 7 + ["traceback"]
    assert world.job.last_end.failure.rank == 39


@pytest.mark.parametrize("crowded", [False, True])
def test_tracebacks_keep_only_their_end_when_all_would_not_fit_one_message(monkeypatch, crowded):
    if crowded:  # each of 40 nodes gets the room that one of 10,000 has
        monkeypatch.setattr(membership, "_ALL_RECORDS_BYTES", membership._ALL_RECORDS_BYTES * 40 // 10_000)
    world, *agents = running_job(40, 40, budget=Budget(0))
    detail = '  File "größe.py"\n' * 400 + "the error"
    for agent in agents:
        agent.crew.fail()
        agent.crew.failure = replace(agent.crew.failure, detail=detail)
    world.run(1)
    records = [agent.participant.record for agent in agents]
    details = [record.report.failure.detail for record in records]
    assert [each == detail for each in details] == [True] * 32 + [not crowded] * 8
    assert all(each.endswith("the error") for each in details)
    assert not crowded or max(len(msgspec.json.encode(each)) for each in records[32:]) < 15 * 2**20 / 10_000


def test_the_default_lease_grows_with_the_job():
    assert [default_lease_ttl_s(nodes) for nodes in (1, 277, 1024, 4096, 10_000, 16_384)] == [
        5,
        5,
        10,
        20,
        30,
        30,
    ]
