"""Copies tensors from GPUs into a pinned buffer, beside the training's own work.

A copy that runs beside the training is checked: the GPU sums the tensor's bytes at the save, in the training's stream,
and the CPU sums the copy. That catches every writer, a replayed CUDA graph included.
"""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from elaunch.checkpoint.backend import say
from elaunch.checkpoint.storage import on_thread

_PORTABLE = 1  # the memory is pinned for all devices
_CAPTURE_MODE_RELAXED = 2
_ROW_WORDS = 1024
_ROW_BYTES = 8 * _ROW_WORDS


def pin(owner: object, memory: mmap.mmap, address: int, device: str) -> None:
    """Pin mapped memory for as long as `owner` lives. If that fails, copies into it are only slower."""
    runtime, pid = sys.modules["torch"].cuda.cudart(), os.getpid()

    def call(function: Callable[..., Any], *arguments: int) -> int:
        enter_thread(device)
        return int(function(address, *arguments))

    def unpin(_: object) -> None:
        if os.getpid() == pid:
            on_thread(lambda: call(runtime.cudaHostUnregister)).result()

    # A failed call leaves an error behind, which its thread's next kernel would raise.
    if error := on_thread(lambda: call(runtime.cudaHostRegister, len(memory), _PORTABLE)).result():
        _say_unpinned(error)
    else:
        weakref.finalize(owner, unpin, memory).atexit = False


@functools.cache
def _say_unpinned(error: int) -> None:
    say(
        f"the memory for checkpoints cannot be pinned (CUDA error {error}), so saves stall training for longer"
    )


def enter_thread(device: str) -> None:
    """Keep this thread's calls from making a context on GPU 0, and from spoiling another's capture of a graph."""
    sys.modules["torch"].cuda.set_device(device)
    if not sys.modules["torch"].version.hip:
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class DeviceCopy:
    """Queues one save's work on one GPU. Call `now` and `sum` first, then `begin_later`, `later`, and `end`."""

    def __init__(self, device: str) -> None:
        self._torch = torch = sys.modules["torch"]
        self._device, self._stream, self._side = (
            device,
            torch.cuda.current_stream(device),
            _side_stream(device),
        )
        self._began = self._event(self._stream)
        self._sums: list[Any] = []
        self._sum_sizes: list[int] = []
        self._wanted_at: Any = None

    def now(self, tensor: Any, target: memoryview) -> None:
        """Copy in the training's stream, so that all later work there waits for it."""
        self._on_host(tensor, target).copy_(tensor, non_blocking=True)

    def sum(self, tensor: Any) -> int:
        """Sum a contiguous tensor's bytes by rows and by columns, and return the result's place in `results`."""
        data = tensor.view(-1).view(self._torch.uint8)
        whole = len(data) - len(data) % _ROW_BYTES
        words = data[:whole].view(self._torch.int64).view(-1, _ROW_WORDS)
        parts = [words.sum(1).view(data.dtype), words.sum(0).view(data.dtype)]
        self._sums += [*parts, data[whole:]] if whole < len(data) else parts
        self._sum_sizes.append(whole // _ROW_WORDS + _ROW_BYTES + len(data) - whole)
        return len(self._sum_sizes) - 1

    def begin_later(self) -> None:
        self._sums = [self._torch.cat(self._sums)] if self._sums else []
        self._released = self._event(self._stream)
        self._side.wait_event(self._released)

    def later(self, copies: list[tuple[Any, memoryview]]) -> None:
        with self._torch.cuda.stream(self._side):
            for tensor, target in copies:
                self._on_host(tensor, target).copy_(tensor, non_blocking=True)
                # The script may free it, as it does gradients. If memory runs out, the allocator waits for the copy.
                tensor.record_stream(self._side)

    def end(self) -> None:
        self._done = self._event(self._side)

    def hold_training(self) -> None:
        """Have the work that the script queues from now on wait for the copies. The script itself goes on."""
        if self._wanted_at is None and not self._torch.cuda.is_current_stream_capturing():
            stream = self._torch.cuda.current_stream(self._device)
            self._wanted_at = self._event(stream)
            stream.wait_event(self._done)

    def wait(self) -> None:
        self._done.synchronize()

    def results(self) -> list[bytes]:
        """Return the sums. Call it after `wait`, on a thread other than the training's."""
        with self._torch.cuda.stream(self._side):
            data = b"".join(each.cpu().numpy().tobytes() for each in self._sums)
        found, start = [], 0
        for size in self._sum_sizes:
            found.append(data[start : (start := start + size)])
        return found

    def stall_s(self) -> float:
        """Return for how long the training's stream has been held up. Call it after `wait`."""
        stall_ms = self._began.elapsed_time(self._released)
        if self._wanted_at is not None and self._wanted_at.query():
            stall_ms += max(0.0, self._wanted_at.elapsed_time(self._done))
        return float(stall_ms / 1000)

    def _event(self, stream: Any) -> Any:
        return stream.record_event(self._torch.cuda.Event(enable_timing=True, blocking=True))

    def _on_host(self, tensor: Any, target: memoryview) -> Any:
        return self._torch.frombuffer(target, dtype=tensor.dtype).view(tensor.shape)


def can_sum(address: int) -> bool:
    return address % 8 == 0


def sums_of(copy: memoryview) -> bytes:
    """Return what `DeviceCopy.sum` gives for a tensor with these bytes."""
    import numpy as np

    whole = len(copy) - len(copy) % _ROW_BYTES
    words = np.frombuffer(copy[:whole], np.int64).reshape(-1, _ROW_WORDS)
    return bytes(words.sum(1).tobytes() + words.sum(0).tobytes() + copy[whole:])


@functools.cache
def _side_stream(device: str) -> Any:
    return sys.modules["torch"].cuda.Stream(device)
