"""Promises to stay in a round, gathered through its tree.

A member asks only its neighbours. Each answers for its whole side of the tree, after asking its other neighbours in
turn. An answer is reused for a moment, so the traffic on an edge is bounded however many members ask.

Invariants:
- A promise is counted from the asking, so it ends at the asker before it ends at the member that gave it.
- No answer promises more than the least of the promises on its side of the tree.
"""

import math

from msgspec import Struct

from elaunch.net.tree import depth_of
from elaunch.rendezvous.protocol.messages import Answer, Answered, Ask, Asked, Question, SendAnswer, Turn
from elaunch.rendezvous.protocol.records import Job, Member, Placement
from elaunch.rendezvous.protocol.settings import Settings

# As shares of the round's longest lease. The asker has no say in them, so it cannot hold a node for long.
_PROMISE = 0.7
_REUSE = 0.15  # how stale a promise may have grown over the longest path


class _Side(Struct):
    """A neighbour, and the members beyond it."""

    member: Member
    asked_at: float = -math.inf
    answered: float = -math.inf  # when the latest question that has come back, or timed out, was asked
    promised_until: float = -math.inf
    running: bool = False


class _Relayed(Struct):
    asked: Asked
    received_at: float
    awaits: list[tuple[_Side, float]] | None = None  # for each other side, when it was asked


class Confirmations:
    """The promises that one member has given and received in one round."""

    def __init__(self, settings: Settings, job: Job, placement: Placement) -> None:
        self.round = (job.run, job.round)
        self.confirmed_until = -math.inf  # every other member has promised to stay that long
        self.promised_until = -math.inf  # our own promise
        self.peer_running_at = -math.inf
        self._rank, self._ask_every_s = placement.rank, settings.ask_every_s
        self._promise_s = _PROMISE * job.lease_ttl_s
        relays = max(1, 2 * depth_of(job.node_count - 1, settings.fan_out) - 1)
        self._reuse_s = _REUSE * job.lease_ttl_s / relays
        self._sides = {rank: _Side(member) for rank, member in placement.neighbours}
        self._relayed: list[_Relayed] = []

    def is_neighbour(self, rank: int | None) -> bool:
        return rank in self._sides

    def promise(self, asked: Asked, now: float) -> None:
        self.promised_until = now + self._promise_s
        self._relayed.append(_Relayed(asked, now))

    def take(self, event: Answered) -> None:
        ask, answer = event.ask, event.answer
        if ask.question.asker is None or (ask.question.run, ask.question.round) != self.round:
            return
        for side in self._sides.values():
            if side.member.id != ask.member.id:
                continue
            side.answered = max(side.answered, ask.sent_at)
            if answer and answer.promise_s > 0:
                # Counted from the asking, so it ends here before it ends there.
                until = ask.sent_at + min(answer.promise_s, self._promise_s)
                side.promised_until, side.running = max(side.promised_until, until), answer.state == "running"
                self.confirmed_until = min(each.promised_until for each in self._sides.values())
                if side.running:
                    self.peer_running_at = ask.sent_at

    def request(self, turn: Turn) -> None:
        """Asks the neighbours for this node's own sake. Call it at each turn for as long as the lease is low."""
        for side in self._sides.values():
            if turn.now >= side.asked_at + self._ask_every_s:
                self._ask(turn, side)
            turn.wake_by(side.asked_at + self._ask_every_s)

    def relay(self, turn: Turn, has_workers: bool) -> None:
        """Passes the neighbours' questions on, and answers those for which all other sides have spoken."""
        waiting = []
        for relayed in self._relayed:
            if relayed.awaits is None:
                others = [side for rank, side in self._sides.items() if rank != relayed.asked.question.asker]
                for side in others:
                    pause_s = self._reuse_s if side.answered == side.asked_at else self._ask_every_s
                    if turn.now >= side.asked_at + pause_s:
                        self._ask(turn, side)
                relayed.awaits = [(side, side.asked_at) for side in others]
            heard = all(side.answered >= asked_at for side, asked_at in relayed.awaits)
            if heard or turn.wait_until(relayed.received_at + self._promise_s):
                sides = [side for side, _ in relayed.awaits]
                turn.do(SendAnswer(relayed.asked, self._answer(sides, relayed.received_at, has_workers)))
            else:
                waiting.append(relayed)
        self._relayed = waiting

    def _ask(self, turn: Turn, side: _Side) -> None:
        side.asked_at = turn.now
        turn.do(
            Ask(side.member, Question(side.member.id, *self.round, self._rank), turn.now, self._promise_s)
        )

    def _answer(self, sides: list[_Side], received_at: float, has_workers: bool) -> Answer:
        until = min([self.promised_until, *(side.promised_until for side in sides)])
        running = has_workers or any(side.running for side in sides)
        return Answer("running" if running else "finished", max(0.0, until - received_at))
