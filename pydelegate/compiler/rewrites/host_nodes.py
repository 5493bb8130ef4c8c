"""Says which nodes the host can compute as part of a head, and how."""

from collections.abc import Collection, Sequence

import numpy as np

from pydelegate.binding import Conversion, HalfTable
from pydelegate.compiler.ir.head import HostNode, HostOperand, RowRun, row_runs
from pydelegate.compiler.ir.network import Node
from pydelegate.compiler.ir.spans import Part, TangledError
from pydelegate.compiler.ir.values import INT8_MIN, Value
from pydelegate.compiler.ops.activations import Saturate
from pydelegate.compiler.ops.detection import HOST_DETECTION, Detect
from pydelegate.compiler.ops.elementwise import Binary
from pydelegate.compiler.ops.reduce import Maximum
from pydelegate.compiler.ops.tables import EXPONENTIAL, LOGISTIC, Lookup
from pydelegate.compiler.rewrites.expectations import ExpectedValue, rounding_of
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.head import Arithmetic, Rounding, RowMaximum
from pydelegate.npu.description import Combine

HOST_HEAD = Strategy(
    "host-head",
    "The host decodes a detector's head while it unpacks: a softmax with its weighted sum, the boxes' arithmetic, "
    "float sigmoids, and each anchor's best score.",
    Proof.BOARD,
    "It adds no mode of the NPU's, which at most copies the operands. Rockchip's own YOLOs end at the same place.",
    otherwise="The NPU computes the head",
)
STRATEGIES = (HOST_HEAD,)

_HALF_TABLES = {LOGISTIC: HalfTable(lambda x: 1 / (1 + np.exp(-x))), EXPONENTIAL: HalfTable(np.exp)}
_COMBINES = (Combine.ADD, Combine.SUBTRACT, Combine.MULTIPLY, Combine.DIVIDE)


class NotInPlaceError(Exception):
    """The host could compute the node, if the NPU gave it this value as a result of its own."""

    def __init__(self, value: Value) -> None:
        self.value = value


def is_computable(node: Node) -> bool:
    """Whether it is arithmetic of a kind that the host has a loop or a table for."""
    op = node.op
    if isinstance(op, Binary):
        are_whole = all(value.data is not None or value.size == node.output.size for value in node.inputs)
        return op.combine in _COMBINES and not op.squared and are_whole
    if isinstance(op, Maximum):
        return op.axes == (len(node.source.shape) - 1,)
    if isinstance(op, Lookup):
        return node.output.element.is_float and op.definition in _HALF_TABLES
    return isinstance(op, ExpectedValue | Detect | Saturate)


def with_half_table(node: Node, op: Lookup, parts: list[Part], computed: Collection[Value]) -> list[Part]:
    """Return the parts of a float function's result, which the host looks up as it fetches. Raises NotInPlaceError."""
    _check_stored(node, parts, computed)
    if any(part.conversion.half_table for part in parts):
        raise NotInPlaceError(node.source)
    return [part._replace(conversion=Conversion(half_table=_HALF_TABLES[op.definition])) for part in parts]


def host_node(node: Node, inputs: Sequence[list[Part]], computed: Collection[Value]) -> HostNode:
    """Describe a computable node that is no Lookup, given its inputs' parts and the host's earlier results.

    Raises NotInPlaceError.
    """
    op, size = node.op, node.output.size
    operands = [
        HostOperand(value, parts if value.data is None else ())
        for value, parts in zip(node.inputs, inputs, strict=True)
    ]
    if isinstance(op, Binary):
        return HostNode(node, _arithmetic(node, op), HOST_HEAD, size, (), operands)
    if isinstance(op, Saturate):
        nothing = Value((), node.output.element, node.output.quant, np.zeros((), np.float32))
        clamp = Arithmetic(Combine.ADD, (1, 1), (0, 0), Rounding(-op.limit, op.limit))
        return HostNode(node, clamp, HOST_HEAD, size, (), [*operands, HostOperand(nothing, ())])
    if isinstance(op, ExpectedValue):
        return HostNode(node, op.kernel, HOST_HEAD, size, _runs(node, inputs[0], computed), ())
    runs, depth = _runs(node, inputs[0], computed), node.source.shape[-1]
    if not all(_never_descends(part.conversion.table) for part in inputs[0]):
        raise NotInPlaceError(node.source)
    if not isinstance(op, Detect):
        return HostNode(node, RowMaximum(depth), HOST_HEAD, size, runs, ())
    without_background = [run._replace(channel=run.channel + depth - op.kernel.depth) for run in runs]
    return HostNode(node, op.kernel, HOST_DETECTION, node.source.size // depth, without_background, operands[1:])


def _arithmetic(node: Node, op: Binary) -> Arithmetic:
    first, second, result = (value.quant for value in (*node.inputs, node.output))
    adds = op.combine in (Combine.ADD, Combine.SUBTRACT)
    scales = first.scale / result.scale, second.scale / (result.scale if adds else 1)
    return Arithmetic(op.combine, scales, (first.zero, second.zero), rounding_of(node.output, op.activation))


def _check_stored(node: Node, parts: list[Part], computed: Collection[Value]) -> None:
    """Require that the NPU holds every part of the node's operand, in the operand's own type."""
    for part in parts:
        if part.source in computed:
            raise NotInPlaceError(part.source)
        if part.source.element != node.source.element:
            raise NotInPlaceError(node.source)


def _runs(node: Node, parts: list[Part], computed: Collection[Value]) -> list[RowRun]:
    _check_stored(node, parts, computed)
    depth = node.source.shape[-1]
    try:
        parts = node.op.in_order_of_sums(parts) if isinstance(node.op, ExpectedValue) else parts
        return [run for part in parts for run in row_runs(part, node.source.size // depth, depth)]
    except TangledError:
        raise NotInPlaceError(node.source) from None


def _never_descends(table: bytes | None) -> bool:
    if table is None:
        return True
    by_value = np.roll(np.frombuffer(table, np.int8), INT8_MIN)
    return bool((by_value[1:] >= by_value[:-1]).all())
