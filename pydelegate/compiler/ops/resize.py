"""The two resizes. Like TFLite's kernels, they work on the stored bytes."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Conv, Unpool
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import Floats, Image, Quant, Value
from pydelegate.compiler.ir.views import View, new_view
from pydelegate.compiler.lower import float16
from pydelegate.compiler.lower.basics import copied, copy, fill_with_pixel, weighted_sum
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.refusals import FEW_PIECES, MAX_PIECES, OnlyInTheMiddle, rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Operation

_FIXED_ONE = 1024
_MAX_MATRIX_SIDE = 2048  # 8 MiB of weights
# For even and odd outputs: the first input, counted from the replicated border, and the weights in quarters.
_HALF_PIXEL_TAPS = ((0, [1, 3]), (1, [3, 1]))
_CORNER_TAPS = ((0, [4]), (0, [2, 2]))


REPEATING_COPIES = Strategy(
    "repeating-copies",
    "One strided copy for each place in the pattern of a nearest resize.",
    Proof.VENDOR,
    "The vendor's copies with read and write notches.",
)
UNPOOLING = Strategy(
    "unpooling",
    "The DPU repeats each pixel and each row of a nearest resize by 2, with all surfaces as the rows of one.",
    Proof.VENDOR,
    "The vendor's nearest resize, which takes one surface at a time.",
    otherwise="repeating-copies",
)
INTERLEAVED = Strategy(
    "interleaved-pixels",
    "Depthwise tasks each write every n-th pixel of a bilinear resize.",
    Proof.VENDOR,
    "The vendor's bilinear resize by 2.",
    otherwise="resize-by-matrices",
)
BY_MATRICES = Strategy(
    "resize-by-matrices",
    "Any other bilinear resize is a product with a constant matrix for each axis, in half precision.",
    Proof.COMBINED,
    "Published board results for the products, and the vendor's transposes.",
)


@dataclass(frozen=True)
class Resize(Operator):
    bilinear: bool
    align_corners: bool
    half_pixel_centers: bool
    fixed_point: bool  # TFLite's int8 kernel counts positions in 1024ths, which drift along a row

    @property
    def moves_only(self) -> bool:
        return not self.bilinear

    def lower(self, builder: Builder, node: Node) -> None:
        before, after, source = Image.of(node.source.shape), Image.of(node.output.shape), builder.image(node.source)
        if before == after:
            builder.assign(node.output, source)
        elif before.height == before.width == 1 or (self.bilinear and self._doubles(builder, before, after)):
            builder.expect(before.batch)
            for image, result in zip(
                source.items(before.batch), builder.result(node.output).items(before.batch), strict=True
            ):
                if image.pixels == 1:
                    fill_with_pixel(builder, result, image)
                else:
                    _double(builder, image, result, self.half_pixel_centers)
        elif self.bilinear:
            with builder.using(BY_MATRICES):
                self._by_matrices(builder, node)
        else:
            builder.assign(node.output, self._nearest(builder, source, before, after))

    def _doubles(self, builder: Builder, before: Image, after: Image) -> bool:
        doubles = after.size == (2 * before.height, 2 * before.width) and not self.align_corners
        return doubles and builder.allows(INTERLEAVED)

    def _by_matrices(self, builder: Builder, node: Node) -> None:
        """Resize each axis in turn: move it into the lanes, and multiply by a matrix with two weights in each row."""
        value = node.source
        for axis in (2, 1):
            order = Order((0, 3, 3 - axis), (axis,))
            view = builder.arranged(value, order)
            view = view if view.element.is_float else float16.widened(builder, view)
            view = float16.mixed(builder, view, self._weights(view.channels, node.output.shape[axis]), linear())
            value = Value((*value.shape[:axis], view.channels, *value.shape[axis + 1 :]), view.element, Quant())
            builder.assign(value, view, order)
        builder.assign(
            node.output, view if node.output.element.is_float else float16.narrowed(builder, view, 1, 0), order
        )

    def _weights(self, size: int, outputs: int) -> Floats:
        corners = int(self.align_corners and outputs > 1)
        scale, centre = (size - corners) / (outputs - corners), self.half_pixel_centers / 2
        if self.fixed_point:
            scale = ((size - corners) * _FIXED_ONE + (outputs - corners) // 2) // (outputs - corners) / _FIXED_ONE
        shift = math.floor(scale * centre * _FIXED_ONE) / _FIXED_ONE if self.fixed_point else scale * centre
        places = np.clip(np.arange(outputs) * scale + shift - centre, 0, size - 1)
        weights: Floats = np.maximum(1 - np.abs(places[:, None] - np.arange(size)), 0)
        return weights

    def _nearest_indices(self, size: int, outputs: int) -> NDArray[np.intp]:
        """Return the input that each output copies, in the float32 arithmetic of TFLite's reference kernel."""
        corners = int(self.align_corners and outputs > 1)
        scale = np.float32(size - corners) / np.float32(outputs - corners)
        positions = (np.arange(outputs, dtype=np.float32) + np.float32(self.half_pixel_centers / 2)) * scale
        return np.minimum(np.floor(positions.astype(np.float64) + self.align_corners / 2), size - 1).astype(np.intp)

    def _nearest(self, builder: Builder, source: View, before: Image, after: Image) -> View:
        rows, columns = map(self._nearest_indices, before.size, after.size)

        def by_copies() -> View:
            with builder.using(REPEATING_COPIES):
                wider = _gather(builder, source, before.width, columns, 1)
                return _gather(builder, wider, before.height, rows, after.width)

        factor = max(int(np.count_nonzero(columns == 0)), 1)
        repeats = all(np.array_equal(indices, np.arange(len(indices)) // factor) for indices in (rows, columns))
        is_whole = after.size == (factor * before.height, factor * before.width)
        fits = factor * before.width <= min(builder.chip.max_dpu_size, builder.chip.max_notch)
        doubles = factor > 1 and factor.bit_count() == 1 and repeats and (is_whole or before.batch == 1)
        if doubles and fits and builder.allows(UNPOOLING):
            return builder.cheapest(by_copies, lambda: _unpooled(builder, source, factor, after))
        return by_copies()


def _unpooled(builder: Builder, source: View, factor: int, after: Image) -> View:
    """Resize by a power of two, and cut off the last rows and columns if the result has fewer."""
    with builder.using(UNPOOLING):
        for _ in range(factor.bit_length() - 1):
            doubled = new_view(2 * source.height, 2 * source.width, source.channels, source.element)
            builder.add(Unpool(source, doubled))
            source = doubled
        wanted = source.window(0, 0, after.batch * after.height, after.width)
        return source if wanted == source else copied(builder, wanted)


def _gather(builder: Builder, source: View, size: int, indices: NDArray[np.intp], block: int) -> View:
    """Resize one axis, whose elements are runs of `block` pixels. One copy serves each place in the pattern."""
    if np.array_equal(indices, np.arange(size)):
        return source
    if size < len(indices) < 2 * size and np.array_equal(indices, np.arange(len(indices)) // 2):
        # A doubling that is cut short has no period, but the whole one does.
        doubled = _gather(builder, source, size, np.arange(2 * size) // 2, block)
        doubled = doubled.reshaped(source.pixels // (size * block), 2 * size * block)
        return copied(builder, doubled.window(0, 0, doubled.height, len(indices) * block))
    periods = math.gcd(size, len(indices))
    pattern = indices.reshape(periods, -1) - np.arange(periods)[:, None] * (size // periods)
    if (pattern != pattern[0]).any() or pattern.max() >= size // periods:
        periods, pattern = 1, indices[None]
    if pattern.shape[1] > MAX_PIECES // 2:
        raise FEW_PIECES.error(f"resizing {size} to {len(indices)} takes {pattern.shape[1]} pieces along one axis")
    width = size // periods * block
    source = source.reshaped(source.height * source.width // width, width)
    output = new_view(source.height, pattern.shape[1] * block, source.channels, source.element)
    for place, index in enumerate(pattern[0].tolist()):
        copy(
            builder,
            source.window(0, index * block, source.height, block),
            output.window(0, place * block, source.height, block),
        )
    return output


def _double(builder: Builder, source: View, output: View, half_pixel: bool) -> None:
    """Replicate the border, then let four depthwise tasks each make one pixel of every 2x2 block."""
    height, width, lead = source.height, source.width, int(half_pixel)
    padded = new_view(height + lead + 1, width + lead + 1, source.channels, source.element)
    copy(builder, source, padded.window(lead, lead, height, width))
    for edge, border in [(height - 1, height + lead), (0, 0)][: 1 + lead]:
        copy(builder, source.rows(edge, 1), padded.window(border, lead, 1, width))
    for edge, border in [(width + lead - 1, width + lead), (1, 0)][: 1 + lead]:
        copy(builder, padded.window(0, edge, padded.height, 1), padded.window(0, border, padded.height, 1))

    taps = list(enumerate(_HALF_PIXEL_TAPS if half_pixel else _CORNER_TAPS))
    for (row, (top, down)), (column, (left, across)) in itertools.product(taps, taps):
        kernel = np.broadcast_to(np.outer(down, across)[None, :, :, None], (source.channels, len(down), len(across), 1))
        weights, post = weighted_sum(kernel, 1 / 16, (0, 0), source.element)
        window = padded.window(top, left, height + len(down) - 1, width + len(across) - 1)
        every_other = output.window(row, column, height, width)._replace(line=2 * output.line, column_pitch=2)
        most = builder.chip.max_interleaved_channels or source.channels
        for first in range(0, source.channels, most):
            count = min(most, source.channels - first)
            read, written = window.channel_range(first, count), every_other.channel_range(first, count)
            builder.add(Conv(read, written, weights, post, depthwise=True, first_channel=first), INTERLEAVED)


def _read(op: Operation) -> Resize:
    corners, centres = (bool(op.attributes.get(name)) for name in ("align_corners", "half_pixel_centers"))
    return Resize(op.op == "RESIZE_BILINEAR", corners, centres, op.output.dtype == "int8")


@rule(advice=OnlyInTheMiddle("Resize by 2, or use the nearest neighbour."))
def bilinear_fits(op: Operation) -> str | None:
    """A bilinear resize doubles both sides without align_corners, or has sides of at most 2048."""
    before, after = op.input(0).shape[1:3], op.output.shape[1:3]
    doubles = after == (2 * before[0], 2 * before[1]) and not _read(op).align_corners
    return None if doubles or max(*before, *after) <= _MAX_MATRIX_SIDE else f"it resizes {before} to {after}"


SUPPORTS = (
    Support(
        ("RESIZE_NEAREST_NEIGHBOR",),
        _read,
        0,
        "By a power of two, one task for each doubling. Otherwise strided copies, along the rows and then down the "
        "columns.",
        (UNPOOLING, REPEATING_COPIES),
        (FEW_PIECES,),
    ),
    Support(
        ("RESIZE_BILINEAR",),
        _read,
        2,
        "By 2, four depthwise tasks that interleave their pixels; from 1x1, a broadcast; otherwise two matrix "
        "products.",
        (INTERLEAVED, BY_MATRICES),
        (bilinear_fits,),
    ),
)
