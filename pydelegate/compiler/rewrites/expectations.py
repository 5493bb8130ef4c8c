"""Finds a softmax over a few bins and its weighted sum, which is how a YOLO turns a distribution into a distance."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pydelegate.compiler.ir.head import row_runs
from pydelegate.compiler.ir.network import Network, Node, Operator
from pydelegate.compiler.ir.spans import Part, TangledError
from pydelegate.compiler.ir.values import ACTIVATION_RANGES, INT8_MIN, Floats, Quant, Value
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.ops.convolution import Conv2D
from pydelegate.compiler.ops.dense import Dense
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.movement import Reshape, Transpose
from pydelegate.compiler.ops.reduce import Sum
from pydelegate.compiler.ops.softmax import Softmax
from pydelegate.compiler.ops.weighted import Weighted
from pydelegate.graph import Activation
from pydelegate.head import MOST_BINS, Rounding, SoftmaxSum
from pydelegate.npu.description import Combine

_PROBABILITIES = Quant(1 / 256, INT8_MIN)
_FLOAT_BOUND = 2


@dataclass(frozen=True, eq=False)
class ExpectedValue(Operator):
    """Stands for `members`, which the host computes in one task."""

    kernel: SoftmaxSum
    members: tuple[Node, ...]

    def in_order_of_sums(self, parts: list[Part]) -> list[Part]:
        """Move the softmax's operand as the members move its result."""
        for op in (member.op for member in self.members):
            if isinstance(op, Transpose):
                parts = [part._replace(span=part.span.transposed(op.shape, op.permutation)) for part in parts]
        return parts

    def lower(self, builder: Builder, node: Node) -> None:
        for member in self.members:
            member.op.lower(builder, member)


def find_expectations(network: Network) -> dict[Node, list[Node]]:
    """Return the changes that make one node of each."""
    changes: dict[Node, list[Node]] = {}
    for node in network.nodes:
        if isinstance(node.op, Softmax) and (fused := _fused(network, node, node.op.beta)):
            assert isinstance(fused.op, ExpectedValue)
            changes |= {member: [] for member in fused.op.members} | {fused.op.members[-1]: [fused]}
    return changes


def rounding_of(result: Value, activation: Activation) -> Rounding:
    if result.element.is_float:
        return Rounding(*ACTIVATION_RANGES[activation])
    low, high = result.quant.bounds(activation)
    return Rounding(low - result.quant.zero, high - result.quant.zero, result.quant.zero)


def _fused(network: Network, softmax: Node, beta: float) -> Node | None:
    members, depth, is_float = [softmax], softmax.source.shape[-1], softmax.source.element.is_float
    while (last := _only_reader(network, members[-1])) and isinstance(last.op, Reshape | Transpose):
        members.append(last)
    if last is None or depth > MOST_BINS:
        return None
    if not is_float and any(member.output.quant != _PROBABILITIES for member in members):
        return None
    if isinstance(last.op, Weighted):
        kernel, members = _weighted_sum(last, last.op, depth), [*members, last]
    elif total := _only_reader(network, last):
        kernel, members = _product_and_sum(last, total, depth), [*members, last, total]
    else:
        return None
    if kernel is None:
        return None
    op = ExpectedValue(replace(kernel, exponent=beta * softmax.source.quant.scale), tuple(members))
    if not _keeps_rows(op, softmax.source):
        return None
    origins = tuple(index for member in reversed(members) for index in member.origins)
    bound = _FLOAT_BOUND if is_float else _bound_in_8_bits(kernel)
    return Node(op, softmax.inputs, members[-1].outputs, origins, bound)


def _only_reader(network: Network, node: Node) -> Node | None:
    readers = network.only_readers(node.output)
    return readers[0] if len(readers) == 1 else None


def _weighted_sum(node: Node, op: Weighted, depth: int) -> SoftmaxSum | None:
    """Read a 1x1 convolution or a fully connected layer that has one kernel."""
    is_pointwise = isinstance(op, Dense) or (isinstance(op, Conv2D) and op.is_pointwise and not op.depthwise)
    is_plain = op.epilogue is None and len(node.inputs) == 1 and node.output.size * depth == node.source.size
    if not (is_pointwise and is_plain and op.filter.values.shape == (1, 1, 1, depth)):
        return None
    weights = op.filter.values.ravel().astype(np.float64) - op.filter.zero
    gain = float(op.filter.scales[0]) * node.source.quant.scale / node.output.quant.scale
    return SoftmaxSum(0, _numbers(weights), float(op.filter.bias[0]), gain, rounding_of(node.output, op.activation))


def _product_and_sum(product: Node, total: Node, depth: int) -> SoftmaxSum | None:
    """Read a MUL by one constant for each bin, and then a SUM of the last axis."""
    factors = [(value, value.data) for value in product.inputs if value.data is not None]
    shape = product.output.shape
    if not (isinstance(product.op, Binary) and product.op.combine == Combine.MULTIPLY and len(factors) == 1):
        return None
    ((factor, values),) = factors
    sums_rows = isinstance(total.op, Sum) and total.op.axes == (len(shape) - 1,)
    if not (sums_rows and shape[-1:] == factor.shape[-1:] == (depth,) and factor.size == depth):
        return None
    assert isinstance(total.op, Sum)
    scale = math.prod(value.quant.scale for value in product.inputs) / product.output.quant.scale
    weights = _numbers((values.ravel().astype(np.float64) - factor.quant.zero) * scale)
    terms = None if factor.element.is_float else rounding_of(product.output, product.op.activation)
    if terms is None and product.op.activation:
        return None
    return SoftmaxSum(0, weights, 0, total.op.gain, rounding_of(total.output, Activation.NONE), terms)


def _numbers(values: Floats) -> tuple[float, ...]:
    return tuple(values.tolist())


def _keeps_rows(op: ExpectedValue, source: Value) -> bool:
    """Whether each sum is of one whole row of the softmax, in its order."""
    rows = source.size // op.kernel.depth
    try:
        (moved,) = op.in_order_of_sums([Part.whole(source)])
        return all(run.channel == 0 for run in row_runs(moved, rows, op.kernel.depth))
    except TangledError:
        return False


def _bound_in_8_bits(kernel: SoftmaxSum) -> int:
    """A probability, and a product, may each round the other way than in TFLite where it is nearly a tie."""
    worst = sum(map(abs, kernel.weights)) + (kernel.depth if kernel.terms else 0)
    return 1 + math.ceil(worst * kernel.gain)
