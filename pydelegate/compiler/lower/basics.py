"""Small lowerings that the others are made of: copies, fills, clamps and selections."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler import cost
from pydelegate.compiler.ir.layers import Affine, Conv, Elementwise, Merge, PostOps, SecondInput, Weights
from pydelegate.compiler.ir.values import ACTIVATION_RANGES, FULL_RANGE, Quant
from pydelegate.compiler.ir.views import Pair, View, like
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.quantize.scales import changes_no_byte, scale_pair
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Activation
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import INT8, INT16, Element

# After a convolution, Mesa addresses smaller second inputs in a way that nobody has explained.
FEWEST_COMBINED_PIXELS = 12
_ERASE = Affine(multiplier=0)
SELECT_CHANNELS = 256  # 64 KiB of weights, which two banks hold

COPY = Strategy(
    "copy",
    "The DPU alone copies a window of a tensor.",
    Proof.VENDOR,
    "The vendor's concatenations, pads and slices.",
)
RESCALE = Strategy(
    "rescale",
    "The DPU alone moves 8-bit values to another scale and zero point.",
    Proof.VENDOR,
    "The vendor's rescaling ReLU and concatenation.",
)
FILL = Strategy(
    "fill",
    "The DPU multiplies what memory holds by zero, and adds a constant.",
    Proof.VENDOR,
    "The vendor's pads, in 8 bits and in float16.",
)
CLAMP = Strategy(
    "clamp",
    "The DPU alone applies an activation's bounds.",
    Proof.COMBINED,
    "The vendor's streams have the upper bound, and float16, only after a convolution.",
)
SELECT = Strategy(
    "select",
    "A convolution whose weights are zeros and ones picks channels, or every n-th pixel.",
    Proof.VENDOR,
    "The vendor's concatenation of odd channel counts, and its channel shuffle.",
)
BROADCAST = Strategy(
    "broadcast",
    "The element-wise post-op takes one pixel for every pixel.",
    Proof.VENDOR,
    "The vendor's broadcast additions and multiplications.",
    otherwise="Copies that repeat the pixel",
)
MASK = Strategy(
    "mask",
    "The DPU multiplies the bytes of an atom's spare lanes by zero, and the others by one.",
    Proof.VENDOR,
    "The vendor's multiplication by a constant for each channel.",
)
STRATEGIES = (COPY, RESCALE, FILL, MASK, CLAMP, SELECT, BROADCAST)


def copy(layers: LayerList, source: View, output: View, merge: Merge | None = None) -> None:
    layers.add(Elementwise.copy(source, output, merge), COPY)


def copied(layers: LayerList, source: View) -> View:
    output = like(source)
    copy(layers, source, output)
    return output


def requantize(
    layers: LayerList, source: View, output: View, before: Quant, after: Quant, merge: Merge | None = None
) -> None:
    """Move 8-bit values to another scale. If that changes nothing it is a copy, which allocation may drop."""
    if changes_no_byte(before, after):
        copy(layers, source, output, merge)
    else:
        post = PostOps(INT8, Affine(-before.zero), scale=scale_pair(before.scale / after.scale), offset=after.zero)
        layers.add(Elementwise(source, output, post), RESCALE)


def fill(layers: LayerList, output: View, value: float) -> None:
    """Fill a view by multiplying it by zero and adding. Floats go as integers, since infinity times zero is NaN."""
    if output.element.is_float:
        value = int(np.array(value, output.element.dtype).view(np.int16))
        output = output.as_type(INT16 if value else INT8)
    layers.add(Elementwise(output, output, PostOps(output.element, _ERASE, Affine(value))), FILL)


def mask_lanes(layers: LayerList, surfaces: View, real: int, value: int = 0) -> None:
    """Set each surface's lanes from `real` on to `value`, which in float16 must be zero."""
    kept = np.tile(np.arange(INT8.lanes) < real * surfaces.element.bytes, surfaces.atoms).astype(np.int16)
    bn = Affine(np.where(kept, 0, value).astype(np.int32)) if value else None
    layers.add(
        Elementwise(surfaces.as_type(INT8), surfaces.as_type(INT8), PostOps(INT8, Affine(multiplier=kept), bn)), MASK
    )


def fill_spare_lanes(layers: LayerList, view: View, value: int = 0) -> None:
    if real := view.channels % view.lanes:
        mask_lanes(layers, view.channel_range(view.channels - real, real), real, value)


def broadcast(layers: LayerList, pixel: View) -> View:
    """Return a pixel with its channels back to back, as a broadcast reads them. It may need a copy."""
    return pixel if pixel.surface == 1 or pixel.atoms == 1 else copied(layers, pixel)


