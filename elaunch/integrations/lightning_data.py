"""Keeps Lightning's batches, and their losses, as the job's first round had them."""

import copy
import sys
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from elaunch.integrations.batches import Dealer, DistributedBatches, copy_of, is_indexed, length_of
from elaunch.integrations.feed import is_stateful
from elaunch.integrations.loop import Patches, Plain
from elaunch.integrations.plan import Batch
from elaunch.integrations.progress import Progress


class LightningData:
    def __init__(self, trainer: Any, progress: Progress, patches: Patches) -> None:
        self._trainer, self._progress = trainer, progress
        self._plan, self._feed = progress.plan, progress.feed
        self._connector = sys.modules[type(trainer._data_connector).__module__]
        self._accumulation = trainer.accumulate_grad_batches
        self._given: list[Any] = []  # the training loaders, before Lightning has put its sampler in
        # Lightning replaces the sampler only if it trains on several devices, so the order depends on that.
        self.is_distributed = progress.first.get("is_distributed", False)
        self._has_place = self._has_new_loaders = False
        self._weight = 0  # of a piece that has all the samples, or 0 while the batches are Lightning's own
        patches.wrap(trainer._data_connector, "_prepare_dataloader", self._prepare_loader)
        patches.wrap(trainer.fit_loop, "_load_combined_loader_states", self._before_first_pass)
        patches.wrap(trainer.fit_loop, "setup_data", self._set_up)
        patches.wrap(trainer.strategy, "backward", self._backward)

    def _prepare_loader(self, plain: Plain, loader: Any, shuffle: bool, mode: str) -> Any:
        prepared = plain(loader, shuffle=shuffle, mode=mode)
        if mode != "train":
            return self._feed.for_evaluation(prepared)
        self._given.append(loader)
        return prepared

    def _before_first_pass(self, plain: Plain) -> None:
        """Lightning has prepared its training loaders, and is about to make their iterators."""
        trainer, plan, feed = self._trainer, self._plan, self._feed
        combined, (given, *others), self._given = trainer.fit_loop._combined_loader, self._given, []
        place = trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
        size = getattr(getattr(given, "batch_sampler", None), "batch_size", None) or 1
        obstacle = "there are several loaders" if others else self._obstacle_in(given)
        source = type(getattr(given, "sampler", None)).__name__, length_of(getattr(given, "dataset", None))
        asked = Batch(place["num_replicas"], size, self._accumulation)
        plan.choose_batch(asked, source, obstacle, trainer.lightning_module.automatic_optimization)
        if self._progress.first and not self._has_place:
            self._progress.find_place()
        self._has_place = True
        if plan.is_dealt:
            self._deal(given, Dealer(place["rank"], place["num_replicas"], plan.pieces))
        else:
            if self._weight:
                trainer.accumulate_grad_batches = self._accumulation
            self.is_distributed = trainer._accelerator_connector.is_distributed
            combined.flattened, self._weight = feed.watch(combined.flattened), 0
        self._has_new_loaders = True
        if not self._progress.first:
            plain()
        self.begin_epoch()

    def begin_epoch(self) -> None:
        epoch = self._feed.epoch if self._feed.is_behind else self._trainer.current_epoch
        for loader in self._trainer.fit_loop._combined_loader.flattened:
            self._connector._set_sampler_epoch(loader, epoch)
        self._feed.begin(epoch)

    def _obstacle_in(self, loader: Any) -> str | None:
        """Say why another number of ranks could not take this loader's batches."""
        if not is_indexed(loader) or is_stateful(loader):
            return "the loader decides which rank reads what"
        if any(type(each).__name__ == "GradientAccumulationScheduler" for each in self._trainer.callbacks):
            return "the accumulation changes between epochs"
        if type(loader.batch_sampler) is not BatchSampler:
            return "the script makes its own batches"
        is_ours = self._trainer._accelerator_connector.use_distributed_sampler
        if type(loader.sampler) is DistributedSampler or (
            is_ours and not isinstance(loader.sampler, DistributedSampler)
        ):
            return None
        return "the script's sampler decides which rank reads what"

    def _deal(self, given: Any, dealer: Dealer) -> None:
        trainer, first = self._trainer, self._plan.batch
        combined = trainer.fit_loop._combined_loader
        sampler, drops_last = given.sampler, given.batch_sampler.drop_last
        if self.is_distributed and not isinstance(sampler, DistributedSampler):
            sampler = self._connector._get_distributed_sampler(
                given, True, trainer.overfit_batches, num_replicas=1, rank=0
            )
        whole: Any = BatchSampler(sampler, first.size, drops_last)
        [loader] = combined.flattened = self._feed.watch(
            [copy_of(combined.flattened[0], sampler=sampler, batch_sampler=copy.copy(whole))]
        )
        if isinstance(sampler, DistributedSampler):
            whole = DistributedBatches(sampler, first.ranks, first.size, drops_last)
        loader.batch_sampler.deal(whole, dealer)
        self._feed.shares, self._weight = loader.batch_sampler.shares, dealer.ranks * dealer.pieces
        limit = trainer.limit_train_batches
        combined.limits = [
            dealer.pieces * (min(len(whole), limit) if isinstance(limit, int) else int(len(whole) * limit))
        ]
        trainer.accumulate_grad_batches = first.accumulation * dealer.pieces

    def _set_up(self, plain: Plain) -> None:
        plain()
        trainer, pieces = self._trainer, self._plan.pieces
        if self._has_new_loaders and pieces > 1 and trainer.val_check_batch:
            is_count = isinstance(trainer.val_check_interval, int)
            trainer.val_check_batch = pieces * (
                trainer.val_check_batch if is_count else max(1, trainer.val_check_batch // pieces)
            )
        self._has_new_loaders = False

    def _backward(self, plain: Plain, loss: Any, *arguments: Any, **options: Any) -> Any:
        """Weigh a piece's loss so that the ranks' mean is what the first round's would have been."""
        if self._weight:
            loss = loss * (self._feed.share * self._weight)
        return plain(loss, *arguments, **options)
