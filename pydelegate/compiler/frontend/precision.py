"""Finds the float nodes that half precision would spoil, because a later node magnifies what it loses.

Half precision is coarse near zero, and has nothing below 3e-8. That is harmless beside values near 1, but a logarithm,
a root or a division turns it into a large error. So each tensor gets a *floor*: the smallest magnitude that
must still be right to a small share of itself. A magnifier sets the floor of its operand to zero, an added epsilon
raises it, and it passes backwards from node to node. A node whose floor is too low stays on the CPU.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from pydelegate.compiler.frontend.idioms import RESHAPES
from pydelegate.compiler.frontend.ranges import Range, find_ranges, scalar_of
from pydelegate.compiler.ir.values import is_float
from pydelegate.compiler.ops.elementwise import SMALLEST_FACTOR
from pydelegate.compiler.refusals import Refusal, Rule
from pydelegate.graph import Graph, Operation, Tensor

NOT_MAGNIFIED = Rule(
    "A float stays on the CPU where a later node would magnify what half precision loses of it: before a logarithm, "
    "a root or a division with an epsilon below 6e-6, before a factor that may be huge, and in a difference of "
    "moments.",
    "Nothing: half precision would make the result wrong.",
)

# Floors at which an error is still about half a percent: 3e-8 from rounding, and 6e-5 from a table's entries.
_LOWEST_FLOOR, _LOWEST_TABLE_FLOOR = 6e-6, 0.012
_LOWEST_REMAINDER = 0.05  # likewise, as a share of the constant that a result has been taken from
_HUGE_FACTOR = 2.0**14
_TABLES = ("LOGISTIC", "SOFTMAX", "TANH", "ELU", "GELU")
# These make a small result from an operand that is not small, so the floor ends at them.
_SHRINKING = (*_TABLES, "EXP", "LOG", "LOG_SOFTMAX", "RSQRT", "SQUARED_DIFFERENCE")
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
_MEANS = ("MEAN", "SUM")
_KEEPING_A_BOUND = (*RESHAPES, *_MEANS, "TRANSPOSE", "ABS", "RELU", "REDUCE_MAX", "AVERAGE_POOL_2D", "MAX_POOL_2D")
_MOVING = (*RESHAPES, "TRANSPOSE", "TILE", "BROADCAST_TO")
_SELECTING = ("RELU6", "LEAKY_RELU", "PRELU", "CONCATENATION", "PAD", "SLICE", "STRIDED_SLICE", "GATHER")


def find_imprecise(graph: Graph, exempt: Collection[int]) -> dict[int, Refusal]:
    """Return a refusal for each node that must not run in half precision.

    `exempt` holds the nodes of norms that run as one operation, which keeps its squares in a wider range.
    """
    operations = [op for op in graph.operations if not op.precomputed and op.outputs and op.index not in exempt]
    reasons = dict(_magnified(operations))
    for op in operations:
        weights = op.input(0) if op.op == "DIV" and is_float(op.output) else _constant_factor(op)
        is_number = op.op == "MUL" and weights and weights.size == 1  # which the DPU holds more exactly
        if (
            weights
            and weights.data is not None
            and 0 < _peak(weights) <= (SMALLEST_FACTOR if is_number else _LOWEST_FLOOR)
        ):
            reasons[op.index] = f"its largest weight is {_peak(weights):.1g}"
        for member in _cancelling_moments(graph, op):
            reasons[member.index] = f"node {op.index} subtracts one moment from another"
    return {index: NOT_MAGNIFIED.refusal(reason) for index, reason in reasons.items()}


def _magnified(operations: list[Operation]) -> Iterator[tuple[int, str]]:
    """Walk backwards with each tensor's floor and its magnifier, and yield the nodes whose floor is too low."""
    ranges = find_ranges(operations)
    least, remainders = _lower_bounds(operations, ranges), _remainders(operations)
    inverses = _huge_inverses(operations, least)
    floors: dict[Tensor, tuple[float, int]] = {}

    def lower_floor(tensor: Tensor, floor: float, magnifier: int) -> float:
        floor = max(floor, least[tensor])
        floors[tensor] = min(floors.get(tensor, (math.inf, magnifier)), (floor, magnifier))
        return floor

    later_gains: dict[Tensor, float] = defaultdict(float)  # of the constant factors that follow, multiplied together
    for op in reversed(operations):
        gain = 1.0
        if op.op in ("MUL", "DIV") and (factor := _constant_factor(op)):
            gain = max(later_gains[op.output], 1.0)
            for tensor in _computed_floats(op):
                later_gains[tensor] = max(later_gains[tensor], gain * _gain(op, factor))
        needs = [floors[tensor] for tensor in op.outputs if tensor in floors]
        floor, magnifier = min(needs, default=(math.inf, op.index))
        if floor < math.inf and op.output not in remainders:
            if op.op in ("ADD", "SUB") and op.output in ranges and floor < _LOWEST_REMAINDER * abs(scalar_of(op)):
                floor = 0.0  # the operand must be right to more digits than half precision has
            if floor < (_LOWEST_TABLE_FLOOR if op.op in _TABLES else _LOWEST_FLOOR):
                yield op.index, f"node {magnifier} magnifies its smallest results"
            for tensor in _computed_floats(op):
                if lower_floor(tensor, _floor_of_operand(op, floor), magnifier) < _LOWEST_FLOOR:
                    yield op.index, f"node {magnifier} magnifies its smallest operands"
        for tensor in (*_magnified_operands(op, gain), *_dividends(op, least, inverses)):
            if lower_floor(tensor, 0.0, op.index) < _LOWEST_FLOOR:
                yield op.index, "it magnifies an operand that may be tiny"
        if op.op == "MUL" and not inverses.isdisjoint(op.inputs):  # which may be past half precision's range
            yield op.index, "it multiplies by the inverse of a value that may be tiny"


