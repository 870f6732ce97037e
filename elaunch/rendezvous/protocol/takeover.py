"""Members that only lost the coordinator may still be running, so a second copy of the job must wait."""

import math

from elaunch.rendezvous.protocol.messages import Answered, Ask, Question, Turn
from elaunch.rendezvous.protocol.records import Job
from elaunch.rendezvous.protocol.settings import Settings

_PROBE_EVERY_S = 1.0


class Takeover:
    """The wait for one round, none of whose members has a key."""

    def __init__(self, settings: Settings, job: Job, now: float) -> None:
        self.round = (job.run, job.round)
        self._settings = settings
        self._since = now
        self._asked_at = -math.inf
        self._gone: set[str] = set()

    def take(self, event: Answered, now: float) -> None:
        if (event.ask.question.run, event.ask.question.round) != self.round:
            return
        if event.answer == "gone":
            self._gone.add(event.ask.member.id)
        elif event.answer:
            self._since = now

    def all_gone(self, job: Job) -> bool:
        return all(member.id in self._gone for member in job.members)

    def allowed(self, turn: Turn, job: Job) -> bool:
        if self.all_gone(job) or turn.reached(self._since + self._settings.takeover_delay_s):
            return True
        if turn.now >= self._asked_at + _PROBE_EVERY_S:
            self._asked_at = turn.now
            for member in job.members:
                if member.id not in self._gone:
                    turn.do(Ask(member, Question(member.id, *self.round, 0), turn.now, _PROBE_EVERY_S))
        turn.reached(self._asked_at + _PROBE_EVERY_S)
        return False
