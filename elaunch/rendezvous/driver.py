"""Runs the rules: it feeds them events and the time, and does the I/O that they ask for."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, Protocol, TypeVar, runtime_checkable

from elaunch.errors import ConfigError
from elaunch.net.calls import Peers
from elaunch.rendezvous.coordinators.contract import Coordinator, OverQuota, Txn, Unreachable
from elaunch.rendezvous.peer_traffic import PeerTraffic
from elaunch.rendezvous.protocol.messages import (
    RETRY_S,
    Ask,
    Changed,
    Commit,
    Finished,
    Grant,
    KeepAlive,
    KeepLinks,
    Message,
    PingLinks,
    Replied,
    Request,
    Revoke,
    SendAnswer,
    Turn,
    Unwatch,
    Watch,
)
from elaunch.rendezvous.timeouts import RequestTimeouts
from elaunch.timing import boot_time

T = TypeVar("T")
Start = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]

_HOST_LINGER_S = 3.0


class Rules(Protocol):
    def take(self, event: Message, now: float) -> None: ...

    def advance(self, turn: Turn) -> None: ...


@runtime_checkable
class Movable(Protocol):
    """A coordinator that the rules can move to another node."""

    def connect_rules(self, peers: Peers, post: Callable[[Message], None], start: Start) -> None: ...

    def perform(self, command: Message) -> bool:
        """Carries the command out if it is about moving, and returns whether it was."""

    async def stop_serving(self, linger_s: float) -> None: ...


class Driver:
    """Runs one node's rules. `perform` gets the commands that concern neither the coordinator nor the peers."""

    def __init__(
        self, rules: Rules, coordinator: Coordinator, peers: Peers, perform: Callable[[Message], None]
    ) -> None:
        self.turned_at = boot_time()
        self._rules, self._coordinator, self._peers, self._perform = rules, coordinator, peers, perform
        self._woken = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._timeouts: dict[tuple[type, float], RequestTimeouts] = defaultdict(RequestTimeouts)
        self._crash: BaseException | None = None
        self._traffic = PeerTraffic(peers, coordinator, self.post, self.start)
        self._movable = coordinator if isinstance(coordinator, Movable) else None
        if self._movable:
            self._movable.connect_rules(peers, self.post, self.start)

    def post(self, event: Message) -> None:
        self._rules.take(event, boot_time())
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task that ends with `run`, and whose exception becomes that of `run`."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    async def run(self) -> Finished:
        """Runs the rules until they finish, and then closes the coordinator and the peers."""
        finished = None
        try:
            finished = await self._turn_until_finished()
            self._traffic.say_goodbye()
            return finished
        finally:
            while self._tasks:  # one may start another as it ends
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks, timeout=RETRY_S)
            linger_s = _HOST_LINGER_S if finished and finished.verdict else 0
            if self._movable:  # Its clients may be on the peers' port.
                await self._movable.stop_serving(linger_s)
            await self._peers.close()
            await self._coordinator.close(linger_s)

    async def _turn_until_finished(self) -> Finished:
        while not self._crash:
            self._woken.clear()
            self.turned_at = boot_time()
            turn = Turn(self.turned_at)
            self._rules.advance(turn)
            for command in turn.commands:
                if isinstance(command, Finished):
                    return command
                self._dispatch(command)
            self._traffic.ask([command for command in turn.commands if isinstance(command, Ask)])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if turn.wake_at == math.inf else turn.wake_at - boot_time()):
                    await self._woken.wait()
        raise self._crash

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self._crash = self._crash or task.exception()
            self.wake()

    def _dispatch(self, command: Message) -> None:
        match command:
            case Grant() | KeepAlive() | Revoke() | Commit():
                self.start(self._request(command))
            case Watch(prefix):
                self._watches[prefix] = self.start(self._watch(command))
            case Unwatch(watch):
                self._watches.pop(watch.prefix).cancel()
            case Ask():
                pass  # a turn's questions go out together
            case SendAnswer() | KeepLinks() | PingLinks():
                self._traffic.perform(command)
            case _ if not (self._movable and self._movable.perform(command)):
                self._perform(command)

    async def _request(self, request: Request) -> None:
        try:
            result = await self._attempt(request, partial(self._send, request), request.timeout_s)
        except (Unreachable, ConfigError) as error:
            misconfigured, over_quota = isinstance(error, ConfigError), isinstance(error, OverQuota)
            self.post(Replied(request, error=str(error), misconfigured=misconfigured, over_quota=over_quota))
        else:
            self.post(Replied(request, result))

    def _send(self, request: Request, timeout_s: float) -> Awaitable[object]:
        match request:
            case Grant(lease, ttl_s):
                return self._coordinator.grant(lease, ttl_s, timeout_s)
            case KeepAlive(lease):
                return self._coordinator.keep_alive(lease, timeout_s)
            case Revoke(lease):
                return self._coordinator.revoke(lease, timeout_s)
            case Commit(txn):
                return self._coordinator.commit(txn, timeout_s)

    async def _attempt(self, command: Message, send: Callable[[float], Awaitable[T]], timeout_s: float) -> T:
        """Sends a request once. The rules try again as soon as they hear of a failure, so it pauses before raising."""
        timeouts, sent_at = self._timeouts[type(command), timeout_s], boot_time()
        try:
            result = await send(timeouts.timeout_s(timeout_s, sent_at))
        except (Unreachable, ConfigError):
            await asyncio.sleep(timeouts.failed(timeout_s, sent_at, boot_time()))
            raise
        timeouts.answered(sent_at, boot_time())
        return result

    async def _watch(self, watch: Watch) -> None:
        read = partial(self._coordinator.commit, Txn(reads=(watch.prefix, *watch.also_read)))
        while True:
            began_at = boot_time()
            with contextlib.suppress(Unreachable, ConfigError):
                snapshot = await self._attempt(watch, read, watch.timeout_s)
                self.post(Changed(watch, snapshot.entries, snapshot.revision, began_at))
                async with contextlib.aclosing(
                    self._coordinator.watch(watch.prefix, snapshot.revision)
                ) as stream:
                    async for changes in stream:
                        self.post(Changed(watch, tuple(changes)))
            await asyncio.sleep(began_at + RETRY_S - boot_time())
