"""The types of number that the NPU reads, works in and writes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.modes import Precision

ATOM_BYTES = 16


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    name: str
    bits: int
    precision: Precision  # its code in the registers
    dtype: np.dtype[Any]  # holds one stored value; just its bits, where NumPy lacks the type
    is_float: bool = False

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def lanes(self) -> int:
        """The channels in one atom."""
        return 8 * ATOM_BYTES // self.bits

    def encode(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return values as they are stored. A bfloat16 is the upper half of a float32; the lower half is dropped."""
        if self.precision == Precision.BFLOAT16:
            return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(self.dtype)
        return np.asarray(values).astype(self.dtype)

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize


INT4 = Element("int4", 4, Precision.INT4, np.dtype(np.int8))  # two to a byte in memory
INT8 = Element("int8", 8, Precision.INT8, np.dtype(np.int8))
INT16 = Element("int16", 16, Precision.INT16, np.dtype(np.int16))
INT32 = Element("int32", 32, Precision.INT32, np.dtype(np.int32))
FLOAT16 = Element("float16", 16, Precision.FLOAT16, np.dtype(np.float16), is_float=True)
BFLOAT16 = Element("bfloat16", 16, Precision.BFLOAT16, np.dtype(np.uint16), is_float=True)
FLOAT32 = Element("float32", 32, Precision.FLOAT32, np.dtype(np.float32), is_float=True)
TFLOAT32 = Element("tf32", 32, Precision.TFLOAT32, np.dtype(np.float32), is_float=True)

BY_PRECISION: dict[int, Element] = {
    each.precision: each for each in (INT4, INT8, INT16, INT32, FLOAT16, BFLOAT16, FLOAT32, TFLOAT32)
}
