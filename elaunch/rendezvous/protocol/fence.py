"""How long a member's workers may run: while its lease holds, or while every other member promises to stay."""

import math

from elaunch.rendezvous.protocol.messages import Answered, Ask, Question, Say, Turn
from elaunch.rendezvous.protocol.records import Job
from elaunch.rendezvous.protocol.settings import Settings


class Fence:
    """One round, on one member."""

    def __init__(self, settings: Settings, job: Job, node: str, leased_until: float) -> None:
        self.round = (job.run, job.round)
        self.leased_until = leased_until
        self.promised_until = -math.inf  # our own promise to others
        self.peer_running_at = -math.inf
        self._settings = settings
        self._others = [member for member in job.members if member.id != node]
        self._confirmed_until: dict[str, float] = {}
        self._asked_at = -math.inf
        self._announced = False

    @property
    def safe_until(self) -> float:
        if len(self._confirmed_until) < len(self._others) or not self._others:
            return self.leased_until
        return max(self.leased_until, min(self._confirmed_until.values()))

    @property
    def keeper_deadline(self) -> float:
        """After the agent's own deadline, and still before any other node can go on without this one."""
        if self._settings.size.max_nodes == 1:
            return math.inf
        return self.safe_until - self._settings.fence_margin_s / 2

    def promise(self, now: float, duration_s: float) -> None:
        self.promised_until = max(self.promised_until, now + duration_s)

    def take(self, event: Answered) -> None:
        ask, question = event.ask, event.ask.question
        promised = question.promise_s and event.answer in ("running", "finished")
        if promised and (question.run, question.round) == self.round:
            # Counted from the asking, so it ends here before it ends there.
            until = ask.sent_at + question.promise_s
            self._confirmed_until[ask.member.id] = max(until, self._confirmed_until.get(ask.member.id, until))
            if event.answer == "running":
                self.peer_running_at = ask.sent_at

    def holds(self, turn: Turn) -> bool:
        """Asks the others when the lease runs low. False once the workers must die."""
        settings = self._settings
        if settings.size.max_nodes > 1 and turn.reached(self.safe_until - settings.fence_margin_s):
            return False
        if not self.ask_when_due(turn):
            if self._announced:
                turn.do(Say(f"reached {settings.coordinator} again; the round goes on"))
            self._announced = False
        elif turn.now >= self.leased_until and not self._announced:
            self._announced = True
            why = (
                "while every other node confirms the round" if self._others else "since the job has one node"
            )
            turn.do(Say(f"cannot reach {settings.coordinator}; workers keep running {why}"))
        return True

    def ask_when_due(self, turn: Turn) -> bool:
        """Whether the lease is running low."""
        settings = self._settings
        if not turn.reached(self.leased_until - settings.ask_ahead_s):
            return False
        if turn.now >= self._asked_at + settings.ask_every_s:
            self._asked_at = turn.now
            for member in self._others:
                question = Question(member.id, *self.round, settings.promise_s)
                turn.do(Ask(member, question, turn.now, settings.promise_s))
        turn.reached(self._asked_at + settings.ask_every_s)
        return True
