"""Keeps the global batch, step count and schedule of a job's first round at any other size."""

import math
import sys
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Batch(NamedTuple):
    """Gives the shape of a step: each of `ranks` accumulates the gradients of `accumulation` batches of `size`."""

    ranks: int
    size: int
    accumulation: int

    @property
    def samples(self) -> int:
        return self.ranks * self.size * self.accumulation


class Plan:
    """Decides between the script's settings and those of the round before.

    Scripts compute settings from the world size. So one that changes in a resize is put back, and one that changes
    at the same size is the user's edit, and applies.
    """

    def __init__(self, saved: dict[str, Any] | None, is_resized: bool, speaks: bool) -> None:
        self.is_resized, self._speaks = is_resized, speaks
        self._before = saved or {"settings": {}}
        self._settings: dict[str, tuple[Any, Any]] = {}  # what the script asked for, and what applies
        self._said: set[str] = set()
        self._asked = self.batch = Batch(1, 1, 1)
        self._source: Any = None
        self._obstacle: str | None = None
        self._is_settled = False
        self.pieces = 1  # how many of this round's batches stand for one of the first round's
        self.is_dealt = False  # whether the first round's batches are cut up for other ranks

    def capture(self) -> dict[str, Any]:
        shapes = {"asked": tuple(self._asked), "batch": tuple(self.batch), "pieces": self.pieces}
        data = {"source": self._source, "obstacle": self._obstacle}
        return {"settings": self._before["settings"] | self._settings} | shapes | data

    def say(self, text: str) -> None:
        """Tell the user once, from one rank."""
        if self._speaks and text not in self._said:
            self._said.add(text)
            print(f"elaunch: {text}", file=sys.stderr, flush=True)

    def keep(self, name: str, asked: T) -> T:
        """Return the value that applies to a setting, for which the script gives `asked`."""
        was_asked, kept = self._before["settings"].get(name, (asked, asked))
        if asked != was_asked and self.is_resized:
            self.say(f"{name} stays {kept} through the resize, though the script now gives {asked}.")
        elif asked != was_asked:
            kept = asked
        self._settings[name] = (asked, kept)
        return kept  # type: ignore[no-any-return]

    def fix(self, name: str, value: T) -> T:
        """Make `value` apply to a setting that `keep` has seen, until the user edits it."""
        self._settings[name] = (self._settings[name][0], value)
        return value

    def batch_to_keep(self, asked: Batch) -> Batch:
        if "batch" not in self._before:
            return asked
        was_asked = Batch(*self._before["asked"])
        is_edited = asked != was_asked and asked.ranks == was_asked.ranks
        return asked if is_edited else Batch(*self._before["batch"])

    def choose_batch(self, asked: Batch, source: Any, obstacle: str | None, accumulates: bool = True) -> None:
        """Settle this round's batch.

        `source` describes the data and their order. `obstacle` says why other ranks could not share these batches.
        """
        kept = self.batch_to_keep(asked)
        self._obstacle = obstacle
        if kept != asked and not obstacle:
            obstacle = self._before["obstacle"]
        if kept != asked and not obstacle and self._before["source"] != source:
            obstacle = "the script's data set or sampler depends on the world size"
        self._asked, self._source, self.batch = asked, source, asked if obstacle else kept
        self.is_dealt = self.batch != asked
        self.pieces = math.ceil(self.batch.ranks / asked.ranks) if accumulates else 1
        if self.is_dealt:
            self.say(f"each step keeps the {kept.samples} samples that it had at world size {kept.ranks}.")
        elif self.has_new_batch:
            self.say(
                f"from here on, steps get other samples than in an undisturbed run: "
                f"{obstacle if self.is_resized and obstacle else 'the batch size or the accumulation has changed'}."
            )
        elif obstacle:
            self.say(f"after a resize, steps would get other samples: {obstacle}.")

    @property
    def has_new_batch(self) -> bool:
        before = self._before.get("batch")
        return before is not None and not self._is_settled and Batch(*before) != self.batch

    def settle(self) -> None:
        """Call this once the round trains. A loader that the script makes later is compared with this round's."""
        self._before, self.is_resized, self._is_settled = self.capture(), False, True

    def convert(self, count: int) -> int:
        """Turn a number of batches that a rank took in the round before into as many of this round's."""
        if "batch" not in self._before:
            return count
        count //= int(self._before["pieces"])
        if self.has_new_batch:
            before = Batch(*self._before["batch"])
            count = count * before.ranks * before.size // self.batch.samples * self.batch.accumulation
        return count * self.pieces
