"""AVERAGE_POOL_2D, and means of an image, as depthwise convolutions, which run on both kernels and can rescale."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.ir.layers import Conv, leading_padding
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import Image, quant_of
from pydelegate.compiler.ir.views import Pair, View, new_view
from pydelegate.compiler.lower.basics import clamped, weighted_sum
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.refusals import FEW_PIECES, MAX_PIECES
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Activation, Operation
from pydelegate.npu.alignment import ceil_div

DIRECT_WINDOW = 15  # 64 channels of a larger window crowd the convolution buffer with weights
FINEST_TILED_RESULT = 20  # steps for one of the input's; past it, even 16 dithers leave over a step
_LEVEL_BUDGET = 0.7  # output steps that rounding between levels may cost, which keeps the result within one
_MAX_DITHERS_PER_AXIS = 4  # 16 tasks a level, and 4·7 averages still fit the next kernel

AVERAGE = Strategy(
    "average",
    "A depthwise convolution of ones, with one task for each count of padded pixels.",
    Proof.BOARD,
    "Depthwise tasks pass Mesa's board tests, and the vendor takes a mean in this way.",
)
TILED_MEAN = Strategy(
    "tiled-mean",
    "A window past 15 is averaged in tiles first.",
    Proof.COMBINED,
    "Strided depthwise tasks, each writing a window of one tensor.",
)


class _Run(NamedTuple):
    """Outputs along one axis whose windows hold the same number of real pixels."""

    first: int
    outputs: int
    start: int  # the first real pixel of the first window
    window: int


@dataclass(frozen=True)
class Average(Operator):
    """Averages the real pixels in each window."""

    window: Pair
    stride: Pair
    size: Pair  # of the result
    zeros: Pair
    gain: float = 1.0
    activation: Activation = Activation.NONE
    padding: Pair | None = None  # of a folded PAD, before the first row and column. Its zeros count as real pixels

    def lower(self, builder: Builder, node: Node) -> None:
        if self.padding is not None:
            self._with_zeros(builder, node, self.padding)
            return
        shape, size, stride = Image.of(node.source.shape), self.size, self.stride
        if self.window[0] == stride[0] and shape.height == size[0] * stride[0] and max(self.window) <= DIRECT_WINDOW:
            # No window crosses from one image into the next, so the batch is one tall image.
            shape, size = Image(1, shape.batch * shape.height, *shape[2:]), (shape.batch * size[0], size[1])
        singly = max(self.window) > builder.chip.max_kernel
        runs = [_runs(shape[1 + axis], size[axis], self.window[axis], stride[axis], singly) for axis in (0, 1)]
        if (pieces := len(runs[0]) * len(runs[1])) > MAX_PIECES:
            raise FEW_PIECES.error(f"it takes {pieces} pieces")
        builder.expect(pieces * shape.batch)
        output = new_view(shape.batch * size[0], size[1], shape.channels, node.output.element)
        for image, result in zip(builder.image(node.source).items(shape.batch), output.items(shape.batch), strict=True):
            for rows, columns in itertools.product(*runs):
                extents = [
                    (run.outputs - 1) * pitch + run.window for run, pitch in zip((rows, columns), stride, strict=True)
                ]
                source = image.window(rows.start, columns.start, *extents)
                part = result.window(rows.first, columns.first, rows.outputs, columns.outputs)
                scale = self.gain / (rows.window * columns.window)
                if rows.outputs == columns.outputs == 1:
                    _sum_all(builder, source, part, scale, self.zeros)
                else:
                    _sum_windows(builder, source, part, (rows.window, columns.window), stride, scale, self.zeros)
        # A mean's own shape may have dropped the axis of a single channel.
        whole = (Image.of(node.source.shape).batch, *self.size, shape.channels)
        builder.assign(node.output, clamped(builder, output, node.output.quant, self.activation), shape=whole)

    def _with_zeros(self, builder: Builder, node: Node, padding: Pair) -> None:
        """Average windows that all have the same size, since the convolution's padding is a part of them."""
        batch, source, result = (
            Image.of(node.source.shape).batch,
            builder.image(node.source),
            builder.result(node.output),
        )
        builder.expect(batch)
        ones = np.ones((source.channels, *self.window, 1), np.int8)
        weights, post = weighted_sum(ones, self.gain / math.prod(self.window), self.zeros, source.element)
        for image, output in zip(source.items(batch), result.items(batch), strict=True):
            conv = Conv(image, output, weights, post, depthwise=True, stride=self.stride, padding=padding)
            builder.add(replace(conv, pad_value=self.zeros[0]), AVERAGE)
        builder.assign(node.output, clamped(builder, result, node.output.quant, self.activation))