def _lower_bounds(operations: list[Operation], ranges: dict[Tensor, Range]) -> dict[Tensor, float]:
    """Return the least value of each tensor that an epsilon keeps from zero.

    What the epsilon is added to counts as positive, unless its range is known.
    """
    least: dict[Tensor, float] = defaultdict(float)

    def bound(tensor: Tensor | None) -> float:
        if tensor is None or not is_float(tensor):
            return 0.0
        return least[tensor] if tensor.data is None else max(float(tensor.data.min(initial=math.inf)), 0.0)

    for op in operations:
        if op.outputs[0] in ranges:
            low, high = ranges[op.output]
            least[op.output] = max(low, -high, 0.0)
        elif op.op in ("ADD", "MAXIMUM"):
            least[op.output] = max(map(bound, op.inputs))
        elif op.op == "MUL":
            least[op.output] = math.prod(map(bound, op.inputs))
        elif op.op == "SQRT" or (op.op == "POW" and _exponent(op) == 0.5):
            least[op.output] = math.sqrt(bound(op.input(0)))
        elif op.op in _KEEPING_A_BOUND:
            least[op.output] = bound(op.input(0))
        elif op.op in _WEIGHTED and not _has_negative_weights(op):  # a filter bank, whose bias is the epsilon
            least[op.output] = bound(op.optional_input(2))
    return least


def _magnified_operands(op: Operation, later_gain: float) -> list[Tensor]:
    """Return the computed floats whose tiniest values make a large difference to this node's result."""
    floats = _computed_floats(op)
    factor = _constant_factor(op)
    if op.op in ("LOG", "SQRT", "RSQRT") or (
        op.op == "POW" and not (_exponent(op) >= 1 and _exponent(op).is_integer())
    ):
        return floats[:1]
    if op.op == "DIV" and factor is None:
        return [tensor for tensor in floats if tensor is op.input(1)]
    if op.op == "QUANTIZE":
        return floats if op.output.scales.min(initial=1) * 128 < 1 / _HUGE_FACTOR else []
    return floats if factor is not None and later_gain * _gain(op, factor) >= _HUGE_FACTOR else []


def _huge_inverses(operations: list[Operation], least: dict[Tensor, float]) -> set[Tensor]:
    """Return the tensors that are the inverse of a computed value, or of its root, and so may be a huge factor."""
    found: set[Tensor] = set()
    for op in operations:
        if not (operands := _computed_floats(op)):
            continue
        if op.op == "RSQRT" or (op.op == "POW" and _exponent(op) < 0):
            is_huge = least[operands[0]] ** (-_exponent(op) if op.op == "POW" else 0.5) * _HUGE_FACTOR <= 1
        elif op.op == "DIV" and op.input(0).data is not None:
            is_huge = least[operands[0]] * _HUGE_FACTOR <= _peak(op.input(0))
        else:
            passes_it_on = op.op in _MOVING or (op.op in ("MUL", "DIV") and _constant_factor(op) is not None)
            is_huge = passes_it_on and operands[0] in found
        if is_huge:
            found.update(op.outputs)
    return found


def _dividends(op: Operation, least: dict[Tensor, float], inverses: set[Tensor]) -> list[Tensor]:
    """Return the computed floats that this node divides by a value that may be tiny, as in a cosine."""
    floats = _computed_floats(op)
    if op.op == "DIV" and len(floats) == 2:
        return floats[:1] if least[floats[1]] * _HUGE_FACTOR <= 1 else []
    if op.op == "MUL" and not inverses.isdisjoint(floats):
        return [tensor for tensor in floats if tensor not in inverses]
    return []


