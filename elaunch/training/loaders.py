"""Looks after the loaders of a `steps()` loop, including those that it was not given, such as an evaluation's."""

import gc
import inspect
import operator
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from elaunch.training import own_generators, reach
from elaunch.training.sampler import ElasticSampler

_LOADER, _ITERATOR = "DataLoader", "_BaseDataLoaderIter"
_STREAM = "torch.utils.data.dataset.IterableDataset"


class Search:
    """Finds the process's loaders and their iterators. `variables` may hold some that `gc` hides."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self._found = list(map(weakref.ref, _instances(_kinds(_LOADER, _ITERATOR), variables)))
        self._references = list(map(sys.getrefcount, _kinds(_ITERATOR)))

    def loaders(self) -> list[Any]:
        kinds = _kinds(_LOADER)
        return [each() for each in self._found if type(each()) in kinds]

    def iterators_now(self, variables: Iterable[Any]) -> list[Any]:
        """A search takes long, so it is repeated only if an iterator may have been made since."""
        is_same = self._references == list(map(sys.getrefcount, _kinds(_ITERATOR)))
        found, kinds = [each() for each in self._found], _kinds(_ITERATOR)
        if is_same and all(each is not None for each in found):
            return [each for each in found if type(each) in kinds]
        return _instances(kinds, variables)


def detach_persistent(loaders: list[Any]) -> None:
    """Give each loader with persistent workers a generator for its workers' seeds alone.

    Such a loader draws them on its first pass only, and so would draw once more after each restart.
    """
    for each in loaders:
        own, torch = vars(each), sys.modules["torch"]
        if own.get("persistent_workers") and own.get("_iterator") is None:
            if (shared := own.get("generator")) is None:
                each.generator = torch.Generator().manual_seed(torch.initial_seed())
            else:
                each.generator = torch.Generator(shared.device).set_state(shared.get_state())


def obstacles(loaders: list[Any], given: list[Any]) -> Iterator[str]:
    """Say what may keep these loaders from resuming exactly. `given` has those whose position is saved."""
    for each in loaders:
        own, is_given = vars(each), any(each is other for other in given)
        name = f"the loader of {type(own.get('dataset')).__name__}"
        if own.get("num_workers", 0) > 1 and not own.get("in_order", True):
            yield f"a restart will not be exact: {name} gives its batches out of order."
        if isinstance(own.get("batch_sampler"), ElasticSampler):
            continue
        if own.get("persistent_workers") or (is_given and own.get("num_workers")):
            yield (
                f"a restart is exact only if {name} draws no random numbers in its workers, whose generators cannot be "
                f"saved. {'Give it an ElasticSampler' if is_given else 'Turn persistent workers off'}."
            )
        if is_given and any(map(_forgets_its_order, (each.sampler, each.batch_sampler))):
            yield (
                f"a restart will not be exact: the sampler in {name} shuffles, and has no state_dict. "
                "Use shuffle=True, or an ElasticSampler."
            )


def unsaved_positions(given: list[Any], named: dict[str, Any], search: Search) -> Iterator[str]:
    """Name the loaders and iterators that the script reads across steps, and that a restart would begin again."""
    variables = list(named.values())
    for name, each in named.items():
        if type(each) is GeneratorType and _keeps_its_own_place(each):
            yield (
                f"a restart is exact only if {name} keeps nothing from one item to the next, since a Python generator "
                "begins again. Choose the samples by the step, as ElasticSampler does, or pass a StatefulDataLoader "
                "to steps()."
            )
    saved, held = {id(each._iterator) for each in given}, set(map(id, variables))
    for each in search.iterators_now(variables):
        own = vars(each)
        sampler = own.get("_index_sampler")
        if id(each) in saved or isinstance(sampler, ElasticSampler) or own.get("_shutdown"):
            continue
        # A loader with persistent workers keeps its iterator, even if an evaluation has left it half read.
        is_in_use = id(each) in held or not own.get("_persistent_workers")
        if is_in_use and 0 < own.get("_num_yielded", 0) < operator.length_hint(sampler, sys.maxsize):
            yield (
                f"a restart will not be exact unless the script skips the used batches: the loader of "
                f"{type(own['_dataset']).__name__} is read across steps, and its position is not saved. Give it an "
                "ElasticSampler, or pass a StatefulDataLoader to steps()."
            )


def _keeps_its_own_place(generator: "GeneratorType[Any, Any, Any]") -> bool:
    """Return whether this is an unfinished generator of the script or a stream, and takes its items from no loader."""
    if not generator.gi_frame or inspect.getgeneratorstate(generator) != inspect.GEN_SUSPENDED:
        return False
    kinds = [type(each) for each in reach.used_by(generator)]
    is_stream = any(_STREAM in reach.lineage(each) for each in kinds)
    if not (is_stream or reach.is_scripts(generator.gi_frame.f_globals.get("__name__"))):
        return False
    return not any(
        each is ElasticSampler
        or reach.LOADER in (names := reach.lineage(each))
        or (_STREAM in names and hasattr(each, "state_dict"))
        for each in kinds
    )


def _forgets_its_order(sampler: Any) -> bool:
    if hasattr(sampler, "state_dict") or type(sampler).__module__.startswith("torchdata."):
        return False
    own = [path for path in own_generators.find({"": sampler}) if "sampler" not in path]
    return bool(own) or (type(sampler).__module__.startswith("torch.") and "Random" in type(sampler).__name__)


def _kinds(*names: str) -> list[type]:
    """Return these classes of torch's loaders with their subclasses, if the script has imported them."""
    module = sys.modules.get("torch.utils.data.dataloader")
    kinds = [getattr(module, name) for name in names if module]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    return kinds


def _instances(kinds: list[type], variables: Iterable[Any]) -> list[Any]:
    found = [*gc.get_referrers(*kinds), *variables] if kinds else []  # An instance refers to its class.
    return list({id(each): each for each in found if type(each) in kinds}.values())
