"""A rank and its world size, checked."""

import operator
import os

from elaunch.errors import ConfigError
from elaunch.store.requests import MAX_WORLD_SIZE


def check_rank(rank: int, world_size: int, role: str = "rank") -> int:
    if not 1 <= operator.index(world_size) <= MAX_WORLD_SIZE:
        raise ConfigError(f"the world size {world_size} is not valid. Give 1 to {MAX_WORLD_SIZE}.")
    if not 0 <= operator.index(rank) < world_size:
        raise ConfigError(f"{role} {rank} is outside a world of {world_size}. Give 0 to {world_size - 1}.")
    return int(rank)


def rank_from_env() -> tuple[int, int]:
    try:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    except (KeyError, ValueError):
        raise ConfigError(
            "RANK and WORLD_SIZE must be set to integers. "
            "Start this program with elaunch, or pass a store, rank and world size to the constructor."
        ) from None
