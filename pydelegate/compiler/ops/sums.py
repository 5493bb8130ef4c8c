"""Adds two 8-bit tensors with a convolution, where the DPU's own addition is turned off."""

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Conv, Merge
from pydelegate.compiler.ir.values import INT8_MAX, INT8_MIN, Quant
from pydelegate.compiler.ir.views import View, like, new_view
from pydelegate.compiler.lower.basics import copy, weighted_sum
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.quantize.scales import ERROR_BUDGET
from pydelegate.compiler.refusals import FIELDS_FIT
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.npu.elements import ATOM_BYTES, INT8

_MOST_CHANNELS = 128  # of one convolution, whose weights grow with their square

ADD_BY_CONVOLUTION = Strategy(
    "add-by-convolution",
    "Two tensors lie side by side, and a 1x1 convolution adds them. It serves only where `add` is turned off.",
    Proof.COMBINED,
    "The task is an ordinary convolution.",
)
STRATEGIES = (ADD_BY_CONVOLUTION,)


def added_by_convolution(
    layers: LayerList, operands: tuple[View, View], quants: tuple[Quant, Quant, Quant], signs: tuple[int, int]
) -> View:
    """Return the sum of two views of one shape. `quants` are theirs and the result's."""
    (first, second), (one, other, result) = operands, quants
    counts, unit = _whole_weights(np.array([one.scale, other.scale]) / result.scale)
    counts, output = counts * signs, like(first)
    with layers.using(ADD_BY_CONVOLUTION):
        for start in range(0, first.channels, _MOST_CHANNELS):
            channels = min(_MOST_CHANNELS, first.channels - start)
            both = _side_by_side(layers, first.channel_range(start, channels), second.channel_range(start, channels))
            matrix = np.hstack([count * np.eye(channels, both.channels // 2, dtype=int) for count in counts])
            bias = -int(counts @ (one.zero, other.zero))
            weights, post = weighted_sum(matrix[:, None, None, :], unit, (0, result.zero), INT8, bias)
            layers.add(Conv(both, output.channel_range(start, channels), weights, post))
    return output


def _whole_weights(gains: NDArray[np.float64]) -> tuple[NDArray[np.int64], float]:
    """Return the two 8-bit weights whose ratio is nearest to that of the gains, and what a count of them is worth."""
    counts = np.rint(np.arange(1, INT8_MAX + 1)[:, None] * gains / gains.max()).astype(np.int64)
    units = gains.sum() / counts.sum(axis=1)
    errors = np.abs(counts * units[:, None] - gains).sum(axis=1) * (INT8_MAX - INT8_MIN)
    if errors.min() > ERROR_BUDGET:
        raise FIELDS_FIT.error(f"no two 8-bit weights are near enough to a ratio of {gains[0] / gains[1]:g}")
    return counts[errors.argmin()], float(units[errors.argmin()])


def _side_by_side(layers: LayerList, first: View, second: View) -> View:
    """Join the channels of two views, each padded to whole atoms. Their producers write in place if they can."""
    both = new_view(first.height, first.width, 2 * first.atoms * first.lanes, INT8)
    size = first.atoms * both.surface * ATOM_BYTES
    for index, source in enumerate((first, second)):
        part = both.channel_range(index * first.atoms * first.lanes, source.channels)
        fills_its_storage = (source.offset, source.surface, source.storage.size) == (0, both.surface, size)
        merge = Merge(source.storage, both.storage, part.offset, None if index else size)
        copy(layers, source, part, merge if fills_its_storage else None)
    return both
