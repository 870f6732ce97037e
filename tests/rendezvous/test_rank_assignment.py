from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from elaunch.rendezvous.protocol.policy.ranks import assign_ranks
from elaunch.rendezvous.protocol.records import Budget, Job, Member, Node, RestartHistory, Size, Strike

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def seat(job, ready, at_s):
    return assign_ranks(job, {member.id: rank for rank, member in enumerate(job.listed)}, ready, at_s)


def node(name, size, **fields):
    return Node(1, name, name, size, 1, "default", **fields)


@st.composite
def regroupings(draw):
    """A job after a round, and its survivors and newcomers in any order."""
    unit = draw(st.integers(1, 3))
    most = unit * draw(st.integers(1, 4))
    size = Size(draw(st.integers(1, most)), most + draw(st.integers(0, unit - 1)), unit)
    old = [f"old{rank}" for rank in range(size.fit(draw(st.integers(0, most))))]
    names = [name for name in old if draw(st.integers(0, 3))] + [
        f"new{n}" for n in range(draw(st.integers(0, 8)))
    ]
    job = Job(1, 1, size, Budget(), listed=tuple(Member(name, name, "", 0, 1, "default") for name in old))
    return job, [node(name, size) for name in draw(st.permutations(names))]


@quick
@given(regroupings())
def test_the_round_is_the_largest_that_fits_and_seats_nobody_twice(case):
    job, ready = case
    size = job.size
    fitting = [n for n in range(size.min_nodes, min(size.max_nodes, len(ready)) + 1) if n % size.unit == 0]
    ids = [node.id for node in seat(job, ready, 0)]
    assert len(set(ids)) == len(ids) == max(fitting, default=0)
    assert set(ids) <= {node.id for node in ready}


@quick
@given(regroupings())
def test_a_survivor_moves_only_if_its_rank_is_gone(case):
    job, ready = case
    seated = seat(job, ready, 0)
    for rank, member in enumerate(job.listed[: len(seated)]):
        assert seated[rank].id == member.id or member.id not in {node.id for node in ready}


@quick
@given(regroupings())
def test_survivors_come_first_and_then_newcomers_in_order_of_arrival(case):
    job, ready = case
    seated = seat(job, ready, 0)
    newcomers = [node for node in ready if node.id.startswith("new")]
    places = max(0, len(seated) - (len(ready) - len(newcomers)))
    assert [node for node in seated if node in newcomers] == newcomers[:places]


@quick
@given(regroupings(), st.data())
def test_a_node_in_cool_down_is_seated_only_when_the_job_needs_it(case, data):
    job, ready = case
    benched = {node.id for node in ready if data.draw(st.booleans())}
    job = replace(job, ledger=RestartHistory(blamed=dict.fromkeys(benched, Strike(3, 30.0))))
    seated, well = seat(job, ready, 29), len(ready) - len(benched)
    needed = max(0, job.size.smallest - well) if job.size.fit(len(ready)) else 0
    assert sum(node.id in benched for node in seated) == needed
    assert len(seat(job, ready, 30)) == job.size.fit(len(ready))


@quick
@given(st.permutations(range(5)), st.sets(st.integers(0, 4)))
def test_a_job_of_fixed_size_honours_every_node_rank(ranks, unranked):
    size = Size(5, 5)
    ready = [node(f"n{rank}", size, node_rank=None if rank in unranked else rank) for rank in ranks]
    seated = seat(Job(1, 1, size, Budget()), ready, 0)
    assert len(seated) == 5 and all(node.node_rank in (None, rank) for rank, node in enumerate(seated))


def test_the_host_of_the_embedded_coordinator_is_seated_first():
    size = Size(1, 2)
    ready = [node("a", size), node("b", size), node("host", size, hosts_coordinator=True)]
    assert [node.id for node in seat(Job(1, 1, size, Budget()), ready, 0)] == ["host", "a"]
