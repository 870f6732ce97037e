"""Records as each format stores them. These bytes must keep decoding for as long as the formats are read."""

from pathlib import Path

import msgspec
import pytest

from elaunch.agent.preflight.rules.records import bad_nodes
from elaunch.errors import ConfigError
from elaunch.rendezvous.coordinators.contract import Put, Txn
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.records import Budget, Job, Lead, Member, Node, Size, Strike, Verdict
from elaunch.rendezvous.protocol.settings import Keys
from tests.simulation.scenes import end, running_job, undisturbed
from tests.simulation.world import World

FAILURE = b"""{"rank":3,"local_rank":1,"node":"b2","host":"beta","pid":77,"exitcode":-11,"timestamp":17.5,
"summary":"died","detail":"stack","error_file":"/e.json","follower":true,"fatal":true,"warm":true}"""
NODE = (
    b"""{"version":1,"id":"b2","name":"beta","size":[2,4,2],"workers":2,"role":"trainer","token_mark":"abc",
"node_rank":1,"hosts_coordinator":true,"address":"10.0.0.2","peer_port":1,"master_port":2,"store_port":3,"run":9,
"free":true,"healthy":false,"resting":true,"leaving":true,"bridging":true,"round":4,
"alarm":{"reason":"failure","detail":"rank 3"},"stop_calls":12,
"report":{"outcome":"failed","failure":%s,"failed_ranks":[3],"stopped_ranks":[2]}}"""
    % FAILURE
)
JOB = (
    b"""{"version":1,"run":9,"size":[2,4,2],"budget":{"max_restarts":3,"window_s":60.0,"fatal_exit_codes":[42]},
"token_mark":"abc","replaces_run":8,"serial":11,"clock_s":90.5,"hold_until_s":95.5,"phase":"done","round":4,
"started_at_s":80.0,"members":[["a1","alpha","10.0.0.1",1,2,"trainer"],["b2","beta","10.0.0.2",1,2,"trainer"]],
"master_port":2,"store_port":3,
"ending":{"reason":"leave","detail":"node beta left","at_s":90.0,"polite":true,"stop_at_call":13},
"last_end":{"round":3,"reason":"failure","detail":"rank 3","charged":true,"failure":%s,"followed":"0","stopped":"1-2"},
"ledger":{"restarts":2,"charged_at_s":[10.0,70.0],"quick_failures":1,"not_before_s":71.0,
"blamed":{"b2":[3,100.0]},"flapping":{"beta":[1,5.0]}},
"verdict":{"outcome":"failed","status":139,"why":"spent"}}"""
    % FAILURE
)
LEAD = b'{"version":1,"node":"a1","run":9,"joined":2}'
JOB_2, NODE_2, JOB_3, NODE_3 = (
    (Path(__file__).parent / f"version_{version}/{name}.json").read_bytes()
    for version in (2, 3)
    for name in ("job", "node")
)


@pytest.mark.parametrize(
    ("kind", "stored"),
    [(Node, NODE), (Job, JOB), (Lead, LEAD), (Node, NODE_2), (Job, JOB_2), (Node, NODE_3), (Job, JOB_3)],
    ids=["node", "job", "lead", "node-2", "job-2", "node-3", "job-3"],
)
def test_no_field_of_a_released_format_is_lost_or_renamed(kind, stored):
    written = msgspec.json.encode(decode("key", stored, kind))
    fields = msgspec.json.decode(stored)
    fields.pop("bridging", None)  # it said something only to a lead of format 1
    if fields["version"] < 3:
        fields.get("size", []).append([])  # An empty list of sizes follows.
    assert msgspec.json.decode(written) == fields


def test_fields_stored_by_position_keep_their_meaning():
    job = decode("key", JOB, Job)
    assert job.size == Size(min_nodes=2, max_nodes=4, unit=2)
    assert job.listed[1] == Member(
        id="b2", name="beta", address="10.0.0.2", peer_port=1, workers=2, role="trainer"
    )
    assert job.ledger.blamed == {"b2": Strike(count=3, out_until_s=100.0)}
    assert job.verdict == Verdict(outcome="failed", status=139, why="spent")


def test_what_preflight_found_under_format_2_is_still_read():
    found = b',"preflight":"built-in","bad_nodes":{"c3":{"name":"gamma","why":"it is late","slow":true}}}'
    job = decode("key", JOB_2.strip()[:-1] + found, Job)
    assert job.release == "0.1.0"
    assert str(bad_nodes(job)["c3"]) == "node gamma was slow in preflight: it is late"


def test_fields_left_out_keep_their_defaults_and_unknown_ones_are_ignored():
    job = decode("key", b'{"version":1,"run":9,"size":[1,2],"budget":{},"later":true}', Job)
    assert (job.phase, job.round, job.listed, job.budget, job.size.unit) == ("forming", -1, (), Budget(0), 1)
    node = decode("key", b'{"version":1,"id":"a","name":"a","size":[1,2],"workers":1,"role":"r"}', Node)
    assert (node.run, node.round, node.free, node.healthy, node.leaving) == (None, -1, False, True, False)


def test_the_keys_stay_where_they_are():
    keys = Keys("/elaunch/", "team/job 1")
    root = "/elaunch/team%2Fjob%201/"
    assert [key.removeprefix(root) for key in (keys.job, keys.lead, keys.live, keys.kept, keys.ranks)] == [
        *("shared/job", "shared/leader", "nodes/live/", "nodes/kept/", "ranks/")
    ]


@pytest.mark.parametrize(
    "stored", [JOB.replace(b'"version":1', b'"version":4,"release":"9.0"'), b'{"version":4,"release":"9.0"}']
)
def test_a_newer_record_asks_for_an_upgrade(stored):
    with pytest.raises(
        ConfigError, match=r"the key /k has format 4 of elaunch 9.0, and this is elaunch .*Upgrade elaunch"
    ):
        decode("/k", stored, Job)


@pytest.mark.parametrize(
    "stored",
    [
        b"",
        b"text",
        b"[]",
        b"{}",
        b"\x80\x04pickle",
        LEAD,
        JOB[:99],
        JOB.replace(b"abc", b"\xff"),
        b'{"a":' * 10**5,
    ],
    ids=range(9),
)
def test_a_foreign_record_is_named(stored):
    with pytest.raises(ConfigError, match=r"the key /k is no elaunch record\. Delete it"):
        decode("/k", stored, Job)


def store(world, key, value):
    keys = world.coordinator.keys
    keys.unwatch(world.checks.keys_changed)  # the checks expect only what agents write
    keys.commit(Txn(puts=(Put(key, value),)))
    keys.watch("", keys.revision, world.checks.keys_changed)


def test_an_agent_leaves_a_newer_job_record_as_it_is():
    world = World(1, 1)
    store(world, world.settings.keys.job, b'{"version":4}')
    agent = world.start()
    end(world)
    assert agent.finished.problem == "config" and "Upgrade elaunch" in agent.finished.why
    assert [entry.value for entry in world.coordinator.keys.entries.values()] == [b'{"version":4}']


def test_a_newer_node_is_mentioned_once_and_harms_no_running_job():
    world, agent = running_job(1, 2, nodes=1)
    store(world, world.settings.keys.live + "other", b'{"version":4}')
    world.run(20)
    assert undisturbed(agent) and sum("has format 4" in text for text in agent.said) == 1
