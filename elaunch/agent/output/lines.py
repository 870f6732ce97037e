"""Cuts a worker's stream at line ends, for the console and for the filtered logs."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from elaunch.agent.output.console import Destination
from elaunch.agent.output.files import LogFile

MAX_LINE_BYTES = 1024 * 1024
# How long an unfinished line waits for its end: briefly if it looks like a prompt or a progress bar,
# longer if another rank's output would be likely to cut it in two.
BRIEF_HOLD_S = 0.05
LONG_HOLD_S = 0.5


class _Lines(ABC):
    """Holds a line until it has ended, or is too long to hold."""

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, data: bytes) -> None:
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._held += lines + newline
            self._release()
        self._held += rest
        if len(self._held) >= MAX_LINE_BYTES:
            self._release()

    def close(self) -> None:
        self._release()

    @abstractmethod
    def _release(self) -> None:
        """Passes on what is held, and clears it."""


class ConsoleLines(_Lines):
    """Shows whole lines at once, and an unfinished one after a moment."""

    def __init__(self, destination: Destination, prefix: bytes, is_paused: Callable[[], bool]) -> None:
        super().__init__()
        self.writer = destination.writer
        self.destination = destination
        self.prefix = prefix
        self._is_paused = is_paused
        self._mid_line = False
        self._timer: asyncio.TimerHandle | None = None

    def feed(self, data: bytes) -> None:
        super().feed(data)
        # A line that is on show already gains nothing by waiting: this is how typing at a prompt echoes.
        if self.destination.is_mid_line(self):
            self._release()
        elif self._held and self._timer is None:
            self._hold(
                BRIEF_HOLD_S if b"\r" in self._held or self.destination.is_alone(self) else LONG_HOLD_S
            )

    def _hold(self, delay_s: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._on_timer)

    def _on_timer(self) -> None:
        if self._is_paused():  # The line's end may well be waiting in the pipe.
            self._hold(LONG_HOLD_S)
        else:
            self._release()

    def _release(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._held:
            self.destination.show(self, bytes(self._held), self.prefix, self._mid_line)
            self._mid_line = not self._held.endswith(b"\n")
            self._held.clear()


class MatchingLines(_Lines):
    """Copies the lines that contain any of the given texts to a file that the node's ranks share."""

    def __init__(self, file: LogFile, needles: Sequence[bytes], prefix: bytes) -> None:
        super().__init__()
        self.writer = file.writer
        self._file = file
        self._needles = needles
        self._matches = re.compile(b"|".join(map(re.escape, needles))).search
        self._prefix = prefix

    def _release(self) -> None:
        text = bytes(self._held)
        self._held.clear()
        if any(needle in text for needle in self._needles) and (
            lines := [*filter(self._matches, text.splitlines())]
        ):
            self._file.feed(self._prefix + (b"\n" + self._prefix).join(lines) + b"\n")
