"""Lets a function's workers map the caller's shared-memory tensors, so that their writes reach the caller."""

import importlib
import os
import sys
from typing import Any


def reduce_if_shared(value: Any) -> Any:
    """Returns how to pickle a tensor's storage by reference if it is in shared memory, or else None.

    torch's own way lends a descriptor to one process once, and ours must serve every rank in every round.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.TypedStorage | torch.UntypedStorage):
        return None
    if isinstance(value, torch.UntypedStorage):
        return _reduce_storage(value)
    if not _reduce_storage(value._untyped_storage):
        return None
    return importlib.import_module("torch.multiprocessing.reductions").reduce_typed_storage(value)


def _reduce_storage(storage: Any) -> Any:
    if storage.device.type != "cpu" or not storage.is_shared() or not storage.nbytes():
        return None
    if storage.filename:
        return _map_file, (os.path.abspath(storage.filename), storage.nbytes())
    try:
        fd = storage._get_shared_fd()
    except RuntimeError:
        raise ValueError("a tensor is shared by name; use torch's sharing strategy file_descriptor") from None
    # A file that is mapped privately has no descriptor, and a copy of it is no different.
    return (_map_descriptor, (f"/proc/{os.getpid()}/fd/{fd}", storage.nbytes())) if fd >= 0 else None


def _map_file(path: str, size_bytes: int) -> Any:
    return importlib.import_module("torch").UntypedStorage.from_file(path, True, size_bytes)


def _map_descriptor(path: str, size_bytes: int) -> Any:
    with open(path, "r+b") as file:
        return importlib.import_module("torch").UntypedStorage._new_shared_fd_cpu(file.fileno(), size_bytes)
