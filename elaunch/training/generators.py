"""Captures and restores a rank's global random generators: Python's, numpy's, torch's and CUDA's.

Torch is used only if the script has imported it.
"""

import random
import sys
from typing import Any

import numpy as np
import xxhash


def capture() -> dict[str, Any]:
    """Return the state of this process's generators, without drawing from them."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.current_device(), torch.cuda.get_rng_state_all()
    return state


def restore(state: dict[str, Any]) -> None:
    """Put the generators back as `capture` found them. Call this after all set-up that draws from them."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if "torch" in state:
        import torch

        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            current, states = state["cuda"]
            torch.cuda.set_rng_state_all(states[: torch.cuda.device_count()])
            torch.cuda.set_rng_state(states[current])  # The rank may have been given another GPU since.


def reseed(state: dict[str, Any], step: int, rank: int) -> None:
    """Give this rank fresh streams after a resize. `state` is what rank 0 captured at `step`.

    The streams depend on the script's seeds, the step and the rank alone, and no two ranks draw alike.
    """
    # A generator that the script never seeded must not spoil the others, so each follows from its own state.
    random.seed(fresh_seed(state["python"], step, rank))
    np.random.seed(fresh_seed(state["numpy"], step, rank) % 2**32)
    if "torch" in state:
        import torch

        torch.manual_seed(fresh_seed(state["torch"], step, rank))


def fresh_seed(state: Any, step: int, rank: int) -> int:
    """Derive a seed of 63 bits from a generator's state, a step and a rank."""
    # Some generators use only the low 32 bits, and adding the rank keeps those apart too.
    return (xxhash.xxh3_64_intdigest(repr((_plain(state), step)).encode()) >> 2) + rank


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        return [_plain(value) for value in state]
    return state.tolist() if hasattr(state, "tolist") else state
