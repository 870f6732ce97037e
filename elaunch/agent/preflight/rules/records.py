"""What preflight stores at the coordinator, and the order that has a node tested."""

from collections.abc import Mapping

import msgspec

from elaunch.rendezvous.protocol.messages import RunCheck
from elaunch.rendezvous.protocol.records import Job, Member, Node, Record

Pair = tuple[Member, ...]  # two nodes that are tested together, or one that has no partner


class PairPage(Record, frozen=True):
    """Those pairs of a pass that have a node whose id falls on this page."""

    version: int
    pass_id: int
    pairs: tuple[Pair, ...]


class RunPairTest(RunCheck, frozen=True):
    """Do this node's part in a pass, in place of any earlier one."""

    pass_id: int
    pair: Pair


class PairResult(Record, frozen=True):
    """How one pass went on one node."""

    pass_id: int
    seconds: float = 0.0
    problem: str = ""
    local: bool = False  # the problem has nothing to do with its partner


class BadNode(Record, frozen=True):
    """Why a node sits out."""

    name: str
    why: str
    repeats: int = 0
    retest_at_s: float = 0.0
    slow: bool = False  # it runs if the job cannot do without it
    in_round: bool = False  # and so it does
    local: bool = False  # a test without a partner shows the fault
    uncertain: bool = False  # its partner may be the cause

    def __str__(self) -> str:
        what = "was slow in" if self.slow else "failed"
        who = f"node {self.name} or its partner" if self.uncertain else f"node {self.name}"
        return f"{who} {what} preflight: {self.why}"


def bad_nodes(job: Job) -> dict[str, BadNode]:
    """Returns the job's bad nodes by id. Findings that are not preflight's count as none."""
    try:
        return msgspec.convert(job.bad_nodes, dict[str, BadNode])
    except msgspec.ValidationError:
        return {}


def last_result(node: Node) -> PairResult | None:
    try:
        return msgspec.convert(node.gate_result, PairResult)
    except msgspec.ValidationError:
        return None


def describe_broken(nodes: Mapping[str, BadNode]) -> str:
    """Names the first few of the nodes that are too bad to run, each with its reason."""
    broken = [str(node) for node in nodes.values() if not node.slow]
    return "; ".join(broken[:3]) + ("; and more" if len(broken) > 3 else "")
