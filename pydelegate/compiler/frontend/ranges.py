"""Follows the results of functions that level off, such as a tanh, to the constant that cancels them.

Half precision rounds a logistic function to 1 long before float32 does. So 1 - logistic(x) loses all its digits.
"""

import math
from collections.abc import Iterable

from pydelegate.compiler.frontend.idioms import RESHAPES
from pydelegate.graph import Operation, Tensor

Range = tuple[float, float]

_OWN_RANGES: dict[str, Range] = {
    "LOGISTIC": (0, 1),
    "SOFTMAX": (0, 1),
    "TANH": (-1, 1),
    "ELU": (-1, math.inf),
    "EXP": (0, math.inf),
}
_KEEPING = (*RESHAPES, "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER", "MEAN", "REDUCE_MAX")
_WITH_A_CONSTANT = ("ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM")


def find_ranges(operations: Iterable[Operation]) -> dict[Tensor, Range]:
    """Return the range of each tensor that is made from such a function's result and scalars alone."""
    ranges: dict[Tensor, Range] = {}
    for op in operations:
        if found := _OWN_RANGES.get(op.op) or _range_of(op, ranges):
            ranges[op.output] = found
    return ranges


def scalar_of(op: Operation) -> float:
    """Return the one value of a node's constant operand, or 0 if it has none."""
    constants = (each.data for each in op.inputs if each and each.data is not None and each.data.size)
    return next((float(values.flat[0]) for values in constants if values.min() == values.max()), 0.0)


def _range_of(op: Operation, ranges: dict[Tensor, Range]) -> Range | None:
    source = next((each for each in op.inputs if each in ranges), None)
    if source is None:
        return None
    low, high = ranges[source]
    if op.op in _KEEPING:
        return low, high
    if op.op == "NEG":
        return -high, -low
    if op.op == "SQUARE" or (op.op == "MUL" and op.input(0) is op.input(1)):
        return 0, max(low * low, high * high)
    if op.op not in _WITH_A_CONSTANT or not (scalar := scalar_of(op)):
        return None
    sign = 1 if source is op.input(0) else -1
    first, second = (
        {
            "ADD": end + scalar,
            "SUB": sign * (end - scalar),
            "MUL": end * scalar,
            "MINIMUM": min(end, scalar),
            "MAXIMUM": max(end, scalar),
        }[op.op]
        for end in (low, high)
    )
    return min(first, second), max(first, second)
