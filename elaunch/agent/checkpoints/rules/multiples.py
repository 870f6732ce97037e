"""Stores the saves that --checkpoint-keep-every keeps, when no round's root does it.

Each holder lists the ones that wait in `Memory.multiples`, until it is told that they are stored.
"""

from collections.abc import Awaitable, Callable

from elaunch.agent.checkpoints.rules import messages as m
from elaunch.agent.checkpoints.rules.rescue import Rescue
from elaunch.agent.checkpoints.rules.rollback import join_problems
from elaunch.agent.checkpoints.rules.shares import Shares
from elaunch.agent.checkpoints.rules.state import BRIEF_SILENCE_S, HolderState
from elaunch.agent.checkpoints.rules.storing import Scattered, Storing
from elaunch.agent.checkpoints.rules.survey import Survey, Whereabouts
from elaunch.checkpoint.records import CheckpointId, Refused
from elaunch.checkpoint.rules.catalog import Listing
from elaunch.checkpoint.rules.folder import WRITE_PATIENCE_S
from elaunch.checkpoint.rules.tasks import settled


def waiting(survey: Survey, last: CheckpointId | None, listing: Listing) -> list[Whereabouts]:
    """Return the multiples before the last save that may not be stored yet."""
    return [each for each in survey.multiples_until(last, listing) if each.checkpoint != last] if last else []


async def store(
    state: HolderState, storing: Storing, survey: Survey, last: CheckpointId, lineage: m.Lineage
) -> None:
    """Store the multiples before the last save. Call it once that is stored, which matters more."""
    for where in waiting(survey, last, Listing()):
        await storing.store(where, lineage, prunes=False, exactly=True)
        news = m.ForgetMultiple(where.checkpoint)
        peers = [peer for peer, each in survey.inventories.items() if where.checkpoint in each.multiples]
        await state.tasks.each(state.call(peer, news, None, BRIEF_SILENCE_S) for peer in peers)


class LastMultiples:
    """Sees the multiples into storage as a node leaves, or else rescues them. `look` makes a new survey."""

    def __init__(
        self, state: HolderState, shares: Shares, storing: Storing, look: Callable[[], Awaitable[Survey]]
    ) -> None:
        self._state, self._shares, self._storing, self._look = state, shares, storing, look

    async def store(self, survey: Survey, last: CheckpointId, problem: str, is_refused: bool) -> str:
        """Add what is not in storage to the problem of the last save. If there is one, only rescue them."""
        state, lineage = self._state, survey.lineage
        if not lineage or not waiting(survey, last, Listing()):
            return problem

        async def attempt() -> None:
            nonlocal survey
            survey = await self._look()
            await store(state, self._storing, survey, last, lineage)

        if not problem:
            error = await settled(state.tasks.retry(attempt, WRITE_PATIENCE_S))
            if not error or isinstance(error, Scattered):
                return ""
            is_refused = isinstance(error, Refused)
        folder = state.folder(lineage.first_run)
        listing, rescue = await settled(folder.glance_at(folder.place)), Rescue(state, self._shares, folder)
        await rescue.write(
            waiting(survey, last, listing if isinstance(listing, Listing) else Listing()), lineage
        )
        for each, where in rescue.describe(can_move=not is_refused).items():
            problem = join_problems(
                problem, f"step {each.step} of --checkpoint-keep-every is not in storage. {where}"
            )
        return problem
