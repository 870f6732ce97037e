"""What a holder does when its node leaves, the job ends or no round follows: it hands over, or writes to storage.

Nobody directs this. Each holder looks at all the others and does its own part, so any of them may go at any time.
"""

import asyncio
import contextlib

from elaunch.agent.checkpoints import messages as m
from elaunch.agent.checkpoints.persistence import finish_storing, is_stored, ranks_found
from elaunch.agent.checkpoints.share_server import SURVEY_WAIT_S, ShareServer
from elaunch.agent.checkpoints.state import HolderState
from elaunch.checkpoint.records import CheckpointError, CheckpointId, Damaged
from elaunch.checkpoint.storage import Listing, is_whole, usable_by
from elaunch.endpoints import Endpoint, describe_network_error
from elaunch.net.calls import PeerError

IDLE_S = 10.0

_ANSWER_S = 3.0
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 2.0

Inventories = dict[m.HolderNode, m.Inventory]


class Handover:
    def __init__(self, state: HolderState, shares: ShareServer) -> None:
        self._state, self._shares = state, shares
        self._turn = asyncio.Lock()

    async def leave(self, request: m.Leave) -> None:
        state = self._state
        state.leaving = True
        async with self._turn:
            if not state.lineage or not state.holdings:
                return
            peers = await self._find_peers(request)
            if not request.job_is_over:
                await state.survey(peers, m.TakeInventory(state.lineage.key), SURVEY_WAIT_S + _ANSWER_S)
                if await self._hand_over(peers, request):
                    return
            await self._store_newest(peers)

    async def while_idle(self) -> None:
        """A job that waits for nodes may be killed as it waits. And a spare need not keep what others have outdone."""
        state, pause_s = self._state, IDLE_S
        while state.lineage and state.holdings:
            await asyncio.sleep(pause_s)
            pause_s *= 2
            async with self._turn:
                peers = await self._find_peers(None)
                inventories = await state.survey(peers, m.TakeInventory(), _ANSWER_S)
                if not any(each.running for each in inventories.values()):
                    return await self._store_newest(peers)
                safe = max(
                    (each.status.safe for each in inventories.values() if each.status.safe), default=None
                )
                if safe and all(checkpoint < safe for checkpoint, _ in state.holdings.inventory()):
                    state.holdings.clear()
        return None

    async def _find_peers(self, request: m.Leave | None) -> list[m.HolderNode]:
        state = self._state
        known = {peer.node: peer for peer in state.members}
        known.setdefault(state.setup.node, m.HolderNode(state.setup.node, "", Endpoint("", 0)))
        strangers = [agent for agent in request.others if agent.node not in known] if request else []
        return [*known.values(), *await state.find_holders(strangers)]

    async def _hand_over(self, peers: list[m.HolderNode], request: m.Leave) -> bool:
        """Whether nodes that stay now have all of the newest checkpoint that this one has."""
        state = self._state
        inventories = await state.survey(peers, m.TakeInventory(), _ANSWER_S)
        if all(each.leaving for each in inventories.values()) and state.setup.secret:
            spares = await state.find_holders(
                [a for a in request.others if a.node != state.setup.node][:3], True
            )
            inventories |= await state.survey(spares, m.TakeInventory(), 2 * _ANSWER_S)
        staying = {peer: each for peer, each in inventories.items() if not each.leaving}
        if not staying or not (newest := _newest_whole(inventories, {})):
            return False
        elsewhere = {rank for each in staying.values() for rank in each.ranks_of(newest)}
        needed = [held for held in state.holdings.of(newest) if held.share.rank not in elsewhere]
        if not needed:
            return True
        for peer in sorted(
            staying, key=lambda peer: (staying[peer].host == state.host, len(staying[peer].shares))
        ):
            with contextlib.suppress(OSError, PeerError):
                await self._shares.copy_to(peer, request.own, needed)
                # One that has begun to leave since may have looked at its shares before these came.
                if not (await state.call(peer, "survey", m.TakeInventory(), m.Inventory, _ANSWER_S)).leaving:
                    return True
        if not state.disk and any(held.share.size for held in needed):
            state.say(
                f"step {newest.step} leaves with this node: no other took it, and there is no --checkpoint-dir"
            )
        return False

    async def _store_newest(self, peers: list[m.HolderNode]) -> None:
        state = self._state
        if not state.disk:
            return
        state.storing = True
        try:
            await self._store_own_part(peers)
        except (CheckpointError, OSError) as error:
            state.say(f"the newest checkpoint is not in storage: {describe_network_error(error)}")
        finally:
            state.storing = False

    async def _store_own_part(self, peers: list[m.HolderNode]) -> None:
        state, pause_s, wrote = self._state, _FIRST_PAUSE_S, False
        assert state.disk and state.lineage
        while True:
            inventories = await state.survey(peers, m.TakeInventory(), _ANSWER_S)
            peers = list(inventories)
            lineage = max(
                (each.lineage for each in inventories.values() if each.lineage),
                key=lambda lineage: lineage.order,
            )
            # After the survey, since the others store before they go.
            listing = usable_by(lineage.run, await state.disk.scan())
            if not (newest := _newest_whole(inventories, listing)):
                return
            if is_stored(newest, listing):
                if wrote:
                    await finish_storing(state, newest, lineage)
                    state.say(f"step {newest.step} is in {state.disk.storage.folder(newest)}")
                copies = state.status.copies if state.status.safe == newest else 0
                state.set_status(m.SafeStatus(newest, copies, newest))
                return
            writers = _writers(inventories, newest, listing)
            if own := [rank for rank, node in writers.items() if node == state.setup.node]:
                with contextlib.suppress(Damaged):  # that copy is dropped, and another holder's is next
                    await self._shares.store(m.Persist(newest, own, lineage.run), again=True)
                    wrote = True
            elif writers:
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            else:
                return


def _newest_whole(inventories: Inventories, listing: Listing) -> CheckpointId | None:
    found = ranks_found(inventories.values(), listing)
    return max(
        (checkpoint for checkpoint, ranks in found.items() if is_whole(checkpoint, ranks)), default=None
    )


def _writers(inventories: Inventories, checkpoint: CheckpointId, listing: Listing) -> dict[int, str]:
    """For each share that storage lacks, the node that is to write it. Its holders take turns by rank."""
    stored = listing[checkpoint].ranks if checkpoint in listing else frozenset()
    holders: dict[int, set[str]] = {}
    for peer, inventory in inventories.items():
        for rank in inventory.ranks_of(checkpoint) if inventory.storing else ():
            if rank not in stored:
                holders.setdefault(rank, set()).add(peer.node)
    return {rank: sorted(nodes)[rank % len(nodes)] for rank, nodes in holders.items()}
