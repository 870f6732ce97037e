"""Decides what a holder does while it is in no round.

While the job is held, paused or waits for nodes, the first member that answers looks after the newest checkpoint: it
makes lost copies again, stores it, and keeps every node's status true. While the job runs without this node, the
holder lets go of what the job has outdone.
"""

import math

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules import multiples
from elaunch.agent.checkpoints.rules.commands import ReadOthers
from elaunch.agent.checkpoints.rules.holdings import merge_blanks
from elaunch.agent.checkpoints.rules.state import BRIEF_SILENCE_S, HolderState
from elaunch.agent.checkpoints.rules.storing import Storing
from elaunch.agent.checkpoints.rules.survey import Survey, Whereabouts, newest, reaches
from elaunch.checkpoint.records import CheckpointError, Damaged, ShareInfo, Unavailable
from elaunch.checkpoint.rules.catalog import Listing
from elaunch.checkpoint.rules.tasks import settled

LOOK_EVERY_S = 2.0
STORE_AFTER_S = 10.0  # a job that stands by may be killed as it waits

_SPARE_LOOKS_EVERY_S = 10.0
_MAX_NEW_HOLDERS = 4


class Standby:
    def __init__(self, state: HolderState, storing: Storing) -> None:
        self._state, self._tasks, self._storing = state, state.tasks, storing
        self._others: list[m.HolderNode] = []
        self._store_at = self._read_others_at = 0.0

    async def run(self) -> None:
        state, tasks = self._state, self._tasks
        while True:
            await tasks.until(self._is_idle, math.inf)
            round = state.round
            self._store_at, self._read_others_at = tasks.now + STORE_AFTER_S, 0.0

            def has_ended(round: object = round) -> bool:
                return state.round is not round or not self._is_idle()

            while not await tasks.until(
                has_ended, _SPARE_LOOKS_EVERY_S if state.running_root else LOOK_EVERY_S
            ):
                await settled(self._let_go() if state.running_root else self._look_after())

    def _is_idle(self) -> bool:
        state = self._state
        return bool(state.memory.lineage and state.holdings and not state.is_running and not state.leaving)

    async def _let_go(self) -> None:
        state = self._state
        assert state.running_root
        state.keeps_claim, self._store_at = False, self._tasks.now + STORE_AFTER_S
        survey = await state.survey_agents([m.HolderNode("", "", state.running_root)])
        safe = newest(*(each.status.safe for each in survey.inventories.values()))
        if safe and self._is_idle() and all(each < safe for each in state.holdings.checkpoints()):
            state.holdings.clear()
            state.memory.work = None
            state.set_status(m.SafeStatus())

    async def _look_after(self) -> None:
        state = self._state
        if await self._is_anothers_turn():
            state.keeps_claim = False
            return
        survey = await self._survey()
        if not (lineage := survey.lineage) or any(each.running for each in survey.inventories.values()):
            return
        stored = survey.stored(lineage)
        whole = [each for each in survey.whole(Listing()) if not lineage.has_given_up(each)]
        where = survey.find(whole[0]) if whole and reaches(whole[0], stored) else None
        if where and state.settings.has_secret:
            survey = await self._copy_again(survey, where, lineage)
            where = survey.find(where.checkpoint)
        await self._tell_status(survey, where, lineage)
        safe = survey.safe(lineage)
        if where or safe:
            await self._store(
                survey, where, lineage, has_saved=bool(where or (safe and safe.run == lineage.run.id))
            )

    async def _is_anothers_turn(self) -> bool:
        state = self._state
        for peer in state.members:
            if peer.node == state.settings.node:
                break
            found = (await state.survey([peer], BRIEF_SILENCE_S)).inventories.get(peer)
            if (
                found
                and not found.leaving
                and found.lineage == state.memory.lineage
                and (found.shares or found.blanks)
            ):
                return True
        return False

    async def _survey(self) -> Survey:
        state = self._state
        if self._tasks.now >= self._read_others_at:
            self._read_others_at, known = (
                self._tasks.now + _SPARE_LOOKS_EVERY_S,
                {peer.node for peer in state.members},
            )
            self._others = [each for each in await self._tasks.do(ReadOthers()) if each.node not in known]
        survey = await state.survey(dict.fromkeys([*state.members, state.own]), BRIEF_SILENCE_S)
        return survey | await state.survey_agents(self._others) if self._others else survey

    async def _copy_again(self, survey: Survey, where: Whereabouts, lineage: m.Lineage) -> Survey:
        state, wanted = self._state, self._state.settings.copies
        if all(len(peers) >= wanted for peers in where.holders.values()):
            return survey
        if len(survey.inventories) < wanted:
            answered = {peer.node for peer in survey.inventories}
            spares = [each for each in self._others if each.node not in answered][:_MAX_NEW_HOLDERS]
            survey |= await state.survey_agents(spares, start=True)
        found, moves = survey.inventories, dict[tuple[m.HolderNode, m.HolderNode], list[int]]()
        load = {
            peer: len(each.shares) for peer, each in found.items() if not each.leaving and peer.endpoint.port
        }
        for rank, peers in where.holders.items():
            hosts, source = (
                {found[peer].host for peer in peers},
                max(peers, key=lambda peer: peer.endpoint.port > 0),
            )
            able = sorted(
                (p for p in load if p not in peers), key=lambda p: (found[p].host in hosts, load[p], p.node)
            )
            for peer in able[: max(0, wanted - len(peers))] if source.endpoint.port else ():
                moves.setdefault((peer, source), []).append(rank)
                load[peer] += 1

        async def copy(peer: m.HolderNode, source: m.HolderNode, ranks: list[int]) -> None:
            reply_type, blanks = list[tuple[int, ShareInfo | None]], merge_blanks(where.blanks.values())
            verified = await state.call(source, m.VerifyMemory(where.checkpoint), reply_type)
            shares = [(rank, info) for rank, info in verified if info and rank in ranks]
            await state.call(peer, m.Fetch(where.checkpoint, shares, blanks, source, lineage, lasting=True))

        if not moves:
            return survey
        await self._tasks.each(copy(*pair, ranks) for pair, ranks in moves.items())
        return await state.survey(found, BRIEF_SILENCE_S)

    async def _tell_status(self, survey: Survey, where: Whereabouts | None, lineage: m.Lineage) -> None:
        state = self._state
        stored = newest(survey.stored(lineage), state.memory.status.stored)
        status = m.SafeStatus(stored, 0, stored)
        if where and len(where.ranks) == where.checkpoint.world_size:
            status = m.SafeStatus(where.checkpoint, min(map(len, where.holders.values()), default=1), stored)
        stale = [peer for peer, each in survey.inventories.items() if each.lineage and each.status != status]
        await self._tasks.each(state.call(peer, m.TakeStatus(status, lineage)) for peer in stale)

    async def _store(
        self, survey: Survey, where: Whereabouts | None, lineage: m.Lineage, has_saved: bool
    ) -> None:
        state, folder = self._state, self._state.folder(lineage.first_run)
        if self._tasks.now < self._store_at or not self._is_idle():
            return
        try:
            if where and not reaches(survey.stored(lineage), where.checkpoint):
                await self._storing.store_in_order(survey, Listing(), where, lineage)
                await self._tell_status(survey, where, lineage)
            elif has_saved and (stored := survey.stored(lineage)) and stored.run == lineage.run.id:
                await folder.claim(lineage.run)
            if where:
                await multiples.store(state, self._storing, survey, where.checkpoint, lineage)
        except CheckpointError as error:
            may_pass = isinstance(error, Unavailable | Damaged)  # a damaged share may have another copy
            self._store_at = self._tasks.now + (LOOK_EVERY_S if may_pass else math.inf)
            keeps_trying = " elaunch keeps trying." if may_pass else ""
            if where and not reaches(state.memory.status.stored, where.checkpoint):
                problem = (
                    f"step {where.checkpoint.step} is not in storage: {str(error).rstrip('.')}.{keeps_trying}"
                )
                state.say_once("storage", problem)
        state.keeps_claim = True
