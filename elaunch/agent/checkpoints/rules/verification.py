"""Checks every byte of one checkpoint before a round resumes from it, and brings it within the members' reach."""

from typing import NamedTuple

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.state import HolderState, raise_first
from elaunch.agent.checkpoints.rules.storing import Storing
from elaunch.agent.checkpoints.rules.survey import Survey, Whereabouts
from elaunch.checkpoint.records import Branch, CheckpointError, CheckpointId, Damaged, ShareInfo, Unavailable
from elaunch.checkpoint.rules import direct
from elaunch.checkpoint.rules.tasks import settled


class Verified(NamedTuple):
    checkpoint: CheckpointId
    shares: list[ShareInfo]
    holders: dict[int, list[m.HolderNode]]  # the members that have a good copy, by rank
    blanks: dict[int, m.Blank]

    @property
    def whereabouts(self) -> Whereabouts:
        return Whereabouts(self.checkpoint, self.holders, self.blanks)


class Verification:
    def __init__(
        self, state: HolderState, storing: Storing, survey: Survey, roster: m.RoundNodes, lineage: m.Lineage
    ) -> None:
        self._state, self._storing, self._survey, self._lineage = state, storing, survey, lineage
        self._members = roster.members

    async def verify(
        self, checkpoint: CheckpointId, stored: frozenset[int], doubt: str | None, notes: list[str]
    ) -> Verified | None:
        """Return None only if some share is damaged and has no other copy. `doubt` says why storage may have one."""
        found = self._survey.find(checkpoint)
        shares = {rank: ShareInfo(blank.content) for rank, blank in found.blanks.items()}
        holders: dict[int, list[m.HolderNode]] = {}
        peers = list(dict.fromkeys(peer for each in found.holders.values() for peer in each))
        request, reply_type = m.VerifyMemory(checkpoint), list[tuple[int, ShareInfo | None]]
        replies = await self._state.tasks.each(self._state.call(peer, request, reply_type) for peer in peers)
        raise_first(replies)
        damaged = set()
        for peer, reply in zip(peers, replies, strict=True):
            assert not isinstance(reply, CheckpointError)
            for rank, info in reply:
                if info:
                    shares[rank] = info
                    holders.setdefault(rank, []).append(peer)
                else:
                    damaged.add(rank)
                    notes.append(
                        f"of step {checkpoint.step}, the share of rank {rank} is damaged in memory on node {peer.name}"
                    )
        missing = [rank for rank in range(checkpoint.world_size) if rank not in shares]
        if nowhere := set(missing) - stored:
            if doubt or not nowhere & damaged:
                raise Unavailable(
                    doubt or f"a share of step {checkpoint.step} went while it was being verified"
                )
            return None
        if not await self._verify_stored(checkpoint, missing, shares, notes):
            return None
        await self._bring_within_reach(checkpoint, shares, holders)
        return Verified(checkpoint, [shares[rank] for rank in sorted(shares)], holders, found.blanks)

    async def verify_start(self, branch: Branch) -> Verified:
        """Verify the checkpoint that the user has named. Nothing takes its place if it is damaged."""
        shares, notes, start = dict[int, ShareInfo](), list[str](), branch.start
        if not await self._verify_stored(start, list(range(start.world_size)), shares, notes):
            raise direct.start_is_damaged(
                self._state.folder(self._lineage.first_run), branch, notes[0].partition(", ")[2]
            )
        return Verified(start, [shares[rank] for rank in sorted(shares)], {}, {})

    async def _verify_stored(
        self, checkpoint: CheckpointId, ranks: list[int], shares: dict[int, ShareInfo], notes: list[str]
    ) -> bool:
        readers = self._by_reader(ranks)
        replies = await self._state.tasks.each(
            self._state.call(peer, m.VerifyStored(checkpoint, each, self._lineage), list[ShareInfo])
            for peer, each in readers.items()
        )
        if damage := next((reply for reply in replies if isinstance(reply, Damaged)), None):
            notes.append(f"of step {checkpoint.step}, it is damaged in storage ({damage})")
            return False
        for (peer, each), reply in zip(readers.items(), replies, strict=True):
            if isinstance(reply, CheckpointError):
                raise type(reply)(f"on node {peer.name}, {reply}") if len(self._members) > 1 else reply
            shares.update(zip(each, reply, strict=True))
        return True

    async def _bring_within_reach(
        self, checkpoint: CheckpointId, shares: dict[int, ShareInfo], holders: dict[int, list[m.HolderNode]]
    ) -> None:
        """Move the shares that only a node outside the round has: to a member, or else to storage."""
        state, members, outside = self._state, set(self._members), {}
        for rank, peers in list(holders.items()):
            holders[rank] = [peer for peer in peers if peer in members]
            if not holders[rank]:
                outside[rank] = peers[0]
                del holders[rank]

        async def bring(reader: m.HolderNode, source: m.HolderNode, ranks: list[int]) -> None:
            fetch = m.Fetch(checkpoint, [(rank, shares[rank]) for rank in ranks], [], source, self._earlier())
            if state.settings.has_secret and not await settled(state.call(reader, fetch)):
                holders.update((rank, [reader]) for rank in ranks)
            else:
                part = Whereabouts(checkpoint, {rank: [source] for rank in ranks}, {})
                await self._storing.write_part(part, self._lineage)

        moves: dict[tuple[m.HolderNode, m.HolderNode], list[int]] = {}
        for reader, ranks in self._by_reader(list(outside)).items():
            for rank in ranks:
                moves.setdefault((reader, outside[rank]), []).append(rank)
        raise_first(await state.tasks.each(bring(*pair, ranks) for pair, ranks in moves.items()))

    def _earlier(self) -> m.Lineage:
        """Return the last lineage that had a plan, since this one may never get any."""
        return self._survey.lineage or self._lineage

    def _by_reader(self, ranks: list[int]) -> dict[m.HolderNode, list[int]]:
        """Group ranks by the node that now has them, which is likeliest to read their shares."""
        node_of = [peer for peer in self._members for _ in range(peer.ranks[1])] if ranks else []
        grouped: dict[m.HolderNode, list[int]] = {}
        for rank in ranks:
            grouped.setdefault(node_of[rank % len(node_of)], []).append(rank)
        return grouped