def _floor_of_operand(op: Operation, floor: float) -> float:
    """Return the floor that a node's operands need for this floor of its result. Infinity stands for none."""
    factor = _constant_factor(op)
    if op.op in _SHRINKING:
        return math.inf
    if _is_square(op) or (op.op == "POW" and _exponent(op) > 1):
        # Powers are summed, and the largest decide the sum. So only operands that are all tiny matter.
        root = math.pow(floor, 1 / (_exponent(op) if op.op == "POW" else 2))
        return root if root < _LOWEST_FLOOR else math.inf
    if op.op == "SUM":
        return floor * op.output.size / max(op.input(0).size, 1)
    return floor if factor is None else floor / max(_gain(op, factor), 1e-30)


def _remainders(operations: list[Operation]) -> set[Tensor]:
    """Return the tensors whose small values are what is left of larger terms, or are exact.

    Those lose no more near zero than elsewhere. So a floor ends at them, and does not run down a residual network.
    """
    found: set[Tensor] = set()
    for op in operations:
        operands = _computed_floats(op)
        if op.op == "DEQUANTIZE":
            is_remainder = bool(op.input(0).scales.min(initial=1) >= _LOWEST_FLOOR)
        elif op.op in ("ADD", "ADD_N", "SUB"):
            is_remainder = len(operands) > 1 and not found.isdisjoint(operands)
        elif op.op in (*_KEEPING_A_BOUND, *_SELECTING):
            is_remainder = found.issuperset(operands)
        else:
            is_remainder = _has_negative_weights(op)
        if is_remainder:
            found.update(op.outputs)
    return found


def _has_negative_weights(op: Operation) -> bool:
    weights = _constant_factor(op) if op.op in _WEIGHTED else None
    return weights is not None and weights.data is not None and bool(weights.data.min(initial=0) < 0)


def _cancelling_moments(graph: Graph, op: Operation) -> list[Operation]:
    """Return the nodes of mean(x²) - mean(x)², whose digits cancel where the mean is large. Otherwise return none."""
    if op.op not in ("SUB", "ADD") or len(_computed_floats(op)) < 2:
        return []
    sides = [list(_moment_chain(graph, tensor)) for tensor in _computed_floats(op)]
    subtracts = op.op == "SUB" or any(map(_negates, sides[0] + sides[1]))
    if subtracts and all(any(map(_is_square, side)) and any(map(_is_mean, side)) for side in sides):
        return [op, *sides[0], *sides[1]]
    return []


def _moment_chain(graph: Graph, tensor: Tensor) -> Iterator[Operation]:
    """Walk back through means, squares, signs, moves and constant factors."""
    while (op := graph.producers.get(tensor)) and (operands := _computed_floats(op)):
        scales = op.op in ("MUL", "DIV") and _constant_factor(op) is not None
        if not (scales or _is_square(op) or _is_mean(op) or op.op in (*RESHAPES, "TRANSPOSE", "ABS", "NEG")):
            return
        yield op
        tensor = operands[0]


def _is_mean(op: Operation) -> bool:
    """Tell whether a node averages: over whole axes, over a window, or with the weights of a blur."""
    if op.op in _WEIGHTED:
        return op.op != "TRANSPOSE_CONV" and _constant_factor(op) is not None and not _has_negative_weights(op)
    return op.op in (*_MEANS, "AVERAGE_POOL_2D")


def _negates(op: Operation) -> bool:
    return op.op == "NEG" or (op.op in ("MUL", "DIV") and scalar_of(op) < 0)


def _is_square(op: Operation) -> bool:
    if op.op == "MUL":
        return op.input(0) is op.input(1)
    return op.op == "SQUARE" or (op.op == "POW" and _exponent(op) == 2)


def _exponent(op: Operation) -> float:
    """Return a POW's least exponent, or NaN if it is computed."""
    values = op.input(1).data
    return math.nan if values is None else float(values.min(initial=math.inf))


def _computed_floats(op: Operation) -> list[Tensor]:
    return [tensor for tensor in op.inputs if tensor and is_float(tensor) and tensor.data is None]


def _constant_factor(op: Operation) -> Tensor | None:
    """Return the weights, the constant multiplier or the constant divisor of a float node."""
    if op.op not in (*_WEIGHTED, "MUL", "DIV") or not is_float(op.output):
        return None
    candidates = op.inputs[:2] if op.op == "MUL" else op.inputs[1:2]
    return next((tensor for tensor in candidates if tensor and tensor.data is not None), None)


def _gain(op: Operation, factor: Tensor) -> float:
    """Return the most that a constant factor multiplies an operand by."""
    assert factor.data is not None
    if op.op == "DIV":
        return 1 / max(float(np.abs(factor.data).min(initial=math.inf)), 1e-30)
    return _peak(factor)


def _peak(constant: Tensor) -> float:
    assert constant.data is not None
    largest = max(float(constant.data.max(initial=0)), -float(constant.data.min(initial=0)))
    scales = constant.block_scales.scales if constant.block_scales else constant.scales
    return largest * float(np.abs(scales).max()) if scales.size else largest
