"""Runs rules that are written as coroutines. They can only give a command and wait, so a simulator can run them.

Invariants:
- Tasks run one at a time, in the order in which they were started, and only inside `advance`.
- No task is ever cancelled. Each command gets its result, and each loop looks for its own reason to end.
"""

import contextlib
import math
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, TypeVar, cast

from elaunch.checkpoint.records import CheckpointError, Unavailable
from elaunch.timing import backoff

T = TypeVar("T")
Condition = Callable[[], object]

FIRST_PAUSE_S = 0.1
LONGEST_PAUSE_S = 2.0

_MAX_AT_ONCE = 64


class Outcome(Generic[T]):
    """Holds a value or a `CheckpointError` that is still to come."""

    done = False
    value: T | CheckpointError

    def finish(self, value: T | CheckpointError) -> None:
        self.done, self.value = True, value

    def result(self) -> T:
        if isinstance(self.value, CheckpointError):
            raise self.value
        return self.value


class Order(Outcome[Any]):
    """Passes a command to whoever runs the rules, who finishes the order and then calls `advance`."""

    def __init__(self, command: object) -> None:
        self.command = command


class Tasks:
    def __init__(self, now: float) -> None:
        self.now = now
        self.wake_at = math.inf
        self._waiting: list[tuple[Coroutine[Any, None, object], Condition, float]] = []
        self._orders: list[Order] = []

    def advance(self, now: float) -> list[Order]:
        """Run every task that can go on, and return the commands that they gave."""
        self.now, ran = now, True
        while ran:
            ran, waiting, self._waiting = False, self._waiting, []
            for entry in waiting:
                if now < entry[2] and not entry[1]():
                    self._waiting.append(entry)
                    continue
                ran = True
                try:
                    condition, deadline = entry[0].send(None)
                except StopIteration:
                    continue
                self._waiting.append((entry[0], condition, deadline))
        self.wake_at = min([entry[2] for entry in self._waiting], default=math.inf)
        orders, self._orders = self._orders, []
        return orders

    def start(self, work: Coroutine[Any, None, object]) -> None:
        """Start a task. Whatever it raises comes out of `advance`."""
        self._waiting.append((work, bool, -math.inf))

    def attempt(self, work: Awaitable[T]) -> Outcome[T]:
        """Start a task whose value or `CheckpointError` is kept."""
        outcome: Outcome[T] = Outcome()

        async def keep() -> None:
            outcome.finish(await settled(work))

        self.start(keep())
        return outcome

    def tell(self, command: object) -> None:
        """Give a command without waiting for it."""
        self._orders.append(Order(command))

    async def do(self, command: object) -> Any:
        """Give a command and return its result. The command has its own deadline."""
        self._orders.append(order := Order(command))
        return await self.join(order)

    async def join(self, outcome: Outcome[T]) -> T:
        await self.until(lambda: outcome.done, math.inf)
        return outcome.result()

    async def until(self, condition: Condition, timeout_s: float) -> bool:
        """Wait for the condition, and return whether it came in time."""
        if not condition():
            await _suspend(condition, self.now + timeout_s)
        return bool(condition())

    async def sleep(self, duration_s: float) -> None:
        await _suspend(bool, self.now + duration_s)

    async def each(self, works: Iterable[Awaitable[T]]) -> list[T | CheckpointError]:
        """Run these side by side, a bounded number at a time, and return their values and errors in order."""
        results: list[T | CheckpointError | None] = []
        queue = iter(works)

        async def drain(work: Awaitable[T] | None) -> None:
            while work is not None:
                results.append(None)
                place = len(results) - 1
                results[place] = await settled(work)
                work = next(queue, None)

        first = [work for _, work in zip(range(_MAX_AT_ONCE), queue, strict=False)]
        for outcome in [self.attempt(drain(work)) for work in first]:
            await self.join(outcome)
        return cast(list[T | CheckpointError], results)

    async def retry(
        self,
        attempt: Callable[[], Awaitable[T]],
        timeout_s: float,
        on_failure: Callable[[Unavailable], object] = bool,
    ) -> T:
        """Repeat an attempt that raises `Unavailable` until the time is up, and then raise its last error."""
        deadline, pauses = self.now + timeout_s, backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                if self.now >= deadline:
                    raise
                on_failure(error)
            await self.sleep(min(next(pauses), deadline - self.now))


class Lock:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._queue: list[object] = []

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Take turns in the order of arrival. The wait ends because every holder's own waits do."""
        self._queue.append(ticket := object())
        try:
            await self._tasks.until(lambda: self._queue[0] is ticket, math.inf)
            yield
        finally:
            self._queue.remove(ticket)


async def settled(work: Awaitable[T]) -> T | CheckpointError:
    """Return the work's value, or the `CheckpointError` that it raised."""
    try:
        return await work
    except CheckpointError as error:
        return error


@types.coroutine
def _suspend(condition: Condition, deadline: float) -> Generator[tuple[Condition, float], None, None]:
    yield condition, deadline
