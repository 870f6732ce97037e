"""Keeps the board beside the job's store, so that the two change in one order on every node."""

from elaunch import codec
from elaunch.agent.job_store.replication import Change, Members, Replica
from elaunch.launcher.roles.rules import decisions
from elaunch.launcher.roles.rules import records as r


def change_of(operation: r.BoardOperation) -> Change:
    return Change(codec.encode(operation))


class BoardReplica(Replica):
    def __init__(self, board: r.Board, info: r.NodeInfo) -> None:
        super().__init__(info.id, codec.encode(info))
        self.board = board
        self.said: list[r.Said] = []  # for the owner to take
        self.board_changes = 0

    def _has_started(self) -> bool:
        return self.board.has_started

    def _own_state(self) -> bytes:
        return codec.encode(self.board)

    def _install_own_state(self, state: bytes) -> None:
        self.board = codec.decode(state, r.Board)
        self.board_changes += 1

    def _take_members(self, members: Members, at_s: float) -> None:
        nodes = tuple(codec.decode(info, r.NodeInfo) for info in members.infos)
        self._decide(r.Members(members.round, nodes), at_s)

    def _take_change(self, change: Change, at_s: float) -> None:
        self._decide(codec.decode(change.data, r.BoardOperation), at_s)

    def _decide(self, operation: r.BoardOperation, at_s: float) -> None:
        self.board_changes += 1
        for effect in decisions.apply(self.board, operation, at_s):
            if isinstance(effect, r.Said):
                self.said.append(effect)
            elif isinstance(effect, r.ClearStore):
                self.table.replace_contents({})
            else:
                self._withdraw(effect.unit, effect.round)
