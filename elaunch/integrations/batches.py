"""Samples batches that depend on the epoch and the place in it, and not on the rounds before."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from elaunch.integrations.loop import note_progress
from elaunch.training import generators
from elaunch.training.sampler import SeededBatch


class Dealer(NamedTuple):
    """Cuts what all of the first round's ranks took at once into `pieces` batches for each of today's."""

    rank: int
    ranks: int
    pieces: int

    def cuts(self, samples: int) -> Iterator[tuple[slice, float]]:
        """Yield this rank's pieces, each with its share of the samples.

        Every rank must join every pass, so a piece for which no sample is left repeats one, with a share of 0.
        """
        least, extra = divmod(samples, self.ranks * self.pieces)
        for number in range(self.rank, self.ranks * self.pieces, self.ranks):
            start, size = number * least + min(number, extra), least + (number < extra)
            yield (slice(start, start + size) if size else slice(0, 1)), size / samples


class Batches:
    """Stands in for a loader's batch sampler.

    The sampler draws from generators of its own, which follow from `origin` and the epoch. So neither dropout nor a
    resize changes the order of the samples.
    """

    def __init__(self, plain: Any, origin: dict[str, Any], stream: int, rank: int) -> None:
        self._plain, self._origin, self._stream, self._rank = plain, origin, stream, rank
        self._source, self._dealer = plain, Dealer(0, 1, 1)
        self.shares: deque[float] = deque()
        self.begin(0, 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._plain, name)

    def __len__(self) -> int:
        return len(self._source) * self._dealer.pieces

    def deal(self, whole: Iterable[list[int]], dealer: Dealer) -> None:
        """Take pieces of the batches in `whole`, in place of the plain sampler's batches."""
        self._source, self._dealer = whole, dealer

    def begin(self, epoch: int, skip: int) -> None:
        """Have the next pass belong to `epoch`, and leave out its first `skip` batches."""
        self._epoch, self._skip, self._passes = epoch, skip, 0

    def __iter__(self) -> Iterator[list[int]]:
        skip, self._skip = self._skip, 0
        if skip:
            # Beside a longer loader, this one is read several times in an epoch.
            self._passes, skip = divmod(skip, len(self)) if has_length(self) else (0, skip)
        place, self._passes = (self._epoch, self._passes, self._stream), self._passes + 1
        self.shares.clear()
        pieces = enumerate(self._pieces())
        outside = generators.capture()
        generators.reseed(self._origin, _hash(place), 0)
        seed = random.getrandbits(64)
        for _ in itertools.islice(pieces, skip):
            note_progress()
        while True:
            try:
                number, (indices, share) = next(pieces)
            except StopIteration:
                return
            finally:
                inside = generators.capture()
                generators.restore(outside)
            if self._source is not self._plain:
                self.shares.append(share)
            is_list = type(indices) is list
            yield SeededBatch(indices, _hash((seed, number, self._rank))) if is_list else indices
            outside = generators.capture()
            generators.restore(inside)

    def _pieces(self) -> Iterator[tuple[list[int], float]]:
        for indices in self._source:
            if self._source is self._plain:
                yield indices, 1.0
            else:
                yield from ((indices[cut], share) for cut, share in self._dealer.cuts(len(indices)))


def _hash(numbers: tuple[int, ...]) -> int:
    return xxhash.xxh3_64_intdigest(repr(numbers).encode())


class DistributedBatches:
    """Yields the batches that `ranks` ranks take at once from a `DistributedSampler`, joined into one."""

    def __init__(self, sampler: Any, ranks: int, size: int, drop_last: bool) -> None:
        self._sampler, self._ranks, self._size, self._drop_last = sampler, ranks, size, drop_last

    def __len__(self) -> int:
        return len(self._batches())

    def __iter__(self) -> Iterator[list[int]]:
        for indices in self._batches():
            yield [index for rank in range(self._ranks) for index in indices[rank :: self._ranks]]

    def _batches(self) -> Any:
        # As the only rank, the sampler gives its whole order, padded or cut as it was for all the ranks.
        whole, length = copy.copy(self._sampler), len(self._sampler.dataset)
        each = length // self._ranks if whole.drop_last else -(-length // self._ranks)
        whole.num_replicas, whole.rank = 1, 0
        whole.num_samples = whole.total_size = each * self._ranks
        return BatchSampler(whole, self._size * self._ranks, self._drop_last)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def has_length(value: Any) -> bool:
    return length_of(value) is not None


def is_indexed(loader: Any) -> bool:
    """Return whether the loader makes one batch from each list of indices, so that batches can be skipped unread."""
    return (
        getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


def copy_of(loader: Any, **attributes: Any) -> Any:
    """Copy a `DataLoader`, which the script may use elsewhere too, and set attributes that it guards."""
    duplicate = copy.copy(loader)
    vars(duplicate).update(attributes, _iterator=None)
    return duplicate


def without_history(loader: Any, origin: dict[str, Any], rank: int) -> Any:
    """Return a loader whose next pass is the same whether or not it has made one before.

    Persistent workers draw their seed from torch's generator in the first pass only, and keep their own generators.
    """
    if not isinstance(loader, DataLoader) or not loader.persistent_workers:
        return loader
    seed = generators.fresh_seed(origin["torch"], 0, rank)
    return copy_of(loader, generator=torch.Generator().manual_seed(seed))
