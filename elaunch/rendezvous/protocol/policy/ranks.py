"""Who is in the next round, and at which rank."""

from collections.abc import Container, Iterable, Mapping, Sequence

from elaunch.rendezvous.protocol.keys.census import is_ready
from elaunch.rendezvous.protocol.policy.sizes import open_sizes, size_to_form
from elaunch.rendezvous.protocol.records import Job, Node


def sits_out_until_s(job: Job, node: Node, is_member: bool) -> float:
    strikes = [job.ledger.blamed.get(node.id), None if is_member else job.ledger.flapping.get(node.name)]
    return max((strike.out_until_s for strike in strikes if strike), default=0.0)


def spares_among(job: Job, nodes: Iterable[Node]) -> list[Node]:
    """Returns the nodes outside the running round that could take a member's place at once."""
    outside = (node for node in nodes if (node.run, node.round) != (job.run, job.round))
    return [
        node
        for node in outside
        if is_ready(node, job) and not node.resting and sits_out_until_s(job, node, False) <= job.clock_s
    ]


def assign_ranks(
    job: Job, old_rank: Mapping[str, int], ready: Sequence[Node], at_s: float, slow: Container[str] = ()
) -> list[Node]:
    """Returns the next round by group rank, or nothing if too few are ready. `ready` is in order of arrival."""
    doubtful = {
        node.id
        for node in ready
        if node.resting or node.id in slow or sits_out_until_s(job, node, node.id in old_rank) > at_s
    }
    sound = len(ready) - len(doubtful)
    # A doubtful node is taken only if the job cannot do without it, and a refused size only if there is no other.
    size = (
        size_to_form(job, sound)
        or min(open_sizes(job, len(ready)), default=0)
        or job.size.fit(sound)
        or job.size.fit(min(len(ready), job.size.smallest))
    )
    last = job.size.max_nodes

    def preference(node: Node) -> tuple[bool, int, bool, int, bool]:
        asked = node.node_rank
        return (
            node.id in doubtful,
            old_rank.get(node.id, last),
            asked is None and not node.hosts_coordinator,
            asked or 0,
            asked is None,
        )

    chosen = sorted(ready, key=preference)[:size]
    by_rank: list[Node | None] = [None] * size
    if job.size.min_nodes == job.size.max_nodes:
        chosen = _grant_wishes(by_rank, ((node, node.node_rank) for node in chosen))
    movers = iter(_grant_wishes(by_rank, ((node, old_rank.get(node.id)) for node in chosen)))
    return [node or next(movers) for node in by_rank]


def _grant_wishes(by_rank: list[Node | None], wishes: Iterable[tuple[Node, int | None]]) -> list[Node]:
    """Returns the nodes that did not get the rank they wished for."""
    left_over = []
    for node, rank in wishes:
        if rank is not None and rank < len(by_rank) and by_rank[rank] is None:
            by_rank[rank] = node
        else:
            left_over.append(node)
    return left_over
