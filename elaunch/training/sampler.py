"""`ElasticSampler` chooses a step's samples from the seed and the step alone."""

import random
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elaunch.errors import ConfigError
from elaunch.training import generators, own_generators, permutation, position, ranks
from elaunch.training.arguments import whole_number

# Looking up many steps' samples together takes little longer than looking up one step's.
_SAMPLES_AT_ONCE = 8192
_MAX_BATCH_SIZE = 2**30


class ElasticSampler:
    """Splits each step's global batch among the ranks. A step has the same samples at any world size.

    The batches are cut from an endless stream of epochs, each a new shuffle of `range(size)`. Give `rank` and
    `world_size` only if some ranks work on the same samples, as under tensor parallelism.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int = 0,
        *,
        micro_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.size = whole_number("the number of samples", size, 1, permutation.MAX_SIZE)
        self.batch_size = whole_number("batch_size", batch_size, 1, _MAX_BATCH_SIZE)
        self.seed = whole_number("seed", seed, -(2**63), 2**64 - 1)
        self.micro_batch_size = (
            None if micro_batch_size is None else whole_number("micro_batch_size", micro_batch_size, 1)
        )
        self._place: tuple[int, int] | None = None
        if rank is not None or world_size is not None:
            world_size = whole_number("world_size", world_size, 1)
            self._place = whole_number("rank", rank, 0, world_size - 1), world_size
        self._block: tuple[object, NDArray[np.int64]] = None, np.empty(0, np.int64)
        self._generator_before_iter: Any = None
        self._is_in_use = False  # It has given out batches or weights, which hold only for these settings.
        self._share()  # It refuses a batch that is too small for the job.

    def indices(self, step: int) -> NDArray[np.int64]:
        """Return this rank's share of the step's samples. Steps count from 1."""
        step = whole_number("the step", step, 1, 2**63 // self.batch_size)
        start, stop, world_size = self._share()
        if self.batch_size % world_size and position.running_step:
            position.why_weights_matter = (
                f"{world_size} ranks have uneven shares of the batch of {self.batch_size}, and the script has not "
                "used sampler.weight. Multiply each rank's mean loss by it"
            )
        steps_at_once = max(1, _SAMPLES_AT_ONCE // (stop - start))
        number, row = divmod(step - 1, steps_at_once)
        key, block = (number, start, stop, self.size, self.batch_size, self.seed), self._block
        if block[0] != key:
            earlier = np.arange(number * steps_at_once, (number + 1) * steps_at_once, dtype=np.uint64)
            positions = earlier[:, None] * np.uint64(self.batch_size) + np.arange(
                start, stop, dtype=np.uint64
            )
            samples = permutation.samples_at(positions.ravel(), self.size, self.seed)
            self._block = block = key, samples.reshape(positions.shape)
        return np.array(block[1][row])

    @property
    def weight(self) -> float:
        """Return the factor for this rank's mean loss that makes the mean over ranks the mean over the global batch."""
        self._is_in_use = position.has_read_weights = True
        start, stop, world_size = self._share()
        return (stop - start) * world_size / self.batch_size

    def micro_batches(self, step: int) -> list[tuple[NDArray[np.int64], float]]:
        """Return this rank's share in pieces, each with the factor for its mean loss.

        All ranks get equally many, so a rank that is a sample short may repeat one with a factor of 0.
        """
        return list(zip(self._pieces(step), self.weights, strict=True))

    @property
    def weights(self) -> list[float]:
        """Return the factors that `micro_batches` gives, which are the same at every step."""
        self._is_in_use = position.has_read_weights = True
        (start, stop, world_size), count = self._share(), self._count_pieces()
        length, longer = divmod(stop - start, count)
        return [(length + (number < longer)) * world_size / self.batch_size for number in range(count)]

    def __len__(self) -> int:
        """Return how many steps make an epoch, rounded up. That is the same at any world size."""
        return -(-self.size // self.batch_size)

    def __iter__(self) -> "_Batches":
        """Yield micro-batches for a `DataLoader` without end, beginning with the step that the job is at."""
        torch = sys.modules.get("torch")
        if torch and position.running_step is not None and self._generator_before_iter is None:
            self._generator_before_iter = torch.get_rng_state()
        return _Batches(self, position.upcoming_step())

    def _count_pieces(self) -> int:
        largest_share = -(-self.batch_size // self._share()[2])
        return -(-largest_share // (self.micro_batch_size or largest_share))

    def _pieces(self, step: int) -> list[NDArray[np.int64]]:
        indices, count = self.indices(step), self._count_pieces()
        self._is_in_use = True
        if count > 1 and position.running_step:
            position.why_weights_matter = (
                f"each step has {count} micro-batches, and the script has not used sampler.weights. "
                "Take one batch for each of those, and multiply its mean loss by it"
            )
        return [piece if len(piece) else indices[:1] for piece in np.array_split(indices, count)]

    def _share(self) -> tuple[int, int, int]:
        """Return where this rank's share of a batch starts and stops, and the world size."""
        # The rank is read each time, since it changes when a round begins at restart_from_here().
        rank, world_size = self._place or ranks.place()
        if self.batch_size < world_size:
            raise ConfigError(
                f"batch_size is {self.batch_size}, which leaves some of the {world_size} ranks without a sample. "
                "Give the batch of the whole job, or run fewer ranks."
            )
        length, longer = divmod(self.batch_size, world_size)
        start = rank * length + min(rank, longer)
        return start, start + length + (rank < longer), world_size

    def _undo_the_loaders_draw(self) -> None:
        """Take back the seed that a loader has drawn from torch's generator, if it started inside the loop.

        After a restart, the loader starts at another step, and that draw would shift all later ones.
        """
        before, self._generator_before_iter = self._generator_before_iter, None
        if before is not None:
            torch = sys.modules["torch"]
            probe = torch.Generator().set_state(before)
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=probe)
            if torch.equal(probe.get_state(), torch.get_rng_state()):
                torch.set_rng_state(before)


class _Batches:
    """Iterates over a sampler's micro-batches. It has a `state_dict`, or `StatefulDataLoader` would skip some."""

    def __init__(self, sampler: ElasticSampler, step: int) -> None:
        self._sampler, self._step, self._taken = sampler, step, 0
        self._pieces: list[NDArray[np.int64]] = []

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> list[int]:
        sampler = self._sampler
        sampler._undo_the_loaders_draw()
        self._pieces = self._pieces or sampler._pieces(self._step)
        seed = generators.fresh_seed((sampler.seed, self._taken), self._step, sampler._share()[0])
        batch = SeededBatch(self._pieces[self._taken].tolist(), seed)
        self._taken += 1
        if self._taken == len(self._pieces):
            self.load_state_dict({"step": self._step + 1, "taken": 0})
        return batch

    def state_dict(self) -> dict[str, int]:
        return {"step": self._step, "taken": self._taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._step, self._taken, self._pieces = state["step"], state["taken"], []


class SeededBatch(list[int]):
    """Indices that seed the generators of the loader's worker that receives them.

    Random augmentations then depend on the batch alone, and not on which batches the worker has loaded before.
    """

    def __init__(self, indices: list[int], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (list(self), self._seed)


def _received(indices: list[int], seed: int) -> list[int]:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info():
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        sys.modules["torch"].default_generator.manual_seed(seed)
        own_generators.seed_in_worker(seed)
    return indices
