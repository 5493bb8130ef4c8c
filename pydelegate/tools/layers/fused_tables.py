"""The bound of a convolution that is fused with a function: one step of error before the function."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pydelegate.graph import Operation, Tensor
from pydelegate.tools.layers.arithmetic import POINTWISE, PRODUCTS, Array, activated, real, stored

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


class _FusedFunction(NamedTuple):
    layer: Operation
    table: Array  # the function's result for each stored value of the layer's, from the lowest
    result: Tensor
    addition: Operation | None  # that follows the function


def nearest_allowed(
    operations: Sequence[Operation], found: Array, expected: Array, read: Callable[[Tensor], Array]
) -> Array:
    """For each value found, return the function's nearest result within one step of TFLite's convolution.

    Returns `expected` itself unless the operations end in an 8-bit convolution and a function of its result. An
    addition may follow, which the function's results then pass through.
    """
    if (fused := _fused_function(operations)) is None:
        return expected
    layer, table, result, addition = fused
    padded = np.pad(table, 1, "edge")
    neighbours = np.stack([padded[:-2], table, padded[2:]])
    index = read(layer.output).reshape(expected.shape).astype(np.intp) - np.iinfo(layer.output.dtype).min
    lowest, highest = neighbours.min(axis=0)[index], neighbours.max(axis=0)[index]
    if addition:
        lowest, highest = (_added(addition, result, ends, read) for ends in (lowest, highest))
    return np.clip(found.reshape(expected.shape), np.minimum(lowest, expected), np.maximum(highest, expected))


def effect_of_one_step(operations: Sequence[Operation]) -> int:
    """Return the most steps that the result moves by when the convolution before a fused function moves by one."""
    if (fused := _fused_function(operations)) is None:
        return 0
    gain = fused.result.scales[0] / fused.addition.output.scales[0] if fused.addition else 1
    return math.ceil(float(np.abs(np.diff(fused.table.astype(int))).max() * gain))


def _fused_function(operations: Sequence[Operation]) -> _FusedFunction | None:
    layer = next((op for op in operations if op.op in PRODUCTS), None)
    if layer is None or layer.output.dtype not in ("int8", "uint8"):
        return None
    limits = np.iinfo(layer.output.dtype)
    chain = [op for op in operations[operations.index(layer) + 1 :] if op.op not in _RESHAPES]
    addition = chain.pop() if len(chain) > 1 and chain[-1].op == "ADD" else None
    source = next((op.output for op in operations if op.op in _RESHAPES and op.input(0) is layer.output), layer.output)
    table = _tabulate(chain, source, np.arange(limits.min, limits.max + 1))
    return None if table is None else _FusedFunction(layer, table, chain[-1].output, addition)


def _added(addition: Operation, operand: Tensor, values: Array, read: Callable[[Tensor], Array]) -> Array:
    """Compute an addition with these values in place of one operand's."""
    terms = [
        real(tensor, values if tensor is operand else read(tensor).reshape(values.shape), np.float64)
        for tensor in addition.inputs
        if tensor
    ]
    return stored(addition.output, activated(addition, terms[0] + terms[1]))


def _tabulate(operations: Sequence[Operation], source: Tensor, inputs: Array) -> Array | None:
    """Compute the last operation's result for each value of `source`. Returns None if it depends on more."""
    tables = {source: inputs}
    for op in operations:
        if op.op not in POINTWISE or not all(tensor in tables for tensor in op.inputs):
            return None
        if op.op == "NEG":  # TFLite negates the stored bytes
            tables[op.output] = np.negative(tables[op.input(0)].astype(op.output.dtype))
            continue
        operands = [real(tensor, tables[tensor], np.float64) for tensor in op.inputs if tensor]
        with np.errstate(all="ignore"):
            tables[op.output] = stored(op.output, POINTWISE[op.op](op, operands))
    return tables[operations[-1].output] if operations else None
