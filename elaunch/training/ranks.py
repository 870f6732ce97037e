"""Says which rank this process is, and lets rank 0 answer a question for all ranks."""

import json
import os
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from elaunch.errors import ConfigError
from elaunch.store import Store, connect
from elaunch.store.tcp import STORE_VARIABLE
from elaunch.worker.folder import ALONE_VARIABLE

# Rank 0 may be evaluating while the others wait. Torch waits as long for a collective.
_TIMEOUT_S = 1800


def place() -> tuple[int, int]:
    """Return this process's rank and the world size, from the launcher's variables or else from torch."""
    if "WORLD_SIZE" not in os.environ and (dist := _process_group()):
        return dist.get_rank(), dist.get_world_size()
    rank, size = os.environ.get("RANK", "").strip() or "0", os.environ.get("WORLD_SIZE", "").strip() or "1"
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ConfigError(
            f"RANK is {rank!r} and WORLD_SIZE is {size!r}. Set both as a launcher does, or neither."
        )
    return int(rank), int(size)


def _process_group() -> Any:
    """Return `torch.distributed` if the script has initialized it."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


class Ranks:
    """Connects the ranks of one loop. All of them must call `ask_rank_0` equally often."""

    def __init__(self, given: tuple[int, int] | None = None) -> None:
        """`given` are the rank and the world size, if a framework has them."""
        self._questions = 0
        self._said: set[str] = set()
        self.rank, self.world_size = given or ((0, 1) if os.environ.get(ALONE_VARIABLE) else place())
        if given:
            return
        if (dist := _process_group()) and dist.get_world_size() > self.world_size:
            raise ConfigError(
                f"torch's process group has {dist.get_world_size()} ranks, and WORLD_SIZE is {self.world_size}. "
                "Let the launcher start every rank, with --nproc-per-node."
            )
        if self.world_size > 1:
            # Checkpoints need these, and torch.multiprocessing.spawn sets neither.
            os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.world_size))

    def say(self, message: str) -> None:
        """Print a message once for the job."""
        if self.rank == 0 and message not in self._said:
            self._said.add(message)
            print(f"elaunch: {message}", file=sys.stderr, flush=True)

    def ask_rank_0(self, answer: Callable[[], Any]) -> Any:
        """Return what `answer` gives on rank 0, which must fit in JSON.

        The other ranks get None if they cannot reach rank 0, as with neither elaunch nor a torch process group.
        """
        if self.world_size > 1 and os.environ.get(STORE_VARIABLE):
            return self._through_the_store(answer)
        answers = [answer() if self.rank == 0 else None]
        if self.world_size > 1 and (dist := _process_group()):
            dist.broadcast_object_list(answers, group=self._cpu_group)
        return answers[0]

    def _through_the_store(self, answer: Callable[[], Any]) -> Any:
        self._questions += 1
        key = f"elaunch.training/{self._questions}"
        if self.rank == 0:
            self._store.set(key, json.dumps(result := answer()))
            return result
        text = self._store.get(key)
        if self._store.add(f"{key}/readers", 1) == self.world_size - 1:
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/readers")
        return json.loads(text)

    @cached_property
    def _store(self) -> Store:
        return connect(_TIMEOUT_S)

    @cached_property
    def _cpu_group(self) -> Any:
        """NCCL would send objects through the current GPU, which not every script has chosen."""
        dist = _process_group()
        return None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")
