"""One file for each family of operations: its operands, rules, lowering, bound, evidence and board cases."""

from pydelegate.compiler.ops import (
    activations,
    average,
    concatenation,
    conversion,
    convolution,
    detection,
    elementwise,
    indexing,
    matmul,
    maximum,
    movement,
    norm,
    padding,
    powers,
    reduce,
    resize,
    softmax,
    tables,
    transposed,
)

_FAMILIES = (
    convolution,
    transposed,
    matmul,
    elementwise,
    conversion,
    activations,
    tables,
    powers,
    softmax,
    norm,
    average,
    maximum,
    reduce,
    concatenation,
    padding,
    movement,
    indexing,
    resize,
    detection,
)
SUPPORTS = tuple(support for family in _FAMILIES for support in family.SUPPORTS)
BY_OP = {op: support for support in SUPPORTS for op in support.ops}
