"""Collectives inside the table: each rank sends one request and gets one answer."""

from functools import partial

from msgspec import Struct

from elaunch.store.base import MAX_MESSAGE_BYTES, StoreError, too_large
from elaunch.store.clients import ENTRY_BYTES, ByteBudget, Client
from elaunch.store.requests import DONE, FROM_ROOT, CollectiveCall, Reply, pack_int, unpack_int


class _Collective(Struct, eq=False):
    first: CollectiveCall
    arrived: dict[int, list[bytes]] = {}
    members: int = 0  # how many of those that have arrived are in the world
    waiting: dict[int, Client] = {}
    gave_up: set[int] = set()
    root: int | None = None
    error: str = ""
    data_bytes: int = 0
    size_bytes: int = 0  # with the bookkeeping

    def disagreement(self, request: CollectiveCall) -> str:
        first, intro = self.first, f"ranks disagree on key {request.key}"
        if (request.collective, request.world_size) != (first.collective, first.world_size):
            return (
                f"{intro}: rank {first.rank} called {first.collective} with world size {first.world_size}, "
                f"rank {request.rank} called {request.collective} with world size {request.world_size}"
            )
        if request.is_root and self.root not in (None, request.rank):
            return (
                f"{intro}: ranks {self.root} and {request.rank} are both the root of the {first.collective}"
            )
        return ""

    def answer_waiting(self) -> None:
        collective, world_size = self.first.collective, self.first.world_size
        if self.error:
            reply = Reply(error=self.error)
        elif collective in FROM_ROOT:
            if self.root is None:
                return
            reply = Reply(self.arrived[self.root])
        elif self.members < world_size:
            return
        elif collective == "barrier":
            reply = DONE
        else:
            values = [self.arrived[rank][0] for rank in range(world_size)]
            reply = Reply([pack_int(sum(map(unpack_int, values)))] if collective == "all_sum" else values)
        shares = collective == "scatter" and not self.error
        for rank, client in self.waiting.items():
            client.answer(Reply([reply.values[rank]]) if shares else reply)
        self.waiting.clear()


class OpenCollectives:
    """Keeps each collective until its last rank has been served."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        # Several under one key when a rank, with a new instance, is ahead of the others.
        self._open: dict[str, list[_Collective]] = {}

    def arrive(self, request: CollectiveCall, client: Client) -> Reply | None:
        rank, values = request.rank, request.values
        is_member = request.is_member
        if not (is_member or request.collective == "broadcast") or len(values) != _value_count(request):
            raise StoreError(f"malformed {request.collective}")
        data_bytes = sum(map(len, values)) if values else 0
        size_bytes = data_bytes + len(request.key) + ENTRY_BYTES * (1 + len(values))
        self._budget.take(size_bytes)
        state = self._find_or_open(request)
        state.size_bytes += size_bytes
        if rank in state.arrived:  # it gave up, and these values replace its earlier ones
            state.data_bytes -= sum(map(len, state.arrived[rank]))
        else:
            state.members += is_member
        state.data_bytes += data_bytes
        state.arrived[rank] = values
        first = state.first
        if (
            request.is_root
            or request.collective != first.collective
            or request.world_size != first.world_size
        ):
            state.error = state.error or state.disagreement(request)
        if state.data_bytes > MAX_MESSAGE_BYTES and not state.error:
            state.error = str(too_large(f"the {request.collective}", state.data_bytes, MAX_MESSAGE_BYTES))
        if request.is_root:
            state.root = rank
        if request.waits:
            state.waiting[rank] = client
            client.withdraw = partial(self._withdraw, state, rank)
        if state.members >= first.world_size or state.root is not None or state.error:
            state.answer_waiting()
            self._forget_if_over(state)
        if request.waits:
            return None
        return Reply(error=state.error) if state.error else DONE

    def _find_or_open(self, request: CollectiveCall) -> _Collective:
        under_key = self._open.setdefault(request.key, [])
        for state in under_key:
            if request.rank not in state.arrived:
                return state
            if request.rank in state.gave_up:
                state.gave_up.remove(request.rank)
                return state
        under_key.append(_Collective(request))
        return under_key[-1]

    def _withdraw(self, state: _Collective, rank: int) -> Reply:
        """Ends the rank's wait. It stays counted, so that late ranks can finish, and it may come again."""
        del state.waiting[rank]
        state.gave_up.add(rank)
        self._forget_if_over(state)
        return Reply(missing=[r for r in range(state.first.world_size) if r not in state.arrived])

    def _forget_if_over(self, state: _Collective) -> None:
        if state.members >= state.first.world_size and not state.waiting:
            self._budget.give_back(state.size_bytes)
            under_key = self._open[state.first.key]
            under_key.remove(state)
            if not under_key:
                del self._open[state.first.key]


def _value_count(request: CollectiveCall) -> int:
    if request.collective == "scatter":
        return request.world_size if request.is_root else 0
    if request.collective == "broadcast":
        return int(request.is_root)
    return int(request.collective != "barrier")
