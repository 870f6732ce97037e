"""The autograd contexts that a worker takes part in, and how each is released everywhere. Needs no torch.

A context belongs to the worker that opened it, its origin, and spreads with the calls made inside it. Its release
follows the same paths. A release lists all that its origin still has open, so a call that it overtakes cannot
bring a closed context back.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from elaunch.locks import Lock

ORIGIN_UNIT = 1 << 48  # an id is its origin times this, plus a number, as in torch


class Abortable(Protocol):
    def abort(self, reason: str) -> None: ...


class Context:
    """One worker's share of a context."""

    def __init__(self, context_id: int) -> None:
        self.id = context_id
        self.lock = Lock()
        self.released = False
        self.callees: set[int] = set()  # these hear of the release from us
        self.message_numbers = itertools.count()
        self.sent: dict[int, list[Any]] = {}  # by message: a stand-in for each tensor that awaits a gradient
        self.gradients: dict[Any, Any] = {}  # by leaf tensor
        self.passes: dict[tuple[int, int], Abortable] = {}  # by the worker that began it, and a number

    def add_callee(self, peer: int) -> bool:
        """Notes that the peer must hear of the release. Returns False if the context has been released."""
        with self.lock:
            self.callees.add(peer)
            return not self.released

    def release(self) -> None:
        with self.lock:
            self.released = True
            passes, self.passes = self.passes, {}
        for backward_pass in passes.values():
            backward_pass.abort("its autograd context was released")
        self.sent, self.gradients = {}, {}


active: ContextVar[Context | None] = ContextVar("autograd_context", default=None)


@contextmanager
def inside(context: Context | None) -> Iterator[None]:
    token = active.set(context)
    try:
        yield
    finally:
        active.reset(token)


def bound_to(context: Context, callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def run(argument: Any) -> Any:
        with inside(context):
            return callback(argument)

    return run


class Release(NamedTuple):
    """Says that of the first `num_opened` contexts of `origin`, all but `still_open` are closed."""

    origin: int
    num_opened: int
    still_open: list[int]

    def closes(self, number: int) -> bool:
        return number < self.num_opened and number not in self.still_open

    @property
    def num_closed(self) -> int:
        return self.num_opened - len(self.still_open)


class Contexts:
    def __init__(
        self, rank: int, send_release: Callable[[int, Release], None], subscribe: Callable[[int, int], None]
    ) -> None:
        # `subscribe(origin, number)` asks the origin itself for that context's release.
        self._rank = rank
        self._send_release = send_release
        self._subscribe = subscribe
        self._lock = Lock()
        self._open: dict[int, dict[int, Context]] = {rank: {}}  # by origin and number
        self._latest: dict[int, Release] = {}  # by origin
        self._lost: set[int] = set()
        self._num_opened = 0

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._open.values()))

    def find(self, context_id: int) -> Context | None:
        origin, number = divmod(context_id, ORIGIN_UNIT)
        return self._open.get(origin, {}).get(number)

    def get(self, context_id: int) -> Context:
        if (context := self.find(context_id)) is None:
            raise RuntimeError(
                f"Could not find autograd context with id: {context_id}. "
                "A context exists until its `with` block ends, on the workers that were called inside it."
            )
        return context

    def open(self) -> Context:
        with self._lock:
            context = Context(self._rank * ORIGIN_UNIT + self._num_opened)
            self._open[self._rank][self._num_opened] = context
            self._num_opened += 1
        return context

    def close(self, context: Context) -> None:
        with self._lock:
            self._open[self._rank].pop(context.id % ORIGIN_UNIT, None)
            release = self._own_release()
        self._pass_on(release, [context])

    def join(self, origin: int, number: int) -> Context | None:
        """Returns the context of a call that has arrived, or None if it is closed already."""
        with self._lock:
            if origin == self._rank or origin in self._lost:
                return self._open.get(origin, {}).get(number)
            if (latest := self._latest.get(origin)) is not None and latest.closes(number):
                return None
            known = self._open.setdefault(origin, {})
            if number not in known:
                known[number] = Context(origin * ORIGIN_UNIT + number)
            return known[number]

    def on_release(self, release: Release) -> None:
        origin = release.origin
        with self._lock:
            latest = self._latest.get(origin)
            if origin == self._rank or (latest is not None and latest.num_closed >= release.num_closed):
                return
            self._latest[origin] = release
            known = self._open.get(origin, {})
            closed = [known.pop(number) for number in list(known) if release.closes(number)]
        self._pass_on(release, closed)

    def on_subscription(self, peer: int, number: int) -> None:
        with self._lock:
            context, release = self._open[self._rank].get(number), self._own_release()
            subscribed = context is not None and context.add_callee(peer)
        if not subscribed:
            self._send_release(peer, release)

    def on_loss(self, peer: int) -> None:
        with self._lock:
            self._lost.add(peer)
            self._latest.pop(peer, None)
            orphans = self._open.pop(peer, {}) if peer != self._rank else {}
            others = [context for known in self._open.values() for context in known.values()]
        for context in orphans.values():
            context.release()
        for context in others:
            origin, number = divmod(context.id, ORIGIN_UNIT)
            if origin != self._rank:  # the release may have been due to come through the lost worker
                self._subscribe(origin, number)
            with context.lock:
                abandoned = [context.passes.pop(key) for key in list(context.passes) if key[0] == peer]
            for backward_pass in abandoned:
                backward_pass.abort("the worker that began it is gone")

    def release_all(self) -> None:
        with self._lock:
            everything, self._open = self._open, {self._rank: {}}
        for known in everything.values():
            for context in known.values():
                context.release()

    def _own_release(self) -> Release:
        return Release(self._rank, self._num_opened, list(self._open[self._rank]))

    def _pass_on(self, release: Release, closed: list[Context]) -> None:
        callees: set[int] = set()
        for context in closed:
            context.release()
            with context.lock:
                callees |= context.callees
        for peer in callees - {self._rank, release.origin}:
            self._send_release(peer, release)
