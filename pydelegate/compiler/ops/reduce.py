"""MEAN, SUM and REDUCE_MAX, over any axes."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from pydelegate.compiler.ir.layers import Conv, Elementwise, PostOps, SecondInput
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import Image, Shape, Value, integers, quant_of
from pydelegate.compiler.ir.views import View, like, new_view
from pydelegate.compiler.lower import float16
from pydelegate.compiler.lower.basics import weighted_sum
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.rows import Rows
from pydelegate.compiler.ops.average import DIRECT_WINDOW, FINEST_TILED_RESULT, Average
from pydelegate.compiler.ops.common import MAX_ROW, scales_are_close
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.refusals import rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Operation
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import FLOAT16

HALVING = Strategy(
    "halving",
    "The maximum of a tensor's two halves, again and again.",
    Proof.VENDOR,
    "The vendor's element-wise maximum, and published board results for it in float16.",
)


def _reduced(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _as_channels(builder: Builder, value: Value, axes: tuple[int, ...]) -> Order:
    """Return the order with these axes as channels and the others as pixels, all in the order that they have."""
    now = builder.natural_order(value)
    ordered = (*(axis for axis in now.lanes if axis not in axes), *now.pixels, *(a for a in now.lanes if a in axes))
    return Order(tuple(a for a in ordered if a not in axes), tuple(a for a in ordered if a in axes))


@dataclass(frozen=True)
class Sum(Operator):
    axes: tuple[int, ...]
    gain: float  # from the sum of the input's steps to the result's

    def lower(self, builder: Builder, node: Node) -> None:
        source, zeros = node.source, (node.source.quant.zero, node.output.quant.zero)
        count = math.prod(source.shape[axis] for axis in self.axes)
        if count > MAX_ROW:
            self._axis_by_axis(builder, node, count)
            return
        order = _as_channels(builder, source, self.axes)
        rows = builder.arranged(source, order)
        output = new_view(rows.height, rows.width, 1, rows.element)
        weights, post = weighted_sum(np.ones((1, 1, 1, count)), self.gain, zeros, rows.element)
        builder.add(Conv(rows, output, weights, post), float16.MIX)
        builder.assign(node.output, output, order, _reduced(source.shape, self.axes))

    def _axis_by_axis(self, builder: Builder, node: Node, count: int) -> None:
        """Take the mean along one axis after another, in half precision."""
        value, quant = node.source, node.output.quant
        for axis in reversed(self.axes):
            order = _as_channels(builder, value, (axis,))
            rows, zero = builder.arranged(value, order), value.quant.zero
            rows = rows if rows.element.is_float else float16.widened(builder, rows)
            means = float16.mixed(builder, rows, np.ones((1, rows.channels)), linear(1 / rows.channels, after=-zero))
            value = Value(_reduced(value.shape, (axis,)), FLOAT16, type(quant)())
            builder.assign(value, means, order)
        if node.output.element.is_float:
            result = float16.mapped(builder, means, linear(self.gain * count))
        else:
            result = float16.narrowed(builder, means, self.gain * count, quant.zero)
        builder.assign(node.output, result, order, value.shape)


@dataclass(frozen=True)
class ImageMean(Average):
    """A mean over rows or columns. Averaging takes a task for each image, so a large batch is summed instead."""

    axes: tuple[int, ...] = ()

    def lower(self, builder: Builder, node: Node) -> None:
        ways = [partial(super().lower, builder, node)]
        if Image.of(node.source.shape).batch > 1 and self.padding is None:
            ways.append(partial(Sum(self.axes, self.gain / math.prod(self.window)).lower, builder, node))
        builder.cheapest(*ways)


@dataclass(frozen=True)
class Maximum(Operator):
    """Takes the maximum of the stored values, as in TFLite."""

    axes: tuple[int, ...]

    def lower(self, builder: Builder, node: Node) -> None:
        shape, now = node.source.shape, builder.natural_order(node.source)
        in_lanes = tuple(axis for axis in now.lanes if axis in self.axes)
        value, order = node.source, Order(tuple(sorted(now.pixels, key=lambda axis: axis not in self.axes)), now.lanes)
        if count := math.prod(shape[axis] for axis in now.pixels if axis in self.axes) - 1:
            view = _halved(builder, builder.arranged(value, order), count + 1)
            value = value.like(_reduced(shape, tuple(axis for axis in self.axes if axis not in in_lanes)))
            builder.assign(value, view, order)
        if math.prod(shape[axis] for axis in in_lanes) > 1:
            order = _as_channels(builder, value, in_lanes)
            view = Rows(builder).maxima(builder.arranged(value, order))._replace(channels=1)
            builder.assign(node.output, view, order, _reduced(shape, self.axes))
        else:
            builder.place(node.output, builder.placed(value))


def _halved(builder: Builder, view: View, rows: int) -> View:
    view = view.reshaped(rows, view.pixels // rows)
    while view.height > 1:
        half = (view.height + 1) // 2  # of an odd count, the middle row is in both halves
        lower = view.rows(view.height - half, half)
        post = PostOps(view.element, second=SecondInput(lower, Combine.MAX))
        builder.add(Elementwise(view.rows(0, half), view := like(lower), post), HALVING)
    return view


def _axes(op: Operation) -> tuple[int, ...]:
    return tuple(sorted({axis % len(op.input(0).shape) for axis in integers(op.input(1))}))


def _read_sum(op: Operation) -> Operator:
    shape, axes, before, after = op.input(0).shape, _axes(op), quant_of(op.input(0)), quant_of(op.output)
    count, image = math.prod(shape[axis] for axis in axes), Image.of(shape)
    gain = before.scale / after.scale * (count if op.op == "SUM" else 1)
    from_the_end = {axis - len(shape) for axis in axes}
    window = (image.height if -3 in from_the_end else 1, image.width if -2 in from_the_end else 1)
    size = (image.height // window[0], image.width // window[1])
    direct = max(window) <= DIRECT_WINDOW or (size == (1, 1) and gain <= FINEST_TILED_RESULT)
    if math.prod(window) == count > 1 and direct:
        return ImageMean(window, (1, 1), size, (before.zero, after.zero), gain, axes=axes)
    return Sum(axes, gain / count)


@rule(advice="Reduce it in two steps.")
def axes_fit(op: Operation) -> str | None:
    """An axis that is reduced is at most 32768 long."""
    shape = op.input(0).shape
    fits = shape and all(shape[axis] <= MAX_ROW for axis in _axes(op))
    return None if fits else f"the axes are {integers(op.input(1))} of {list(shape)}"


_SUMS = "A depthwise convolution for the rows and columns of an image; otherwise a 1x1 convolution of ones."
SUPPORTS = (
    Support(("MEAN",), _read_sum, 1, _SUMS, rules=(scales_are_close(1), axes_fit)),
    Support(("SUM",), _read_sum, 1, _SUMS, rules=(scales_are_close(1), axes_fit)),
    Support(
        ("REDUCE_MAX",),
        lambda op: Maximum(_axes(op)),
        0,
        "Maxima of halves, and for channels also of rotated lanes.",
        (HALVING,),
        (axes_fit,),
    ),
)
