"""What a client can ask of a table, and the answer. These are also the records on the wire."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from elaunch.store.base import MAX_KEY_CHARS, MAX_KEYS_PER_CALL, MAX_VALUE_BYTES

MAX_WORLD_SIZE = MAX_KEYS_PER_CALL

Key = Annotated[str, Meta(max_length=MAX_KEY_CHARS)]
Keys = Annotated[list[Key], Meta(max_length=MAX_KEYS_PER_CALL)]
Data = Annotated[bytes, Meta(max_length=MAX_VALUE_BYTES)]
Values = Annotated[list[Data], Meta(max_length=MAX_KEYS_PER_CALL)]
Collective = Literal["barrier", "broadcast", "gather", "scatter", "all_gather", "all_sum"]
FROM_ROOT = ("broadcast", "scatter")  # the other ranks wait only for the root


class _Record(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    pass


class Get(_Record, tag=1):
    keys: Keys


class Wait(_Record, tag=2):
    keys: Keys


class Check(_Record, tag=3):
    keys: Keys


class Set(_Record, tag=4):
    keys: Keys
    values: Values


class Add(_Record, tag=5):
    key: Key
    amount: int


class Append(_Record, tag=6):
    key: Key
    value: Data


class CompareSet(_Record, tag=7):
    key: Key
    expected: Data
    desired: Data


class Delete(_Record, tag=8):
    key: Key


class Count(_Record, tag=9):
    pass


class ListKeys(_Record, tag=10):
    pass


class Join(_Record, tag=11):
    """Counts one more client, and waits until there are `world_size`."""

    world_size: int


class CollectiveCall(_Record, tag=12):
    """One rank's whole part in a collective."""

    key: Key
    collective: Collective
    rank: int
    world_size: Annotated[int, Meta(gt=0, le=MAX_WORLD_SIZE)]
    is_root: bool
    waits: bool
    values: Values

    @property
    def is_member(self) -> bool:
        """Returns whether the rank is in the world. Others may join a broadcast, which does not wait for them."""
        return 0 <= self.rank < self.world_size


class GiveUp(_Record, tag=13):
    """Ends the client's wait, unless it was answered. Clients keep time, so tables need no timers."""


Request = (
    Get | Wait | Check | Set | Add | Append | CompareSet | Delete | Count | ListKeys | Join | CollectiveCall
)


class Reply(_Record):
    values: list[bytes] = []
    number: int = 0
    error: str = ""
    missing: list[int] | None = None  # after GiveUp: the ranks, or positions of the keys, still awaited


DONE = Reply()


def pack_int(number: int) -> bytes:
    return number.to_bytes(number.bit_length() // 8 + 1, signed=True)


def unpack_int(value: bytes) -> int:
    return int.from_bytes(value, signed=True)
