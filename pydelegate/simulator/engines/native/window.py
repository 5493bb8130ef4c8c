"""Describes the padded copy of its input that a tile reads from scratch memory."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pydelegate.npu.alignment import round_up
from pydelegate.npu.description import Cube, InputConverter
from pydelegate.npu.elements import ATOM_BYTES
from pydelegate.simulator.engines.native.fields import CACHE_LINE, Declined, StructFields
from pydelegate.simulator.engines.native.tiling import RowsColumns, Tiling
from pydelegate.simulator.engines.reference.windows import convert_input

# The simulator's limits count multiplications. Copying a window that is mostly gaps must not outweigh them.
# Any bound would do that; this one still admits the NPU's largest dilation, 32 on both axes.
MAX_PIXELS_PER_TAP = 1024


@dataclass(frozen=True)
class InputWindow:
    kernel: RowsColumns
    stride: RowsColumns
    padding: RowsColumns
    pad_values: RowsColumns
    dilation: RowsColumns = (1, 1)
    upsampling: RowsColumns = (1, 1)

    @property
    def receptive_field(self) -> RowsColumns:
        rows, columns = ((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilation, strict=True))
        return rows, columns

    @property
    def halo(self) -> RowsColumns:
        return (self.receptive_field[0] - 1) // self.stride[0], (self.receptive_field[1] - 1) // self.stride[1]

    def fields(self, features: Cube, tiling: Tiling, pixel_stride: int, bias: int = 0) -> StructFields:
        """Describe the window to the kernels. `pixel_stride` is the bytes of a pixel in the copy."""
        rows = (tiling.rows - 1) * self.stride[0] + self.receptive_field[0]
        columns = (tiling.columns - 1) * self.stride[1] + self.receptive_field[1]
        if rows * columns > MAX_PIXELS_PER_TAP * tiling.rows * tiling.columns * math.prod(self.kernel):
            raise Declined
        line_stride = columns * pixel_stride
        # A packed image's last step reads up to three bytes too many. Surfaces that are an odd number of cache lines
        # apart fall into different sets.
        surface_stride = round_up(rows * line_stride + 3, CACHE_LINE) | CACHE_LINE
        even, odd = ((value + bias + 128) % 256 - 128 for value in self.pad_values)
        return {
            "stride": self.stride,
            "padding": self.padding,
            "upsampling": self.upsampling,
            "receptive_field": self.receptive_field,
            "pixel_bytes": features.pixel_bytes,
            "surfaces": len(features.surfaces),
            "pixel_stride": pixel_stride,
            "line_stride": line_stride,
            "surface_stride": surface_stride,
            "flip": -bias,
            "pads": ((even, odd) * (ATOM_BYTES // 2), (even,) * ATOM_BYTES),
        }


def converter_table(converter: InputConverter) -> NDArray[np.int8]:
    """Tabulate the input converter: for each channel, what each unsigned byte becomes."""
    return np.ascontiguousarray(convert_input(converter, np.arange(256, dtype=np.uint8)[:, None]).T, np.int8)
