"""What attention that runs as one block must give: exact arithmetic on its queries, keys and values.

The block keeps its exponentials as whole numbers of 16 bits, and its sums in half precision. Where those roundings can
add up to more than a step of the result, as over a thousand faint keys, the step is as large as they are.
"""

from collections.abc import Sequence

import numpy as np

from pydelegate.graph import Operation, Tensor
from pydelegate.tools.layers.arithmetic import FUNCTIONS, Array, Formula, real, stored
from pydelegate.tools.layers.expectation import Expectation, TensorReader

_OF_THE_LARGEST = 2.0**-17  # half a count, as a share of a row's largest exponential
_OF_EACH = 2.0**-9  # four roundings to half precision
# The nodes that may move scores or probabilities inside a block.
_MOVES: dict[str, Formula] = {
    "TRANSPOSE": lambda op, operands: np.transpose(*operands),
    "PACK": lambda op, operands: np.stack(operands, op.attributes["axis"]),
    "CONCATENATION": lambda op, operands: np.concatenate(operands, op.attributes["axis"]),
}


def expect_attention(operations: Sequence[Operation], result: Tensor, read: TensorReader) -> Expectation:
    """Work out the block's result from its inputs, with no rounding in between, and the size of each value's step."""
    producers = {op.output: op for op in operations}
    softmax, last = next(op for op in operations if op.op == "SOFTMAX"), producers[result]

    def value(tensor: Tensor, probabilities: Array | None = None) -> Array:
        if probabilities is not None and tensor is softmax.output:
            return probabilities
        if (op := producers.get(tensor)) is None:
            return real(tensor, read(tensor), np.float64).reshape(tensor.shape)
        formula = _MOVES.get(op.op) or FUNCTIONS[op.op]
        return formula(op, [each and value(each, probabilities) for each in op.inputs]).reshape(tensor.shape)

    shares = value(softmax.output)
    doubts = shares * _OF_EACH + shares.max(axis=-1, keepdims=True) * _OF_THE_LARGEST
    if last is softmax:
        exact, errors = shares, shares * doubts.sum(axis=-1, keepdims=True)
    else:
        is_transposed = last.input(1) in producers
        weights, values = (last.input(1), last.input(0)) if is_transposed else (last.input(0), last.input(1))

        def weighted(terms: Array, probabilities: Array) -> Array:
            operands = [value(weights, probabilities), terms]
            return FUNCTIONS[last.op](last, operands[::-1] if is_transposed else operands)

        exact = weighted(terms := value(values), shares)
        # The block sums the stored integers, and takes their zero point off afterwards.
        zero = abs(int(values.zero_points[0]) - (128 if values.dtype == "uint8" else 0)) * values.scales[0]
        errors = weighted(np.abs(terms) + zero, doubts) + weighted(np.ones_like(terms), doubts) * np.abs(exact)
    return Expectation(stored(result, exact), np.maximum(errors / result.scales[0], 1))
