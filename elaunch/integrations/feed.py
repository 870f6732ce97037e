"""Counts the batches that a training loop has used, and brings its loaders back to that place after a restart."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from elaunch.checkpoint import CheckpointError
from elaunch.integrations.batches import Batches, copy_of, is_indexed, without_history
from elaunch.integrations.loop import note_progress
from elaunch.integrations.plan import Plan
from elaunch.training import ElasticSampler, generators, trees
from elaunch.training.own_generators import OwnGenerators

# Loaders fetch one batch ahead, and may draw random numbers as they do. So the batch that was used last and the one
# after it are loaded again, with the generators as they were.
_REPEATED_FETCHES = 2


class Feed:
    """Keeps the place of a training loop in its data.

    A loader with indices skips batches unread, one with a `state_dict` is given its state, and any other is read again
    from the start of the epoch.
    """

    def __init__(self, plan: Plan, rank: int) -> None:
        self.epoch = self.used = 0
        self.skipped = 0  # how many of the used batches the loaders leave out by themselves
        self.skips = True  # false if the script's own code leaves the used batches out
        self.is_behind = False  # whether the loaders have yet to reach the place of a checkpoint
        self.has_state = False  # whether the loaders keep their own place
        self.origin = generators.capture()
        self.shares: deque[float] | None = None  # of the pieces that a dealing loader has made, in order
        self.share = 1.0
        self._plan, self._rank = plan, rank
        self._loaders: list[Any] = []
        self._saved: dict[str, Any] = {}
        self._at_start: dict[str, Any] = {}
        self._recent: deque[dict[str, Any]] = deque(maxlen=_REPEATED_FETCHES)
        self._last: list[tuple[Any, int]] = []
        self._others = self._follow_other_generators()

    def resume(self, epoch: int, used: int, saved: dict[str, Any] | None = None) -> None:
        """Set the place to return to. `saved` is what `capture` gave, if that is known."""
        self.epoch, self.used, self.is_behind, self._saved = epoch, used, True, saved or {}
        self.origin = self._saved.get("origin", self.origin)

    def watch(self, loaders: list[Any], rereads: bool = False) -> list[Any]:
        """Return the loaders to train with, in place of these. `rereads` rules out both short cuts."""
        self._loaders = [without_history(loader, self.origin, self._rank) for loader in loaders]
        self.has_state, self.shares = not rereads and all(map(is_stateful, loaders)), None
        for number, loader in enumerate(self._loaders):
            if isinstance(getattr(loader, "batch_sampler", None), ElasticSampler):
                raise CheckpointError(
                    "ElasticSampler follows the loop of steps(), and cannot follow a framework's. "
                    "Give the loader a batch_size instead: CheckpointCallback keeps the global batch by itself."
                )
            if not getattr(loader, "in_order", True) and loader.num_workers > 1:
                self._plan.say("a restart will not be exact: the loader gives its batches out of order.")
            if is_indexed(loader) and not (rereads or is_stateful(loader)):
                batches = Batches(loader.batch_sampler, self.origin, number, self._rank)
                self._loaders[number] = copy_of(loader, batch_sampler=batches)
            elif getattr(loader, "persistent_workers", False) and not self.has_state:
                self.warn_of_persistent_stream()
            elif self.has_state and getattr(loader, "num_workers", 0) > 0:
                self._plan.say(
                    "a restart is exact only if the data set draws no random numbers, or saves its generators in its "
                    "state_dict, since a stateful loader leaves out those of its workers."
                )
        self._others = self._follow_other_generators()
        return list(self._loaders)

    def warn_of_persistent_stream(self) -> None:
        self._plan.say(
            "a restart is exact only if the streamed data set draws no random numbers, since its workers "
            "keep their generators between epochs. Turn persistent workers off."
        )

    def for_evaluation(self, loader: Any) -> Any:
        """Return the loader to evaluate with, in place of this one."""
        steady = without_history(loader, self.origin, self._rank)
        if steady is loader:
            return steady
        if not is_indexed(steady):
            self.warn_of_persistent_stream()
            return steady
        return copy_of(steady, batch_sampler=_Repeating(steady.batch_sampler, self.origin, -1, self._rank))

    def begin(self, epoch: int) -> None:
        """Call this just before the epoch's iterator is made."""
        if not self.is_behind:
            self.epoch, self.used = epoch, 0
            self._recent.clear()
        elif "at_start" in self._saved:
            self._restore_own_generators(self._saved["at_start"])
            generators.restore(self._saved["at_start"]["global"])
        self._at_start = self._capture_generators()
        samplers = [getattr(loader, "batch_sampler", None) for loader in self._loaders]
        self.skipped = 0
        if not self.skips:
            self.skipped = self.used
        elif self.used and self.has_state and "states" in self._saved:
            self.skipped = self.used
            for loader, state in zip(self._loaders, self._saved["states"], strict=True):
                loader.load_state_dict(state)
            self._restore_other_generators(self._past_what_is_not_reread())
        elif all(isinstance(sampler, Batches) for sampler in samplers):
            self.skipped = max(0, self.used - _REPEATED_FETCHES - 1)
        for sampler in samplers:
            if isinstance(sampler, Batches):
                sampler.begin(self.epoch, self.skipped if self.skips else 0)

    def resume_between_epochs(self) -> None:
        """End the resume if the checkpoint fell between two epochs. Call this before the next one begins."""
        if self.is_behind and not self.used:
            self.is_behind = False
            if "at_start" in self._saved:
                self._restore_own_generators(self._saved["at_start"])

    def resume_at_end(self) -> None:
        """Restore the generators of a finished training, for what the script does next."""
        if self.used:
            self._restore_own_generators(self._saved)

    def end_epoch(self) -> None:
        self.epoch, self.used, self._last = self.epoch + 1, 0, []
        self._at_start = self._capture_generators()

    def fetch(self, iterator: Iterator[Any]) -> Any:
        before = generators.capture() | {"others": self._others.capture()}
        batch = next(iterator)
        if not self._recent:  # A pass may begin by making new generators.
            self._others.look(leaving=self._own_generators())
        self._recent.append(before)
        self._last = [(tensor, tensor._version) for tensor in _tensors(batch)]
        self.used += 1
        if self.shares is not None:
            self.share = self.shares.popleft()
        return batch

    def catch_up(self, iterator: Iterator[Any]) -> None:
        """Read up to the checkpoint's place. This draws from the generators, so restore them afterwards."""
        is_same_size = not (self._plan.is_resized or self._plan.has_new_batch)
        recent = self._saved.get("recent", []) if is_same_size else []
        wanted, self.used, self.is_behind = self.used, self.skipped, False
        try:
            while (left := wanted - self.used) > 0:
                if left <= len(recent):
                    generators.restore(recent[-left])
                    self._restore_other_generators(recent[-left].get("others", {}))
                note_progress()
                self.fetch(iterator)
        except StopIteration:
            self._plan.say(
                f"the resume is not exact: the data ended after {self.used} of the {wanted} batches that had been used."
            )
            return
        # Workers read ahead by a number of batches, which is another number of samples after a resize.
        is_same_place = is_same_size or not any(getattr(each, "num_workers", 0) for each in self._loaders)
        if is_same_place and not self._plan.has_new_batch and {"at_start", "own"} <= self._saved.keys():
            self._restore_own_generators(self._saved)  # An evaluation's loader may share them.
        if is_same_size and self._last and self._saved.get("digest") not in (None, self._digest()):
            self._plan.say(
                "the resume is not exact: the loader gave another batch than before the restart. The data have "
                "changed, or the data set or sampler has a state of its own."
            )

    def capture(self) -> dict[str, Any]:
        state = {"epoch": self.epoch, "used": self.used, "origin": self.origin, "at_start": self._at_start}
        now = self._capture_generators()
        if self.has_state:
            return state | {"states": [each.state_dict() for each in self._loaders], "others": now["others"]}
        state |= {"recent": list(self._recent), "digest": self._digest()}
        return state | {"own": now["own"], "others": now["others"]}

    def saved_generators(self) -> list[Any]:
        """Return the script's generators that the last `capture` has saved."""
        return [*self._own_generators(), *self._others.found.values()]

    def _follow_other_generators(self) -> OwnGenerators:
        """Data sets, transforms, collators and samplers may keep generators of any kind, under any name."""
        roots = {f"loader {number}": each for number, each in enumerate(self._loaders)}
        return OwnGenerators(lambda: roots, self._plan.say)

    def _capture_generators(self) -> dict[str, Any]:
        self._others.look(leaving=(own := self._own_generators()))
        states = [generator.get_state() for generator in own]
        return {"global": generators.capture(), "own": states, "others": self._others.capture()}

    def _restore_own_generators(self, captured: dict[str, Any]) -> None:
        for generator, state in zip(self._own_generators(), captured.get("own", ()), strict=False):
            generator.set_state(state)
        self._restore_other_generators(captured.get("others", {}))

    def _restore_other_generators(self, captured: dict[trees.Path, Any]) -> None:
        self._others.restore(captured, (self.epoch, self._rank) if self._plan.is_resized else None)

    def _past_what_is_not_reread(self) -> dict[trees.Path, Any]:
        """Return the saved generators of what a stateful loader does not go through again from the epoch's start."""
        datasets = {
            f"loader {number}": getattr(each, "dataset", None) for number, each in enumerate(self._loaders)
        }
        return {
            path: saved
            for path, saved in self._saved.get("others", {}).items()
            if path[1] == "collate_fn"
            or (
                path[1] == "dataset"
                and (
                    is_stateful(dataset := datasets.get(path[0])) or not isinstance(dataset, IterableDataset)
                )
            )
        }

    def _own_generators(self) -> list[Any]:
        """Find the torch generators of the loaders and their samplers, whose order is the same at any size."""
        found: dict[int, Any] = {}
        parts = [loader for loader in self._loaders if isinstance(loader, DataLoader)]
        while parts:
            part = parts.pop(0)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                found[id(generator)] = generator
            inner = (
                getattr(part, name, None) for name in ("batch_sampler", "sampler", "dataset", "_sampler")
            )
            parts += [each for each in inner if each is not None and each is not part]
        return list(found.values())

    def _digest(self) -> list[str | None] | None:
        """Hash the batch that was used last, unless the script has changed it in place."""
        if not self._last or any(tensor._version != version for tensor, version in self._last):
            return None
        return [trees.digest(tensor) for tensor, _ in self._last]


class _Repeating(Batches):
    """Gives the same batches and seeds in every pass."""

    def __iter__(self) -> Iterator[list[int]]:
        self.begin(0, 0)
        return super().__iter__()


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)
    elif torch.is_tensor(value) and not value.is_inference():
        yield value
