"""Cuts a part out of a layer. Tiling cuts tasks that fit the chip, and scheduling cuts each core's piece."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Conv, Elementwise, Layer, MaxPool, PostOps, Unpool
from pydelegate.compiler.ir.views import View
from pydelegate.npu.alignment import ceil_div

ROWS, COLUMNS = 0, 1


class Sweep(NamedTuple):
    """How a layer's window moves over its source, along its rows or along its columns."""

    inputs: int
    outputs: int
    field: int = 1  # the receptive field
    stride: int = 1
    padding: int = 0  # before the first input
    upsampling: int = 1  # the three above also count the pixels that this inserts

    @classmethod
    def of(cls, layer: Layer, axis: int) -> "Sweep":
        sizes = layer.source.extent(axis), layer.output.extent(axis)
        if isinstance(layer, Conv):
            return cls(
                *sizes, layer.receptive_field[axis], layer.stride[axis], layer.padding[axis], layer.upsampling[axis]
            )
        if isinstance(layer, MaxPool):
            return cls(*sizes, layer.kernel[axis], layer.stride[axis], layer.padding[axis])
        if isinstance(layer, Unpool):  # as a transposed convolution whose kernel is all ones
            return cls(*sizes, layer.FACTOR, 1, layer.FACTOR - 1, layer.FACTOR)
        return cls(*sizes)

    def whole(self) -> "Band":
        return Band(range(self.outputs), range(self.inputs), self.padding)

    def band(self, outputs: range) -> "Band":
        """Return the band that computes these outputs. It has at least one input, even where they read only padding."""
        first, last = (index * self.stride - self.padding for index in (outputs.start, outputs.stop - 1))
        start = max(ceil_div(first, self.upsampling), 0)
        stop = min((last + self.field - 1) // self.upsampling + 1, self.inputs)
        return Band(outputs, range(start, max(stop, start + 1)), start * self.upsampling - first)


class Band(NamedTuple):
    """Some rows, or some columns, of a layer's output, and those of its source that they read."""

    outputs: range
    inputs: range
    padding: int  # before the first of those inputs


def cut(layer: Layer, channels: range, rows: Band, columns: Band) -> Layer:
    """Return the layer that computes only these channels, rows and columns of the output."""

    def some_channels(view: View) -> View:
        if len(channels) >= layer.output.channels:
            return view
        return view.channel_range(channels.start, min(len(channels), view.channels - channels.start))

    def like_output(view: View) -> View:
        return _cropped(some_channels(view), rows.outputs, columns.outputs)

    mixes_channels = isinstance(layer, Conv) and not layer.depthwise
    source = layer.source if mixes_channels else some_channels(layer.source)
    changes: dict[str, Any] = {"source": _cropped(source, rows.inputs, columns.inputs)}
    changes["output"] = like_output(layer.output)
    if isinstance(layer, Conv | MaxPool):
        changes["padding"] = (rows.padding, columns.padding)
    if isinstance(layer, Conv | Elementwise):
        changes["first_channel"] = layer.first_channel + channels.start
        if second := layer.post.second:
            view = some_channels(second.view) if second.broadcast else like_output(second.view)
            changes["post"] = replace(layer.post, second=replace(second, view=view))
    return replace(layer, **changes)


def cut_rows(conv: Conv, rows: range) -> Conv:
    """Return the convolution that computes only these rows."""
    part = cut(conv, range(conv.output.channels), Sweep.of(conv, ROWS).band(rows), Sweep.of(conv, COLUMNS).whole())
    assert isinstance(part, Conv)
    return part


def cut_channels(conv: Conv, channels: range) -> Conv:
    """Return the convolution that computes only these channels."""
    part = cut(conv, channels, Sweep.of(conv, ROWS).whole(), Sweep.of(conv, COLUMNS).whole())
    assert isinstance(part, Conv)
    return part


def own_weights(conv: Conv) -> NDArray[Any]:
    """Return the kernels of a convolution's own channels, which may be a part of its layer's."""
    return conv.weights.values[conv.first_channel :][: conv.output.channels]


def repeated_operands(conv: Conv, times: int, run: int) -> PostOps:
    """Return a convolution's post-ops for kernels that repeat each run of its own so many times, from channel 0."""

    def repeated(operand: Any) -> Any:
        if not isinstance(operand, np.ndarray):
            return operand
        own = operand[conv.first_channel :][: conv.output.channels]
        return np.repeat(np.pad(own, (0, -len(own) % run)).reshape(-1, run), times, axis=0).ravel()

    bs, bn = (
        affine and replace(affine, addend=repeated(affine.addend), multiplier=repeated(affine.multiplier))
        for affine in (conv.post.bs, conv.post.bn)
    )
    return replace(conv.post, bs=bs, bn=bn)


def _cropped(view: View, rows: range, columns: range) -> View:
    return view.window(rows.start, columns.start, len(rows), len(columns))
