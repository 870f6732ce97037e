"""Notices the calls by which a module, as it is imported, takes in something that belongs to one worker."""

from __future__ import annotations

import os
import sys

from . import surroundings
from .interception import Patches
from .randomness import UnseededGenerators
from .resources import read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Its folder only holds generated code, under names that depend on nothing else. Older torch always imports it.
_MAY_SHARE_A_FOLDER = "torch.distributed.nn.jit.instantiator"
# They only build paths under /proc with it, to see which files this kernel has.
_MAY_READ_THE_PID = ("psutil._pslinux",)
_GPU_CALLS = ("_cuda_getDeviceCount", "_cuda_init", "_xpu_getDeviceCount", "_xpu_init")


class ImportProbes:
    """`report(reason, certain)` is called from within the import. `--preload` overrules what is not certain."""

    def __init__(self, on_read: Callable[[bytes], None], report: Callable[[str, bool], None]) -> None:
        self.unseeded = UnseededGenerators()
        self._on_read, self._report = on_read, report
        self._patches = Patches()

    def install(self) -> None:
        """Call it again after each import, for the modules that have come since."""
        wrap = self._patches.wrap
        wrap(type(os.environ), "__getitem__", self._read_variable)
        wrap(os, "getcwd", self._read_folder)
        wrap(os, "getpid", self._read_pid)
        wrap(sys.modules.get("tempfile"), "mkdtemp", self._make_folder)
        for call in _GPU_CALLS:
            wrap(sys.modules.get("torch._C"), call, self._ask_for_gpus)
        self.unseeded.install(self._patches)

    def remove(self) -> None:
        self._patches.remove()
        self.unseeded.find_numpys()

    def _read_variable(self, call: Any, environment: object, key: Any) -> Any:
        """The per-worker ones are unset in a template, so walking the environment does not come here for them."""
        if isinstance(key, (str, bytes)):
            self._on_read(os.fsencode(key))
        return call(environment, key)

    def _read_folder(self, call: Any) -> Any:
        self._on_read(surroundings.FOLDER)
        return call()

    def _read_pid(self, call: Any) -> Any:
        """Code that speaks of forks keeps the id in order to notice one."""
        caller = sys._getframe(2)
        path, module = caller.f_code.co_filename, caller.f_globals.get("__name__")
        if surroundings.is_package(path) and module not in _MAY_READ_THE_PID and b"fork" not in read(path):
            self._report("reads the process id", False)
        return call()

    def _ask_for_gpus(self, call: Any) -> Any:
        self._report("touches a GPU", True)
        return call()

    def _make_folder(self, call: Any, *arguments: Any, **options: Any) -> Any:
        if not surroundings.is_importing(_MAY_SHARE_A_FOLDER):
            self._report("makes a temporary folder", False)
        return call(*arguments, **options)
