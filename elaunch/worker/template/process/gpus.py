"""Keeps a template off every GPU, and notices a module that asks for one.

The drivers read their variables with `getenv`, so those are changed there alone, and `os.environ` stays true. A
driver that has been asked remembers that it found no GPU, so such a process must never be forked into a worker.
"""

from __future__ import annotations

import ctypes
import os

_NO_DEVICES = {
    b"CUDA_VISIBLE_DEVICES": b"-1",
    b"HIP_VISIBLE_DEVICES": b"-1",
    b"ROCR_VISIBLE_DEVICES": b"",
    b"ZE_AFFINITY_MASK": b"9999",  # an empty mask selects every device
}
_CUDA_ERROR_NOT_INITIALIZED = 3

_putenv, _unsetenv = os.putenv, os.unsetenv
_dl_iterate_phdr = ctypes.PyDLL(None).dl_iterate_phdr
# This callback returns `dlpi_adds`, which is never 0, and so ends the iteration as its result.
_read_load_count = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))(lambda info: info[4])
_drivers: dict[int, ctypes.CDLL | None] = {}  # by the count of libraries that had been loaded


def hide() -> None:
    """Hides the GPUs until `show()`, whatever a module or a replayed change puts into `os.environ`."""

    def putenv(name: bytes, value: bytes) -> None:
        _putenv(name, _NO_DEVICES.get(os.fsencode(name), value))

    def unsetenv(name: bytes) -> None:
        if os.fsencode(name) not in _NO_DEVICES:
            _unsetenv(name)

    vars(os).update(putenv=putenv, unsetenv=unsetenv)
    for name, value in _NO_DEVICES.items():
        _putenv(name, value)


def show() -> None:
    vars(os).update(putenv=_putenv, unsetenv=_unsetenv)
    for name in _NO_DEVICES:
        if (value := vars(os.environ)["_data"].get(name)) is None:
            _unsetenv(name)
        else:
            _putenv(name, value)


def driver_was_started() -> bool:
    # Before `cuInit`, every other call of the CUDA driver says so, and does nothing.
    driver = _loaded_driver()
    return bool(
        driver and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED
    )


def forks_lose_the_gpus(devices: dict[str, str]) -> bool:
    """Tries CUDA in a fork, to find a failed `cuInit` that left no trace. It makes no context, so takes no memory."""
    if not (driver := _loaded_driver()) or not os.path.exists("/dev/nvidiactl"):
        return False
    if (pid := os.fork()) == 0:
        try:
            show()
            os.environ.update(devices)
            wanted = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
            os._exit(wanted and driver.cuInit(0) != 0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] != 0


def _loaded_driver() -> ctypes.CDLL | None:
    # Looking for a library that is not loaded searches the disk, which is too slow to do after every import.
    if (loads := _libraries_loaded()) not in _drivers:
        try:
            _drivers[loads] = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        except OSError:
            _drivers[loads] = None
    return _drivers[loads]


def _libraries_loaded() -> int:
    """Returns a count that rises whenever a shared library is loaded."""
    return int(_dl_iterate_phdr(_read_load_count, None))
