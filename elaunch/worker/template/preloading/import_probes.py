"""Notices the calls by which a module, as it is imported, takes in something that belongs to one worker."""

from __future__ import annotations

import os
import sys

from ..hints import Any, Callable
from ..interception import Patches
from ..process import surroundings
from ..process.randomness import UnseededGenerators
from ..process.resources import read
from . import effects

# Its folder only holds generated code, under names that depend on nothing else. Older torch always imports it.
_MAY_SHARE_A_FOLDER = "torch.distributed.nn.jit.instantiator"
# They use it to try out the system, with a path under /proc or a semaphore, and keep nothing.
_MAY_READ_THE_PID = ("psutil._pslinux", "joblib._multiprocessing_helpers")
# They ask their `TemporaryDirectory` for its name at each use, so each worker can have a new one.
_MAY_GET_A_NEW_FOLDER = ("wandb.sdk.data_types._private", "wandb.sdk.artifacts.artifact")
_GPU_CALLS = ("_cuda_getDeviceCount", "_cuda_init", "_xpu_getDeviceCount", "_xpu_init")


class ImportProbes:
    """Calls `report(reason, certain)` from within such an import. `--preload` overrules what is not certain."""

    def __init__(
        self,
        on_read: Callable[[bytes], None],
        on_value: Callable[[object, Any], None],
        on_effect: Callable[[Any], None],
        report: Callable[[str, bool], None],
    ) -> None:
        self.unseeded = UnseededGenerators()
        self._on_read, self._on_value, self._on_effect, self._report = on_read, on_value, on_effect, report

    def install(self, patches: Patches) -> None:
        """Wraps the functions that have been imported so far. Call it again after each import."""
        wrap = patches.wrap
        wrap(type(os.environ), "__getitem__", self._read_variable)
        wrap(os, "getcwd", self._read_folder)
        wrap(os, "getpid", self._read_pid)
        wrap(sys.modules.get("tempfile"), "mkdtemp", self._make_folder)
        wrap(getattr(sys.modules.get("tempfile"), "TemporaryDirectory", None), "__init__", self._hold_folder)
        for call in _GPU_CALLS:
            wrap(sys.modules.get("torch._C"), call, self._ask_for_gpus)
        self.unseeded.install(patches)

    def _read_variable(self, call: Any, environment: object, key: Any) -> Any:
        # Per-worker variables are unset in a template, so walking the environment does not come here for them.
        if isinstance(key, (str, bytes)):
            self._on_read(os.fsencode(key))
        self._on_value(key, value := call(environment, key))
        return value

    def _read_folder(self, call: Any) -> Any:
        self._on_read(surroundings.FOLDER)
        return call()

    def _read_pid(self, call: Any) -> Any:
        """Reports a package that reads the process id, unless its code speaks of forks, which it wants to notice."""
        caller = sys._getframe(2)
        path, module = caller.f_code.co_filename, caller.f_globals.get("__name__")
        if surroundings.is_package(path) and module not in _MAY_READ_THE_PID and b"fork" not in read(path):
            self._report("reads the process id", False)
        return call()

    def _ask_for_gpus(self, call: Any) -> Any:
        self._report("touches a GPU", True)
        return call()

    def _hold_folder(self, call: Any, folder: Any, *arguments: Any, **options: Any) -> None:
        if sys._getframe(2).f_globals.get("__name__") in _MAY_GET_A_NEW_FOLDER:
            self._on_effect(effects.Call(call, folder, *arguments, **options))
        else:
            call(folder, *arguments, **options)

    def _make_folder(self, call: Any, *arguments: Any, **options: Any) -> Any:
        if not surroundings.is_importing(_MAY_SHARE_A_FOLDER):
            self._report("makes a temporary folder", False)
        return call(*arguments, **options)
