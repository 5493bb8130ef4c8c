"""A product with constant weights. `matmul.py` reads it from FULLY_CONNECTED and BATCH_MATMUL."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layout import Factor, Layout, extent, positions
from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.ir.views import Pair, View, surface_pixels
from pydelegate.compiler.lower.basics import copied
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.weighted import Geometry, Weighted
from pydelegate.compiler.refusals import Rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.npu.alignment import round_up

DENSE = Strategy(
    "fully-connected",
    "A 1x1 convolution whose pixels are the rows; after a flattening reshape, one whose kernel covers the map.",
    Proof.BOARD,
    "Published matrix products, and Mesa's board tests. The covering kernel is in the vendor's streams.",
)
DEPTH_FITS = Rule(
    "A fully connected layer sums at most 65520 values, or 128 KiB from a map of up to 31 by 31.",
    "Pool before it, or narrow the layer before it.",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(Weighted):
    def geometry(self, builder: Builder, node: Node) -> Geometry:
        kernels, *_, depth = self.filter.values.shape
        if depth == node.source.size and (flattened := self._flattened(builder, node)):
            return flattened
        if round_up(depth, node.source.element.lanes) > builder.chip.max_depth:
            raise DEPTH_FITS.error(f"it reads {depth} values")
        source, rows = builder.in_rows(node.source, depth)
        size, layout = (source.height, source.width), Layout.of([*rows, Factor(kernels, 1, in_lanes=True)])
        return Geometry([source], size, (*size, kernels), layout, strategies=(DENSE,))

    def _flattened(self, builder: Builder, node: Node) -> Geometry | None:
        """Read a flattened map where it lies, in whatever order, by moving the weights. Returns None if that fails."""
        layout, element = builder.placed(node.source).layout, node.source.element
        in_lanes = [factor for factor in layout.factors if factor.in_lanes]
        channels = extent(in_lanes)
        pixels = node.source.size // math.prod(factor.size for factor in in_lanes)
        if (
            pixels == 1
            or pixels * channels > node.source.size
            or extent(f for f in layout.factors if not f.in_lanes) > pixels
        ):
            return None
        kernel = _covering_kernel(pixels, builder.chip.max_kernel)
        depth, surface = round_up(channels, element.lanes), surface_pixels(pixels)
        largest = builder.chip.buffer_bytes // 3  # two kernels and their input share the buffer
        if kernel and (depth > builder.chip.max_depth or pixels * depth * element.bytes > largest):
            return None
        # Without a kernel, the pixels that pad a surface are read too, and a zero weight does not cancel every float.
        if not kernel and (surface * depth > builder.chip.max_depth or (element.is_float and surface > pixels)):
            return None
        source = builder.laid_out(node.source, Layout(layout.factors), (*(kernel or (1, pixels)), channels))
        places = positions(f if f.in_lanes else f._replace(stride=f.stride * channels) for f in layout.factors)
        order, kernels = np.argsort(places), len(self.filter.values)

        def arrange(values: NDArray[Any]) -> NDArray[Any]:
            values = values[..., order].reshape(kernels, source.height, source.width, channels)
            return values if kernel else self._by_surface(values, source)

        if kernel:
            read = source
        else:  # all of the map's atoms, back to back, pass for the channels of one pixel
            read = source if source.surface == surface else copied(builder, source)
            read = read._replace(height=1, width=1, line=1, surface=1, channels=surface * depth)
        return Geometry([read], (1, 1), (1, 1, kernels), Layout.plain((kernels,)), arrange, strategies=(DENSE,))

    def _by_surface(self, values: NDArray[Any], source: View) -> NDArray[Any]:
        kernels, surface = len(values), surface_pixels(source.pixels)
        padded = np.full((kernels, surface, source.atoms * source.lanes), self.filter.zero, values.dtype)
        padded[:, : source.pixels, : source.channels] = values[:, 0]
        return (
            padded.reshape(kernels, surface, source.atoms, source.lanes)
            .transpose(0, 2, 1, 3)
            .reshape(kernels, 1, 1, -1)
        )


def _covering_kernel(pixels: int, longest_side: int) -> Pair | None:
    """Return the squarest kernel with so many taps, if its sides fit their fields."""
    rows = next(rows for rows in range(math.isqrt(pixels), 0, -1) if pixels % rows == 0)
    return (rows, pixels // rows) if pixels // rows <= longest_side else None
