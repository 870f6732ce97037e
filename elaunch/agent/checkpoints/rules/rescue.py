"""Writes this node's shares somewhere else on the node, when the folder will not take them (promise 3)."""

from collections.abc import Iterable

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.holdings import merge_blanks
from elaunch.agent.checkpoints.rules.shares import Shares
from elaunch.agent.checkpoints.rules.state import HolderState
from elaunch.agent.checkpoints.rules.survey import Whereabouts
from elaunch.checkpoint.records import CheckpointId
from elaunch.checkpoint.rules.folder import FolderRules, Place


class Rescue:
    def __init__(self, state: HolderState, shares: Shares, folder: FolderRules) -> None:
        self._state, self._shares, self._folder = state, shares, folder
        self._tried: dict[CheckpointId, tuple[list[int], Place | None]] = {}

    @property
    def places(self) -> set[Place]:
        return {place for _, place in self._tried.values() if place}

    async def write(self, unstored: Iterable[Whereabouts], lineage: m.Lineage) -> None:
        """Write what this node has of these checkpoints, except for those that an earlier call has written."""
        state, folder = self._state, self._folder
        for where in unstored:
            checkpoint = where.checkpoint
            held = [each.rank for each in state.holdings.of(checkpoint)]
            if not held or self._tried.get(checkpoint, ([], None))[1]:
                continue
            ranks = sorted({*held, *where.blanks})

            async def write(place: Place, where: Whereabouts = where, ranks: list[int] = ranks) -> None:
                blanks = merge_blanks(where.blanks.values())
                arguments = (where.checkpoint, ranks, blanks, lineage.run, folder.stall_s)
                await self._shares.write(place, *arguments, apart=where.checkpoint.world_size > 1)

            nodes = {*state.members, *(peer for peers in where.holders.values() for peer in peers)}
            is_alone = all(peer.node == state.settings.node for peer in nodes)
            self._tried[checkpoint] = ranks, await folder.rescue(checkpoint, ranks, write, is_alone)
            if place := self._tried[checkpoint][1]:
                state.say(f"wrote step {checkpoint.step} to {place}, since it is not in {folder.root}")

    def describe(self, can_move: bool) -> dict[CheckpointId, str]:
        """Say where each checkpoint went, newest first."""
        return {
            each: self._folder.describe_rescue(each, *self._tried[each], can_move)
            for each in sorted(self._tried, reverse=True)
        }
