"""CONV_2D and DEPTHWISE_CONV_2D."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pydelegate.binding import BLOCK_ROW_LANES
from pydelegate.compiler import cost
from pydelegate.compiler.ir.layers import dilated_size, leading_padding
from pydelegate.compiler.ir.layout import Factor, Layout
from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.ir.values import Image
from pydelegate.compiler.ir.views import Pair, View, new_view
from pydelegate.compiler.lower.basics import SELECT_CHANNELS, pad_into, select
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.ops.weighted import CONVOLVED_TWICE, PASSES_BY_SCALE, Filter, Geometry, Weighted, weight_rules
from pydelegate.compiler.refusals import chip_rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Chip
from pydelegate.graph import Operation
from pydelegate.npu.alignment import ceil_div, round_up

DEPTH_MULTIPLIER = Strategy(
    "depth-multiplier",
    "A depthwise layer with several kernels for each channel runs as a dense one, or on repeated channels.",
    Proof.VENDOR,
    "The vendor's streams, for the dense form.",
)
GROUPS = Strategy(
    "groups",
    "A grouped convolution is a dense one for each few groups, with zeros outside each kernel's own.",
    Proof.VENDOR,
    "The vendor's streams.",
)
STACKED_BATCH = Strategy(
    "stacked-batch",
    "A batch of small images is convolved as one tall image.",
    Proof.COMBINED,
    "The task is an ordinary convolution.",
    otherwise="A task for each image",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv2D(Weighted):
    depthwise: bool = False  # the filter then has one channel
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    upsampling: Pair = (1, 1)  # of the input, by zeros
    padding: Pair = (0, 0)  # before the first row and column; the result's shape implies the rest

    @property
    def kernel(self) -> Pair:
        return self.filter.values.shape[1], self.filter.values.shape[2]

    @property
    def receptive_field(self) -> Pair:
        return dilated_size(self.kernel[0], self.dilation[0]), dilated_size(self.kernel[1], self.dilation[1])

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == self.upsampling == (1, 1) and self.padding == (0, 0)

    def geometry(self, builder: Builder, node: Node) -> Geometry:
        source, before, after = builder.image(node.source), Image.of(node.source.shape), Image.of(node.output.shape)
        grid, layout = (after.batch * after.height, after.width, after.channels), Layout.plain(node.output.shape)
        window = (self.stride, self.dilation, self.upsampling, self.padding)
        geometry = Geometry([source], after.size, grid, layout, np.asarray, self.depthwise, *window)
        if source.blocks:
            arrange = partial(_for_blocks, padding=self.padding, blank=self.filter.zero)
            padding = (ceil_div(self.padding[0], 2), ceil_div(self.padding[1], 2))
            geometry = geometry._replace(arrange=arrange, stride=(1, 1), padding=padding)
        elif self.depthwise and after.channels > before.channels:
            geometry = self._multiplied(
                builder, geometry, np.arange(after.channels) // (after.channels // before.channels)
            )
        elif not self.depthwise and self.filter.values.shape[3] < before.channels:
            geometry = self._grouped(geometry, before.channels // self.filter.values.shape[3])
        if self.is_pointwise and before.size == after.size and not source.packed:
            return geometry._replace(output_size=grid[:2])
        if before.batch > 1 and self._may_stack(builder, source) and self._gains_from_stacking(builder, node, geometry):
            return self._stacked(builder, node, geometry)
        builder.expect(before.batch)
        return geometry._replace(sources=geometry.sources[0].items(before.batch))

    def _may_stack(self, builder: Builder, source: View) -> bool:
        return builder.allows(STACKED_BATCH) and self.upsampling == (1, 1) and not (source.packed or source.blocks)

    def _pitch(self, node: Node) -> int:
        """Return the rows from one image of a stack to the next: its own, and as many as a window overhangs."""
        height, outputs = Image.of(node.source.shape).height, Image.of(node.output.shape).height
        below = (outputs - 1) * self.stride[0] + self.receptive_field[0] - self.padding[0] - height
        return round_up(height + max(self.padding[0], below), self.stride[0])

    def _gains_from_stacking(self, builder: Builder, node: Node, geometry: Geometry) -> bool:
        (source,), before, after = geometry.sources, Image.of(node.source.shape), Image.of(node.output.shape)

        def ms(rows: int, output_rows: int) -> float:
            output = new_view(output_rows, after.width, after.channels, node.output.element)
            return cost.convolution_ms(source.rows(0, rows), output, self.kernel, builder.target, geometry.depthwise)

        rows = before.batch * self._pitch(node)
        stacked_ms = ms(rows, rows // self.stride[0])
        if rows > source.height:  # a fill and a copy make the stack, and a copy later closes the result's gaps
            result = new_view(*geometry.grid, node.output.element)
            stacked_ms += sum(cost.pass_ms(view, builder.target) for view in (source, source, result))
        return stacked_ms < before.batch * ms(before.height, after.height)

    def _stacked(self, builder: Builder, node: Node, geometry: Geometry) -> Geometry:
        """Put the images one below the other, with blank rows between them."""
        (source,), before, after = geometry.sources, Image.of(node.source.shape), Image.of(node.output.shape)
        batch, height, pitch = before.batch, before.height, self._pitch(node)
        if pitch > height:
            stack = new_view(batch, pitch * source.width, source.channels, source.element)
            with builder.using(STACKED_BATCH):
                pad_into(builder, source.reshaped(batch, source.pixels // batch), stack, (0, 0), node.source.quant.zero)
            source = stack.reshaped(batch * pitch, source.width)
        rows = pitch // self.stride[0]
        size, pixels = ((batch - 1) * rows + after.height, after.width), after.height * after.width
        layout = Layout.of([Factor(batch, rows * after.width), Factor(pixels, 1), Factor(after.channels, 1, True)])
        strategies = (*geometry.strategies, STACKED_BATCH)
        return geometry._replace(
            sources=[source], output_size=size, grid=(*size, after.channels), layout=layout, strategies=strategies
        )

    def _grouped(self, geometry: Geometry, groups: int) -> Geometry:
        """Put as many groups in a task as fill whole atoms. Each kernel is blank outside its own group."""
        (kernels, *_, depth), lanes = self.filter.values.shape, geometry.sources[0].lanes
        filling = math.lcm(lanes // math.gcd(lanes, depth), lanes // math.gcd(lanes, kernels // groups))
        shared = filling if groups % filling == 0 else groups
        own = (np.arange(kernels) // (kernels // groups) % shared)[:, None] == np.arange(shared * depth) // depth
        blank = self.filter.values.dtype.type(self.filter.zero)

        def arrange(values: NDArray[Any]) -> NDArray[Any]:
            return np.where(own[:, None, None, :], np.tile(values, shared), blank)

        return geometry._replace(arrange=arrange, groups=groups // shared, strategies=(GROUPS,))

    def _multiplied(self, builder: Builder, geometry: Geometry, channels: NDArray[Any]) -> Geometry:
        """Lower a depth multiplier as a dense layer or on repeated channels. Kernel k reads channels[k]."""
        (source,), geometry = geometry.sources, geometry._replace(strategies=(DEPTH_MULTIPLIER,))
        repeated = new_view(source.height, source.width, len(channels), source.element)
        output, target = new_view(*geometry.grid, source.element), builder.target
        selecting_ms = cost.convolution_ms(
            source._replace(channels=min(source.channels, SELECT_CHANNELS)), repeated, (1, 1), target
        )
        depthwise_ms = selecting_ms + cost.convolution_ms(repeated, output, self.kernel, target, depthwise=True)
        if cost.convolution_ms(source, output, self.kernel, target) <= depthwise_ms:
            own = (channels[:, None] == np.arange(source.channels))[:, None, None, :]
            blank = self.filter.values.dtype.type(self.filter.zero)
            return geometry._replace(arrange=lambda values: np.where(own, values, blank), depthwise=False)
        select(builder, source, repeated, channels)
        return geometry._replace(sources=[repeated])


def _for_blocks(weights: NDArray[Any], padding: Pair, blank: int) -> NDArray[Any]:
    """Turn the weights of a stride-2 convolution into those of a stride-1 one over blocks of 2x2 pixels."""
    kernels, rows, columns, channels = weights.shape
    top, left = padding[0] % 2, padding[1] % 2
    height, width = ceil_div(top + rows, 2), ceil_div(left + columns, 2)
    aligned = np.full((kernels, 2 * height, 2 * width, channels), blank, weights.dtype)
    aligned[:, top : top + rows, left : left + columns] = weights
    blocked = np.full((kernels, height, width, 2, BLOCK_ROW_LANES), blank, weights.dtype)
    blocked[..., : 2 * channels] = aligned.reshape(kernels, height, 2, width, 2 * channels).transpose(0, 1, 3, 2, 4)
    return blocked.reshape(kernels, height, width, -1)


def _read(op: Operation, depthwise: bool) -> Conv2D:
    order = (3, 1, 2, 0) if depthwise else (0, 1, 2, 3)
    weights = Filter.of(op, op.input(1), op.optional_input(2), lambda values: values.transpose(order))
    depthwise = depthwise or op.input(1).shape[-1] == 1 < op.input(0).shape[-1]
    conv = Conv2D(filter=weights, activation=op.activation, depthwise=depthwise, stride=op.stride, dilation=op.dilation)
    top, left = map(
        leading_padding,
        Image.of(op.input(0).shape).size,
        Image.of(op.output.shape).size,
        conv.receptive_field,
        conv.stride,
    )
    return replace(conv, padding=(top, left))


def _takes_patches(op: Operation) -> bool:
    return op.op == "CONV_2D" and op.input(1).shape[1:] == (*op.stride, op.input(0).shape[-1]) and op.dilation == (1, 1)


@chip_rule(advice="Use several smaller kernels.")
def kernel_fits(op: Operation, chip: Chip) -> str | None:
    """Kernels are at most 31 by 31, unless a dense kernel is as large as its stride."""
    kernel = op.input(1).shape[1:3]
    return None if max(kernel) <= chip.max_kernel or _takes_patches(op) else f"the kernel is {kernel[0]} by {kernel[1]}"


@chip_rule(advice="Spread the stride over two layers.")
def stride_fits(op: Operation, chip: Chip) -> str | None:
    """Strides are at most 7, unless a dense kernel is as large as its stride."""
    return None if max(op.stride) <= chip.max_stride or _takes_patches(op) else f"stride is {op.stride}"


@chip_rule(advice="Use a smaller dilation.")
def dilation_fits(op: Operation, chip: Chip) -> str | None:
    """Dilations are at most 32."""
    return None if max(op.dilation) <= chip.max_dilation else f"dilation is {op.dilation}"


SUPPORTS = (
    Support(
        ("CONV_2D",),
        partial(_read, depthwise=False),
        1,
        "A convolution task. A layer that exceeds the convolution buffer is split by rows, columns or kernels.",
        (PASSES_BY_SCALE, CONVOLVED_TWICE, GROUPS, STACKED_BATCH),
        (*weight_rules(), kernel_fits, stride_fits, dilation_fits),
    ),
    Support(
        ("DEPTHWISE_CONV_2D",),
        partial(_read, depthwise=True),
        1,
        "A depthwise task, split by rows, columns or channels.",
        (DEPTH_MULTIPLIER,),
        (*weight_rules(kernel_axis=3), kernel_fits, stride_fits, dilation_fits),
    ),
)
