"""What the background threads of a group's ranks tell each other."""

from typing import Literal

from msgspec import Struct

from elaunch.collectives import errors

ErrorName = Literal["Cancelled", "DeadlineExceeded", "Mismatch", "Unavailable"]


class _Record(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    pass


class Problem(_Record):
    error: ErrorName
    text: str
    rank: int
    left: bool = False  # the rank closed its group, so its process may still be ending

    def to_error(self, context: str) -> errors.GroupError:
        error: errors.GroupError = getattr(errors, self.error)(f"{context}: {self.text}", self.rank)
        return error


class Want(_Record, tag=1):
    """A consumer asks for the array under a key. `ticket` is its own number for the transfer."""

    ticket: int
    key: str
    size_bytes: int
    dtype_name: str


class Chunk(_Record, tag=2):
    ticket: int


class Taken(_Record, tag=3):
    ticket: int


class Withdraw(_Record, tag=4):
    ticket: int


class Refuse(_Record, tag=5):
    ticket: int
    problem: Problem


class Hello(_Record, tag=6):
    """The sender is starting its first collective."""


class Halt(_Record, tag=7):
    """No collective from number `sequence` on can complete."""

    sequence: int
    problem: Problem


class Leaving(_Record, tag=8):
    """The sender has closed its group, and has sent all that it owed to earlier collectives."""


class Trace(_Record, tag=9):
    """A collective has timed out. This passes from each waiting rank to the one that it waits for."""

    sequence: int
    timeout_s: float
    hops_left: int


Record = Want | Chunk | Taken | Withdraw | Refuse | Hello | Halt | Leaving | Trace