def fill_with_pixel(layers: LayerList, output: View, pixel: View) -> None:
    second = SecondInput(broadcast(layers, pixel).as_type(INT8), Combine.ADD, broadcast=True)
    output = output.as_type(INT8)
    layers.add(Elementwise(output, output, PostOps(INT8, _ERASE, second=second)), FILL, BROADCAST)


def pad_into(layers: LayerList, source: View, output: View, corner: Pair, value: float) -> None:
    """Copy `source` to `corner` of `output`, and fill the rest."""
    top, left = corner
    bottom, right = top + source.height, left + source.width
    borders = [
        (0, 0, top, output.width),
        (bottom, 0, output.height - bottom, output.width),
        (top, 0, source.height, left),
        (top, right, source.height, output.width - right),
    ]
    areas = [output.window(*border) for border in borders if border[2] and border[3]]
    if cost.pass_ms(output, layers.target) < sum(cost.pass_ms(area, layers.target) for area in areas):
        areas = [output]
    for area in areas:
        fill(layers, area, value)
    copy(layers, source, output.window(top, left, source.height, source.width))


def clamped(layers: LayerList, source: View, quant: Quant, activation: Activation) -> View:
    """Apply an activation in tasks of its own, unless saturation to 8 bits has already done so."""
    element, posts = source.element, []
    if element.is_float and activation != Activation.NONE:
        low, high = ACTIVATION_RANGES[activation]
        if low:  # the DPU clamps only at zero; shifted there and back in one task, small values keep their bits
            posts = [
                PostOps(element, Affine(-low, relu=True), Affine(low)),
                PostOps(element, Affine(-high, -1.0, relu=True), Affine(high, -1.0)),
            ]
        else:
            posts = [PostOps(element, None, Affine(relu=True, limit=None if high == math.inf else high))]
    elif not element.is_float and (bounds := quant.bounds(activation)) != FULL_RANGE:
        posts = [PostOps(element, Affine(-bounds[0]), Affine(relu=True, limit=bounds[1] - bounds[0]), offset=bounds[0])]
    for post in posts:
        layers.add(Elementwise(source, source := like(source), post), CLAMP)
    return source


def weighted_sum(
    weights: NDArray[Any], scale: float, zeros: Pair, element: Element, bias: int = 0
) -> tuple[Weights, PostOps]:
    """Return weights and post-ops for scale·(Σ w·(x - input zero) + bias) + output zero, for small whole weights."""
    if element.is_float:
        return Weights.of(weights.astype(np.float16)), linear(scale, np.zeros(len(weights), np.float32))
    addends = bias - zeros[0] * weights.reshape(len(weights), -1).sum(axis=1, dtype=np.int32)
    return Weights.of(weights.astype(np.int8)), PostOps(
        element, Affine(addends), scale=scale_pair(scale), offset=zeros[1]
    )


def select(
    layers: LayerList, source: View, output: View, indices: NDArray[Any], zero: int = 0, stride: Pair = (1, 1)
) -> None:
    """Set output channel k to source channel indices[k], or to `zero` where that is negative."""
    first = int(indices[indices >= 0].min()) // source.lanes * source.lanes
    source, indices = source.channel_range(first, int(indices.max()) + 1 - first), indices - first
    depthwise = np.array_equal(indices, np.arange(source.channels))
    if depthwise and stride == (1, 1):
        copy(layers, source.window(0, 0, output.height, output.width), output)
    elif not depthwise and output.channels > SELECT_CHANNELS:
        # In pieces, so that the weights do not grow with the square of the channels.
        for start in range(0, output.channels, SELECT_CHANNELS):
            part = indices[start : start + SELECT_CHANNELS]
            if part.max() < 0:
                fill(layers, output.channel_range(start, len(part)), zero)
            else:
                select(layers, source, output.channel_range(start, len(part)), part, zero, stride)
    else:
        matrix = np.ones((len(indices), 1), np.int8) if depthwise else indices[:, None] == np.arange(source.channels)
        weights, post = weighted_sum(matrix[:, None, None, :], 1.0, (zero, zero), source.element)
        layers.add(Conv(source, output, weights, post, depthwise, stride=stride, pad_value=zero), SELECT)


def selection_bytes(indices: NDArray[Any], element: Element) -> int:
    """Return about how many bytes of weights `select` makes for these indices."""
    pieces = np.split(indices, range(SELECT_CHANNELS, len(indices), SELECT_CHANNELS))
    spans = (len(piece) * (np.ptp(piece[piece >= 0]) + 1) for piece in pieces if piece.max() >= 0)
    return int(sum(spans)) * element.bytes
