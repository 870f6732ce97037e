"""The pairing rules alone, for any number of nodes and any choice of bad ones."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elaunch.agent.preflight.rules.findings import Findings
from elaunch.agent.preflight.rules.records import PairResult
from elaunch.rendezvous.protocol.records import Member

DEFECTS = ("slow", "wrong", "cut off")


def result_of(node, pair, defects):
    present = {defects.get(member.id) for member in pair}
    if defects.get(node.id) == "wrong":
        return PairResult(1, 0.1, "its sum is wrong", local=True)
    if len(pair) == 2 and "cut off" in present:
        return PairResult(1, 3, "it cannot reach its partner")
    return PairResult(1, 2 if "slow" in present else 0.2)


def settle(size, defects):
    """The findings, and the number of passes."""
    nodes = [Member(f"n{number}", f"n{number}", "", 0, 1, "") for number in range(size)]
    findings = Findings(30)
    for passes in range(size + 3):
        if not (pairs := findings.plan(nodes, (), 0)):
            return findings, passes
        tested = [node.id for pair in pairs for node in pair]
        assert len(set(tested)) == len(tested)
        results = {node.id: result_of(node, pair, defects) for pair in pairs for node in pair}
        findings.conclude(pairs, results, 0)
    raise AssertionError(f"it never settles: {vars(findings)}")


@pytest.mark.parametrize("size", [6, 7, 8, 9, 64, 1001, 10_000])
@pytest.mark.parametrize("defect", DEFECTS)
def test_two_passes_find_the_bad_nodes_at_any_size(size, defect):
    bad = {f"n{number}" for number in random.Random(size).sample(range(size), max(1, size // 5))}
    findings, passes = settle(size, dict.fromkeys(bad, defect))
    assert passes == 2 and findings.bad.keys() == bad and len(findings.passed) == size - len(bad)
    assert {(fault.slow, fault.uncertain) for fault in findings.bad.values()} == {(defect == "slow", False)}


@given(st.lists(st.sampled_from([None, None, "wrong", "cut off"]), min_size=1, max_size=12))
def test_every_node_is_judged_and_no_good_one_is_blamed_for_certain(kinds):
    defects = {f"n{number}": kind for number, kind in enumerate(kinds) if kind}
    findings, _ = settle(len(kinds), defects)
    assert len(findings.passed) + len(findings.bad) == len(kinds) and not findings.suspects
    assert all(fault.uncertain for id, fault in findings.bad.items() if id not in defects)
    assert all(id in findings.bad for id, kind in defects.items() if kind == "wrong")


@pytest.mark.parametrize("size", range(3, 11))
def test_any_minority_of_broken_nodes_is_found(size):
    for count in range(1, (size + 1) // 2):
        for bad in itertools.combinations([f"n{number}" for number in range(size)], count):
            findings, _ = settle(size, dict.fromkeys(bad, "cut off"))
            assert findings.bad.keys() == set(bad), bad
            assert not any(fault.uncertain for fault in findings.bad.values())


def test_of_two_nodes_only_a_local_fault_can_be_pinned_on_one():
    findings, _ = settle(2, {"n0": "wrong"})
    assert findings.passed == {"n1"} and findings.bad["n0"].local
    findings, _ = settle(2, {"n0": "cut off"})
    assert [fault.uncertain for fault in findings.bad.values()] == [True, True]


@pytest.mark.parametrize(
    ("usual_s", "odd_s", "split"), [(0.1, 1.05, False), (0.1, 1.2, True), (10, 20, False), (10, 20.5, True)]
)
def test_a_pair_is_slow_at_twice_the_median_and_a_second_more(usual_s, odd_s, split):
    nodes = [Member(str(number), "", "", 0, 1, "") for number in range(8)]
    results = {node.id: PairResult(1, odd_s if node.id == "5" else usual_s) for node in nodes}
    findings = Findings(30)
    findings.conclude(findings.plan(nodes, (), 0), results, 0)
    assert findings.suspects.keys() == ({"4", "5"} if split else set())
