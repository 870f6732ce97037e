"""Which nodes preflight tests together, and what their results say of each.

A pair that fails or is slow makes both nodes suspects. Each is then tested with a node that has passed, which decides.
"""

import statistics
from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from elaunch.agent.preflight.rules.records import BadNode, Pair, PairResult
from elaunch.rendezvous.protocol.policy.restarts import growing_cool_down_s
from elaunch.rendezvous.protocol.records import Member

SLOW_RATIO = 2
SLOW_MARGIN_S = 1.0
MAX_FAILED_PAIRS = 2  # of one node, with partners that have not passed

_PAIRS_FOR_A_NEW_MEDIAN = 3


class Suspect(NamedTuple):
    failed_with: tuple[str, ...] = ()
    why: str = ""
    slow: bool = False


class Findings:
    """What is known of each node, by id. It has passed, is bad or is pending, and only then may be a suspect."""

    def __init__(self, cool_down_s: float, passed: Iterable[str] = ()) -> None:
        self.passed = set(passed)
        self.bad: dict[str, BadNode] = {}
        self.suspects: dict[str, Suspect] = {}
        self._cool_down_s = cool_down_s
        self._median_s = 0.0

    def is_pending(self, id: str) -> bool:
        return id not in self.passed and id not in self.bad

    def is_broken(self, id: str) -> bool:
        return id in self.bad and not self.bad[id].slow

    def forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self.passed.discard(id)
            self.bad.pop(id, None)
            self.suspects.pop(id, None)

    def plan(self, free: Sequence[Member], may_retest: Container[str], now_s: float) -> list[Pair]:
        """Returns the pairs of the next pass, or none if all are tested. A partner that has passed comes second."""
        partners = deque(node for node in free if node.id in self.passed)
        pending = [node for node in free if self.is_pending(node.id)]
        bad = [node for node in free if node.id in self.bad and node.id in may_retest]
        due = [node for node in bad if self.bad[node.id].retest_at_s <= now_s]
        in_doubt = [node for node in bad if self.bad[node.id].uncertain]
        pairs: dict[str, Pair] = {}  # by each of its nodes

        def unpaired(nodes: Iterable[Member]) -> list[Member]:
            return [node for node in nodes if node.id not in pairs]

        def add(new_pairs: Iterable[Pair]) -> None:
            pairs.update({node.id: pair for pair in new_pairs for node in pair})

        def give_partners(nodes: Iterable[Member]) -> None:
            add((node, partners.popleft()) for node in unpaired(nodes) if partners)

        give_partners(node for node in pending if node.id in self.suspects)
        give_partners(in_doubt)
        give_partners(due)
        add(self._pair_up(unpaired(pending)))
        give_partners(pending)
        if not pairs:
            add(self._pair_up([node for node in due if self.bad[node.id].uncertain]))
            add((node,) for node in [*pending, *(node for node in due if self.bad[node.id].local)])
        return list(dict.fromkeys(pairs.values()))

    def conclude(self, pairs: Sequence[Pair], results: Mapping[str, PairResult], now_s: float) -> None:
        """Takes a pass's results. A pair with a node that has left, and so has no result, says nothing."""
        pairs = [pair for pair in pairs if all(node.id in results for node in pair)]
        self._update_median([pair for pair in pairs if len(pair) == 2], results)
        for pair in pairs:
            if len(pair) == 2:
                self._take_pair(pair[0], pair[1], results, now_s)
        # Those that fail go first, since that clears the nodes that failed with them.
        alone = [pair[0] for pair in pairs if len(pair) == 1]
        for node in sorted(alone, key=lambda node: not results[node.id].problem):
            self._take_alone(node, results[node.id], now_s)

    def _pair_up(self, nodes: Sequence[Member]) -> list[Pair]:
        """Pairs the nodes up, but never two that have failed together."""
        failed_with = {node.id: self.suspects.get(node.id, Suspect()).failed_with for node in nodes}
        hopeful = (node for node in nodes if len(failed_with[node.id]) < MAX_FAILED_PAIRS)
        queue = deque(sorted(hopeful, key=lambda node: len(failed_with[node.id])))
        pairs: list[Pair] = []
        while queue:
            first = queue.popleft()
            if second := next((node for node in queue if node.id not in failed_with[first.id]), None):
                queue.remove(second)
                pairs.append((first, second))
        return pairs

    def _update_median(self, pairs: Sequence[Pair], results: Mapping[str, PairResult]) -> None:
        """Takes the median time of the pairs that worked. Those with a node in doubt count only for lack of others."""
        worked = [pair for pair in pairs if not any(results[node.id].problem for node in pair)]
        typical = [p for p in worked if not any(n.id in self.suspects or n.id in self.bad for n in p)]
        if worked and (not self._median_s or len(typical) >= _PAIRS_FOR_A_NEW_MEDIAN):
            self._median_s = statistics.median_low(_seconds(pair, results) for pair in typical or worked)

    def _take_pair(
        self, first: Member, second: Member, results: Mapping[str, PairResult], now_s: float
    ) -> None:
        seconds, median_s = _seconds((first, second), results), self._median_s
        broken = bool(results[first.id].problem or results[second.id].problem)
        if not broken and (seconds <= SLOW_RATIO * median_s or seconds < median_s + SLOW_MARGIN_S):
            self._clear(first)
            self._clear(second)
        elif second.id not in self.passed:
            for node, partner in ((first, second), (second, first)):
                why = self._why(node, partner, results)
                if node.id in self.bad:
                    self._blame(node, why, now_s, slow=not broken, uncertain=True)
                else:
                    earlier = self.suspects.get(node.id, Suspect()).failed_with
                    self.suspects[node.id] = Suspect((*earlier, partner.id), why, slow=not broken)
        elif results[second.id].local:  # it has gone bad since it passed, and the first needs another partner
            self.passed.remove(second.id)
            self.suspects[second.id] = Suspect()
        else:
            why = self._why(first, second, results)
            self._blame(first, why, now_s, slow=not broken, local=results[first.id].local)

    def _take_alone(self, node: Member, result: PairResult, now_s: float) -> None:
        suspect = self.suspects.get(node.id, Suspect())
        if result.problem:
            self._blame(node, result.problem, now_s, local=True)
        elif all(id in self.bad and not self.bad[id].uncertain for id in suspect.failed_with):
            self._clear(node)
        else:
            self._blame(node, suspect.why, now_s, slow=suspect.slow, uncertain=True)

    def _why(self, node: Member, partner: Member, results: Mapping[str, PairResult]) -> str:
        if problem := results[node.id].problem:
            return problem
        if problem := results[partner.id].problem:
            return f"on its partner {partner.name}, {problem}"
        seconds = _seconds((node, partner), results)
        return (
            f"its test with {partner.name} took {seconds:.1f} s, against a median of {self._median_s:.1f} s"
        )

    def _clear(self, node: Member) -> None:
        self.forget([node.id])
        self.passed.add(node.id)

    def _blame(self, node: Member, why: str, now_s: float, **kind: bool) -> None:
        repeats = self.bad[node.id].repeats + 1 if node.id in self.bad else 0
        retest_at_s = now_s + growing_cool_down_s(self._cool_down_s, repeats)
        self.bad[node.id] = replace(BadNode(node.name, why, repeats, retest_at_s), **kind)
        self.suspects.pop(node.id, None)


def _seconds(pair: Pair, results: Mapping[str, PairResult]) -> float:
    return max(results[node.id].seconds for node in pair)
