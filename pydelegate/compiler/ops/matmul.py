"""Products of two computed matrices: BATCH_MATMUL, and FULLY_CONNECTED whose weights are not constant."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Affine, Conv, PostOps, Scale, Weights
from pydelegate.compiler.ir.layout import Order
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import Shape, Value, constant, is_float
from pydelegate.compiler.ir.views import View, constant_view, new_view
from pydelegate.compiler.lower.basics import clamped, copied, fill_spare_lanes
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.packing import as_weights
from pydelegate.compiler.ops import dense
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.ops.weighted import Filter, weight_rules
from pydelegate.compiler.quantize.scales import scale_pair
from pydelegate.compiler.refusals import Rule, rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.compiler.target import Chip
from pydelegate.graph import Activation, Operation, Tensor
from pydelegate.npu.elements import INT8, INT32

_MAX_DEPTH_BYTES = 8192  # a whole group of kernels must fit the buffer, beside a pixel of the other matrix


COMPUTED_WEIGHTS = Strategy(
    "computed-weights",
    "Copies put one matrix in the order of weights, and a convolution in the same job fetches it.",
    Proof.VENDOR,
    "The vendor's attention, which packs with other copies. Published board results for the convolution.",
)
COMPUTED_BIAS = Strategy(
    "computed-bias",
    "A convolution with 32-bit results sums each kernel, which the product then takes for its bias.",
    Proof.COMBINED,
    "Published board results for one row of 32-bit sums. The vendor requantises a matrix instead, and loses a bit.",
)


class Matrices(NamedTuple):
    """A value taken for a stack of matrices, whose rows are summed along."""

    value: Value
    shape: tuple[int, int, int]
    summed: int  # the axis
    indices: tuple[int, ...]  # the matrix that each of the products takes

    @property
    def kept(self) -> int:
        return 3 - self.summed

    @property
    def rows(self) -> int:
        return self.shape[self.kept]

    @property
    def depth(self) -> int:
        return self.shape[self.summed]

    @property
    def is_broadcast(self) -> bool:
        return len(self.indices) > self.shape[0]

    def lanes(self, builder: Builder) -> tuple[int, ...]:
        return builder.natural_order(self.value, self.shape).lanes

    def is_side_by_side(self, builder: Builder) -> bool:
        """Tell whether the matrices now share their pixels, each with whole atoms of the channels."""
        return {0, self.summed} <= set(self.lanes(builder)) and self.depth % self.value.element.lanes == 0

    def side_by_side(self, builder: Builder) -> View:
        return builder.arranged(self.value, Order((self.kept,), (0, self.summed)), self.shape)

    def stacked(self, builder: Builder) -> View:
        """Return a view in which each matrix is one row of pixels."""
        return builder.arranged(self.value, Order((0, self.kept), (self.summed,)), self.shape)

    def matrices(self, builder: Builder, spare: int | None = None) -> list[View]:
        """Return a view of each matrix. With `spare`, the lanes past each row's end hold that."""
        count, rows, depth = self.shape[0], self.rows, self.depth
        # Heads that lie side by side in the lanes stay there, and so do those that are about to be transposed.
        if self.is_side_by_side(builder):
            view = self.side_by_side(builder)
            return [view.channel_range(index * depth, depth) for index in range(count)]
        view = self.stacked(builder)
        if spare is not None and depth % view.lanes:
            fill_spare_lanes(builder, view := copied(builder, view), spare)
        return view.reshaped(count, rows).items(count)


@dataclass(frozen=True, eq=False)
class Product(Operator):
    shapes: tuple[Shape, Shape]  # as the inputs are read, each with the result's rank
    summed: tuple[int, int]  # the axis of each, -1 or -2
    bias: NDArray[Any] | None = None
    activation: Activation = Activation.NONE

    def operands(self, node: Node) -> list[Matrices]:
        batch, operands = np.broadcast_shapes(*(shape[:-2] for shape in self.shapes)), []
        for value, (*stack, rows, columns), axis in zip(node.inputs, self.shapes, self.summed, strict=True):
            indices = np.broadcast_to(np.arange(math.prod(stack)).reshape(stack), batch).ravel().tolist()
            operands.append(Matrices(value, (math.prod(stack), rows, columns), axis % 3, tuple(indices)))
        return operands

    def lower(self, builder: Builder, node: Node) -> None:
        first, second = self.operands(node)
        if second.shape[0] == 1 and first.summed == 2:  # one matrix serves all, so their rows are one matrix too
            first = first._replace(shape=(1, first.shape[0] * first.rows, first.depth), indices=(0,))
            second = second._replace(indices=(0,))
        shape, axes = (len(first.indices), first.rows, second.rows), (1, 2)
        # The weights are copied in any case, so they are the operand that would otherwise have to be transposed.
        if self.bias is None and first.summed not in first.lanes(builder) and second.summed in second.lanes(builder):
            first, second, axes = second, first, axes[::-1]
        # Results of heads that came side by side go side by side, where the layer after attention wants them.
        beside = {0, second.kept} <= set(second.lanes(builder)) and shape[axes[1]] % node.output.element.lanes == 0
        order = Order(axes[:1], (0, axes[1])) if beside else Order((0, axes[0]), axes[1:])
        output = new_view(*order.grid(shape), node.output.element)
        columns = shape[axes[1]]
        results = (
            [output.channel_range(n * columns, columns) for n in range(shape[0])] if beside else output.items(shape[0])
        )

        biases = second.shape[0] if first.value.quant.zero else 0
        builder.expect(shape[0] + biases)
        features = first.matrices(builder)
        with builder.using(COMPUTED_WEIGHTS):
            zero = second.value.quant.zero
            weights = as_weights(builder, second.matrices(builder, zero), zero)
            posts = [self._post(builder, first.value, second.value, node.output, each) for each in weights]
            for result, one, other in zip(results, first.indices, second.indices, strict=True):
                whole_groups = result._replace(channels=weights[other].shape[0])
                builder.add(Conv(features[one], whole_groups, weights[other], posts[other]))
            if output.element.is_float:
                fill_spare_lanes(builder, output)
        builder.assign(node.output, clamped(builder, output, node.output.quant, self.activation), order, shape)

    def _post(self, builder: Builder, features: Value, kernels: Value, result: Value, weights: Weights) -> PostOps:
        """Return the post-ops that finish Σ (a - za)·(b - zb) = Σ a·(b - zb) - za·Σ b + n·za·zb from its first sum."""
        if result.element.is_float:
            return PostOps(result.element, None if self.bias is None else Affine(self.bias))
        zero, (count, *_, depth) = features.quant.zero, weights.shape
        scale = scale_pair(features.quant.scale * kernels.quant.scale / result.quant.scale)
        if not zero:
            return PostOps(
                INT8, None if self.bias is None else Affine(self.bias), scale=scale, offset=result.quant.zero
            )
        ones = constant_view(np.full((1, 1, depth), -np.sign(zero)), INT8)
        sums = new_view(1, 1, count, INT32)
        builder.add(Conv(ones, sums, replace(weights, zero=0), PostOps(INT8, scale=Scale(abs(zero)))), COMPUTED_BIAS)
        rest = depth * zero * weights.zero
        bn = Affine(rest if self.bias is None else self.bias + rest)
        return PostOps(INT8, Affine(sums), bn, scale=scale, offset=result.quant.zero)


