"""A user's array or tensor as flat host memory: the same memory where possible, else a staged copy."""

import functools
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from elaunch import arrays
from elaunch.errors import ConfigError

Flat = npt.NDArray[Any]


class HostArray:
    """Offers an array as `flat`, which is contiguous and native-endian. After writing to it, call `write_back`."""

    __slots__ = ("_staged", "dtype_name", "flat", "original", "shape")

    def __init__(self, array: Any, *, reads: bool = True, writes: bool = False, widen: bool = False) -> None:
        """`widen` turns floats of under 32 bits into float32, so that a reduction rounds only once."""
        self.original = array
        self._staged: Any = None
        if isinstance(array, np.ndarray | np.generic):
            self._from_numpy(array, writes, widen)
        elif arrays.is_tensor(array):
            self._from_torch(sys.modules["torch"], array.detach(), reads, writes, widen)
        else:
            raise TypeError(f"expected a numpy array or a torch tensor, not {type(array).__name__}")

    def _from_numpy(self, array: Any, writes: bool, widen: bool) -> None:
        if writes and (not array.flags.writeable or isinstance(array, np.generic)):
            raise ConfigError(
                "the array is read-only, and the result goes into it. Pass np.array(x), a copy."
            )
        self.shape: tuple[int, ...] = array.shape
        self.dtype_name, dtype = _describe(array.dtype, widen)
        host = np.asarray(array, dtype, order="C")
        if host is not array and not np.may_share_memory(host, array):
            self._staged = host
        self.flat: Flat = host.reshape(-1)

    def _from_torch(self, torch: Any, tensor: Any, reads: bool, writes: bool, widen: bool) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.dtype == torch.complex32:
            raise TypeError(f"expected a dense tensor of plain numbers, not {tensor.layout} {tensor.dtype}")
        self.shape, self.dtype_name = tuple(tensor.shape), arrays.dtype_name(tensor)
        if writes and any(
            size > 1 and not step for size, step in zip(self.shape, tensor.stride(), strict=True)
        ):
            raise ConfigError("the tensor is expanded, and the result goes into it. Pass x.clone().")
        narrow = tensor.is_floating_point() and tensor.element_size() < 4
        dtype = torch.float32 if narrow and widen else tensor.dtype
        plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        if not plain or tensor.device.type != "cpu" or dtype != tensor.dtype:
            self._staged = arrays.empty(dtype, self.shape)
            tensor = self._staged.copy_(tensor) if reads else self._staged
        if narrow and not widen:  # numpy lacks most of these, and moving them needs only their bits
            tensor = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int8)
        self.flat = tensor.numpy().reshape(-1)

    def write_back(self) -> None:
        if self._staged is None:
            return
        if isinstance(self._staged, np.ndarray):
            self.original[...] = self._staged
        else:
            with sys.modules["torch"].inference_mode(self.original.is_inference()):
                self.original.detach().copy_(self._staged)

    def result(self, shape: tuple[int, ...], out: Any, widen: bool = False) -> "HostArray":
        """Returns room for a result: `out` if given, else a new array of this one's kind, dtype and device."""
        if out is None:
            like = self.original
            out = (
                np.empty(shape, like.dtype)
                if isinstance(like, np.ndarray | np.generic)
                else like.new_empty(shape)
            )
        result = HostArray(out, reads=False, writes=True, widen=widen)
        if (result.shape, result.dtype_name) != (shape, self.dtype_name):
            raise ConfigError(
                f"out is {result}, but the result is {self.dtype_name}{list(shape)}. Pass such an array."
            )
        return result

    def __str__(self) -> str:
        return f"{self.dtype_name}{list(self.shape)}"


@functools.lru_cache(maxsize=128)
def _describe(dtype: np.dtype[Any], widen: bool) -> tuple[str, np.dtype[Any]]:
    """Returns the dtype's name, and the dtype to work in."""
    if dtype.kind not in "biufc":
        raise TypeError(f"expected an array of numbers, not of {dtype}")
    return dtype.name, np.dtype(np.float32 if widen and dtype.name == "float16" else dtype.name)
