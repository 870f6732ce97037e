"""Members that only lost the coordinator may still be running, so a second copy of the job must wait."""

import math
from collections.abc import Sequence

from elaunch.rendezvous.protocol.messages import Answered, Ask, Question, Turn
from elaunch.rendezvous.protocol.records import Job, Member
from elaunch.rendezvous.protocol.settings import Settings

_PROBE_EVERY_S = 1.0
_PROBES_AT_ONCE = 64


class Takeover:
    """The wait for one round, none of whose members has a key."""

    def __init__(self, settings: Settings, job: Job, members: Sequence[Member], now: float) -> None:
        self.round = (job.run, job.round)
        self._settings = settings
        self._since = now
        self._asked_at = -math.inf
        self._unsure = {member.id: member for member in members}  # the next to be asked come first

    @property
    def all_gone(self) -> bool:
        return not self._unsure

    def take(self, event: Answered, now: float) -> None:
        if not event.answer or (event.ask.question.run, event.ask.question.round) != self.round:
            return
        if event.answer.state in ("gone", "absent"):
            self._unsure.pop(event.ask.member.id, None)
        else:
            self._since = now

    def wait(self, turn: Turn) -> bool:
        """Asks the members meanwhile. Returns whether the wait is over."""
        if self.all_gone or turn.wait_until(self._since + self._settings.takeover_delay_s):
            return True
        if turn.now >= self._asked_at + _PROBE_EVERY_S:
            self._asked_at = turn.now
            for id in list(self._unsure)[:_PROBES_AT_ONCE]:
                member = self._unsure[id] = self._unsure.pop(id)
                if member.address:
                    turn.do(Ask(member, Question(id, *self.round), turn.now, _PROBE_EVERY_S))
        turn.wake_by(self._asked_at + _PROBE_EVERY_S)
        return False
