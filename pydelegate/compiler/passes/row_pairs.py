"""Rewrites a thin convolution so that it takes neighbouring rows for more channels.

The MAC array works on 32 channels and two surfaces of kernels at a time, so a tensor of one surface leaves half of it
idle. With twice the line pitch, and one line as the surface pitch, the same bytes are a tensor of two surfaces and half
the height: the even rows and the odd rows. No data moves, and each result is the same sum as before.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pydelegate.compiler.ir.layers import Conv, Weights
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.modes import SHOWN_KERNELS
from pydelegate.compiler.passes.cut import ROWS, Sweep, cut_channels, cut_rows, own_weights, repeated_operands
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.npu.alignment import ceil_div
from pydelegate.npu.groups import CHANNEL_GROUP, DENSE_GROUP_ATOMS

ROW_PAIRS = Strategy(
    "row-pairs",
    "A convolution reads or writes the even and the odd rows of a thin tensor as two surfaces.",
    Proof.COMBINED,
    "The vendor's window mode and write notch. Boards have run surfaces that interleave, but only one pixel wide.",
    otherwise="convolution",
)
STRATEGIES = (ROW_PAIRS,)


def in_row_pairs(conv: Conv) -> Iterator[list[Conv]]:
    """Yield the ways to compute a dense layer with rows as surfaces, each as the layers that replace it."""
    if conv.depthwise or conv.dilation[0] > 1:
        return
    source, output, stride = conv.source, conv.output, conv.stride[0]
    is_thin = source.atoms == 1 and not source.packed and conv.kernel[0] > 1
    depths = [rows for rows in (2, 4) if is_thin and rows * source.lanes <= CHANNEL_GROUP and rows <= source.height]
    for depth in depths:
        # Each layer's windows must move by whole groups of rows, so it may make only every other row.
        period = ceil_div(depth, stride)
        if period * stride % depth == 0 and (period == 1 or (period == 2 and not conv.post.second)):
            yield _interleaved(conv, depth, period, 1, 0)
    # No capture shows a second input with a gap after each row.
    if output.atoms % DENSE_GROUP_ATOMS == 1 and not conv.post.second:
        whole = (output.atoms - 1) * output.lanes
        others = [cut_channels(conv, range(whole))] if whole else []
        last = cut_channels(conv, range(whole, output.channels))
        for depth in (depth for depth in (1, *depths) if 2 * stride % depth == 0):
            # Starting a row later may line the windows up with the source's groups.
            for first in range(min(depth, 2)):
                yield others + _interleaved(last, depth, 2, 2, first)


def _interleaved(conv: Conv, depth: int, period: int, together: int, first: int) -> list[Conv]:
    """Compute a layer from groups of `depth` source rows. Ordinary layers make the rows that are left at either end.

    From row `first` on, each layer makes `together` neighbouring rows of every `period`.
    """
    sweep = Sweep.of(conv, ROWS)
    grouped = sweep.inputs - sweep.inputs % depth
    reachable = sweep.outputs
    if grouped < sweep.inputs:
        reachable = min(reachable, (grouped + sweep.padding - sweep.field) // sweep.stride + 1)
    count = (reachable - first) // period
    if count < 1:
        return [conv]
    layers = [_phase(conv, depth, period, together, first + row, count) for row in range(0, period, together)]
    ends = (range(first), range(first + count * period, sweep.outputs))
    return layers + [cut_rows(conv, rows) for rows in ends if rows]


def _phase(conv: Conv, depth: int, period: int, together: int, first: int, count: int) -> Conv:
    """Return the layer that makes `together` rows of the output from `first` on, and so on every `period` rows."""
    source, stride, values = conv.source, conv.stride[0], own_weights(conv)
    kernels, rows, columns, channels = values.shape
    start, lead = divmod(first * stride - conv.padding[0], depth)
    height = ceil_div(lead + (together - 1) * stride + rows, depth)
    if height not in SHOWN_KERNELS and height + 1 in SHOWN_KERNELS:
        height += 1  # a blank row keeps to the sizes that boards have run

    room = conv.output.lanes if together > 1 else kernels
    lanes = source.lanes if depth > 1 else channels
    weights = np.full((together, room, height * depth, columns, lanes), conv.weights.zero, values.dtype)
    for row in range(together):
        top = lead + row * stride
        weights[row, :kernels, top : top + rows, :, :channels] = values
    weights = weights.reshape(together * room, height, depth, columns, lanes).transpose(0, 1, 3, 2, 4)

    skipped = max(start, 0)
    return replace(
        conv,
        source=_rows_as_surfaces(source, skipped * depth, source.height // depth - skipped, depth, depth),
        output=_rows_as_surfaces(conv.output, first, count, period, together),
        weights=Weights.of(weights.reshape(together * room, height, columns, -1), conv.weights.zero),
        post=repeated_operands(conv, together, room),
        stride=(period * stride // depth, conv.stride[1]),
        padding=(skipped - start, conv.padding[1]),
        first_channel=0,
    )


def _rows_as_surfaces(view: View, first: int, count: int, period: int, surfaces: int) -> View:
    """Return every `period`-th row from `first` on, with the rows that follow each as further surfaces."""
    rows = view.rows(first, count)._replace(line=period * view.line)
    return rows if surfaces == 1 else rows._replace(surface=view.line, channels=surfaces * view.lanes)
