"""Functions of one float16 value.

A table holds 16-bit integers, so it suits a function with a bounded range. Its result leaves the task as a whole
number, which keeps clear of the spike at zero (hazard 30), and the next task scales it while it does something else.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Affine, Elementwise, PostOps, SecondInput
from pydelegate.compiler.ir.values import Floats
from pydelegate.compiler.ir.views import View, like
from pydelegate.compiler.lower.basics import fill_spare_lanes
from pydelegate.compiler.lower.float16 import betraying_overflow, combined, inverse_root, mapped
from pydelegate.compiler.lower.layer_list import LayerList
from pydelegate.compiler.quantize.floats import linear, look_up, table_entries
from pydelegate.compiler.quantize.tables import Function
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.npu.description import Combine
from pydelegate.npu.elements import INT16
from pydelegate.npu.modes import MAX_MINUS_EXP

Recipe = Callable[[LayerList, View], View]

UNIT = 2.0**-14  # of an entry: 1 fits, and the unit is itself a normal float16
_WHOLE_NUMBERS = 1536.0  # around it, half precision rounds to whole numbers
_EXPONENT_BIAS, _SIGNIFICAND_BITS = 15, 10

FLOAT16_TABLE = Strategy(
    "float16-table",
    "The DPU alone looks float16 values up in a table whose results cannot spike.",
    Proof.BOARD,
    "Published board results, whose error figures the simulator reproduces.",
)
POWER_OF_TWO = Strategy(
    "power-of-two",
    "An exponential's whole part is made from a float16's bits, taken for an integer, and the rest looked up.",
    Proof.COMBINED,
    "The vendor's layer norm also does integer arithmetic on a float's bits.",
)
STRATEGIES = (FLOAT16_TABLE, POWER_OF_TWO)

_entries = cache(table_entries)  # so that layers with one function share one table


def logistic(x: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(x / 2)


def looked_up(
    layers: LayerList, source: View, function: Function, low: float, high: float, unit: float = UNIT, gain: float = 1.0
) -> View:
    """Look function(gain·x) / unit up in a table. The function must be flat past the ends."""
    output = like(source)
    layers.add(
        Elementwise(source, output, look_up(_entries(function, low, high, unit), low, high, gain)), FLOAT16_TABLE
    )
    return output


@dataclass(frozen=True)
class Gate:
    """The recipe for x·function(x), for a function that goes from 0 to 1 within ±limit."""

    function: Function
    limit: float

    def __call__(self, layers: LayerList, x: View) -> View:
        return combined(layers, looked_up(layers, x, self.function, -self.limit, self.limit), Combine.MULTIPLY, x, UNIT)

    def after_convolution(self, bias: NDArray[np.float32], gates: View) -> tuple[PostOps, PostOps]:
        """Return the post-ops with which a convolution writes its gates, and those with which it then applies them."""
        post = look_up(_entries(self.function, -self.limit, self.limit, UNIT), -self.limit, self.limit)
        first = replace(post, bs=replace(post.bs or Affine(), addend=bias))
        return first, linear(UNIT, bias, second=SecondInput(gates, Combine.MULTIPLY))


def _logistic_less_one_count(x: Floats) -> Floats:
    return np.maximum(logistic(x) - 2.0**-MAX_MINUS_EXP, 0)


def float16_logistic(layers: LayerList, source: View) -> View:
    """Compute the logistic function, scaled in the table's own task. With 1 added to each entry, none is zero."""
    entries = _entries(_logistic_less_one_count, -16, 16, 2.0**-MAX_MINUS_EXP)
    output, post = like(source), replace(look_up(entries, -16, 16), offset=1, minus_exp=MAX_MINUS_EXP)
    layers.add(Elementwise(source, output, post), FLOAT16_TABLE)
    return betraying_overflow(layers, output, source)


def float16_tanh(layers: LayerList, source: View) -> View:
    return betraying_overflow(layers, looked_up(layers, source, np.tanh, -8, 8), source, UNIT)


def float16_elu(layers: LayerList, source: View) -> View:
    """Compute ELU as a maximum, since below zero e^x - 1 is the larger."""
    below = betraying_overflow(layers, looked_up(layers, source, np.expm1, -16, 0), source, UNIT)
    return combined(layers, below, Combine.MAX, source)


def float16_hard_swish(layers: LayerList, source: View) -> View:
    post = linear(1 / 6, 3.0, second=SecondInput(source, Combine.MULTIPLY))
    assert post.bn
    return mapped(layers, source, replace(post, bn=replace(post.bn, relu=True, limit=1.0)))


def float16_root(layers: LayerList, source: View) -> View:
    return combined(layers, source, Combine.MULTIPLY, inverse_root(layers, source))


def float16_exponential(layers: LayerList, source: View) -> View:
    """Compute e^x as 2^k·e^f, for the whole number k that leaves f within ±0.35."""
    whole = mapped(layers, source, linear(1 / math.log(2), after=_WHOLE_NUMBERS))
    rest = combined(layers, whole, Combine.ADD, source, -math.log(2), -_WHOLE_NUMBERS)
    # The float's last bits hold k. Moved into the exponent, they are 2^k: zero below its range, infinity above.
    lowest = int(np.float16(_WHOLE_NUMBERS - _EXPONENT_BIAS).view(np.int16))
    infinity, power = int(np.float16(np.inf).view(np.int16)), like(source)
    post = PostOps(INT16, Affine(-lowest, 1 << _SIGNIFICAND_BITS), Affine(relu=True, limit=infinity))
    layers.add(Elementwise(whole.as_type(INT16), power.as_type(INT16), post), POWER_OF_TWO)
    fraction = betraying_overflow(layers, looked_up(layers, rest, np.exp, -0.5, 0.5), source, UNIT)
    result = combined(layers, fraction, Combine.MULTIPLY, power)
    fill_spare_lanes(layers, result)
    return result
