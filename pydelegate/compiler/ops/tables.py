"""Functions of one value: in 8 bits a lookup table, and in float16 a recipe of a few tasks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pydelegate.compiler.ir.layers import Elementwise
from pydelegate.compiler.ir.network import Node, Operator
from pydelegate.compiler.ir.values import INT8_MIN, Floats, Quant, is_float, quant_of
from pydelegate.compiler.lower import functions
from pydelegate.compiler.lower.builder import Builder
from pydelegate.compiler.lower.float16 import combined, inverse_root, mapped
from pydelegate.compiler.lower.functions import Gate, Recipe, logistic
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.quantize.floats import linear
from pydelegate.compiler.quantize.tables import Curve, Function, TableUse
from pydelegate.compiler.refusals import rule
from pydelegate.compiler.strategy import Proof, Strategy
from pydelegate.graph import Operation
from pydelegate.npu.description import Combine

TABLE = Strategy(
    "table",
    "The DPU alone looks 8-bit values up in a table over their whole range.",
    Proof.VENDOR,
    "The vendor's streams. Published board results confirm the interpolation in float16.",
)


class Definition(NamedTuple):
    function: Function
    in_float16: Recipe
    kernel_error: float = 0.0  # in steps, of TFLite's 8-bit kernel, where that is not a table itself
    betrays_overflow: bool = True  # in half precision, an infinity of either sign gives +inf or NaN


def _normal_integral(x: Floats) -> Floats:
    return np.array([0.5 + 0.5 * math.erf(each) for each in (x / math.sqrt(2)).tolist()])


def _nearly_normal_integral(x: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _gated(gate: Function, limit: float) -> Definition:
    return Definition(lambda x: x * gate(x), Gate(gate, limit))


LOGISTIC = Definition(logistic, functions.float16_logistic)
# An 8-bit LOGISTIC ends one step short of 1.
SILU = _gated(logistic, 16)._replace(function=lambda x: x * np.minimum(logistic(x), 255 / 256))
_APPROXIMATE_GELU = _gated(_nearly_normal_integral, 8)
_SMALLEST, _LARGEST_EXPONENT = 1e-30, 80  # far past every 8-bit range, and still finite
EXPONENTIAL = Definition(lambda x: np.exp(np.minimum(x, _LARGEST_EXPONENT)), functions.float16_exponential)
_CURVED = {
    "LOGISTIC": LOGISTIC,
    "TANH": Definition(np.tanh, functions.float16_tanh),
    "HARD_SWISH": Definition(lambda x: x * np.clip(x + 3, 0, 6) / 6, functions.float16_hard_swish, 0.5),
    "GELU": _gated(_normal_integral, 8),
    "ELU": Definition(lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x), functions.float16_elu),
    "EXP": EXPONENTIAL,
    "RSQRT": Definition(lambda x: np.maximum(x, _SMALLEST) ** -0.5, inverse_root, 1),
    "SQRT": Definition(lambda x: np.maximum(x, 0) ** 0.5, functions.float16_root),
}
_PLAIN = {
    "ABS": Definition(np.abs, lambda layers, x: combined(layers, x, Combine.MAX, x, -1), 0.5),
    "NEG": Definition(np.negative, lambda layers, x: mapped(layers, x, linear(-1)), betrays_overflow=False),
    "SQUARE": Definition(np.square, lambda layers, x: combined(layers, x, Combine.MULTIPLY, x)),
}


@dataclass(frozen=True, eq=False)
class Lookup(Operator):
    definition: Definition
    use: TableUse | None  # None in float16

    @classmethod
    def of(cls, definition: Definition, curve: Curve | None) -> "Lookup":
        return cls(definition, TableUse(curve) if curve else None)

    @property
    def curve(self) -> Curve | None:
        return self.use.curve if self.use else None

    def lower(self, builder: Builder, node: Node) -> None:
        order = builder.natural_order(node.source)
        source = builder.arranged(node.source, order)
        if self.use:
            builder.add(Elementwise(source, builder.result(node.output, order), self.use.post), TABLE)
        else:
            builder.assign(node.output, self.definition.in_float16(builder, source), order)


def _read(op: Operation) -> Lookup:
    found = _APPROXIMATE_GELU if op.attributes.get("approximate") else (_CURVED | _PLAIN)[op.op]
    if is_float(op.output):
        return Lookup(found, None)
    source, result = quant_of(op.input(0)), quant_of(op.output)
    function = _negation_of_bytes(source, result) if op.op == "NEG" else found.function
    return Lookup.of(found, Curve.of(function, source, result, found.kernel_error))


def _negation_of_bytes(source: Quant, result: Quant) -> Function:
    """Return TFLite's 8-bit NEG, which negates the stored byte whatever the scales, and leaves -128 as it is."""

    def negated(x: Floats) -> Floats:
        stored = np.rint(x / source.scale) + source.zero
        bytes_after: Floats = np.where(stored == INT8_MIN, stored, -stored)
        return (bytes_after - result.zero) * result.scale

    return negated


@rule(advice="Calibrate the operand's range from zero upward.")
def roots_have_no_negative_operand(op: Operation) -> str | None:
    """The 8-bit operand of a root cannot hold a negative number, for which TFLite gives an error."""
    source = op.input(0)
    if op.op not in ("SQRT", "RSQRT") or is_float(source) or quant_of(source).zero == INT8_MIN:
        return None
    return f"its operand's zero point is {source.zero_points[0]}"


SUPPORTS = (
    Support(
        tuple(_CURVED),
        _read,
        2,
        "In 8 bits a lookup table, which is fused into the convolution before it. LOGISTIC and then MUL by its input "
        "(SiLU) are one function. In float16, tables give a gate or a bounded part, and Newton's method the roots.",
        (TABLE,),
        (roots_have_no_negative_operand,),
    ),
    Support(tuple(_PLAIN), _read, 1, "In 8 bits a lookup table, and in float16 one task of the DPU alone.", (TABLE,)),
)
