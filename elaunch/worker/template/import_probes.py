"""Notices the calls by which a module, as it is imported, takes in something that belongs to one worker."""

from __future__ import annotations

import os
import sys

from . import surroundings
from .randomness import bit_generators_seeded_with
from .resources import read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Its folder only holds generated code, under names that depend on nothing else. Older torch always imports it.
_MAY_SHARE_A_FOLDER = "torch.distributed.nn.jit.instantiator"


class ImportProbes:
    """`report(reason, certain)` is called from within the import. `--preload` overrules what is not certain."""

    def __init__(self, is_per_worker: Callable[[str], bool], report: Callable[[str, bool], None]) -> None:
        self.unseeded: dict[int, Any] = {}  # each `random.Random` that took its seed from the system
        self.unseeded_numpy: list[Any] = []  # and each of numpy's bit generators
        self._numpy_seeds: set[int] = set()
        self._is_per_worker, self._report = is_per_worker, report
        self._installed: dict[str, tuple[Any, str, Any]] = {}
        self._active = False

    def install(self) -> None:
        """Call it again after each import, for the modules that have come since."""
        self._active = True
        self._probe("os", "_Environ.__getitem__", self._read_variable)
        self._probe("os", "getpid", self._read_pid)
        self._probe("random", "Random.seed", self._seed)
        self._probe("tempfile", "mkdtemp", self._make_folder)
        for call in ("_cuda_getDeviceCount", "_cuda_init", "_xpu_getDeviceCount", "_xpu_init"):
            self._probe("torch._C", call, self._ask_for_gpus)
        if not _is_importing("numpy.random"):  # whose global generator is reseeded anyway
            self._probe("numpy.random.bit_generator", "randbits", keep=self._numpy_seeds.add)

    def remove(self) -> None:
        """A probe that a module has copied with `from … import` stays there, and only passes calls on."""
        self._active = False
        while self._installed:
            setattr(*self._installed.popitem()[1])
        if self._numpy_seeds:
            self.unseeded_numpy += bit_generators_seeded_with(self._numpy_seeds)
            self._numpy_seeds.clear()

    def _probe(self, module: str, path: str, notice: Any = None, keep: Any = None) -> None:
        if path in self._installed:
            return
        holder, _, name = path.rpartition(".")
        owner = getattr(sys.modules.get(module), holder, None) if holder else sys.modules.get(module)
        if (original := getattr(owner, name, None)) is None:
            return

        def probe(*arguments: Any, **options: Any) -> Any:
            if self._active and notice:
                notice(*arguments, *options.values())
            result = original(*arguments, **options)
            if self._active and keep:
                keep(result)
            return result

        probe.__name__ = probe.__qualname__ = name
        self._installed[path] = (owner, name, original)
        setattr(owner, name, probe)

    def _read_variable(self, _: object, key: object) -> None:
        """These variables are unset in a template, so walking the environment does not come here for them."""
        if isinstance(key, (str, bytes)) and self._is_per_worker(name := os.fsdecode(key)):
            self._report(f"reads {name}", True)

    def _read_pid(self) -> None:
        """Code that speaks of forks keeps the id in order to notice one."""
        caller = sys._getframe(2).f_code.co_filename
        if surroundings.is_package(caller) and b"fork" not in read(caller):
            self._report("reads the process id", False)

    def _seed(self, generator: object, seed: object = None, *_: object) -> None:
        self.unseeded.pop(id(generator), None)
        if seed is None:
            self.unseeded[id(generator)] = generator

    def _ask_for_gpus(self, *_: object) -> None:
        self._report("touches a GPU", True)

    def _make_folder(self, *_: object) -> None:
        if not _is_importing(_MAY_SHARE_A_FOLDER):
            self._report("makes a temporary folder", False)


def _is_importing(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))
