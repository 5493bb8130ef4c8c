"""Represents the structs of c/interface.h as dictionaries, with arrays in place of pointers."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pydelegate.npu.description import Cube
from pydelegate.npu.elements import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, Element
from pydelegate.simulator.engines.native._kernels import ffi, lib
from pydelegate.simulator.memory import Memory

StructFields = dict[str, Any]

CACHE_LINE = 64
ELEMENTS = {INT8: lib.INT8, INT32: lib.INT32, FLOAT16: lib.FLOAT16, BFLOAT16: lib.BFLOAT16, FLOAT32: lib.FLOAT32}


class Declined(Exception):
    """The kernels do not take this task after all."""


def aligned(values: ArrayLike, dtype: type[np.generic]) -> NDArray[Any]:
    """Make a contiguous copy that starts on a cache line. Integers wrap."""
    source = np.asarray(values)
    size = source.size * np.dtype(dtype).itemsize
    block = np.empty(size + CACHE_LINE, np.uint8)
    start = -block.ctypes.data % CACHE_LINE
    result = block[start : start + size].view(dtype).reshape(source.shape)
    result[...] = source
    return result


def cube_fields(memory: Memory, cube: Cube, element: Element) -> StructFields:
    return {
        "base": memory.view(cube.start, cube.stop - cube.start),
        "surfaces": np.array(cube.surfaces, np.int64) - cube.start,
        "line_stride": cube.line_stride,
        "pixel_stride": cube.pixel_stride,
        "count": len(cube.surfaces),
        "height": cube.height,
        "width": cube.width,
        "element": ELEMENTS[element],
    }


class Batch:
    """Holds operations that run in one call, and the arrays that they point into."""

    def __init__(self) -> None:
        self.arrays: dict[int, NDArray[Any]] = {}
        self.own_bytes = 0  # of the arrays that are not the NPU's memory
        self._initialisers: list[StructFields] = []

    def extend(self, operations: list[StructFields]) -> None:
        self._initialisers += self._with_pointers(operations, "operations")

    @cached_property
    def operations(self) -> Any:
        """Return the operations as a C array. Nothing can be added afterwards."""
        operations = ffi.new("Operation[]", self._initialisers)
        del self._initialisers
        return operations

    def _with_pointers(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: item if type(item) is int else self._with_pointers(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_pointers(item, name) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in self.arrays and name != "base":
            self.own_bytes += value.nbytes
        self.arrays[id(value)] = value
        return ffi.cast("void *", ffi.from_buffer(value))
