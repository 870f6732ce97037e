"""Paces a node's calls to others."""

import math
from collections.abc import Container

from elaunch.rendezvous.protocol.messages import Turn
from elaunch.rendezvous.protocol.records import Member
from elaunch.rendezvous.protocol.succession.messages import Call, Standing


class Calls:
    """Keeps one call to each node in flight, and makes another at once only to ask for something new."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._last: dict[str, Call] = {}  # by callee
        self._waiting: set[str] = set()

    def make(
        self, turn: Turn, member: Member | None, standing: Standing, every_s: float, endpoint: str = ""
    ) -> bool:
        """Calls the node, or else the endpoint, if that is due. Returns whether it did."""
        id = member.id if member else endpoint
        last = self._last.get(id)
        is_new = not last or (
            (member is not None or standing.role == "ended")
            and _request(standing) not in (None, _request(last.standing))
        )
        due_at = (
            -math.inf if is_new or not last else math.inf if id in self._waiting else last.sent_at + every_s
        )
        if (member and not member.address) or not turn.wait_until(due_at):
            return False
        self._last[id] = Call(member, standing, turn.now, self._timeout_s, endpoint)
        self._waiting.add(id)
        turn.do(self._last[id])
        return True

    def returned(self, call: Call) -> None:
        if self._last.get(call.callee) is call:
            self._waiting.remove(call.callee)

    def forget_all_but(self, nodes: Container[str]) -> None:
        self._last = {id: call for id, call in self._last.items() if id in nodes or id in self._waiting}


def _request(standing: Standing) -> object:
    if standing.role == "host" and standing.replica:
        return standing.replica.founder, standing.replica.version
    return None if standing.role == "follower" else (standing.role, standing.ballot)
