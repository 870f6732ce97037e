"""Fresh interpreters draw different numbers, unless a module seeds a generator. Forks must do the same."""

from __future__ import annotations

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import random
    from typing import Any
else:
    import _random as random

_WORDS = 624  # in the state of a Mersenne Twister, which both `random` and numpy's global generator are
_MAX_TWISTS = 256


class GlobalGenerators:
    """Tells a module that seeds one, which reseeding would undo, from one that only draws from it."""

    def __init__(self) -> None:
        self._seen: dict[str, Any] = {}

    def newly_seeded(self) -> str:
        """The generator that was seeded since the last call, if any."""
        before, self._seen = self._seen, _states()
        for name, state in self._seen.items():
            if before.get(name, state) != state and (name == "torch" or not _follows(before[name], state)):
                return name
        return ""


def _states() -> dict[str, Any]:
    states = {}
    if generator := _global_of("random", "_inst"):
        states["random"] = generator.getstate()[1][:_WORDS]
    if generator := _global_of("numpy.random.mtrand", "_rand"):
        states["numpy"] = tuple(_key_of(generator))
    if generator := _global_of("torch._C", "default_generator"):
        states["torch"] = generator.initial_seed()
    return states


def _key_of(generator: Any) -> Any:
    key = generator.get_state(legacy=False)["state"].get("key")
    return () if key is None else key.tolist()


def _follows(earlier: tuple[int, ...], later: tuple[int, ...]) -> bool:
    if len(earlier) != _WORDS:
        return False
    twister = random.Random()
    twister.setstate((*earlier, _WORDS))
    for _ in range(_MAX_TWISTS):
        twister.getrandbits(32 * _WORDS)
        if twister.getstate()[:_WORDS] == later:
            return True
    return False


def bit_generators_seeded_with(seeds: set[int]) -> list[Any]:
    """numpy makes them in C, where no probe sees more than the seed."""
    kind = _global_of("numpy.random.bit_generator", "BitGenerator")
    found = [thing for thing in gc.get_objects() if kind in type(thing).__mro__]
    return [one for one in found if any(getattr(one._seed_seq, "entropy", None) is seed for seed in seeds)]


def reseed(unseeded: list[Any], unseeded_numpy: list[Any]) -> None:
    """`random` reseeds its global generator after a fork by itself."""
    for generator in unseeded:
        generator.seed()
    for generator in unseeded_numpy:
        generator.__init__()
    if generator := _global_of("numpy.random.mtrand", "_rand"):
        generator.seed(memoryview(os.urandom(32)).cast("I").tolist())
    if generator := _global_of("torch._C", "default_generator"):
        generator.seed()
    if process := _global_of("multiprocessing.process", "_current_process"):
        process.authkey = os.urandom(32)


def _global_of(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
