"""Gives up when a live agent stands in this node's way: one with its --node-rank, or one of an earlier release.

A key proves no life, since etcd may keep a dead node's for any time. So the other agent is asked directly.
"""

import math
import random
from collections.abc import Sequence

from elaunch import __version__
from elaunch.errors import ConfigError
from elaunch.rendezvous.protocol.joining.run import Run
from elaunch.rendezvous.protocol.keys.registration import Registration
from elaunch.rendezvous.protocol.keys.view import decode
from elaunch.rendezvous.protocol.messages import Answered, Ask, Finished, Question, Turn
from elaunch.rendezvous.protocol.records import FORMAT_VERSION, Member, Node
from elaunch.rendezvous.protocol.settings import Settings

_PROBE_EVERY_S = 1.0
_PROBES_AT_ONCE = 3
_NO_ROUND = (0, -1)


def describe_versions(job_id: str) -> str:
    return (
        f"job {job_id} has agents of an earlier elaunch (protocol {FORMAT_VERSION - 1}), "
        f"and this is elaunch {__version__} (protocol {FORMAT_VERSION})"
    )


VERSIONS_REMEDY = "Install the same elaunch on every node, or choose another --rdzv-id."


class Conflicts:
    def __init__(self, settings: Settings, registration: Registration, run: Run, rng: random.Random) -> None:
        self.found: Finished | None = None
        self._settings, self._registration, self._run, self._rng = settings, registration, run, rng
        self._asked_at = -math.inf

    def take(self, event: Answered) -> None:
        settings, ask, since = self._settings, event.ask, self._registration.rank_taken_since
        if not event.answer or (ask.question.run, ask.question.round) != _NO_ROUND or not self._candidates():
            return
        if event.answer.state == "other version":
            why = f"{describe_versions(settings.job_id)}. {VERSIONS_REMEDY}"
            self.found = Finished(problem="config", why=why)
        # The wait is for a node that is on its way out as its replacement arrives.
        elif (
            event.answer.state != "absent"
            and since is not None
            and ask.sent_at >= since + settings.lease_lapse_s
        ):
            self.found = Finished(
                problem="config",
                why=f"another node of job {settings.job_id} has --node-rank {settings.node_rank}. "
                "Give each node its own, or leave the flag out.",
            )

    def advance(self, turn: Turn) -> None:
        if not (candidates := self._candidates()):
            return
        if turn.now >= self._asked_at + _PROBE_EVERY_S:
            self._asked_at = turn.now
            for member in self._rng.sample(candidates, min(len(candidates), _PROBES_AT_ONCE)):
                turn.do(Ask(member, Question(member.id, *_NO_ROUND), turn.now, _PROBE_EVERY_S))
        turn.wake_by(self._asked_at + _PROBE_EVERY_S)

    def _candidates(self) -> Sequence[Member]:
        registration = self._registration
        if registration.rank_taken_since is None or not (holder := registration.rank_holder):
            return self._run.older_agents
        try:
            return [Member.of(decode(holder.key, holder.value or b"", Node))]
        except ConfigError:
            return ()
