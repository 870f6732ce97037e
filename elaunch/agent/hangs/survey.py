"""Asks the round's nodes about their workers, through the round's tree."""

import math
import time
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct

from elaunch.agent.hangs import HangOptions
from elaunch.agent.inspection.look import Depth, look
from elaunch.agent.inspection.views import NodeView, PackedViews, RankView
from elaunch.agent.rounds import LocalRound
from elaunch.agent.service import LocalNode
from elaunch.net.calls import PeerError
from elaunch.net.tree import Gap, Part, Query
from elaunch.rendezvous.protocol.records import peer_endpoint

CALL_TIMEOUT_S = 20.0


class Concern(Struct, frozen=True):
    """Why a node asks: a section is overdue, or else its workers are silent."""

    overdue: bool
    hang_timeout_s: float | None


class Look(Struct):
    round: int
    depth: Depth
    asker: int  # its group rank
    concern: Concern | None = None
    only_nodes: frozenset[str] | None = None


class SurveyResult(Struct):
    between: bool  # the round is starting or ending on some node
    views: PackedViews


class Survey:
    def __init__(self, node: LocalNode, verb: str, awake_since: Callable[[], float]) -> None:
        self._node, self._verb, self._awake_since = node, verb, awake_since
        self._hang_timeout_s = node.host.options(HangOptions).hang_timeout
        self._asked_at: dict[bool, float] = {}  # by an earlier node that shares our limits, by `overdue`
        self.progress_query = Query("progress", Look, SurveyResult, self._answer_progress, _keep_least_quiet)
        self.stacks_query = Query("stacks", Look, SurveyResult, self._answer, _keep_all, members_only=True)

    async def ask_all(
        self,
        round: LocalRound,
        depth: Depth,
        concern: Concern | None = None,
        only_nodes: Collection[str] | None = None,
    ) -> tuple[list[RankView], list[Gap]]:
        """Returns the views by rank, and the nodes that gave no answer.

        Of progress, only the least quiet rank's view comes. There are no views while the round is starting or ending
        somewhere.
        """
        query = self.progress_query if depth == "progress" else self.stacks_query
        nodes = None if only_nodes is None else frozenset(only_nodes)
        request = Look(round.number, depth, round.start.group_rank, concern, nodes)
        result, _, gaps = await self._node.gather(query, request, CALL_TIMEOUT_S)
        between = nodes is None and (result.between or any(gap.between_rounds for gap in gaps))
        views = [] if between else sorted(result.views.unpack(), key=lambda view: view.rank)
        return views, [gap for gap in gaps if not gap.between_rounds]

    async def ask_parent(self, round: LocalRound) -> NodeView | None:
        _, parent = round.start.placement.neighbours[0]
        try:
            view: NodeView = await self._node.peers.call(
                peer_endpoint(parent), self._verb, round.number, NodeView, CALL_TIMEOUT_S
            )
        except (OSError, PeerError):
            return None
        return view

    def asked_by_earlier_node_at(self, concern: Concern) -> float:
        return self._asked_at.get(concern.overdue, -math.inf)

    async def look(self, round_number: int, depth: Depth) -> NodeView:
        round = self._node.round
        if not round or round.number != round_number:
            return NodeView("between")
        view = await look(self._node, round, depth, self._awake_since())
        view.hang_timeout_s = self._hang_timeout_s
        return view

    async def _answer_progress(self, request: Look) -> SurveyResult:
        if request.depth != "progress":
            raise PeerError("only a node of this round may ask for stacks")
        return await self._answer(request)

    async def _answer(self, request: Look) -> SurveyResult:
        node, concern = self._node, request.concern
        is_ours = concern and (concern.overdue or concern.hang_timeout_s == self._hang_timeout_s)
        if concern and is_ours and request.asker < (node.record.group_rank or 0):
            self._asked_at[concern.overdue] = time.monotonic()
        if request.only_nodes is not None and node.record.id not in request.only_nodes:
            return SurveyResult(False, PackedViews.of(()))
        view = await self.look(request.round, request.depth)
        return SurveyResult(view.state == "between", PackedViews.of(view.ranks))


def quiet_s_of(view: RankView) -> float:
    """Returns the rank's silence, or 0 within a section's limit, since others may well be waiting for it."""
    return view.quiet_s if view.section_left_s is None else 0


def _keep_all(parts: Sequence[Part[SurveyResult]]) -> SurveyResult:
    views = (view for part in parts for view in part.value.views.unpack())
    return SurveyResult(any(part.value.between for part in parts), PackedViews.of(views))


def _keep_least_quiet(parts: Sequence[Part[SurveyResult]]) -> SurveyResult:
    result = _keep_all(parts)
    return SurveyResult(result.between, PackedViews.of(sorted(result.views.unpack(), key=quiet_s_of)[:1]))
