"""What the families with constant weights share: their rules, and their arithmetic."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Affine, Conv, Elementwise, PostOps, SecondInput, Weights, dilated_size
from pydelegate.compiler.ir.layout import Layout
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import (
    ACTIVATION_RANGES,
    FULL_RANGE,
    Floats,
    Quant,
    constant,
    is_float,
    quant_of,
    signed,
)
from pydelegate.compiler.ir.views import Pair, View, like, new_view
from pydelegate.compiler.lower.basics import FEWEST_COMBINED_PIXELS, clamped
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.functions import FLOAT16_TABLE, Gate
from pydelegate.compiler.lower.relayout import Placed, ViewShape
from pydelegate.compiler.ops.common import QUANTISE
from pydelegate.compiler.quantize.epilogue import Epilogue, rescaled
from pydelegate.compiler.quantize.scales import ERROR_BUDGET, Sums
from pydelegate.compiler.refusals import FIELDS_FIT, WINDOW_FITS, Rule, rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Activation, Operation, Tensor
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import INT8
from pydelegate.npu.groups import DENSE_GROUP_ATOMS

PASSES_BY_SCALE = Strategy(
    "passes-by-scale",
    "Where per-channel scales lie too far apart for one shift, the faint kernels get a pass of their own.",
    Proof.COMBINED,
    "The vendor's per-channel convolutions and its additions.",
)
CONVOLVED_TWICE = Strategy(
    "convolved-twice",
    "A cheap float16 convolution before SiLU or GELU runs twice: once into the gate's table, and once times the gate.",
    Proof.COMBINED,
    "Published board results for a table after a convolution, and for a product after one, but not with a bias.",
    otherwise="A task for the gate, and one for the product",
)


@dataclass(frozen=True, eq=False)
class Filter:
    values: NDArray[Any]  # [kernel, row, column, channel], int8 or float16
    zero: int
    scales: Floats  # one, or one for each kernel
    bias: NDArray[Any]  # float32, or for 8 bits in units of the input's scale times the kernel's
    hybrid: bool = False  # the model has integer weights on float values

    @classmethod
    def of(
        cls,
        op: Operation,
        weights: Tensor,
        bias: Tensor | None,
        arrange: Callable[[NDArray[Any]], NDArray[Any]],
    ) -> "Filter":
        values, scales = arrange(signed(weights)), weights.scales.astype(np.float64)
        biases = np.zeros(len(values), np.float32) if bias is None else constant(bias).ravel()
        if not is_float(op.output):
            scales = scales[:1] if scales.min() == scales.max() else scales
            return cls(np.ascontiguousarray(values), quant_of(weights).zero, scales, biases)
        hybrid = not is_float(weights)
        if blocks := weights.block_scales:
            values = values * arrange(blocks.for_each_value())
        elif hybrid:
            values = values * weights.scales[:, None, None, None]
        return cls(np.ascontiguousarray(values, np.float16), 0, np.ones(1), biases, hybrid)

    def sums(self, source: Quant, result: Quant) -> Sums:
        ratios = self.scales * source.scale / result.scale
        return Sums(self.values, self.zero, self.bias.astype(np.float64), ratios, source.zero)


class Geometry(NamedTuple):
    """A layer's shape, apart from its arithmetic."""

    sources: list[View]  # each makes as many of the result's pixels
    output_size: Pair
    grid: ViewShape  # of the whole result, which lies as `layout` says
    layout: Layout
    arrange: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray  # the filter's values, for these sources
    depthwise: bool = False
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    upsampling: Pair = (1, 1)
    padding: Pair = (0, 0)
    strategies: tuple[Strategy, ...] = ()
    groups: int = 1  # each takes an equal share of the channels and of the kernels, in whole atoms

    def parts(self, view: View) -> list[View]:
        return view.reshaped(len(self.sources) * self.output_size[0], self.output_size[1]).items(len(self.sources))


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Operator):
    filter: Filter
    activation: Activation
    # Set by fusion, which may also give the node a second input to add.
    epilogue: Epilogue | None = None
    relu_after_adding: bool = False  # in float16
    gate: Gate | None = None  # in float16, the result is multiplied by this function of itself

    @property
    def is_exact(self) -> bool:
        return self.filter.hybrid  # TFLite's kernels round the input to 8 bits

    @abc.abstractmethod
    def geometry(self, builder: Builder, node: Node) -> Geometry: ...

    def lower(self, builder: Builder, node: Node) -> None:
        geometry, quant = self.geometry(builder, node), node.output.quant
        output, pending = new_view(*geometry.grid, node.output.element), Activation.NONE
        if self.gate:
            output = self._gated(builder, node, geometry, self.gate)
        elif output.element.is_float:
            limit = ACTIVATION_RANGES[Activation.RELU6][1] if self.activation == Activation.RELU6 else None
            if self.activation in (Activation.RELU, Activation.RELU6):
                post = PostOps(output.element, Affine(self.filter.bias), Affine(relu=True, limit=limit))
            else:
                post, pending = PostOps(output.element, Affine(self.filter.bias)), self.activation
            if len(node.inputs) > 1:
                second = SecondInput(builder.laid_out(node.inputs[1], geometry.layout, geometry.grid), Combine.ADD)
                post = replace(post, second=second, relu=self.relu_after_adding)
            self._convolve(builder, node, geometry, output, self.filter.values, post)
        elif self.epilogue:
            post = self.epilogue.post
            if self.epilogue.added:
                view = builder.laid_out(node.inputs[1], geometry.layout, geometry.grid)
                post = replace(post, second=SecondInput(view, Combine.ADD, *self.epilogue.added))
            self._convolve(builder, node, geometry, output, self.epilogue.weights, post)
        else:
            sums = self.filter.sums(node.source.quant, quant)
            found = rescaled(sums, quant, quant.bounds(self.activation))
            if exact := found.errors.max() <= ERROR_BUDGET:
                self._convolve(builder, node, geometry, output, found.weights, found.post)
            else:
                with builder.using(PASSES_BY_SCALE):
                    self._by_scale(builder, node, geometry, sums, output)
            pending = Activation.NONE if exact and found.clamped else self.activation
        builder.place(node.output, Placed(clamped(builder, output, quant, pending), geometry.layout))

    def _gated(self, builder: Builder, node: Node, geometry: Geometry, gate: Gate) -> View:
        """Convolve and apply a gate, in three passes or in two. The second convolution replaces two passes' reads."""
        result, values = new_view(*geometry.grid, node.output.element), self.filter.values

        def once() -> View:
            self._convolve(builder, node, geometry, result, values, PostOps(result.element, Affine(self.filter.bias)))
            with builder.mainly_for(node.detachable):
                return gate(builder, result)

        def twice() -> View:
            gates = like(result)
            into_table, times_gate = gate.after_convolution(self.filter.bias, gates)
            with builder.using(CONVOLVED_TWICE):
                self._convolve(builder, node, geometry, gates, values, into_table)
                with builder.mainly_for(node.detachable):
                    self._convolve(builder, node, geometry, result, values, times_gate)
            return result

        # A convolution with an odd surface writes a spare one, and so cannot write into a concatenation.
        fills_groups = result.atoms // geometry.groups % DENSE_GROUP_ATOMS == 0
        may_repeat = fills_groups and builder.allows(FLOAT16_TABLE) and self._takes_second_input(builder, geometry)
        return builder.cheapest(once, twice) if may_repeat else once()

    def _takes_second_input(self, builder: Builder, geometry: Geometry) -> bool:
        """Tell whether captures show a second input after such a layer, and tasks of whole rows can fetch it."""
        source, rows = geometry.sources[0], dilated_size(self.filter.values.shape[1], geometry.dilation[0])
        is_plain = not geometry.depthwise and geometry.upsampling == (1, 1)
        is_pointwise = self.filter.values.shape[1:3] == geometry.stride == (1, 1)  # its rows can be made narrower
        fits = is_pointwise or builder.chip.holds_rows(rows, source.width, source.atoms)
        return is_plain and fits and math.prod(geometry.output_size) >= FEWEST_COMBINED_PIXELS

    def _convolve(
        self, builder: Builder, node: Node, geometry: Geometry, output: View, values: NDArray[Any], post: PostOps
    ) -> None:
        weights, kernels = Weights.of(geometry.arrange(values), self.filter.zero), output.channels // geometry.groups
        shape = (geometry.depthwise, geometry.stride, geometry.dilation, geometry.upsampling, geometry.padding)
        # Groups go in rising order, so that each overwrites the spare surfaces of the one before.
        for group in range(geometry.groups):
            first, posts = group * kernels, [post] * len(geometry.sources)
            if second := post.second:
                views = geometry.parts(second.view.channel_range(first, kernels))
                posts = [replace(post, second=replace(second, view=view)) for view in views]
            for source, part, own in zip(
                geometry.sources, geometry.parts(output.channel_range(first, kernels)), posts, strict=True
            ):
                depth = source.channels // geometry.groups
                conv = Conv(
                    source.channel_range(group * depth, depth),
                    part,
                    weights,
                    own,
                    *shape,
                    node.source.quant.zero,
                    first,
                )
                builder.add(conv, *geometry.strategies)

    def _by_scale(self, builder: Builder, node: Node, geometry: Geometry, sums: Sums, output: View) -> None:
        """Convolve in passes, each for kernels of similar scales, and add them. The other kernels give exactly zero."""
        quant, pending = node.output.quant, np.ones(len(sums.ratios), bool)
        total: View | None = None
        while pending.any():
            found = rescaled(_only(sums, pending), quant, FULL_RANGE)
            taken, affine = pending & (found.errors <= ERROR_BUDGET), found.post.bs
            if not taken.any() or affine is None or affine.multiplier is None:
                raise FIELDS_FIT.error(f"a scale of {sums.ratios[pending].max():g} cannot be met within one step")
            pending &= ~taken
            post = replace(found.post, bs=replace(affine, multiplier=np.where(taken, affine.multiplier, 0)))
            part = output if total is None and not pending.any() else like(output)
            self._convolve(builder, node, geometry, part, found.weights, post)
            if total is not None:
                both = like(output) if pending.any() else output
                builder.add(Elementwise(total, both, PostOps(INT8, second=SecondInput(part, Combine.ADD, -quant.zero))))
                part = both
            total = part


