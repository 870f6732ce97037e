"""Waiting for descriptors when the answer is usually microseconds away.

Putting a core to sleep and waking it takes longer than a small call does. So a wait first polls for a moment,
for as long as that pays: each poll that fails doubles the number of waits that go straight to sleep. A quiet
channel or a crowded machine therefore spends next to nothing on it.
"""

import os
import select
import time

POLL_S = 0.0002
_MAX_SKIPS = 256
_MAX_SLEEP_S = 86_400.0  # epoll takes no more than 24 days
_MAX_EVENTS = 32

Events = list[tuple[int, int]]


class Poller:
    def __init__(self, poll_s: float = POLL_S) -> None:
        self._poll_s = poll_s
        self._epoll = select.epoll()
        self._penalty = self._skips = 0

    def add(self, fd: int) -> None:
        self._epoll.register(fd, select.EPOLLIN)

    def remove(self, fd: int) -> None:
        self._epoll.unregister(fd)

    def close(self) -> None:
        self._epoll.close()

    def wait(self, deadline: float) -> Events:
        """Returns the descriptors that can be read, or none once `time.monotonic()` has passed `deadline`."""
        poll = self._epoll.poll
        if (events := poll(0, _MAX_EVENTS)) or (now := time.monotonic()) >= deadline:
            return events
        if self._skips:
            self._skips -= 1
        else:
            events = self._poll_until(now + self._poll_s)
        while not events and (left_s := deadline - time.monotonic()) > 0:
            events = poll(min(left_s, _MAX_SLEEP_S), _MAX_EVENTS)
        return events

    def _poll_until(self, limit: float) -> Events:
        while True:
            os.sched_yield()  # the sender may need this very core
            events = self._epoll.poll(0, _MAX_EVENTS)
            if time.monotonic() > limit:
                self._penalty = self._skips = min(2 * self._penalty + 1, _MAX_SKIPS)
                return events
            if events:
                self._penalty //= 2
                return events
