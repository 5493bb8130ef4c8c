"""POW by a constant, as products and square roots in half precision."""

from functools import partial

import numpy as np

from pydelegate.compiler.ir.layers import SecondInput
from pydelegate.compiler.ir.values import constant, is_float
from pydelegate.compiler.ir.views import View
from pydelegate.compiler.lower.float16 import combined, divided, mapped
from pydelegate.compiler.lower.functions import float16_root
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.ops.tables import Definition, Lookup
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.refusals import rule
from pydelegate.graph import Operation
from pydelegate.npu.description import Combine

_LARGEST_EXPONENT = 4


def _power(layers: LayerList, x: View, exponent: float) -> View:
    """Multiply those of x⁴, x², x, √x and ∜x that the exponent's binary digits name."""
    if exponent < 0:  # first, since a tiny power would have lost its digits
        x = divided(layers, mapped(layers, x, linear(0, after=1.0)), SecondInput(x, Combine.DIVIDE))
    whole, quarters = divmod(round(4 * abs(exponent)), 4)
    squares, roots = [x], [x]
    while len(squares) < whole.bit_length():
        squares.append(combined(layers, squares[-1], Combine.MULTIPLY, squares[-1]))
    for _ in range(2 if quarters % 2 else quarters // 2):
        roots.append(float16_root(layers, roots[-1]))
    factors = [square for digit, square in enumerate(squares) if whole >> digit & 1]
    factors += [root for digit, root in enumerate(roots[1:]) if quarters >> (1 - digit) & 1]
    result, *others = factors
    for factor in others:
        result = combined(layers, result, Combine.MULTIPLY, factor)
    return result


def _read(op: Operation) -> Lookup:
    exponent = float(constant(op.input(1)).flat[0])
    definition = Definition(lambda x: np.abs(x) ** exponent, partial(_power, exponent=exponent), betrays_overflow=False)
    return Lookup(definition, None)


@rule(advice="Raise to the nearest such exponent, or move the node to the start or the end of the model.")
def exponent_is_simple(op: Operation) -> str | None:
    """A float is raised to one exponent: a multiple of 1/4 from -4 to 4, other than 0."""
    exponents = np.unique(constant(op.input(1)))
    if len(exponents) > 1 or op.input(0).shape != op.output.shape or not is_float(op.output):
        return f"it has {op.input(1).size} {op.input(1).dtype} exponents"
    fits = 0 < abs(exponents[0]) <= _LARGEST_EXPONENT and exponents[0] % 0.25 == 0
    return None if fits else f"the exponent is {exponents[0]:g}"


SUPPORTS = (
    Support(
        ("POW",),
        _read,
        4,
        "Products by the strategy `float16-arithmetic`, of roots by `inverse-root` and of a reciprocal by `division`.",
        rules=(exponent_is_simple,),
    ),
)
