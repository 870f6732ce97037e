"""Sums up what the holders that answered have between them."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holdings import blanks_by_rank
from elaunch.checkpoint.records import CheckpointId
from elaunch.checkpoint.rules.catalog import Listing, is_whole

SOME_VALUE = "NaN or infinity"


class Whereabouts(NamedTuple):
    """Says where one checkpoint's shares are in memory."""

    checkpoint: CheckpointId
    holders: dict[int, list[m.HolderNode]]  # by rank, for the shares that have data
    blanks: dict[int, m.Blank]  # by rank
    spilled: bool = False  # some went straight to storage, so the rest must follow

    @property
    def ranks(self) -> set[int]:
        return {*self.holders, *self.blanks}


class Survey:
    def __init__(self, inventories: dict[m.HolderNode, m.Inventory], silent: list[m.HolderNode]) -> None:
        self.inventories = inventories
        self.silent = silent  # they gave no answer, and may be alive
        lineages = (each.lineage for each in inventories.values() if each.lineage)
        self.lineage = max(lineages, key=lambda lineage: lineage.order, default=None)

    def __or__(self, other: "Survey") -> "Survey":
        return Survey(self.inventories | other.inventories, self.silent + other.silent)

    def of_round(self, lineage: m.Lineage | None) -> list[m.Inventory]:
        """Return the inventories of the nodes that know this lineage and no later one."""
        known = self.inventories.values()
        return [each for each in known if lineage and each.lineage and each.lineage.key == lineage.key]

    def works(self, lineage: m.Lineage | None) -> list[m.Work]:
        return [each.work for each in self.of_round(lineage) if each.work]

    def stored(self, lineage: m.Lineage | None) -> CheckpointId | None:
        return newest(*(each.status.stored for each in self.of_round(lineage)))

    def safe(self, lineage: m.Lineage | None) -> CheckpointId | None:
        """Return the newest that was ever called safe in that round."""
        shown = (each.status.safe for each in self.of_round(lineage))
        return newest(*shown, *(work.safe for work in self.works(lineage)))

    def checkpoints(self) -> set[CheckpointId]:
        held = {each for found in self.inventories.values() for each, _ in (*found.shares, *found.blanks)}
        return {each for each in held if not (self.lineage and self.lineage.run.passes_over(each))}

    def non_finite(self, listing: Listing) -> dict[CheckpointId, str]:
        """Return the checkpoints that memory or this storage has marked, each with what it has."""
        stored = {each: SOME_VALUE for each, step in listing.steps.items() if step.non_finite}
        return stored | {each: what for found in self.inventories.values() for each, what in found.non_finite}

    def finite_before(
        self, checkpoint: CheckpointId, listing: Listing, lineage: m.Lineage
    ) -> Whereabouts | None:
        """Return the last finite checkpoint before a marked one, if it is still to be stored."""
        if checkpoint not in (marked := self.non_finite(listing)):
            return None
        earlier = (each for each in self.whole(listing) if each < checkpoint)
        finite = next((each for each in earlier if each not in marked and each not in lineage.spared), None)
        if not finite or finite in listing.whole() or reaches(self.stored(self.lineage), finite):
            return None
        return self.find(finite)

    def multiples_until(self, checkpoint: CheckpointId, listing: Listing) -> list[Whereabouts]:
        """Return the saves up to this one that --checkpoint-keep-every keeps, and that may not be stored yet."""
        held = {each for found in self.inventories.values() for each in found.multiples if each <= checkpoint}
        waiting = held - {*listing.whole(), self.stored(self.lineage)}
        return (
            [self.find(each) for each in reversed(self.whole(listing)) if each in waiting] if waiting else []
        )

    def without_checkpoints(self) -> "Survey":
        """Return what is left to know once the job goes on from an earlier step."""
        forgotten: dict[str, Any] = {
            "shares": [],
            "blanks": [],
            "non_finite": [],
            "lineage": None,
            "work": None,
        }
        return Survey({peer: replace(each, **forgotten) for peer, each in self.inventories.items()}, [])

    def find(self, checkpoint: CheckpointId) -> Whereabouts:
        holders: dict[int, list[m.HolderNode]] = {}
        blanks: list[m.Blank] = []
        for peer, found in self.inventories.items():
            for rank in next((ranks for each, ranks in found.shares if each == checkpoint), ()):
                holders.setdefault(rank, []).append(peer)
            blanks += next((known for each, known in found.blanks if each == checkpoint), ())
            if (
                found.work
                and found.lineage
                and found.lineage.order == (checkpoint.generation, checkpoint.round)
            ):
                blanks += found.work.excused
        by_rank = blanks_by_rank(blanks, checkpoint.world_size) if blanks else {}
        return Whereabouts(
            checkpoint, holders, {r: blank for r, blank in by_rank.items() if r not in holders}
        )

    def whole(self, listing: Listing) -> list[CheckpointId]:
        """Return the checkpoints of which memory and this storage together have every share, newest first."""
        return [
            each
            for each in sorted({*self.checkpoints(), *listing.steps}, reverse=True)
            if is_whole(each, self.find(each).ranks | listing.ranks_of(each))
        ]


def newest(*checkpoints: CheckpointId | None) -> CheckpointId | None:
    return max(filter(None, checkpoints), default=None)


def reaches(checkpoint: CheckpointId | None, goal: CheckpointId | None) -> bool:
    """Return whether the checkpoint is the goal or a later one. Anything reaches no goal."""
    return goal is None or (checkpoint is not None and checkpoint >= goal)
