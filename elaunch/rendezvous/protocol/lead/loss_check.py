"""Asks members whose keys have gone whether they still run, before the lead counts them as lost.

An etcd leader that stalls and then goes on can revoke leases that its successor has renewed (before 3.4.31 and
3.5.13). Their owners find that out at their next renewal, and register again.
"""

from elaunch.rendezvous.protocol.keys.census import Census
from elaunch.rendezvous.protocol.messages import Answered, Ask, Question, Turn
from elaunch.rendezvous.protocol.settings import Settings

_ANSWER_TIMEOUT_S = 0.25  # which the loss of a silent node costs on top of its lease
_ASKED_AT_MOST = 8


class LossCheck:
    """One check, which lasts from the first missing key until none is missing, and for one lease at most."""

    def __init__(self, turn: Turn, settings: Settings, census: Census) -> None:
        job = census.job
        self.round = (job.run, job.round)
        self._asked_at, self._ends_at = turn.now, turn.now + settings.lease_ttl_s
        members = census.by_rank(census.missing)[:_ASKED_AT_MOST]
        self._unanswered = {member.id for member in members}
        for member in members:
            if member.address:
                turn.do(Ask(member, Question(member.id, *self.round), turn.now, _ANSWER_TIMEOUT_S))

    def take(self, event: Answered, now: float) -> None:
        if event.ask.sent_at != self._asked_at or event.ask.member.id not in self._unanswered:
            return
        if event.answer and event.answer.state in ("running", "finished"):
            self._unanswered.remove(event.ask.member.id)
        else:
            self._ends_at = now

    def confirms_loss(self, turn: Turn, census: Census) -> bool:
        silent = any(id in census.missing for id in self._unanswered)
        return turn.wait_until(self._ends_at) or (
            silent and turn.wait_until(self._asked_at + _ANSWER_TIMEOUT_S)
        )
