"""Collectives for workers: small values through the store, arrays from peer to peer."""

from typing import TYPE_CHECKING

from elaunch.collectives.control import ControlCollectives
from elaunch.collectives.errors import (
    Cancelled,
    DeadlineExceeded,
    FailedPrecondition,
    GroupError,
    Mismatch,
    Unavailable,
)
from elaunch.collectives.store_collectives import StoreCollectives

__all__ = [
    "Cancelled",
    "ControlCollectives",
    "DeadlineExceeded",
    "FailedPrecondition",
    "Group",
    "GroupError",
    "Mismatch",
    "StoreCollectives",
    "Unavailable",
]

if TYPE_CHECKING:
    from elaunch.collectives.group import Group
else:

    def __getattr__(name):
        """Loads numpy and ZeroMQ only for those who exchange arrays."""
        if name != "Group":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from elaunch.collectives.group import Group

        return Group
