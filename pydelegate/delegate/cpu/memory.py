"""Places the tensors that pass between segments. A tensor's memory is reused once its last reader has run."""

import bisect

import numpy as np
from numpy.typing import NDArray

from pydelegate._shim import ffi, lib
from pydelegate.delegate.context import Pointer
from pydelegate.delegate.cpu.sandbox import new_memory


class TensorPool:
    """Owns that memory, so it must outlive its use. Call `place` and `release` in the order of the segments."""

    def __init__(self) -> None:
        self._placed: dict[Pointer, NDArray[np.uint8]] = {}
        self._free: list[NDArray[np.uint8]] = []  # the smallest first

    def place(self, tensor: Pointer) -> None:
        fitting = bisect.bisect_left(self._free, tensor.bytes, key=len)
        reuse = fitting < len(self._free) and not is_persistent(tensor)
        self._placed[tensor] = self._free.pop(fitting) if reuse else new_memory(tensor.bytes)
        tensor.data = ffi.from_buffer(self._placed[tensor])

    def release(self, tensor: Pointer) -> None:
        if not is_persistent(tensor):
            bisect.insort(self._free, self._placed[tensor], key=len)


def is_persistent(tensor: Pointer) -> bool:
    """Whether a kernel expects the tensor to keep its contents, as one does that converts its weights only once."""
    return bool(tensor.allocation_type == lib.kTfLiteArenaRwPersistent)
