"""Gives up when a live agent has this node's --node-rank.

A key proves no life, since etcd may keep a dead node's for any time. So the other agent is asked directly.
"""

import math

from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.messages import Answered, Ask, Finished, Question, Turn
from elaunch.rendezvous.protocol.records import Member, Node
from elaunch.rendezvous.protocol.settings import Settings

_PROBE_EVERY_S = 1.0
_NO_ROUND = (0, -1)


class RankConflict:
    def __init__(self, settings: Settings, registration: Registration) -> None:
        self.found: Finished | None = None
        self._settings, self._registration = settings, registration
        self._asked_at = -math.inf

    def take(self, event: Answered) -> None:
        settings, ask, since = self._settings, event.ask, self._registration.rank_taken_since
        if since is None or (ask.question.run, ask.question.round) != _NO_ROUND or not self._holder():
            return
        # The wait is for a node that is on its way out as its replacement arrives.
        if event.answer and event.answer.state != "absent" and ask.sent_at >= since + settings.lease_lapse_s:
            self.found = Finished(
                problem="config",
                why=f"another node of job {settings.job_id} has --node-rank {settings.node_rank}. "
                "Give each node its own, or leave the flag out.",
            )

    def advance(self, turn: Turn) -> None:
        if not (holder := self._holder()):
            return
        if turn.now >= self._asked_at + _PROBE_EVERY_S:
            self._asked_at = turn.now
            turn.do(Ask(holder, Question(holder.id, *_NO_ROUND), turn.now, _PROBE_EVERY_S))
        turn.wake_by(self._asked_at + _PROBE_EVERY_S)

    def _holder(self) -> Member | None:
        if self._registration.rank_taken_since is None or not (entry := self._registration.rank_holder):
            return None
        try:
            return Member.of(decode(entry.key, entry.value or b"", Node))
        except ConfigError:
            return None
