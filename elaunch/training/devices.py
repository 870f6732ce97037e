"""Says where in this process the tensors of a checkpoint belong, so that they are loaded straight there."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from elaunch.checkpoint.loading import Stored
from elaunch.training.saver import LARGE_BYTES


class Devices:
    """Pairs the devices of the rank that saved with this rank's, in order, for each type such as "cuda"."""

    def __init__(self, own: Iterable[str]) -> None:
        self._own, self._saved = set(own), set[str]()

    def note_saved(self, saved: Iterable[str]) -> None:
        self._saved.update(saved)

    def of(self, saved: str) -> str:
        kind = saved.partition(":")[0]
        theirs, own = (
            sorted(filter(lambda each: each.startswith(kind), found), key=_index)
            for found in (self._saved, self._own)
        )
        if saved in theirs and len(theirs) == len(own):
            return own[theirs.index(saved)]
        return own[0] if own else kind


def choose_rooms(
    stored: list[Stored], devices: Devices, live: dict[str, Any], belongs_on_device: Callable[[str], bool]
) -> list[Any]:
    """Return what to load each array into: the script's own tensor of that name, a new one on its GPU, or None.

    The script's tensors are used only if the checkpoint has them all, so that one of another model changes nothing.
    """
    devices.note_saved(each.device for each in stored)
    large = {each.name: each for each in stored if each.size >= LARGE_BYTES}
    live = {name: each for name, each in live.items() if each.nbytes >= LARGE_BYTES and each.is_contiguous()}
    # A tied weight is stored under one of its names.
    fitting = {
        name: each
        for name, each in live.items()
        if name in large and (large[name].dtype, large[name].shape) == (each.dtype, each.shape)
    }
    if {each.data_ptr() for each in fitting.values()} != {each.data_ptr() for each in live.values()}:
        fitting = {}

    def room(array: Stored) -> Any:
        if large.get(array.name) is not array:
            return None
        if array.name in fitting:
            return fitting[array.name].detach()
        if array.device.startswith("cuda") and belongs_on_device(array.name):
            torch = sys.modules["torch"]
            if torch.cuda.is_available():
                return torch.empty(array.shape, dtype=array.dtype, device=devices.of(array.device))
        return None

    return list(map(room, stored))


def _index(device: str) -> int:
    return int(device.partition(":")[2] or 0)
