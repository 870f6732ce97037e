"""What each operation does to the board: budgets, restarts of the whole job, scaling, lost nodes and the verdict.

Invariants:
- A seat is emptied only when its agent has ended, or its node is gone. So no unit runs twice, and no GPU is reused.
- A unit's seats are stopped only for its own sake, for a role whose address it has, or for the whole job's.
- A failed round costs its role one restart, however many nodes report it.
- The job's store is emptied only while no worker runs.
- A unit that has saved counts as finished only if one of its agents lives to store its last checkpoint.
- The outcome is set once. Only a lost checkpoint replaces it, and only while some seat is taken.
"""

import math
import os

from msgspec.structs import replace

from elaunch.launcher.roles.rules import placement
from elaunch.launcher.roles.rules import records as r
from elaunch.launcher.roles.rules.records import Board, Effect, Outcome, RoleState, Said, Seat, UnitState
from elaunch.rendezvous.protocol.policy.restarts import name_culprit, rank_ranges
from elaunch.rendezvous.protocol.records import Failure, Verdict
from elaunch.text import count

# A service often fails because the role that it serves has just finished or failed, which shows a moment later.
DOUBT_S = 5.0
_BAD_USAGE = 2
_CLOCK_MARGIN = 1.1


def apply(board: Board, operation: r.BoardOperation, at_s: float) -> list[Effect]:
    decision = _Decision(board, at_s)
    if not board.final_outcome:
        decision.take(operation)
        decision.settle()
    return decision.effects


def due_at_s(board: Board) -> float:
    """Returns when a `Tick` would change the board."""
    times = [_gone_at_s(board, node) for node in board.nodes.values()]
    if not board.outcome and board.doubted:
        times.append(board.doubted[0])
    if not board.outcome and board.lacks_nodes_since_s is not None:
        times.append(board.lacks_nodes_since_s + board.spec.patience_s)
    return min(times, default=math.inf)


def _gone_at_s(board: Board, node: r.NodeState) -> float:
    since_s = node.absent_since_s
    return math.inf if since_s is None else since_s + board.spec.linger_s * _CLOCK_MARGIN + 0.5


