"""Writes a rank's state to a checkpoint and reads it back, so that what the ranks have in common is stored once.

A share is the state by its names, and a record under `RECORD`. One with DTensors is made of files, and leaves out an
array if rank 0 has the same bytes at the same path. Any other is an object, which `Saver` shares out.
"""

import pickle
import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from elaunch import checkpoint
from elaunch.arrays import is_tensor
from elaunch.checkpoint import CheckpointError, Saved
from elaunch.checkpoint.loading import Choose
from elaunch.training import sharded, trees
from elaunch.training.ranks import Ranks
from elaunch.training.saver import Saver
from elaunch.training.trees import Path

RECORD = "elaunch.training"
VERSION = 1

# Replicas on different hardware may drift apart by rounding. That does not make each a rank's own.
_DRIFT = 1e-3


def write(
    saver: Saver,
    ranks: Ranks,
    step: int,
    share: dict[str, Any],
    stable: Iterable[Any] | None,
    may_be_sharded: bool,
) -> None:
    """Save the share. `stable` is as in `Saver.save`."""
    share[RECORD] |= {"version": VERSION, "sharded": {}, "as_rank_0": []}
    arrays = {
        path: value for path, value in (trees.walk(share) if may_be_sharded else ()) if trees.is_array(value)
    }
    split = {path: sharded.describe(path, each) for path, each in arrays.items() if sharded.is_sharded(each)}
    if not split:
        saver.save(step, share, stable)
        return
    common = _common_with_rank_0(ranks, arrays)
    share[RECORD] |= {"sharded": split, "as_rank_0": common}
    with checkpoint.writing(step) as files:
        tensors = {each["key"]: arrays[path] for path, each in split.items()}
        rest = trees.replaced(share, dict.fromkeys([*split, *common]))
        sharded.save(files.url, _file_name(ranks.rank), tensors, rest)


def _common_with_rank_0(ranks: Ranks, arrays: dict[Path, Any]) -> list[Path]:
    if ranks.world_size == 1:
        return []
    digests = {
        path: xxhash.xxh3_128_hexdigest(f"{path!r} {digest}".encode())
        for path, each in arrays.items()
        if (digest := trees.digest(each)) and all(type(key) in (str, int, tuple) for key in path)
    }
    theirs = set(ranks.ask_rank_0(lambda: list(digests.values())) or ())
    return [path for path, digest in digests.items() if digest in theirs] if ranks.rank else []


class Reader:
    """Reads the shares of a checkpoint that `write` has saved."""

    def __init__(self, saved: Saved, choose: Choose) -> None:
        self._saved, self._choose = saved, choose
        self._common: dict[str, Any] = {}

    @cached_property
    def _first(self) -> Any:
        return self._stored(0, self._choose)

    def read(self, rank: int, model_of: sharded.Model) -> Any:
        """Return a rank's whole share, with its DTensors split for this process."""
        share = self._stored(rank, self._choose) if rank else self._first
        changes = {path: trees.at(self._first, path) for path in share[RECORD]["as_rank_0"]}
        if described := share[RECORD]["sharded"]:
            changes |= sharded.load(self._saved.url, described, model_of)
        return sharded.split_whole_tensors(trees.replaced(share, changes), model_of)

    def differing_paths(self) -> set[Path]:
        """Return the paths at which some rank's state differed from rank 0's by more than rounding."""
        first, found = _leaves(self._first), set()
        for rank in range(1, self._saved.world_size):
            share = self._stored(rank, None)
            leaves = _leaves(share)
            found |= first.keys() ^ leaves.keys()
            compared = (first.keys() & leaves.keys()) - set(share[RECORD]["as_rank_0"]) - found
            found |= {path for path in compared if not _are_alike(first[path], leaves[path])}
        return found

    def _stored(self, rank: int, choose: Choose | None) -> Any:
        saved = self._saved
        share = saved._load(rank, choose, self._common)
        if share is None and "torch" in sys.modules:
            share = sharded.load_rest(saved.url, _file_name(rank))
        if not isinstance(share, dict) or RECORD not in share:
            raise CheckpointError(
                f"the checkpoint of step {saved.step} was not saved by steps(). Give a new folder for checkpoints, "
                "or go on with the script that saved it."
            )
        if (version := share[RECORD]["version"]) > VERSION:
            raise CheckpointError(
                f"steps() saved step {saved.step} in format {version}, and this elaunch reads up to {VERSION}. "
                "Upgrade elaunch, or give a new folder for checkpoints."
            )
        return share


def _file_name(rank: int) -> str:
    return f"rank-{rank}.pt"


def _leaves(share: dict[str, Any]) -> dict[Path, Any]:
    """Return the values at the ends of the script's state and of the gradients."""
    gradients = {path: {"gradients": each.get("gradients")} for path, each in share[RECORD]["extras"].items()}
    state = share | {RECORD: {"extras": gradients}}
    return {path: value for path, value in trees.walk(state) if not any(True for _ in trees.children(value))}


def _are_alike(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if not (digest := trees.digest(one)) or not (other_digest := trees.digest(other)):
        return pickle.dumps(one) == pickle.dumps(other)
    if digest == other_digest or one.shape != other.shape or "float" not in str(one.dtype):
        return digest == other_digest
    one, other = (each.detach().cpu().double().numpy() if is_tensor(each) else each for each in (one, other))
    return bool(np.linalg.norm(one - other) <= _DRIFT * np.linalg.norm(one))
