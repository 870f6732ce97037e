"""The roles as elaunchctl shows them. New fields need defaults."""

from msgspec import Struct

from elaunch.agent.status import Status
from elaunch.launcher.roles.rules.records import Board, RoleState, UnitState

NAME = "roles"
SCALE = "scale"


class SeatStatus(Struct, frozen=True):
    node: str
    node_id: str
    gpus: tuple[int, ...]


class UnitStatus(Struct, frozen=True):
    name: str
    index: int
    state: str
    round: int | None
    restarts: int
    nodes: tuple[SeatStatus, ...]


class RoleStatus(Struct, frozen=True):
    name: str
    restart: str
    service: bool
    replicas: int | None
    restarts: int
    restarts_left: int
    max_restarts: int
    units: tuple[UnitStatus, ...]
    workers: int = 0  # of the units that run


class RolesStatus(Status, frozen=True):
    roles: tuple[RoleStatus, ...]

    @classmethod
    def of(cls, board: Board, at_s: float) -> "RolesStatus":
        return cls(tuple(_role(board, role, at_s) for role in board.roles.values()))


def _role(board: Board, role: RoleState, at_s: float) -> RoleStatus:
    spec = role.spec
    units = tuple(_unit(board, unit) for unit in role.units if unit.index < role.count or unit.seats)
    seats = sum(len(unit.nodes) for unit in units if unit.state in ("running", "stopping"))
    return RoleStatus(
        spec.name,
        spec.restart,
        spec.service,
        role.count if spec.replicas else None,
        role.restarts,
        role.restarts_left(at_s),
        spec.max_restarts,
        units,
        seats if spec.restart == "worker" else seats * spec.workers,
    )


def _unit(board: Board, unit: UnitState) -> UnitStatus:
    state: str = unit.ended or "waiting"
    if any(board.nodes[seat.node].absent_since_s is not None for seat in unit.seats):
        state = "lost"
    elif unit.seats and not unit.ended:
        is_up = any(seat.round >= 0 for seat in unit.seats)
        state = "stopping" if unit.resetting else "running" if is_up else "starting"
    seats = tuple(SeatStatus(board.nodes[seat.node].info.name, seat.node, seat.gpus) for seat in unit.seats)
    return UnitStatus(
        unit.name, unit.index, state, None if unit.round < 0 else unit.round, unit.restarts, seats
    )