def _has_filter(op: Operation) -> bool:
    """Tell whether the second input is one constant matrix, such as a fully connected layer takes."""
    weights = op.input(1)
    if op.op == "FULLY_CONNECTED" or weights.data is None:
        return weights.data is not None
    return weights.size == math.prod(weights.shape[-2:]) and not (op.attributes["adj_x"] or weights.zero_points.any())


def _operands(op: Operation) -> list[Tensor]:
    return [op.input(0)] if _has_filter(op) else [op.input(0), op.input(1)]


def _as_fully_connected(op: Operation) -> Operation:
    weights = op.input(1)
    if op.op == "FULLY_CONNECTED" or not _has_filter(op):
        return op
    matrix = constant(weights).reshape(weights.shape[-2:])
    matrix, kernel_axis = (matrix, -2) if op.attributes["adj_y"] else (matrix.T, -1)
    axis = int(weights.quantized_axis != kernel_axis % len(weights.shape))
    weights = replace(weights, shape=matrix.shape, data=matrix, quantized_axis=axis)
    return replace(op, op="FULLY_CONNECTED", inputs=(op.input(0), weights))


def _read(op: Operation) -> Operator:
    first, second, bias = op.input(0), op.input(1), op.optional_input(2)
    if _has_filter(op):
        weights = _as_fully_connected(op).input(1)
        return dense.Dense(filter=Filter.of(op, weights, bias, lambda w: w[:, None, None, :]), activation=op.activation)
    if op.op == "FULLY_CONNECTED":
        shapes: tuple[Shape, Shape] = ((first.size // second.shape[-1], second.shape[-1]), second.shape)
        return Product(shapes, (-1, -1), None if bias is None else constant(bias).ravel(), op.activation)
    rank = len(op.output.shape)
    shapes = ((1,) * (rank - len(first.shape)) + first.shape, (1,) * (rank - len(second.shape)) + second.shape)
    return Product(shapes, (-2 if op.attributes["adj_x"] else -1, -1 if op.attributes["adj_y"] else -2))


def _for_filters(general: Rule) -> Rule:
    def check(op: Operation, chip: Chip) -> str | None:
        return general.check(_as_fully_connected(op), chip) if general.check and _has_filter(op) else None

    return replace(general, check=check)


@rule(advice="Convert the model without shuffled weights.")
def weights_are_plain(op: Operation) -> str | None:
    """Weights are in their default order."""
    return "the weights are shuffled" if op.attributes.get("weights_format") else None


@rule(advice="Split the product along the axis that it sums.")
def computed_rows_fit(op: Operation) -> str | None:
    """A product of two computed matrices sums at most 8192 values, or 4096 in half precision."""
    depth = op.macs // op.output.size
    return (
        None
        if _has_filter(op) or depth * (2 if is_float(op.output) else 1) <= _MAX_DEPTH_BYTES
        else f"it sums {depth} values"
    )


_RULES = (*map(_for_filters, weight_rules()), dense.DEPTH_FITS, computed_rows_fit)
_STRATEGIES = (dense.DENSE, COMPUTED_WEIGHTS, COMPUTED_BIAS)
_LOWERING = "A 1x1 convolution whose pixels are the rows. Computed weights take copies, and a task for each matrix."
SUPPORTS = (
    Support(("FULLY_CONNECTED",), _read, 1, _LOWERING, _STRATEGIES, (*_RULES, weights_are_plain), _operands),
    Support(("BATCH_MATMUL",), _read, 1, _LOWERING, _STRATEGIES, _RULES, _operands),
)
