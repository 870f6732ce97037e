"""Collectives for workers: small values through the store, arrays from peer to peer."""

from elaunch.collectives.control import ControlCollectives
from elaunch.collectives.store_collectives import StoreCollectives

__all__ = ["ControlCollectives", "StoreCollectives"]
