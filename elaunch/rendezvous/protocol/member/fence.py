"""How long a member's workers may run: while its lease holds, or while every other member promises to stay."""

import math

from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.member.confirmations import Confirmations
from elaunch.rendezvous.protocol.messages import Say, Turn
from elaunch.rendezvous.protocol.settings import Settings


class Fence:
    """The deadline for one member's workers in one round."""

    def __init__(self, settings: Settings, confirmations: Confirmations, registration: Registration) -> None:
        self.leased_until = registration.valid_until
        # Promises would only hold up the next round, since a coordinator that can move does not stay away.
        self._asks = not registration.coordinator_moves
        self._settings, self._confirmations = settings, confirmations
        self._announced = False

    @property
    def kill_at(self) -> float:
        return self._safe_until - self._settings.fence_margin_s

    @property
    def keeper_deadline(self) -> float:
        """When the keeper kills them: after the agent would, and before any other node can go on without this one."""
        return self._safe_until - self._settings.fence_margin_s / 2

    @property
    def _safe_until(self) -> float:
        if self._settings.size.max_nodes == 1:
            return math.inf
        return max(self.leased_until, self._confirmations.confirmed_until)

    def ask_if_lease_is_low(self, turn: Turn) -> None:
        if self._asks and turn.wait_until(self.leased_until - self._settings.ask_ahead_s):
            self._confirmations.request(turn)

    def announce_outage(self, turn: Turn, trouble: str) -> None:
        """Says when an outage starts and ends while workers run on. `trouble` is what is wrong with the coordinator."""
        settings = self._settings
        if self._announced and turn.now < self.leased_until - settings.ask_ahead_s:
            self._announced = False
            turn.do(Say(f"reached {settings.coordinator} again; the round goes on"))
        elif not self._announced and turn.now >= self.leased_until:
            self._announced = True
            alone = settings.size.max_nodes == 1
            why = "since the job has one node" if alone else "while every other node confirms the round"
            turn.do(Say(f"{trouble}; workers keep running {why}"))