class _Decision:
    def __init__(self, board: Board, at_s: float) -> None:
        self.effects: list[Effect] = []
        self._board, self._at_s = board, at_s

    def take(self, operation: r.BoardOperation) -> None:
        board = self._board
        match operation:
            case r.Members():
                self._take_members(operation)
            case r.Leaving(node) if node in board.nodes:
                board.nodes[node].leaving = True
            case r.Gone(node) if node in board.nodes and board.nodes[node].absent_since_s is not None:
                self._drop_node(node)
            case r.Opened(id, ports, stores):
                for site in board.sites.values():
                    if site.id == id:
                        site.ports, site.stores_opened = ports, stores
            case r.Scale(role, wanted) if role in board.roles and not board.outcome:
                self._scale(board.roles[role], wanted)
            case r.Halt(round, afresh) if round > board.halted_round:
                board.halted_round, board.lacks_nodes_since_s = round, None
                board.restarting |= afresh
                for unit in board.units():
                    self._reset(unit)
            case r.Began() | r.Saved() | r.Amended() | r.RoundOver() | r.Decided() | r.Exited():
                for unit, seat in board.seats():
                    if seat.id == operation.seat:
                        self._take_report(unit, seat, operation)

    def settle(self) -> None:
        board = self._board
        for id, node in list(board.nodes.items()):
            is_empty = node.absent_since_s is not None and all(seat.node != id for _, seat in board.seats())
            if is_empty or self._at_s >= _gone_at_s(board, node):
                self._drop_node(id)
        if board.restarting and all(map(_is_ready_to_restart, board.units())):
            self._start_afresh()
        self._judge()
        if not (board.outcome or board.restarting or board.halted_round >= board.round):
            self._place()
        if board.outcome:
            for unit in board.units():
                if not unit.ended:
                    self._reset(unit)

    def _take_members(self, members: r.Members) -> None:
        board = self._board
        board.round = members.round
        present = {node.id: node for node in members.nodes if node.mark == board.mark}
        for id, node in board.nodes.items():
            if id not in present and node.absent_since_s is None:
                node.absent_since_s = self._at_s
        for id, info in present.items():
            board.nodes.setdefault(id, r.NodeState(info)).absent_since_s = None

    def _take_report(self, unit: UnitState, seat: Seat, report: r.Report) -> None:
        role = self._board.roles[unit.role]
        match report:
            case r.Began(round=round):
                seat.round, unit.round = round, max(unit.round, round)
                unit.over_round = max(unit.over_round, round - 1)
            case r.Saved():
                unit.saves = True
            case r.Amended(words=words):
                unit.amendment = words
            case r.Exited():
                self._take_exit(role, unit, seat, report)
            case _:
                is_void = unit.over_round < report.round <= unit.void_round
                unit.round, unit.over_round = (
                    max(unit.round, report.round),
                    max(unit.over_round, report.round),
                )
                self.effects.append(r.Unpublish(unit.name, report.round))
                if isinstance(report, r.RoundOver):
                    self._take_round(role, unit, seat, report, is_void)
                elif is_void and report.verdict.outcome != "stopped":
                    self._reset(unit)
                else:
                    self._take_verdict(role, unit, seat, report)

    def _take_round(
        self, role: RoleState, unit: UnitState, seat: Seat, over: r.RoundOver, is_void: bool
    ) -> None:
        if not over.failure or over.round <= unit.charged_round or seat.stopping:
            return
        unit.charged_round = over.round
        if not (role.spec.has_many_units or role.spec.restart == "job"):
            self._count_restart(role, unit)  # It keeps its own budget, which a hold may renew.
        elif not is_void:
            self._charge(role, unit, over.failure, f"restarting {unit.name}")

    def _take_verdict(self, role: RoleState, unit: UnitState, seat: Seat, decided: r.Decided) -> None:
        verdict, failure = decided.verdict, decided.failure
        if unit.ended or unit.index >= role.count or (seat.stopping and verdict.outcome != "succeeded"):
            return
        for other in unit.seats:  # One that came too late for the last round would wait for another.
            other.stopping |= other.round < decided.round and other is not seat
        if verdict.outcome == "succeeded" or (verdict.outcome == "stopped" and role.spec.service):
            unit.ended = "finished"
            if role.spec.service:
                self._say(
                    f"{unit.name} has {'ended' if verdict.status == 0 else 'been stopped'}, and is not replaced"
                )
        elif verdict.outcome == "stopped":
            unit.ended = "failed"
            self._end(Outcome(replace(verdict, why=f"{verdict.why}, for role {unit.role}")))
        elif role.spec.restart == "job" and failure and not decided.is_fatal:
            self._charge(role, unit, failure, "")
            self._reset(unit)
        else:
            self._fail(role, unit, verdict, failure)

    def _take_exit(self, role: RoleState, unit: UnitState, seat: Seat, exited: r.Exited) -> None:
        board, node = self._board, self._board.nodes[seat.node].info
        has_left_in_order = exited.how in ("done", "unstored") and seat.round >= 0
        if has_left_in_order and (unit.ended or board.outcome):
            unit.saves = False  # This agent has seen to the whole unit's last checkpoint.
        self._check_last_save(unit, is_needed=bool(board.outcome) and exited.how != "done")
        if exited.how == "unstored":
            self._end_unstored(f"{unit.name}: {exited.why}")
        elif exited.how == "misconfigured" and not seat.stopping:
            self._end(Outcome(Verdict("failed", _BAD_USAGE, f"role {unit.role}: {exited.why}")))
        elif exited.how == "broken" and not (seat.stopping or unit.ended):
            rank = unit.index if role.spec.restart == "worker" else seat.index * role.spec.workers
            failure = Failure(
                rank, 0, node.id, node.name, 0, exited.status, 0, f"lost its agent, {exited.why}"
            )
            self._charge(role, unit, failure, f"{unit.name} on {node.name} {failure.summary}; restarting it")
        self._empty(unit, seat)

    def _check_last_save(self, unit: UnitState, is_needed: bool) -> None:
        """Runs a finished unit again if its last agent has ended too early, or else has the job say so."""
        if not unit.saves or len(unit.seats) > 1 or not (is_needed or unit.ended == "finished"):
            return
        problem = f"{unit.name} lost its agent before its last checkpoint was known to be in storage"
        if self._board.outcome:
            self._end_unstored(f"{problem}. Run the job again to go on from the last one that is.")
        else:
            unit.ended = None
            self._say(f"{problem}, so it has not finished")

    def _end_unstored(self, why: str) -> None:
        board = self._board
        if board.outcome and board.outcome.verdict.outcome == "failed":
            self._say(why)
        else:
            board.outcome = Outcome(Verdict("failed", os.EX_IOERR, why))

    def _charge(self, role: RoleState, unit: UnitState, failure: Failure, remedy: str) -> None:
        """Spends one of the role's restarts, or fails the job if it has none."""
        spec = role.spec
        if self._board.outcome:
            return
        if not role.restarts_left(self._at_s):
            within = "" if spec.window_s is None else f" within {spec.window_s:g} s"
            spent = f"{spec.max_restarts} of {spec.max_restarts} restarts are spent{within}"
            self._fail(
                role,
                unit,
                Verdict("failed", failure.status, spent if spec.max_restarts else "max_restarts is 0"),
                failure,
            )
            self._reset(unit)
            return
        self._count_restart(role, unit)
        left = f"({role.restarts_left(self._at_s)} of {spec.max_restarts} restarts of role {spec.name} left after this)"
        if spec.restart != "job":
            self._say(f"{remedy} {left}")
            return
        cause = f"{name_culprit(failure.rank, _label(role, unit))} on {failure.host} {failure.summary}"
        self.effects.append(Said(f"{cause}; restarting every role {left}", restarted_by=spec.name))
        if not self._board.restarting:
            for each in self._board.units():
                each.void_round = each.round
        self._board.restarting, self._board.doubted = True, None

    def _count_restart(self, role: RoleState, unit: UnitState) -> None:
        role.restarts, unit.restarts = role.restarts + 1, unit.restarts + 1
        if (window_s := role.spec.window_s) is not None:
            role.charged_at_s = [*(s for s in role.charged_at_s if s > self._at_s - window_s), self._at_s]

    def _fail(self, role: RoleState, unit: UnitState, verdict: Verdict, failure: Failure | None) -> None:
        unit.ended = "failed"
        verdict = replace(verdict, why=f"role {unit.role}: {verdict.why}")
        outcome = Outcome(verdict, failure and replace(failure, role=_label(role, unit)))
        may_follow = failure is not None and not failure.fatal and (role.spec.service or failure.follower)
        if may_follow and len(self._board.roles) > 1:
            self._board.doubted = self._board.doubted or (self._at_s + DOUBT_S, outcome)
        else:
            self._end(outcome)

    def _end(self, outcome: Outcome) -> None:
        doubted = self._board.doubted
        # A failure that only reports a lost peer does not take the place of an earlier one.
        if doubted and outcome.failure and outcome.failure.follower:
            outcome = doubted[1]
        self._board.outcome = self._board.outcome or outcome

    def _judge(self) -> None:
        board = self._board
        if board.restarting or not board.has_started:
            return
        awaited = [role for role in board.roles.values() if not role.spec.service] or board.roles.values()
        if all(unit.ended == "finished" for role in awaited for unit in role.active):
            self._end(Outcome(Verdict("succeeded", 0)))
        elif board.doubted and self._at_s >= board.doubted[0]:
            self._end(board.doubted[1])

    def _scale(self, role: RoleState, wanted: int) -> None:
        if not role.spec.has_many_units or not (0 if role.spec.service else 1) <= wanted <= r.MAX_UNITS:
            return
        role.count, role.is_scaled = wanted, True
        placement.add_units(role)
        for unit in role.units[wanted:]:
            unit.ended = None
            self._reset(unit)
        self._say(f"role {role.spec.name} is scaled to {_units(role, wanted)}")

    def _reset(self, unit: UnitState) -> None:
        unit.resetting = bool(unit.seats)
        for seat in unit.seats:
            seat.stopping = True

    def _empty(self, unit: UnitState, seat: Seat) -> None:
        board = self._board
        unit.seats.remove(seat)
        site = board.sites.get(unit.name)
        if not unit.seats:
            unit.resetting = unit.saves = False
            self.effects.append(r.Unpublish(unit.name, math.inf))
            if not any(each.seats for each in board.roles[unit.role].units):
                self._renew_store(board.roles[unit.role])
        elif (
            board.hosts_coordinator(board.roles[unit.role].spec)
            and site
            and site.node == seat.node
            and not unit.ended
        ):
            self._reset(unit)  # A new node could not find its coordinator.

    def _renew_store(self, role: RoleState) -> None:
        if role.spec.restart == "worker" and (site := self._board.sites.get(role.spec.name)):
            site.stores_wanted += 1

    def _drop_node(self, id: str) -> None:
        board = self._board
        name, held = board.nodes[id].info.name, [pair for pair in board.seats() if pair[1].node == id]
        for unit, seat in held:
            self._check_last_save(unit, is_needed=False)
            self._empty(unit, seat)
        del board.nodes[id]
        in_use = {
            board.site_key(unit) for role in board.roles.values() for unit in role.active if not unit.ended
        }
        for key in [key for key, site in board.sites.items() if site.node == id and key in in_use]:
            del board.sites[key]
            self._address_changed(key)
        if held and not board.outcome:
            self._say(f"node {name} is gone, and with it {_names(board, [unit for unit, _ in held])}")

    def _address_changed(self, key: str) -> None:
        """Restarts the roles that were given the site's address."""
        name, _, index = key.partition(":")
        for role in self._board.roles.values():
            if name in role.spec.needs and index in ("", "0") and role.spec.name != name:
                for unit in role.units:
                    if not unit.ended:
                        self._reset(unit)

    def _start_afresh(self) -> None:
        board = self._board
        board.restarting, board.doubted, board.fresh_starts = False, None, board.fresh_starts + 1
        for unit in board.units():
            unit.ended = None
        for role in board.roles.values():
            self._renew_store(role)
        self.effects.append(r.ClearStore())

    def _place(self) -> None:
        board, nodes = self._board, placement.usable_nodes(self._board)
        is_first = not board.has_started
        board.has_started |= len(nodes) >= board.spec.min_nodes
        if board.has_started:
            before = {seat.id for _, seat in board.seats()}
            placement.place(board)
            for key in placement.open_sites(board):
                self._address_changed(key)
            unplaced = [unit for role in board.roles.values() for unit in role.active if not unit.seats]
            if is_first and unplaced and len(nodes) == board.spec.max_nodes:
                self._end(Outcome(Verdict("failed", _BAD_USAGE, _no_room(board, unplaced[0], nodes))))
                return
            self._announce([pair for pair in board.seats() if pair[1].id not in before])
        lack = _lack(board, len(nodes))
        if not lack:
            board.lacks_nodes_since_s = None
        elif board.lacks_nodes_since_s is None:
            board.lacks_nodes_since_s = self._at_s
            if nodes:
                self._say(f"{lack}; waiting up to {board.spec.patience_s:g} s for nodes")
        elif self._at_s >= board.lacks_nodes_since_s + board.spec.patience_s:
            why = f"{lack}, and none came within {board.spec.patience_s:g} s. Start more, or raise join_timeout."
            self._end(Outcome(Verdict("failed", os.EX_TEMPFAIL, why)))

    def _announce(self, seated: list[tuple[UnitState, Seat]]) -> None:
        """Says where units go, unless there is one node and no GPU."""
        board = self._board
        places: dict[tuple[str, str, tuple[int, ...]], list[UnitState]] = {}
        for unit, seat in seated:
            if board.spec.max_nodes > 1 or board.nodes[seat.node].info.gpus:
                places.setdefault((seat.node, unit.role, seat.gpus), []).append(unit)
        for (id, _, gpus), units in places.items():
            node = board.nodes[id].info
            with_gpus = f", with GPU {rank_ranges(gpus)}" if gpus else ", with no GPU" if node.gpus else ""
            self._say(f"node {node.name} runs {_names(board, units)}{with_gpus}")

    def _say(self, text: str) -> None:
        self.effects.append(Said(text))


