"""Whether a node is fit for a round: it has ports to offer, and passes its health check."""

import math

from msgspec.structs import asdict

from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.messages import Prepare, Prepared, Turn
from elaunch.rendezvous.protocol.policy.restarts import growing_cool_down_s
from elaunch.rendezvous.protocol.settings import Settings

RECHECK_HEALTH_S = 5.0


class Readiness:
    def __init__(self, settings: Settings, registration: Registration) -> None:
        self.prepared = False
        self._settings, self._registration = settings, registration
        self._order: Prepare | None = Prepare(check_health=True)  # still to be given
        self._order_at = -math.inf
        self._illnesses = 0
        self._resting_until = -math.inf

    def prepare_again(self, *, check_health: bool) -> None:
        self.prepared, self._order = False, Prepare(check_health)

    def take(self, prepared: Prepared, now: float, *, in_round: bool) -> None:
        registration, was_healthy = self._registration, self._registration.record.healthy
        self.prepared = True
        if not prepared.healthy:
            self._illnesses += was_healthy
            self._order, self._order_at = Prepare(check_health=True), now + RECHECK_HEALTH_S
        elif not was_healthy:
            self._resting_until = now + growing_cool_down_s(self._settings.cool_down_s, self._illnesses - 1)
        write = registration.note if in_round else registration.update
        write(**asdict(prepared), free=not in_round)

    def advance(self, turn: Turn) -> None:
        registration = self._registration
        if (
            self._order
            and registration.lease
            and not registration.record.leaving
            and turn.wait_until(self._order_at)
        ):
            turn.do(self._order)
            self._order = None
        if registration.record.resting == turn.wait_until(self._resting_until):
            registration.update(resting=not registration.record.resting)
