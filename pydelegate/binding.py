"""How the host hands a program its tensors: where each value lies in NPU memory, and what becomes of it on the way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.axes import Axis
from pydelegate.npu.elements import Element

BLOCK_ROW_LANES = 8
NO_TENSOR = -1  # the index of an alarm or of a head's array, which only the driver reads


@dataclass(frozen=True)
class HalfTable:
    """A function of one float16, which the host looks up in place of widening it."""

    function: Callable[[NDArray[np.float64]], NDArray[np.float64]] = field(repr=False)

    @cached_property
    def entries(self) -> NDArray[np.float32]:
        """The result for each float16, by its bits."""
        with np.errstate(all="ignore"):
            halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
            return self.function(halves.astype(np.float64)).astype(np.float32)


class Conversion(NamedTuple):
    """What the host does to values as it copies them, beyond storing uint8 less 128 and float32 as float16.

    Where one side is float and the other has 8 bits, `scale` and `zero` relate the floats to signed bytes. `table` then
    comes before dequantising or after quantising. It is indexed by a signed byte's bits, and holds a signed byte's.
    """

    table: bytes | None = None
    scale: float = 1.0
    zero: int = 0
    half_table: HalfTable | None = None  # only on the way out of the NPU


class Piece(NamedTuple):
    """A strided view of the host's tensor, and one with the same shape of a region, or of the head's memory."""

    start: int  # values into the tensor
    offset: int  # bytes into the region
    axes: tuple[Axis, ...]  # strides count values; the host's side is the `source`, for outputs too
    element: Element  # as it is stored
    conversion: Conversion = Conversion()

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)


class Features(NamedTuple):
    """What tasks read or write at the edge of a program.

    By default: surfaces of one 16-byte atom a pixel, `surface_stride` bytes apart, with rows back to back.
    Spare lanes of the last surface may hold anything in 8 bits, and must be zero in float16.

    `packed` (8-bit inputs only): plain bytes, rows `row_stride` bytes apart. The bytes between the end of a row
    and the next, and after the last, must hold `fill`.

    `blocks` (inputs only): a pixel of 16 channels for each 2x2 pixels, which is one atom in 8 bits and two in float16.
    Each half, BLOCK_ROW_LANES long, starts with the two pixels of one row. Every other lane must hold `fill`, and so
    must those past an odd last row or column.
    """

    offset: int
    rows: int
    columns: int
    channels: int
    element: Element
    surface_stride: int = 0
    packed: bool = False
    row_stride: int = 0
    fill: int = 0  # signed, as the NPU holds it
    blocks: bool = False


@dataclass(frozen=True)
class Binding:
    """One tensor of TFLite's. An output's pieces cover it exactly once."""

    tensor: int
    dtype: str  # on the host: "uint8", "int8", "int16" or "float32"
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    features: tuple[Features, ...]  # what the pieces lie in
    scale: float = 1.0  # of an int16 tensor. The pieces then treat its real values as those of a float32 tensor
    computed: tuple[Piece, ...] = ()  # further pieces of an output, which lie in the head's memory

    @property
    def size(self) -> int:
        return math.prod(self.shape)