def _is_ready_to_restart(unit: UnitState) -> bool:
    """Returns whether the unit has no worker, and no agent that is about to end."""
    if unit.seats and (unit.ended or unit.resetting):
        return False
    return unit.over_round >= unit.void_round or all(seat.round != unit.void_round for seat in unit.seats)


def _lack(board: Board, nodes: int) -> str:
    """Says what keeps the job from starting, or some role from running at all."""
    if not board.has_started:
        return f"the job has {nodes} of {count(board.spec.min_nodes, 'node')}"
    for role in board.roles.values():
        least = 1 if role.spec.restart == "worker" else role.spec.size.smallest
        waiting = [unit for unit in role.active if not unit.ended]
        if waiting and not any(unit.resetting or len(unit.seats) >= least for unit in waiting):
            return f"role {role.spec.name} lacks a node with room for it"
    return ""


def _no_room(board: Board, unit: UnitState, nodes: list[r.NodeInfo]) -> str:
    spec, node = board.roles[unit.role].spec, max(nodes, key=lambda node: node.gpus)
    wanted = count(placement.gpus_wanted(spec, node), "GPU")
    if isinstance(spec.gpus, tuple):
        wanted = f"GPU {rank_ranges(spec.gpus)}"
    return (
        f"there is no room for {unit.name}, which needs {wanted} on {count(spec.size.smallest, 'node')}. A node has "
        f"up to {count(node.gpus, 'GPU')} for all roles. Set gpus for each role, or share_gpus for some."
    )


def _label(role: RoleState, unit: UnitState) -> str:
    """Names what a rank counts in: the role, or one replica group."""
    return unit.name if role.spec.replicas else unit.role


def _units(role: RoleState, number: int) -> str:
    return count(number, "replica" if role.spec.replicas else "worker")


def _names(board: Board, units: list[UnitState]) -> str:
    indexes: dict[str, list[int]] = {}
    for unit in units:
        indexes.setdefault(unit.role, []).append(unit.index)
    return " and ".join(
        f"{role}:{rank_ranges(found)}" if board.roles[role].spec.has_many_units else role
        for role, found in indexes.items()
    )