def _only(sums: Sums, kernels: NDArray[np.bool_]) -> Sums:
    ratios = np.where(kernels, sums.ratios, sums.ratios[kernels].max())
    return replace(sums, ratios=ratios, bias=np.where(kernels, sums.bias, 0))


@rule(advice=QUANTISE)
def weights_match_input(op: Operation) -> str | None:
    """Weights have the input's type, or are int8 or int4 on int8 or float32."""
    weights, source = op.input(1).dtype, op.output.dtype
    fits = weights == source or (weights in ("int8", "int4") and source != "uint8")
    return None if fits else f"{weights} weights meet {source} input"


def weight_rules(bias_position: int = 2, kernel_axis: int = 0) -> tuple[Rule, ...]:
    @rule(advice=QUANTISE)
    def bias_fits(op: Operation) -> str | None:
        """A bias has one int32 for each output channel, or one float32 in a float layer."""
        bias, dtype = op.optional_input(bias_position), "float32" if is_float(op.output) else "int32"
        if bias is None or (bias.dtype, bias.size) == (dtype, op.output.shape[-1]):
            return None
        return f"the bias is {bias.dtype}{list(bias.shape)}"

    @rule(advice=QUANTISE)
    def weight_scales_fit(op: Operation) -> str | None:
        """uint8 weights have one scale. Signed ones have one, or one for each output channel, and zero points of 0."""
        weights = op.input(1)
        if is_float(weights) or weights.block_scales:
            return None
        scales, per_channel = weights.scales, weights.dtype != "uint8" and weights.quantized_axis == kernel_axis
        if len(scales) != 1 and not (per_channel and len(scales) == op.output.shape[-1]):
            return f"the {weights.dtype} weights have {len(scales)} scales along axis {weights.quantized_axis}"
        if not (scales.min() >= 0 and 0 < scales.max() < math.inf):
            return f"the weights' scales span {scales.min():g} to {scales.max():g}"
        zeros = weights.zero_points
        if not len(zeros) or zeros.min() < 0 or zeros.max() > (255 if weights.dtype == "uint8" else 0):
            return f"the {weights.dtype} weights have zero points {zeros[:4].tolist()}"
        return None

    return weights_match_input, bias_fits, weight_scales_fit, WINDOW_FITS
