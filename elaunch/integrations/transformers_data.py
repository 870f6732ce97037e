"""Keeps the `Trainer`'s batches, and their losses, as the job's first round had them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import find_batch_size, slice_tensors
from torch.utils.data import BatchSampler, DistributedSampler
from transformers import Trainer

from elaunch.integrations.batches import Dealer, DistributedBatches, is_indexed, length_of
from elaunch.integrations.feed import Feed, is_stateful
from elaunch.integrations.loop import Patches
from elaunch.integrations.plan import Batch, Plan

_IGNORED_LABEL = -100


class TrainerData:
    def __init__(self, trainer: Any, plan: Plan, feed: Feed) -> None:
        self._trainer, self._plan, self._feed = trainer, plan, feed
        self._averages_tokens = trainer.args.average_tokens_across_devices
        self._shares: list[float] = []  # of the pieces that this step has yet to train on

    def choose_loader(self, make: Callable[[], Any], patches: Patches) -> Any:
        """Make the training loader with the batch size that the plan keeps, and have the plan settle on it."""
        trainer, args = self._trainer, self._trainer.args
        asked = Batch(args.world_size, trainer._train_batch_size, args.gradient_accumulation_steps)
        kept = self._plan.batch_to_keep(asked)
        loader = self._make(make, kept)
        self._plan.choose_batch(asked, _source_of(loader), _obstacle_in(loader, args.world_size, kept.size))
        if self._plan.batch != kept:
            loader = self._make(make, asked)
        self._averages_tokens = self._plan.keep("average_tokens_across_devices", self._averages_tokens)
        if self._plan.is_dealt:
            patches.set(args, "gradient_accumulation_steps", kept.accumulation * self._plan.pieces)
            patches.set(args, "average_tokens_across_devices", True)
            patches.wrap(trainer, "training_step", self._train_on_piece)
        return loader

    def _make(self, make: Callable[[], Any], batch: Batch) -> Any:
        trainer, args = self._trainer, self._trainer.args
        with Patches() as patches:
            if batch.size != trainer._train_batch_size:
                patches.set(args, "per_device_train_batch_size", batch.size // max(1, args.n_gpu))
                patches.set(trainer, "_train_batch_size", batch.size)
            patches.set(args, "gradient_accumulation_steps", batch.accumulation)
            return make()

    def watch(self, loader: Any) -> Any:
        """Return the loader to train with."""
        args, plan, feed = self._trainer.args, self._plan, self._feed
        dealer = Dealer(args.process_index, args.world_size, plan.pieces)
        if type(loader) in (DataLoaderShard, DataLoaderDispatcher):
            rereads = type(loader) is DataLoaderDispatcher or is_stateful(loader.base_dataloader)
            [base] = [loader.base_dataloader] = feed.watch([loader.base_dataloader], rereads)
        else:
            [base] = [loader] = feed.watch([loader])
        if not plan.is_dealt:
            return loader
        if type(loader) is DataLoaderDispatcher:
            return _DealtStream(loader, plan.batch.ranks, dealer, feed)
        batches = base.batch_sampler
        whole: Any
        if type(loader) is DataLoaderShard:
            whole = _ShardedBatches(batches, plan.batch.ranks, self._trainer.accelerator)
        else:
            whole = DistributedBatches(batches.sampler, plan.batch.ranks, plan.batch.size, batches.drop_last)
        batches.deal(whole, dealer)
        feed.shares = batches.shares
        return loader

    def for_evaluation(self, make: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        loader = make(*arguments, **options)
        if type(loader) in (DataLoaderShard, DataLoaderDispatcher):
            loader.iteration = 0  # A kept loader would shuffle by its count of passes, which a restart loses.
        if type(loader) is not DataLoaderShard:
            return loader
        # The Trainer keeps the loader, and with it the workers, for the next evaluation.
        if loader.base_dataloader._iterator is None:
            loader.base_dataloader = self._feed.for_evaluation(loader.base_dataloader)
        return loader

    def take_step(self, plain: Callable[..., Any], iterator: Iterator[Any], count: int, *rest: Any) -> Any:
        """Stand in for `get_batch_samples`, which gives a step's batches and the number of their labels."""
        feed, self._shares = self._feed, []

        def batches() -> Iterator[Any]:
            while True:
                try:
                    batch = feed.fetch(iterator)
                except StopIteration:
                    return
                self._shares.append(feed.share)
                kept.append(batch)
                # A piece that only repeats a sample must not be counted.
                names = () if feed.share else batch.keys() & {"labels", "shift_labels"}
                ignored = {name: batch[name] * 0 + _IGNORED_LABEL for name in names}
                yield {**batch, **ignored} if ignored else batch

        kept: list[Any] = []
        taken, labels = plain(batches(), count, *rest)
        return (taken if all(self._shares) else kept), labels

    def _train_on_piece(self, plain: Callable[..., Any], model: Any, inputs: Any, labels: Any = None) -> Any:
        """Weigh a piece's loss so that the ranks' mean is what the first round's would have been."""
        trainer, args, first, pieces = self._trainer, self._trainer.args, self._plan.batch, self._plan.pieces
        share = self._shares.pop(0)
        if labels is not None:
            # A model may divide its summed loss by this count, or ignore it. This way, one weight is right for both.
            labels = labels * (share or 1) * (first.ranks if self._averages_tokens else 1)

        def weighed(compute: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            return compute(*arguments, **options) * (share * args.world_size)

        def as_at_first(compute: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            with Patches() as patches:
                patches.set(type(trainer.accelerator), "num_processes", first.ranks)
                patches.set(args, "average_tokens_across_devices", self._averages_tokens)
                return compute(*arguments, **options)

        with Patches() as patches:
            patches.wrap(Trainer, "compute_loss", as_at_first)
            patches.wrap(trainer, "compute_loss", weighed)
            patches.set(args, "gradient_accumulation_steps", first.accumulation)
            if count := getattr(trainer, "current_gradient_accumulation_steps", None):
                patches.set(trainer, "current_gradient_accumulation_steps", count // pieces)
            return plain(model, inputs, labels)


class _ShardedBatches:
    """Yields the batches that Accelerate would give `ranks` ranks at once, joined into one."""

    def __init__(self, batches: Any, ranks: int, accelerator: Any) -> None:
        self._inner = getattr(batches._plain, "batch_sampler", batches._plain)
        self._ranks, self._accelerator = ranks, accelerator

    def __len__(self) -> int:
        return len(self._shard(0))

    def __iter__(self) -> Iterator[list[int]]:
        shards = [self._shard(rank) for rank in range(self._ranks)]
        # The sampler is read once, since a second pass would have another order.
        if self._ranks > 1:
            for shard, batches in zip(shards, itertools.tee(self._inner, self._ranks), strict=True):
                shard.batch_sampler = _Pass(batches, shard.batch_size)
        for each in zip(*shards, strict=False):
            yield [*itertools.chain(*each)]

    def _shard(self, rank: int) -> Any:
        if self._ranks == 1:
            return self._inner
        splits, evens = self._accelerator.split_batches, self._accelerator.even_batches
        return BatchSamplerShard(self._inner, self._ranks, rank, splits, evens)


class _Pass:
    def __init__(self, batches: Iterator[list[int]], batch_size: int) -> None:
        self._batches, self.batch_size = batches, batch_size

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self._batches)  # a shard pads the last batch in place


class _DealtStream:
    """Gives pieces of what Accelerate would have rank 0 read and send to `ranks` ranks."""

    def __init__(self, loader: Any, ranks: int, dealer: Dealer, feed: Feed) -> None:
        self._loader, self._dealer = loader, dealer
        self._shares = feed.shares = deque[float]()
        loader.state = SimpleNamespace(
            num_processes=ranks, process_index=dealer.rank, device=loader.state.device
        )
        loader.slice_fn = lambda batch, own, **_: slice_tensors(batch, slice((own.stop - own.start) * ranks))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader) * self._dealer.pieces

    def __iter__(self) -> Iterator[Any]:
        self._shares.clear()
        for whole in self._loader:
            for cut, share in self._dealer.cuts(find_batch_size(whole)):
                self._shares.append(share)
                yield slice_tensors(whole, cut)


def _obstacle_in(loader: Any, world_size: int, batch_size: int) -> str | None:
    """Say why another number of ranks could not take this loader's batches."""
    if type(loader) is DataLoaderDispatcher:
        return "the model is split over ranks" if getattr(loader, "submesh_tp", None) else None
    if type(loader) is not DataLoaderShard:
        is_plain = (
            is_indexed(loader) and not is_stateful(loader) and type(loader.batch_sampler) is BatchSampler
        )
        return (
            None
            if is_plain and type(loader.sampler) is DistributedSampler
            else "the script makes its own loader"
        )
    if not is_indexed(loader.base_dataloader) or is_stateful(loader.base_dataloader):
        return "each rank reads its own part of the data"
    batches = loader.batch_sampler
    if getattr(batches, "num_processes", 1) != world_size or not getattr(batches, "even_batches", True):
        return "the ranks do not take equal turns at the batches"
    if (
        type(inner := getattr(batches, "batch_sampler", batches)) is not BatchSampler
        or inner.batch_size != batch_size
    ):
        return "the script makes its own batches"
    return None


def _source_of(loader: Any) -> Any:
    return type(loader).__name__, length_of(getattr(loader, "dataset", None))