def _runs(size: int, outputs: int, window: int, stride: int, singly: bool) -> list[_Run]:
    padding = leading_padding(size, outputs, window, stride)
    runs: list[_Run] = []
    for index in range(outputs):
        start = index * stride - padding
        real = min(start + window, size) - max(start, 0)
        if runs and real == window == runs[-1].window and not singly:
            runs[-1] = runs[-1]._replace(outputs=runs[-1].outputs + 1)
        else:
            runs.append(_Run(index, 1, max(start, 0), real))
    return runs


def _sum_windows(
    builder: Builder, source: View, output: View, window: Pair, stride: Pair, scale: float, zeros: Pair, bias: int = 0
) -> None:
    weights, post = weighted_sum(np.ones((source.channels, *window, 1), np.int8), scale, zeros, source.element, bias)
    builder.add(Conv(source, output, weights, post, depthwise=True, stride=stride, pad_value=zeros[0]), AVERAGE)


def _sum_all(builder: Builder, source: View, output: View, scale: float, zeros: Pair) -> None:
    """Sum all of `source` into one pixel, times `scale`. A large source is first averaged in tiles.

    Tile averages are rounded to the input's steps, which a finer output would show. So they are then taken several
    times, with biases spread evenly over one step: the mean of n such roundings is exact to 1/n of a step.
    """
    budget, largest = _LEVEL_BUDGET, DIRECT_WINDOW
    while max(source.height, source.width) > largest:
        height, width = (ceil_div(side, builder.chip.max_stride) for side in source.size)
        tile = (ceil_div(source.height, height), ceil_div(source.width, width))
        area = tile[0] * tile[1]
        worst = 0.0 if source.element.is_float else 0.5 * scale * area * height * width
        down, across = _dither_grid(worst / budget)
        if max(down * height, across * width) > builder.chip.max_kernel:
            budget /= 2  # another level follows
            down, across = _dither_grid(worst / budget)
        averages = new_view(down * height, across * width, source.channels, source.element)
        for index in range(down * across):
            bias = round(area * (2 * index + 1 - down * across) / (2 * down * across))
            part = averages.window(index // across * height, index % across * width, height, width)
            with builder.using(TILED_MEAN):
                _sum_windows(builder, source, part, tile, tile, 1 / area, (zeros[0], zeros[0]), bias)
        source, scale, largest = averages, scale * area / (down * across), builder.chip.max_kernel
    _sum_windows(builder, source, output, (source.height, source.width), (1, 1), scale, zeros)


def _dither_grid(wanted: float) -> Pair:
    down = min(max(math.ceil(math.sqrt(wanted)), 1), _MAX_DITHERS_PER_AXIS)
    return down, min(max(math.ceil(wanted / down), 1), _MAX_DITHERS_PER_AXIS)


def _read_pool(op: Operation) -> Average:
    # TFLite's pools work on the stored bytes, whatever the scales.
    zero = quant_of(op.input(0)).zero
    return Average(op.window, op.stride, Image.of(op.output.shape).size, (zero, zero), activation=op.activation)


SUPPORTS = (
    Support(("AVERAGE_POOL_2D",), _read_pool, 1, "A depthwise convolution.", (AVERAGE, TILED_MEAN), (FEW_PIECES,)),
)
