"""Fresh interpreters draw different numbers, unless something seeds a generator. Forks must do the same."""

from __future__ import annotations

import gc
import sys

from . import surroundings

TYPE_CHECKING = False
if TYPE_CHECKING:
    import random
    from typing import Any

    from ..interception import Patches
else:
    import _random as random

_WORDS = 624  # in the state of a Mersenne Twister, which both `random` and numpy's global generator are
_MAX_TWISTS = 256
_HOMES = {
    "random": ("random", "_inst"),
    "numpy": ("numpy.random.mtrand", "_rand"),
    "torch": ("torch._C", "default_generator"),
}


def global_generator(name: str) -> Any:
    module, attribute = _HOMES[name]
    return getattr(sys.modules.get(module), attribute, None)


class GlobalGenerators:
    """Tells code that seeds one, which reseeding would undo, from code that only draws from it."""

    def __init__(self) -> None:
        self._seen = _seeds()

    def has_new_ones(self) -> bool:
        return any(name not in self._seen and global_generator(name) for name in _HOMES)

    def newly_seeded(self) -> list[str]:
        """Returns the generators that have been seeded since the last call. A great many draws look the same."""
        before, self._seen = self._seen, _seeds()
        return [
            name
            for name, state in self._seen.items()
            if before.get(name, state) != state and (name == "torch" or not _follows(before[name], state))
        ]


def position_of(name: str) -> object:
    """Returns a value that changes with every draw from that global generator."""
    if not (generator := global_generator(name)):
        return None
    if name == "numpy":
        state = generator.get_state(legacy=False)
        return _key_of(state), state["state"].get("pos"), state["has_gauss"]
    return generator.getstate() if name == "random" else generator.get_state().tolist()


def _seeds() -> dict[str, Any]:
    seeds = {}
    if generator := global_generator("random"):
        seeds["random"] = generator.getstate()[1][:_WORDS]
    if generator := global_generator("numpy"):
        seeds["numpy"] = _key_of(generator.get_state(legacy=False))
    if generator := global_generator("torch"):
        seeds["torch"] = generator.initial_seed()
    return seeds


def _key_of(state: Any) -> bytes:
    key = state["state"].get("key")
    return b"" if key is None else bytes(key.data)


def _follows(earlier: Any, later: Any) -> bool:
    if type(earlier) is bytes:
        earlier, later = (tuple(memoryview(key).cast("I")) for key in (earlier, later))
    if len(earlier) != _WORDS:
        return False
    twister = random.Random()
    twister.setstate((*earlier, _WORDS))
    for _ in range(_MAX_TWISTS):
        twister.getrandbits(32 * _WORDS)
        if twister.getstate()[:_WORDS] == later:
            return True
    return False


def reseed_global(name: str) -> None:
    if not (generator := global_generator(name)):
        return
    generator.seed()
    if name == "numpy":
        # A new generator stands at another place in its key than a seeded one, and `datasets` takes a seed from there.
        generator._bit_generator.__init__()


class UnseededGenerators:
    """Tracks each `random.Random`, and each of numpy's bit generators, that took its seed from the system."""

    def __init__(self) -> None:
        self._pythons: dict[int, Any] = {}
        self._numpys: list[Any] = []
        self._numpy_seeds: dict[int, int] = {}  # by id

    def install(self, patches: Patches) -> None:
        """Wraps the functions that have been imported so far. Call it again after each import."""
        patches.wrap(getattr(sys.modules.get("random"), "Random", None), "seed", self._seed)
        if not surroundings.is_importing("numpy.random"):  # whose global generator is dealt with apart
            patches.wrap(sys.modules.get("numpy.random.bit_generator"), "randbits", self._make_numpy_seed)

    def find_numpys(self) -> None:
        """Finds numpy's generators by their seeds, since it makes them in C, where no probe sees more."""
        if self._numpy_seeds:
            kind = sys.modules["numpy.random.bit_generator"].BitGenerator
            found = [thing for thing in gc.get_objects() if kind in type(thing).__mro__]
            seeds, self._numpy_seeds = self._numpy_seeds, {}
            self._numpys += [one for one in found if id(getattr(one._seed_seq, "entropy", None)) in seeds]

    def reseed_pythons(self) -> None:
        for generator in list(self._pythons.values()):
            generator.seed()

    def reseed_numpys(self) -> None:
        for generator in self._numpys:
            if generator._seed_seq is not None:  # or `RandomState.seed()` has been called since
                generator.__init__()

    def _seed(self, call: Any, generator: Any, a: object = None, *arguments: Any, **options: Any) -> Any:
        self._pythons.pop(id(generator), None)
        if a is None:
            self._pythons[id(generator)] = generator
        return call(generator, a, *arguments, **options)

    def _make_numpy_seed(self, call: Any, bits: int) -> Any:
        seed = call(bits)
        self._numpy_seeds[id(seed)] = seed
        return seed
