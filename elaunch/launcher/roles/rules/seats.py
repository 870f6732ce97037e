"""What the board asks of one node: which agents to start and stop, and which ports to hold.

Invariants:
- A seat gets one agent at most, and is reported empty exactly once.
- No agent runs past `kill_at`, which comes before the board can give its seat to another node.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from elaunch.launcher.roles.rules.records import Board, Exited, Seat, Site, UnitState


class Start(NamedTuple):
    unit: UnitState
    seat: Seat


class Stop(NamedTuple):
    seat: str


class Kill(NamedTuple):
    """The board has taken the seat away, so the unit may already run elsewhere."""

    seat: str


class EndRound(NamedTuple):
    """Every role restarts, so the unit's workers stop, and its agent stays."""

    seat: str
    round: int


class OpenSite(NamedTuple):
    """Claim the site's ports, unless this node has them, and give it an empty store."""

    site: Site


class CloseSite(NamedTuple):
    site: str


Command = Start | Stop | Kill | EndRound | OpenSite | CloseSite | Exited


class NodeSeats:
    def __init__(self, node: str, linger_s: float) -> None:
        self.kill_at = -math.inf
        self.is_leaving = False
        self._node, self._linger_s = node, linger_s
        self._running: dict[str, type[Start | Stop | Kill]] = {}  # each with the last command for it
        self._emptied: set[str] = set()
        self._ended_rounds: dict[str, int] = {}  # by seat
        self._sites: dict[str, int] = {}  # each with its `stores_wanted`

    def stay(self, member_until: float) -> None:
        """Notes until when no round can form without this node."""
        self.kill_at = max(self.kill_at, member_until + self._linger_s)

    def agent_ended(self, seat: str) -> None:
        del self._running[seat]
        self._emptied.add(seat)
        self._ended_rounds.pop(seat, None)

    def advance(self, board: Board, now: float) -> Iterator[Command]:
        own = {seat.id: (unit, seat) for unit, seat in board.seats() if seat.node == self._node}
        self._emptied &= own.keys()
        for id in [id for id, last in self._running.items() if id not in own and last is not Kill]:
            self._running[id] = Kill
            yield Kill(id)
        sites = {site.id: site for site in board.sites.values() if site.node == self._node}
        yield from map(CloseSite, sorted(self._sites.keys() - sites.keys()))
        for id, site in sites.items():
            if self._sites.get(id) != site.stores_wanted:
                yield OpenSite(site)
        self._sites = {id: site.stores_wanted for id, site in sites.items()}
        # A seat's GPUs may be those of an agent that is still being killed.
        may_start = now < self.kill_at and Kill not in self._running.values()
        for id, (unit, seat) in own.items():
            must_stop = seat.stopping or self.is_leaving
            if id in self._running:
                if must_stop and self._running[id] is Start:
                    self._running[id] = Stop
                    yield Stop(id)
                elif seat.round == unit.void_round > max(unit.over_round, self._ended_rounds.get(id, -1)):
                    self._ended_rounds[id] = seat.round
                    yield EndRound(id, seat.round)
            elif id in self._emptied:
                pass
            elif must_stop:
                self._emptied.add(id)
                yield Exited(id)
            elif may_start and _has_ports(board, unit):
                self._running[id] = Start
                yield Start(unit, seat)


def may_start_workers(board: Board, unit: UnitState, seat: Seat, round: int, is_overdue: bool) -> bool:
    """Returns whether the workers of a round that the seat's agent has begun may start.

    The board takes no operation while some node is silent. Once it `is_overdue`, a restart goes one round ahead of it.
    """
    site = board.sites.get(board.site_key(unit) or "")
    is_stale = site and site.stores_opened != site.stores_wanted
    if seat.stopping or board.restarting or round <= unit.void_round or is_stale:
        return False
    role = board.roles[unit.role]
    has_budget = not role.spec.has_many_units or role.restarts < role.spec.max_restarts
    may_go_ahead = is_overdue and has_budget and not board.spec.may_restart and seat.round >= 0
    return round == seat.round or (may_go_ahead and round == seat.round + 1)


def _has_ports(board: Board, unit: UnitState) -> bool:
    sites = [board.site_of_role(name) for name in board.roles[unit.role].spec.needs]
    if key := board.site_key(unit):
        sites.append(board.sites.get(key))
    return all(site and site.ports for site in sites)
